"""Authorise, change, wait for the sync: what AMQP, HTTP and definitions files all do.

- topology: exchanges, queues and bindings, for any actor in a virtual host
- operator: a user who acts from outside AMQP, and what their tags allow
- administration: changing a definition, and making the running broker follow
- loading: whole documents: the broker's own at each start and reload, and imports
"""
