"""The read-only status port. Only a broker that opens one imports this.

- server: the socket, with its limits
- site: what each path answers
- streaming: long answers, a slice at a time
- visitors: who is asking, and what they may see
- history, metrics: the figures over time, and for Prometheus
- page: the page, put together from page.html, page.css and page.js
"""

from amqpg.broker.http.server import StatusServer

__all__ = ["StatusServer"]
