"""What the log says about one subqueue, as of the last sealed commit."""

from __future__ import annotations

from amqpg.broker.model.message import Entry
from amqpg.broker.store import records
from amqpg.broker.store.commit import Commit
from amqpg.broker.store.index import Index
from amqpg.broker.store.messages import stored_length
from amqpg.broker.store.ranges import Ranges, merged
from amqpg.broker.store.segments import Segments

#: The id of every queue that does not survive a restart. No record mentions those.
TRANSIENT = 0


class LogState:
    """A message is alive if a placement gave it a position, and that position is not gone."""

    __slots__ = (
        "queue",
        "priority",
        "durable",
        "index",
        "placed_below",
        "gone",
        "delivered_below",
        "returns",
        "_summary",
    )

    def __init__(self, queue: int, priority: int) -> None:
        self.queue = queue
        self.priority = priority
        self.durable = queue != TRANSIENT
        #: Every live message that has a copy in the log.
        self.index = Index()
        #: Only later positions can still be added to the index.
        self.placed_below = 0
        self.gone = Ranges()
        #: Earlier positions may have been delivered before the broker last stopped.
        self.delivered_below = 0
        self.returns: dict[int, int] = {}
        self._summary: bytes | None = None

    def place(self, entries: list[Entry], commit: Commit, segments: Segments) -> None:
        """Add the entries' messages to the commit.

        One that must not survive a restart gets no placement, so only the index knows of it.
        """
        start = segments.head.start
        positions, addresses, lengths = [], [], []
        placed, offsets, placed_lengths, body_sizes = [], [], [], []
        for entry in entries:
            message = entry.message
            length = stored_length(message)
            offset = commit.place(message, length)
            positions.append(entry.position)
            addresses.append(start + offset)
            lengths.append(length)
            if self.durable and message.persistent:
                placed.append(entry.position)
                offsets.append(offset)
                placed_lengths.append(length)
                body_sizes.append(len(message.body))
        self.index.extend(positions, addresses, lengths)
        self.placed_below = positions[-1] + 1
        segments.retain(lengths)
        if placed:
            commit.records.append(
                records.encode_placement(
                    self.queue, self.priority, placed, offsets, placed_lengths, body_sizes
                )
            )

    def settle(self, bounds: list[int], segments: Segments) -> None:
        """The positions within these starts and stops are gone."""
        bounds = merged(bounds)
        self.gone.add(bounds)
        if self.index.blocks:
            for addresses, lengths in self.index.remove(bounds):
                segments.release(addresses, lengths)
        self._summary = None

    def progress(self, bounds: list[int], returns: dict[int, int]) -> bytes:
        """The record of what was settled and given back since the last one."""
        self.returns.update(returns)
        self._summary = None
        return records.encode_progress(
            self.queue, self.priority, self.delivered_below, bounds, returns
        )

    def replay(self, progress: records.Progress) -> None:
        self.gone.add(progress.bounds)
        self.delivered_below = max(self.delivered_below, progress.delivered_below)
        self.returns.update(progress.returns)

    def summary(self) -> bytes:
        """All progress as one record. It is cached, so idle queues cost a checkpoint nothing."""
        if self._summary is None:
            self.returns = {at: count for at, count in self.returns.items() if at not in self.gone}
            self._summary = records.encode_progress(
                self.queue, self.priority, self.delivered_below, self.gone.bounds(), self.returns
            )
        return self._summary
