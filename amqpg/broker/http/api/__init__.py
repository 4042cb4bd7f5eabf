"""RabbitMQ's management API. Only a broker that opens a management port imports this.

- application: from a request to its endpoint, and from an exception to an answer
- login: who is asking, and whether another site made them ask
- endpoint, errors: what every endpoint works with
- body, tables: JSON in, and field tables in and out
- listing: JSON out, with paging, sorting and columns
- rates: the counts, and how fast they change
- overview, health, entries, definitions, topology, bindings, messages, connections: the endpoints
- parked: our own endpoints, which look at messages and send parked ones back
- console: the page, and what only it asks for
- delayed: our own endpoints, by which a migration takes delayed messages

An endpoint changes nothing itself: it calls the operations that AMQP and definitions files call.
It calls `pause` in every loop whose length the broker's users can choose.
"""

from amqpg.broker.http.api.application import ManagementServer

__all__ = ["ManagementServer"]
