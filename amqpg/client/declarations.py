"""Requests that change the topology. Each updates the record once the broker has agreed.

They run to their end even if the caller stops waiting, so the record stays true.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from amqpg.client.channel_state import Wiring
from amqpg.client.recovery.topology import Queue, name_of
from amqpg.codec import methods
from amqpg.codec.method import Method
from amqpg.errors import Error

T = TypeVar("T")


def _change(
    wiring: Wiring,
    subject: str,
    timeout: float | None,
    build: Callable[[], Method],
    record: Callable[[Any, Any], T],
    undo: Callable[[T], object] | None = None,
) -> T:
    """`build` is called again for each try, since recovery may have renamed a queue meanwhile."""
    first = build()
    first.encode()  # so that a bad value fails here and now

    def work(deadline: float) -> T:
        def attempt(session: Any) -> T:
            method = build()
            return record(method, wiring.line.request(session, method, deadline))

        return wiring.sockets.persist(attempt, deadline)

    return wiring.run(f"{first.NAME} of {subject!r}", timeout, work, undo)


def declare_exchange(
    wiring: Wiring, method: methods.ExchangeDeclare, timeout: float | None
) -> None:
    def record(method: methods.ExchangeDeclare, reply: object) -> None:
        if not method.passive:
            wiring.sockets.topology.add(method.exchange, method)

    _change(wiring, method.exchange, timeout, lambda: method, record)


def declare_queue(
    wiring: Wiring, build: Callable[[], methods.QueueDeclare], timeout: float | None
) -> Queue:
    topology = wiring.sockets.topology
    name = build().queue

    def record(method: methods.QueueDeclare, reply: methods.QueueDeclareOk) -> Queue:
        node = (
            topology.use_queue(reply.queue) if method.passive else topology.add(reply.queue, method)
        )
        return Queue(node, reply.message_count, reply.consumer_count)

    def delete(queue: Queue) -> None:
        """Nobody has learnt its name, so nobody else could."""
        try:
            delete_queue(wiring, queue, False, False, None)
        except Error:
            topology.delete(queue.name, is_queue=True)

    return _change(wiring, name, timeout, build, record, None if name else delete)


def delete_exchange(wiring: Wiring, name: str, if_unused: bool, timeout: float | None) -> None:
    def record(method: object, reply: object) -> None:
        wiring.sockets.topology.delete(name, is_queue=False)

    method = methods.ExchangeDelete(exchange=name, if_unused=if_unused)
    _change(wiring, name, timeout, lambda: method, record)


def delete_queue(
    wiring: Wiring, queue: Queue | str, if_unused: bool, if_empty: bool, timeout: float | None
) -> int:
    def build() -> Method:
        return methods.QueueDelete(queue=name_of(queue), if_unused=if_unused, if_empty=if_empty)

    def record(method: methods.QueueDelete, reply: methods.QueueDeleteOk) -> int:
        wiring.sockets.topology.delete(method.queue, is_queue=True)
        return reply.message_count

    return _change(wiring, name_of(queue), timeout, build, record)


def purge_queue(wiring: Wiring, queue: Queue | str, timeout: float | None) -> int:
    def count(method: object, reply: methods.QueuePurgeOk) -> int:
        return reply.message_count

    name = name_of(queue)
    return _change(wiring, name, timeout, lambda: methods.QueuePurge(queue=name_of(queue)), count)


def change_binding(
    wiring: Wiring,
    kind: type[
        methods.QueueBind | methods.QueueUnbind | methods.ExchangeBind | methods.ExchangeUnbind
    ],
    destination: Queue | str,
    source: str,
    routing_key: str,
    arguments: dict[str, Any],
    timeout: float | None,
) -> None:
    topology = wiring.sockets.topology
    is_queue = kind in (methods.QueueBind, methods.QueueUnbind)
    change = topology.bind if kind in (methods.QueueBind, methods.ExchangeBind) else topology.unbind

    def target() -> Any:
        return name_of(destination) if is_queue else destination

    def record(method: Any, reply: object) -> None:
        name = method.queue if is_queue else method.destination
        change(source, name, is_queue, routing_key, arguments)

    def build() -> Method:
        make: Callable[..., Method] = kind  # all four take their names in the same order
        return make(target(), source, routing_key, arguments=arguments)

    _change(wiring, target(), timeout, build, record)
