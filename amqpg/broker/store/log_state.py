"""What the log says about one subqueue, as of the last sealed commit."""

from __future__ import annotations

from functools import partial

from amqpg.broker.model.message import Entry
from amqpg.broker.store import records
from amqpg.broker.store.commit import Commit
from amqpg.broker.store.index import Index
from amqpg.broker.store.messages import stored_length
from amqpg.broker.store.ranges import Ranges
from amqpg.broker.store.steps import Steps

#: The id of every queue that does not survive a restart. No record mentions those.
TRANSIENT = 0

_SUMMARY_STEP = 2048


class LogState:
    """A message is alive if a placement gave it a position, and that position is not gone."""

    __slots__ = (
        "queue",
        "priority",
        "durable",
        "index",
        "placed_below",
        "keeps_below",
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
        #: At earlier positions even a transient message comes back after a restart.
        self.keeps_below = 0
        self.gone = Ranges()
        #: Earlier positions may have been delivered before the broker last stopped.
        self.delivered_below = 0
        self.returns: dict[int, int] = {}
        self._summary: bytes | None = None

    def keeps(self, position: int, persistent: bool) -> bool:
        """Whether such a message must come back after a restart."""
        return self.durable and (persistent or position < self.keeps_below)

    def place(self, entries: list[Entry], commit: Commit, start: int) -> None:
        """Add the entries' messages to a commit of the segment at address `start`.

        One that must not survive a restart gets no placement, so only the index knows of it.
        """
        positions, addresses, lengths = [], [], []
        placed, offsets, placed_lengths, body_sizes = [], [], [], []
        for entry in entries:
            message = entry.message
            assert message is not None
            length = stored_length(message)
            offset = commit.place(message, length)
            positions.append(entry.position)
            addresses.append(start + offset)
            lengths.append(length)
            if entry.recorded:
                placed.append(entry.position)
                offsets.append(offset)
                placed_lengths.append(length)
                body_sizes.append(entry.size)
        self.index.extend(positions, addresses, lengths)
        self.placed_below = positions[-1] + 1
        if placed:
            commit.records.append(
                records.encode_placement(
                    self.queue, self.priority, placed, offsets, placed_lengths, body_sizes
                )
            )

    def settle(self, bounds: list[int]) -> None:
        """The positions within these starts and stops are gone. The index is left to the caller."""
        if self.durable:
            self.gone.add(bounds)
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
        """All progress, as records. It is cached, so idle queues cost a checkpoint nothing."""
        if self._summary is None:
            for _ in self.summarize():
                pass
        assert self._summary is not None
        return self._summary

    def summarize(self) -> Steps:
        if self._summary is not None:
            return
        encode = partial(records.encode_progress, self.queue, self.priority, self.delivered_below)
        bounds, returned = self.gone.bounds(), list(self.returns)
        parts = []
        for low in range(0, len(bounds) or 1, 2 * _SUMMARY_STEP):
            parts.append(encode(bounds[low : low + 2 * _SUMMARY_STEP], {}))
            yield None
        alive: dict[int, int] = {}
        for low in range(0, len(returned), _SUMMARY_STEP):
            positions = returned[low : low + _SUMMARY_STEP]
            if some := {at: self.returns[at] for at in positions if at not in self.gone}:
                parts.append(encode([], some))
                alive.update(some)
            yield None
        self.returns, self._summary = alive, b"".join(parts)
