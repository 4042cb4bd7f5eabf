"""A subscriber's queues, and what an operator can do with the events that it has parked.

Beside the work queue and those of `Parking`, there is `<queue>.released`. A parked event that
holds its key is replayed or discarded through that, since the work queue is not read while the
events behind it fill the inbox. Two exclusive queues, which never hold a message, serve as locks.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence

import amqpg
from amqpg.client.consuming.parking import FAILURE_HEADERS, Parking
from amqpg_outbox import message
from amqpg_outbox.dead_filter import EVERY, DeadEvents, DeadFilter
from amqpg_outbox.event import MAX_FIELD_BYTES, DeadEvent
from amqpg_outbox.message import declare_topic_exchange
from amqpg_outbox.telemetry import Progress

_RELEASED, _READER, _DEAD_LOCK = ".released", ".reader", ".dead.lock"
_LOCK_PATIENCE = 60.0


class Topology:
    def __init__(
        self,
        queue: str,
        exchange: str | None,
        bindings: Sequence[str] | Callable[[], Sequence[str]],
        retry_delays: Sequence[float],
        quorum: bool,
    ) -> None:
        if isinstance(bindings, str):
            raise TypeError(f"bindings is a list of patterns, such as [{bindings!r}]")
        if not callable(bindings) and bool(exchange) != bool(bindings):
            raise ValueError("give both exchange and bindings, or neither; ['#'] takes every event")
        self.parking = Parking(queue, retry_delays, "quorum" if quorum else "classic")
        if not queue or len(f"{queue}{_DEAD_LOCK}".encode()) > MAX_FIELD_BYTES:
            raise ValueError(
                f"the queue needs a name that fits {MAX_FIELD_BYTES} bytes with {_DEAD_LOCK} added"
            )
        self.queue = queue
        self.released_queue = queue + _RELEASED
        self.reader_queue = queue + _READER
        #: The queues that have our own arguments, and so no delivery limit.
        self.unlimited: set[str] = set()
        self._exchange = exchange
        self._bindings = bindings if callable(bindings) else list(bindings).copy

    def declare(self, channel: amqpg.Channel) -> None:
        queues = (*self.parking.queues, self.released_queue)
        self.unlimited = {queue for queue in queues if self.parking.declare(channel, queue)}
        if self._exchange:
            declare_topic_exchange(channel, self._exchange)
            for pattern in self._bindings():
                channel.bind_queue(self.queue, self._exchange, pattern)


class DeadQueue(DeadEvents):
    """The dead queue of the work queue `queue`. A replayed event has all its attempts again."""

    def __init__(self, connection: amqpg.Connection, queue: str) -> None:
        self._connection = connection
        self._queue = queue

    def count(self) -> int:
        with self._connection.channel() as channel, _dead_queue_locked(channel, self._queue):
            return channel.declare_queue(
                Parking(self._queue).dead_queue, passive=True
            ).message_count

    def peek(self, limit: int, *, where: DeadFilter = EVERY) -> list[DeadEvent]:
        with each_parked(self._connection, self._queue) as (_, deliveries):
            events = map(message.dead_event_of, deliveries)
            chosen = (each for each in events if where.takes(each.type, each.error, each.died_at))
            return list(itertools.islice(chosen, limit))

    def _remove(
        self, ids: Collection[str] | None, where: DeadFilter, progress: Progress, *, replay: bool
    ) -> int:
        wanted = None if ids is None else set(ids)
        total = 0
        with each_parked(self._connection, self._queue) as (channel, deliveries):
            for delivery in deliveries:
                event = message.dead_event_of(delivery)
                is_wanted = wanted is None or event.id in wanted
                if is_wanted and where.takes(event.type, event.error, event.died_at):
                    # The inbox hears of every discard too, since it counts the parked events.
                    if message.TICKET in delivery.headers and (event.key is not None or not replay):
                        self._send(channel, delivery, self._queue + _RELEASED, replay=replay)
                    elif replay:
                        self._send(channel, delivery, self._queue, replay=True)
                    delivery.ack()
                    total += 1
                    progress(1)
        return total

    def _send(
        self, channel: amqpg.Channel, delivery: amqpg.Delivery, queue: str, *, replay: bool
    ) -> None:
        headers = None if replay else {message.DISCARDED: True}
        channel.publish_copy(delivery, "", queue, headers=headers, drop_headers=FAILURE_HEADERS)


@contextlib.contextmanager
def each_parked(
    connection: amqpg.Connection, queue: str, patience: float = _LOCK_PATIENCE
) -> Iterator[tuple[amqpg.Channel, Iterator[amqpg.Delivery]]]:
    """What is in the dead queue at the start: a replayed event may be parked again at once.

    What is not acked goes back to its place at the end of the block.
    """
    dead_queue = Parking(queue).dead_queue
    with (
        connection.channel() as locking,
        _dead_queue_locked(locking, queue, patience),
        connection.channel() as channel,
    ):
        count = channel.declare_queue(dead_queue, passive=True).message_count
        yield channel, itertools.islice(iter(lambda: channel.get(dead_queue), None), count)


@contextlib.contextmanager
def _dead_queue_locked(
    channel: amqpg.Channel, queue: str, patience: float = _LOCK_PATIENCE
) -> Iterator[None]:
    """Whoever looks through a queue hides its messages from the others, so they take turns."""
    name, giving_up = queue + _DEAD_LOCK, time.monotonic() + patience
    with contextlib.ExitStack() as unlocking:
        while True:
            try:
                channel.declare_queue(name, exclusive=True)
                unlocking.callback(channel.delete_queue, name)
                break
            except amqpg.AccessRefused:  # an operator need not be allowed to make queues
                break
            except amqpg.ResourceLocked:
                if time.monotonic() >= giving_up:
                    reason = f"another program is looking through the dead queue of {queue!r}"
                    raise amqpg.ResourceLocked(405, reason) from None
                time.sleep(0.05)
        yield
