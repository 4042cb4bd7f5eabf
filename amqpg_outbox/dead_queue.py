"""What an operator can do with the events that a subscriber has parked."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

import amqpg
from amqpg_outbox import message
from amqpg_outbox.dead_table import DeadEvent
from amqpg_outbox.progress import Progress, quietly
from amqpg_outbox.topology import dead_queue_of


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
