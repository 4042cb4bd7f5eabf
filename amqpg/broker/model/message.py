"""A published message, and its place in one queue."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from amqpg.broker.model.consumers import Consumer
    from amqpg.broker.model.subqueue import Subqueue

NO_TTL = -1


class Message:
    """What was published, kept as the bytes received. Every queue that takes it shares it."""

    __slots__ = (
        "__weakref__",  # queues that page the same message in find each other's copy by it
        "address",
        "arrived",
        "blind_keys",
        "body",
        "header",
        "persistent",
        "priority",
        "ttl",
    )

    def __init__(
        self,
        address: bytes,
        header: bytes,
        body: bytes,
        persistent: bool,
        priority: int,
        ttl: int,
        arrived: int,
    ) -> None:
        #: The exchange and the routing key, as two short strings in wire form.
        self.address = address
        #: The whole payload of the content header frame: class, weight, body size, properties.
        self.header = header
        self.body = body
        self.persistent = persistent
        self.priority = priority
        #: The `expiration` property in milliseconds (it may exceed 32 bits), or NO_TTL.
        self.ttl = ttl
        #: Milliseconds since the epoch. Deadlines count from here, so downtime counts too.
        self.arrived = arrived
        #: The BCC keys as an encoded field array. The header lacks them; dead-lettering needs them.
        self.blind_keys = b""

    @property
    def exchange(self) -> str:
        return self.address[1 : 1 + self.address[0]].decode("utf-8", "surrogateescape")

    @property
    def routing_key(self) -> str:
        return self.address[2 + self.address[0] :].decode("utf-8", "surrogateescape")


class Entry:
    """One queue's copy of a message, from its arrival until it is settled."""

    __slots__ = (
        "consumer",
        "delivered_at",
        "subqueue",
        "message",
        "position",
        "redelivered",
        "returns",
    )

    def __init__(self, message: Message, subqueue: Subqueue, position: int) -> None:
        self.message = message
        self.subqueue = subqueue
        #: Rises within the subqueue; a requeue goes back to it.
        self.position = position
        self.redelivered = False
        #: How often a consumer gave it back: a quorum queue's `x-delivery-count`.
        self.returns = 0
        #: Who holds it and since when, while it is unacknowledged.
        self.consumer: Consumer | None = None
        self.delivered_at = 0
