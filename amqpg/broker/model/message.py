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
        #: The broker's clock, in milliseconds. Deadlines count from here, so downtime counts too.
        self.arrived = arrived
        #: The BCC keys as an encoded field array. The header lacks them; dead-lettering needs them.
        self.blind_keys = b""

    def without_body(self) -> Message:
        return Message(self.address, self.header, b"", False, 0, NO_TTL, 0)

    @property
    def exchange(self) -> str:
        return self.address[1 : 1 + self.address[0]].decode("utf-8", "surrogateescape")

    @property
    def routing_key(self) -> str:
        return self.address[2 + self.address[0] :].decode("utf-8", "surrogateescape")


class Entry:
    """One queue's copy of a message, from its arrival until it is settled.

    It can be counted, expired, dropped, acked and requeued without its message.
    """

    __slots__ = (
        "acked",
        "arrived",
        "consumer",
        "cost",
        "delivered_at",
        "heading",
        "listed",
        "message",
        "position",
        "recorded",
        "redelivered",
        "returns",
        "size",
        "stored",
        "subqueue",
        "taken",
        "ttl",
    )

    def __init__(self, message: Message | None, subqueue: Subqueue, position: int) -> None:
        #: None while it is on disk only.
        self.message = message
        self.subqueue = subqueue
        #: Rises within the subqueue; a requeue goes back to it.
        self.position = position
        if self.message is None:  # compiled, the attribute has a C type and the argument has none
            self.size = self.arrived = self.ttl = 0
        else:
            self.size = len(self.message.body)
            self.arrived = self.message.arrived
            self.ttl = self.message.ttl
        self.redelivered = False
        #: How often a consumer gave it back: a quorum queue's `x-delivery-count`.
        self.returns = 0

        #: Who holds it and since when, while it is unacknowledged.
        self.consumer: Consumer | None = None
        self.delivered_at = 0
        #: The message without its body, kept from the delivery on if events are wanted.
        self.heading: Message | None = None

        # A store keeps these.
        #: It comes back after a restart.
        self.recorded = False
        #: It may be written to the log; and it has been.
        self.listed = self.stored = False
        #: It was acked before it was stored, so its confirm need not wait for the disk.
        self.acked = False
        #: The bytes that it draws on the budget, and whether on the share for what is taken.
        self.cost = 0
        self.taken = False
