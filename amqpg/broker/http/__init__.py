"""The broker's two HTTP ports. Each is imported only by a broker that opens it.

- server: a port's socket, with its limits
- streaming: long answers, a slice at a time
- visitors: who is asking, and what they may see on the status port
- site: what each path of the read-only status port answers
- history, metrics: the figures over time, and for Prometheus
- page: the status page, which is also the console
- api: the management port
"""
