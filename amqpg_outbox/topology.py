"""A subscriber's queues.

    exchange ──bindings──> <queue> ──failed──> <queue>.retry.<ms> ──expired──> <queue>
                                   └─given up─> <queue>.dead

Copies travel by the default exchange, so no other subscriber sees them. A retry queue is named
after its delay, so changing the delays declares new queues and contradicts no old one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import amqpg
from amqpg_outbox.background import check_seconds
from amqpg_outbox.clock import to_ms
from amqpg_outbox.event import MAX_FIELD_BYTES

# RabbitMQ 4 drops a quorum queue's message after 20 returns unless told otherwise, and a restart
# or a look at the dead queue is a return. Its "no limit" of -1 is unknown to RabbitMQ 3.
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
_CLASSIC = {"x-queue-type": "classic"}  # a virtual host's default may be quorum, with that limit
_AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}


def dead_queue_of(queue: str) -> str:
    return f"{queue}.dead"


class Topology:
    def __init__(
        self,
        queue: str,
        exchange: str | None,
        bindings: Sequence[str],
        retry_delays: Sequence[float],
        quorum: bool,
    ) -> None:
        if isinstance(bindings, str):
            raise TypeError(f"bindings is a list of patterns, such as [{bindings!r}]")
        if bool(exchange) != bool(bindings):
            raise ValueError("give both exchange and bindings, or neither; ['#'] takes every event")
        check_seconds("each of retry_delays", retry_delays)
        self.queue = queue
        self.dead_queue = dead_queue_of(queue)
        self._exchange = exchange
        self._bindings = list(bindings)
        self._delays_ms = [to_ms(delay) for delay in retry_delays]
        self._quorum = quorum
        names = [self.dead_queue, *map(self._retry_queue, self._delays_ms)]
        if not queue or max(len(name.encode()) for name in names) > MAX_FIELD_BYTES:
            raise ValueError(
                f"the queue needs a name that fits {MAX_FIELD_BYTES} bytes with .retry.<ms> added"
            )

    def queue_after(self, attempt: int) -> str:
        """Where an event goes when that attempt has failed."""
        if attempt > len(self._delays_ms):
            return self.dead_queue
        return self._retry_queue(self._delays_ms[attempt - 1])

    def declare(self, channel: amqpg.Channel) -> None:
        kind: dict[str, Any] = _QUORUM if self._quorum else _CLASSIC
        channel.declare_queue(self.dead_queue, arguments=kind)
        channel.declare_queue(self.queue, arguments=kind)
        back = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": self.queue}
        retry = kind | back | (_AT_LEAST_ONCE if self._quorum else {})
        for ms in set(self._delays_ms):
            channel.declare_queue(self._retry_queue(ms), arguments=retry | {"x-message-ttl": ms})
        if self._exchange:
            declare_topic_exchange(channel, self._exchange)
            for pattern in self._bindings:
                channel.bind_queue(self.queue, self._exchange, pattern)

    def _retry_queue(self, ms: int) -> str:
        return f"{self.queue}.retry.{ms}"


def declare_topic_exchange(channel: amqpg.Channel, name: str, timeout: float | None = None) -> None:
    """One that exists is used as it is: it may have arguments, or not be ours to configure."""
    try:
        channel.declare_exchange(name, "topic", timeout=timeout)
    except (amqpg.PreconditionFailed, amqpg.AccessRefused) as refusal:
        try:
            channel.declare_exchange(name, passive=True, timeout=timeout)
        except amqpg.NotFound:
            raise refusal from None
