"""A subqueue that records its changes and keeps only its front in memory.

Its ready entries are, in order:

    returned | fresh | `paged` entries that are on disk only | tail

New entries go to `fresh` while nothing lies behind it. At a seal, those that do not fit its
allowance move to `tail` and are written, and once they are on the disk the tail is let go. So a
transient message that is taken promptly is never written, and no message is out of reach while the
disk is slow or full.

When more has been requeued than a front may hold, the returned entries that the log has move to
`spill`. They are read back into `returned` as their turn comes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from heapq import heappush
from operator import attrgetter

from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.subqueue import Subqueue
from amqpg.broker.store.commit import Commit
from amqpg.broker.store.index import Slots
from amqpg.broker.store.journal import Journal
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.spill import Spill

#: About what the objects of one entry take, beyond the bytes of its message.
_ENTRY_OVERHEAD = 400
#: About what the log adds to them.
_STORED_OVERHEAD = 80
#: Each front may take SUBQUEUE_MEMORY until all together take TOTAL_MEMORY. An idle one stops at
#: half of that, since it may keep what it has for ever.
SUBQUEUE_MEMORY = 4 << 20
TOTAL_MEMORY = 32 << 20
#: A subqueue that is being consumed may always take this much.
BUSY_MEMORY = 32 << 10


def _cost(message: Message) -> int:
    return len(message.body) + len(message.header) + _ENTRY_OVERHEAD


class PagedSubqueue(Subqueue):
    __slots__ = (
        "journal",
        "log_state",
        "on_loaded",
        "tail",
        "paged",
        "load_from",
        "load",
        "spill",
        "requeued",
        "window",
        "resident",
        "reported",
        "cursor",
        "sealed_cursor",
        "touched",
        "unplaced",
        "settled",
        "settled_from",
        "settled_to",
        "returns",
        "progressed",
    )

    def __init__(
        self,
        journal: Journal,
        log_state: LogState,
        on_loaded: Callable[[], None],
        count: int,
        size: int,
    ) -> None:
        super().__init__()
        self.journal = journal
        self.log_state = log_state
        self.on_loaded = on_loaded
        self.next_position = log_state.placed_below
        self.count = count
        self.size = size

        self.tail: deque[Entry] = deque()
        self.paged = count
        #: The paged entries are the first that the index holds from this position on.
        self.load_from = 0
        #: What is being read, if anything.
        self.load: Slots | None = None
        #: None while it would be empty.
        self.spill: Spill | None = None
        #: About the memory that `returned` has gained since the last spill.
        self.requeued = 0
        #: How far to read ahead. It grows as the subqueue is consumed, so an idle one reads little.
        self.window = BUSY_MEMORY
        #: The memory that `fresh` takes, and how much of it the journal knows of.
        self.resident = 0
        self.reported = 0
        #: Every earlier position has been taken or is gone.
        self.cursor = 0
        self.sealed_cursor = 0

        # Changes since the last seal.
        self.touched = False
        self.unplaced: list[Entry] = []
        #: Starts and stops. The latest range is kept apart, since most acks only extend it.
        self.settled: list[int] = []
        self.settled_from = 0
        self.settled_to = 0
        self.returns: dict[int, int] = {}
        #: Some of that concerns a message that would come back after a restart.
        self.progressed = False

    # The model's side

    def append(self, message: Message) -> bool:
        entry = Entry(message, self, self.next_position)
        cost = _cost(message)
        self.next_position += 1
        self.count += 1
        self.size += len(message.body)
        if self.paged or self.tail:
            self.tail.append(entry)
        else:
            self.fresh.append(entry)
            self.resident += cost
        recorded = message.persistent and self.log_state.durable
        if recorded:
            self.unplaced.append(entry)
        if not self.touched:
            self._touch()
        self.journal.count(message, cost - _ENTRY_OVERHEAD + _STORED_OVERHEAD, recorded)
        return recorded

    def peek(self) -> Entry | None:
        if self.spill is not None and self._awaits_spill(self.spill):
            return None
        if self.returned:
            return self.returned[0][1]
        if self.fresh:
            return self.fresh[0]
        if self.paged:
            self._read(0)
            return None
        return self.tail[0] if self.tail else None

    def take(self) -> Entry | None:
        if self.spill is not None and self._awaits_spill(self.spill):
            return None
        if self.returned:
            self.requeued = max(0, self.requeued - _cost(self.returned[0][1].message))
            return Subqueue.take(self)
        if self.fresh:
            entry = self.fresh.popleft()
            self.resident -= _cost(entry.message)
        elif self.paged:
            self._read(0)
            return None
        elif self.tail:
            entry = self.tail.popleft()
        else:
            return None
        self.count -= 1
        self.size -= len(entry.message.body)
        if entry.position != self.cursor:  # those between did not survive the last restart
            self._settle(self.cursor, entry.position)
        self.cursor = entry.position + 1
        if self.paged and self.load is None and 2 * self.resident < self.window:
            self.window = min(2 * self.window, self._allowance(True))
            self._read(self.window - self.resident)
        return entry

    def put_back(self, entry: Entry) -> None:
        Subqueue.put_back(self, entry)
        self.requeued += _cost(entry.message)
        if self.requeued > SUBQUEUE_MEMORY:
            self._touch()
        if entry.returns and entry.message.persistent and self.log_state.durable:
            self.returns[entry.position] = entry.returns
            self._progress()

    def forget(self, entry: Entry) -> None:
        self._settle(entry.position, entry.position + 1)
        if not self.progressed and entry.message.persistent and self.log_state.durable:
            self._progress()

    def purge(self) -> None:
        spilled = self.spill.positions() if self.spill else []
        for position in sorted(spilled + [position for position, _ in self.returned]):
            self._settle(position, position + 1)
        self._settle(self.cursor, self.next_position)
        self.cursor = self.next_position
        if self.count and self.log_state.durable:
            self._progress()
        Subqueue.purge(self)
        self.tail.clear()
        self.paged = self.resident = self.requeued = 0
        self.load = self.spill = None

    def browse(self) -> list[Entry]:
        entries = Subqueue.browse(self)
        for position in self.spill.positions() if self.spill else []:
            entries += self._read_now(position, 1)
        entries.sort(key=attrgetter("position"))
        position, end = self.load_from, len(entries) + self.paged
        while len(entries) < end:
            entries += self._read_now(position, end - len(entries))
            position = entries[-1].position + 1
        return entries + list(self.tail)

    def on_disk_only(self) -> int:
        return self.paged + len(self.spill or ())

    def _settle(self, start: int, stop: int) -> None:
        if start != self.settled_to:
            self._close_range()
            self.settled_from = start
        self.settled_to = stop
        if not self.touched:
            self._touch()

    def _close_range(self) -> None:
        if self.settled_from < self.settled_to:
            self.settled.append(self.settled_from)
            self.settled.append(self.settled_to)
            self.settled_from = self.settled_to

    def _progress(self) -> None:
        self.progressed = self.journal.changed = True
        self._touch()

    def _touch(self) -> None:
        if not self.touched:
            self.touched = True
            self.journal.touch(self)

    # Paging in

    def _read(self, size: int) -> None:
        if self.load is None:
            count = min(self.paged, size // _ENTRY_OVERHEAD + 1)
            self._submit(self.log_state.index.starting_at(self.load_from, count, size))

    def _awaits_spill(self, spill: Spill) -> bool:
        if not spill.precedes(self.returned):
            return False
        if self.load is None:
            size = self._allowance(True) // 4
            self._submit(spill.front(size // _ENTRY_OVERHEAD + 1, size))
        return True

    def _submit(self, slots: Slots) -> None:
        self.load = slots
        journal = self.journal
        journal.loading.add(self)
        job = partial(journal.reader.load, slots, journal.segments.split(slots.addresses))
        journal.workers.reading.submit(job, partial(self._loaded, slots))

    def _read_now(self, position: int, count: int) -> list[Entry]:
        slots = self.log_state.index.starting_at(position, count, SUBQUEUE_MEMORY)
        parts = self.journal.segments.split(slots.addresses)
        return self._entries(slots, self.journal.reader.load(slots, parts))

    def _loaded(self, slots: Slots, messages: list[Message]) -> None:
        if slots is self.load:  # and no purge or spill has overtaken it
            self.load = None
            entries = self._entries(slots, messages)
            if self.spill is not None and slots.positions[0] < self.cursor:
                for entry in entries:
                    heappush(self.returned, (entry.position, entry))
                self.spill.drop_front(len(entries))
                self.spill = self.spill or None
            else:
                self.fresh.extend(entries)
                for message in messages:
                    self.resident += _cost(message)
                self.paged -= len(messages)
                self.load_from = slots.positions[-1] + 1
                self._report_memory()
        if self.load is None:
            self.journal.loading.discard(self)
        self.notify()

    def _entries(self, slots: Slots, messages: list[Message]) -> list[Entry]:
        entries = []
        for position, message in zip(slots.positions, messages, strict=True):
            entry = Entry(message, self, position)
            if position < self.log_state.delivered_below or position < self.cursor:
                entry.redelivered = True
                entry.returns = self.log_state.returns.get(position, 0)
            entries.append(entry)
        return entries

    def notify(self) -> None:
        if not self.journal.closing:
            self.on_loaded()

    # The journal's side

    def seal(self, commit: Commit) -> None:
        """Put the changes since the last seal into the commit, and page out what does not fit."""
        log_state, journal = self.log_state, self.journal
        if self.resident:
            self._shed(self._allowance(self.cursor != self.sealed_cursor))
        self.sealed_cursor = self.cursor
        self._report_memory()
        # The second bound keeps entries that cannot be spilled from being looked at too often.
        if self.requeued > max(SUBQUEUE_MEMORY, len(self.returned) * _ENTRY_OVERHEAD // 2):
            self._spill_returned()

        entries = self.unplaced
        # On a disk that is nearly full, the tail goes out only to make way for a persistent entry.
        if self.tail and (entries or not journal.disk_is_low):
            first = self.tail[0].position
            entries = [entry for entry in entries if entry.position < first] + list(self.tail)
            journal.paging.append(self)
        if entries:
            log_state.place(entries, commit, journal.segments)

        # While the log has none of its messages, the latest range can go on growing. That
        # makes a seal nearly free for each of many queues whose consumers keep up.
        if log_state.index.blocks or self.progressed:
            self._close_range()
        if self.settled:
            log_state.settle(self.settled, journal.segments)
        if self.progressed:
            commit.records.append(log_state.progress(self.settled, self.returns))
        self.drop_changes()

    def drop_changes(self) -> None:
        self.unplaced.clear()
        self.settled.clear()
        self.returns.clear()
        self.touched = self.progressed = False

    def release_tail(self) -> None:
        """The last commit is on the disk, and with it the tail as it was then."""
        tail = self.tail
        if tail and not self.paged:
            self.load_from = tail[0].position
        while tail and tail[0].position < self.log_state.placed_below:
            tail.popleft()
            self.paged += 1

    def note_stop(self) -> None:
        """Record how far deliveries went, which only a clean stop can vouch for."""
        if self.log_state.durable and self.cursor > self.log_state.delivered_below:
            self.log_state.delivered_below = self.cursor
            self._progress()

    def delete(self) -> None:
        self.purge()
        self.log_state.settle([0, self.next_position], self.journal.segments)
        self.unplaced = []
        self.progressed = False
        self.on_loaded = _ignore

    def _allowance(self, busy: bool) -> int:
        others = self.journal.resident - self.reported
        if busy:
            return SUBQUEUE_MEMORY if others < TOTAL_MEMORY else BUSY_MEMORY
        return SUBQUEUE_MEMORY if 2 * others < TOTAL_MEMORY else 0

    def _shed(self, allowance: int) -> None:
        fresh, placed_below = self.fresh, self.log_state.placed_below
        while self.resident > allowance and fresh[-1].position >= placed_below:
            self.resident -= _cost(fresh[-1].message)
            self.tail.appendleft(fresh.pop())

    def _spill_returned(self) -> None:
        """Call it before a seal places anything, when all that the index holds is on the disk."""
        spill = self.spill or Spill(self.log_state)
        self.returned = spill.absorb(self.returned)
        self.spill = spill or None
        self.requeued = 0
        self.load = None  # what is being read may no longer be the front

    def _report_memory(self) -> None:
        self.journal.resident += self.resident - self.reported
        self.reported = self.resident


def _ignore() -> None:
    """Stands in for the callback of a queue that was deleted."""
