"""A subscriber's queues, and what an operator can do with the events that it has parked.

    exchange ──bindings──> <queue> ──failed──> <queue>.retry.<ms> ──expired──> <queue>
                                   └─given up─> <queue>.dead

Copies travel by the default exchange, so no other subscriber sees them. A retry queue is named
after its delay, so changing the delays declares new queues and contradicts no old one.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import amqpg
from amqpg_outbox import message
from amqpg_outbox.db.clock import check_seconds, to_ms
from amqpg_outbox.event import MAX_FIELD_BYTES, DeadEvent
from amqpg_outbox.message import declare_topic_exchange
from amqpg_outbox.telemetry import Progress, quietly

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


class DeadQueue:
    """The dead queue of the work queue `queue`. It has the same calls as `DeadTable`."""

    def __init__(self, connection: amqpg.Connection, queue: str) -> None:
        self._connection = connection
        self._queue = queue
        self._dead_queue = dead_queue_of(queue)

    def count(self) -> int:
        with self._connection.channel() as channel:
            return channel.declare_queue(self._dead_queue, passive=True).message_count

    def peek(self, limit: int) -> list[DeadEvent]:
        with self._connection.channel() as channel:
            return [message.dead_event_of(d) for d in itertools.islice(self._each(channel), limit)]

    def replay(self, ids: Collection[str] | None = None, progress: Progress = quietly) -> int:
        """Send events back to their own work queue, with all their attempts before them."""
        return self._remove(ids, progress, replay=True)

    def discard(self, ids: Collection[str] | None = None, progress: Progress = quietly) -> int:
        return self._remove(ids, progress, replay=False)

    def _remove(self, ids: Collection[str] | None, progress: Progress, *, replay: bool) -> int:
        wanted = None if ids is None else set(ids)
        total = 0
        with self._connection.channel() as channel:
            for delivery in self._each(channel):
                if wanted is None or delivery.message_id in wanted:
                    if replay:
                        drop = message.FAILURE_HEADERS
                        channel.publish_copy(delivery, "", self._queue, drop_headers=drop)
                    delivery.ack()
                    total += 1
                    progress(1)
        return total

    def _each(self, channel: amqpg.Channel) -> Iterator[amqpg.Delivery]:
        """Stops at what was there at the start: a replayed event may be parked again at once.

        What is not acked goes back to its place when the channel closes.
        """
        for _ in range(channel.declare_queue(self._dead_queue, passive=True).message_count):
            delivery = channel.get(self._dead_queue)
            if delivery is None:
                return
            yield delivery
