"""Requests that change the topology. Each updates the record once the broker has agreed.

They run to their end even if the caller stops waiting, so the record stays true.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from amqpg.client.channel_context import ChannelContext
from amqpg.client.recovery.topology import Queue, Topology
from amqpg.client.wire.connection import WireConnection
from amqpg.codec import methods
from amqpg.codec.method import Method
from amqpg.errors import Error


def send(
    context: ChannelContext, method: Method, subject: Queue | str, timeout: float | None
) -> Any:
    """Return the `Queue` that was declared, the count of deleted or purged messages, or None."""
    method.encode()  # so that a bad value fails here and now
    name = subject.name if isinstance(subject, Queue) else subject
    is_server_named = isinstance(method, methods.QueueDeclare) and not name
    undo = partial(_delete_unclaimed, context) if is_server_named else None

    def request(connection: WireConnection, deadline: float) -> Queue | int | None:
        current: Any = method
        if isinstance(subject, Queue):  # recovery may have renamed it since the call began
            current = replace(current, queue=subject.name)
        reply = context.requests.request(connection, current, deadline)
        return _record(context.services.topology, current, reply)

    work = partial(context.services.repeat, request)
    return context.run(f"{method.NAME} of {name!r}", timeout, work, undo)


def _record(topology: Topology, method: Method, reply: Any) -> Queue | int | None:
    match method:
        case methods.QueueDeclare():
            name = reply.queue
            entity = topology.use_queue(name) if method.passive else topology.add(name, method)
            return Queue(entity, reply.message_count, reply.consumer_count)
        case methods.ExchangeDeclare() if not method.passive:
            topology.add(method.exchange, method)
        case methods.QueueDelete():
            topology.delete(method.queue, is_queue=True)
        case methods.ExchangeDelete():
            topology.delete(method.exchange, is_queue=False)
        case methods.QueueBind() | methods.QueueUnbind():
            change = topology.bind if isinstance(method, methods.QueueBind) else topology.unbind
            change(method.exchange, method.queue, True, method.routing_key, method.arguments)
        case methods.ExchangeBind() | methods.ExchangeUnbind():
            change = topology.bind if isinstance(method, methods.ExchangeBind) else topology.unbind
            change(method.source, method.destination, False, method.routing_key, method.arguments)
    return getattr(reply, "message_count", None)


def _delete_unclaimed(context: ChannelContext, queue: Queue) -> None:
    """The caller gave up before it learnt the queue's name, so nobody else could delete it."""
    try:
        send(context, methods.QueueDelete(queue=queue.name), queue, None)
    except Error:
        context.services.topology.delete(queue.name, is_queue=True)
