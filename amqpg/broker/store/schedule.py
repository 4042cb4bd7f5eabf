"""Delayed messages on disk. Once one is written, only its time and its place stay in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, islice, takewhile

from amqpg.broker.model.budget import ENTRY_COST
from amqpg.broker.model.delays import Schedule
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.timers import Timers
from amqpg.broker.store.copies import OnCopies, copies_now, read_copies
from amqpg.broker.store.index import Slots
from amqpg.broker.store.journal import Journal
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.recording import Recorder

_READ_COUNT = 256
_READ_BYTES = 1 << 20
_ANY_SIZE = 1 << 62


class PagedSchedule(Schedule):
    """Its entries never count as `stored`, so a due one keeps its message until it has left."""

    def __init__(
        self, journal: Journal, log_state: LogState, timers: Timers, on_due: Callable[[], None]
    ) -> None:
        super().__init__(timers, on_due)
        self.log_state = log_state
        self.recorder = Recorder(journal, log_state, self)
        self.next_position = log_state.placed_below
        self._budget = journal.budget
        self._cache = journal.cache
        #: The positions being read, in the order in which they are due.
        self._reading: list[int] | None = None
        #: What the entries that were read draw on the budget, and whether that holds up a read.
        self._cost = 0
        self._held_up = False

    def append(self, message: Message) -> bool:
        entry = self.file(message)
        assert entry.message is not None
        entry.recorded = self.log_state.durable
        self.recorder.add(entry, entry.message)
        return entry.recorded

    def front(self) -> Entry | None:
        return super().front() if self._reading is None else None

    def forget(self, entry: Entry) -> None:
        self.taken -= 1
        self._charge(-entry.cost)
        self.recorder.forget(entry)
        if self._held_up and self._has_room():
            self._held_up = False
            self.timer.set_by(self.clock())

    def purge(self) -> Iterator[Entry]:
        self.recorder.purge(0, self.next_position)
        self._reading = None
        return super().purge()

    def look_at(self, position: int) -> Entry:
        if position in self.in_memory:
            return self.in_memory[position]
        self.recorder.journal.sequencer.finish()  # a compaction may be changing addresses
        [(_, message)] = copies_now(self._cache, self.log_state.index, position, 1)
        return Entry(message, self, position)

    def browse(self) -> list[Entry]:
        return [*map(self.look_at, self._reading or ()), *super().browse()]

    def read_copies(self, positions: list[int], done: OnCopies) -> None:
        read_copies(self._cache, self.log_state.index, self, positions, done)

    def entry_for(self, position: int, message: Message) -> Entry:
        entry = Entry(message, self, position)
        entry.ttl, entry.listed, entry.recorded = 0, True, self.log_state.durable
        return entry

    def on_disk_only(self) -> int:
        return self.count - len(self.in_memory) - self.fresh.count

    # Reading what is due

    def load(self) -> None:
        first, now = self.timetable.first(), self.clock()
        if self._reading is not None or first is None or first[0] > now:
            return
        self._held_up = not self._has_room()
        if self._held_up or not self._cache.admits(self):
            return
        rows = takewhile(lambda row: row[0] <= now and row[1] not in self.in_memory, self.timetable)
        positions = [position for _, position in islice(rows, _READ_COUNT)]
        if positions:  # or it fell due just now, and the timer is set
            self._read(positions)

    def _read(self, positions: list[int]) -> None:
        index = self.log_state.index
        slots = index.look_up(sorted(positions), _ANY_SIZE)
        if sum(slots.lengths) > _READ_BYTES:
            lengths = dict(zip(slots.positions, slots.lengths, strict=True))
            totals = accumulate(lengths[position] for position in positions)
            positions = positions[: max(1, sum(total <= _READ_BYTES for total in totals))]
            slots = index.look_up(sorted(positions), _ANY_SIZE)
        for _ in positions:
            self.timetable.drop_first()
        self._reading = positions
        self._cache.read(slots, partial(self._on_read, positions, slots))

    def _on_read(self, positions: list[int], slots: Slots, messages: list[Message]) -> None:
        if positions is not self._reading:  # a purge has overtaken it
            return
        self._reading = None
        found = dict(zip(slots.positions, messages, strict=True))
        for position in positions:
            entry = self.entry_for(position, found[position])
            entry.cost = entry.size + len(found[position].header) + ENTRY_COST
            self._charge(entry.cost)
            self.fresh.append(entry)
        self.notify()

    def _has_room(self) -> bool:
        budget = self._budget
        return not self._cost or (self._cost < _READ_BYTES and budget.taken < budget.cache_limit)

    def _charge(self, cost: int) -> None:
        self._cost += cost
        self._budget.taken += cost

    # What the cache and the recorder ask of a subqueue

    def notify(self) -> None:
        if not self.recorder.journal.closing:
            self.on_loaded()

    def shrink(self) -> bool:
        return False

    def keep_tail(self) -> None:
        """It keeps nothing that the log can hold."""

    def needs_writing(self, entry: Entry) -> bool:
        return entry.position in self.in_memory

    def on_written(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.in_memory.pop(entry.position, None)
