"""A subscriber's queues, and what an operator can do with the events that it has parked."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

import amqpg
from amqpg.client.consuming.parking import FAILURE_HEADERS, Parking
from amqpg_outbox import message
from amqpg_outbox.event import MAX_FIELD_BYTES, DeadEvent
from amqpg_outbox.message import declare_topic_exchange
from amqpg_outbox.telemetry import Progress, quietly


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
        self.parking = Parking(queue, retry_delays, "quorum" if quorum else "classic")
        if not queue or len(self.parking.dead_queue.encode()) > MAX_FIELD_BYTES:
            raise ValueError(f"the queue needs a name that fits {MAX_FIELD_BYTES} bytes with .dead")
        self.queue = queue
        self._exchange = exchange
        self._bindings = list(bindings)

    def declare(self, channel: amqpg.Channel) -> None:
        for queue in self.parking.queues:
            self.parking.declare(channel, queue)
        if self._exchange:
            declare_topic_exchange(channel, self._exchange)
            for pattern in self._bindings:
                channel.bind_queue(self.queue, self._exchange, pattern)


class DeadQueue:
    """The dead queue of the work queue `queue`. It has the same calls as `DeadTable`."""

    def __init__(self, connection: amqpg.Connection, queue: str) -> None:
        self._connection = connection
        self._queue = queue
        self._dead_queue = Parking(queue).dead_queue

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
                        channel.publish_copy(
                            delivery, "", self._queue, drop_headers=FAILURE_HEADERS
                        )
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
