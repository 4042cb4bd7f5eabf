"""A subqueue that keeps only its front in memory, and only as much of it as the budget allows.

Its ready entries are, in order:

    returned | fresh | `paged` entries that are on disk only | tail

A new entry goes to `fresh` if nothing lies behind that and there is room, and otherwise to `tail`.
The tail is written with the next commit, and let go once it is on the disk. So a transient message
that is taken promptly is never written, and no message is out of reach while the disk is slow or
full.

Once the log holds an entry's message, the entry may lose it at any time, even while it is taken.
It is read again when it is wanted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from amqpg.broker.model.budget import ENTRY_COST
from amqpg.broker.model.fifo import Fifo
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.storage import Backlog
from amqpg.broker.model.subqueue import Subqueue, pop_lowest, push
from amqpg.broker.store.copies import OnCopies, copies_now, read_copies
from amqpg.broker.store.index import Slots
from amqpg.broker.store.journal import Journal
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.outline import Outline
from amqpg.broker.store.recording import Recorder

#: What one front may take while the budget has room.
SUBQUEUE_MEMORY = 4 << 20
#: A front that is being consumed may always read this much.
BUSY_MEMORY = 32 << 10

_MESSAGE_COST = 200
_MOST_ENTRIES = 256
#: More requeued entries than this would take too long to free in one step.
_MOST_REWOUND = 20_000
_RECALL_BYTES = 1 << 20
_ANY_SIZE = 1 << 62

_OnRecalled = Callable[[list[Entry]], None]


def _cost(message: Message) -> int:
    return len(message.body) + len(message.header) + _MESSAGE_COST + ENTRY_COST


class PagedSubqueue(Subqueue):
    __slots__ = (
        "backlog",
        "budget",
        "cache",
        "cursor",
        "delivered_below",
        "evicted",
        "load_from",
        "log_state",
        "most_resident",
        "on_loaded",
        "outline",
        "paged",
        "reading",
        "recorder",
        "refilled",
        "refilled_cost",
        "resident",
        "sealed_cursor",
        "tail",
        "window",
    )

    def __init__(
        self, journal: Journal, log_state: LogState, backlog: Backlog, on_loaded: Callable[[], None]
    ) -> None:
        super().__init__()
        self.budget = journal.budget
        self.cache = journal.cache
        self.log_state = log_state
        self.recorder = Recorder(journal, log_state, self)
        self.backlog = backlog
        self.on_loaded = on_loaded
        self.next_position = log_state.placed_below
        #: Every earlier position has been taken or is gone.
        self.cursor = 0
        self.sealed_cursor = 0
        #: Paged entries at earlier positions may have been delivered.
        self.delivered_below = log_state.delivered_below

        self.tail = Fifo()
        self.paged = 0
        #: The paged entries are the first that the index holds from this position on.
        self.load_from = 0
        self.outline: Outline | None = None
        #: How many other entries, ready or not, are on disk only.
        self.evicted = 0

        #: What is being read for the front, if anything.
        self.reading: Slots | None = None
        #: How far to read ahead. It grows as the subqueue is consumed, so an idle one reads little.
        self.window = BUSY_MEMORY
        #: The returned entries that were last read back.
        self.refilled: list[Entry] = []
        self.refilled_cost = 0
        #: What `fresh` and `refilled` draw on the budget's `ready`.
        self.resident = 0
        self.most_resident = SUBQUEUE_MEMORY

    # The model's side

    def append(self, message: Message) -> bool:
        entry = Entry(message, self, self.next_position)
        entry.cost = cost = _cost(message)
        entry.recorded = self.log_state.keeps(self.next_position, message.persistent)
        self.next_position += 1
        self.count += 1
        self.size += entry.size
        budget = self.budget
        # An idle queue may keep what it is given for ever, so this stops at half of the cache.
        if (
            self.paged
            or self.tail.count
            or self.resident + cost > self.most_resident
            or 2 * (budget.ready + cost) > budget.cache_limit
            or budget.taken > budget.spill_limit
        ):
            self.tail.append(entry)
        else:
            self.fresh.append(entry)
            self.resident += cost
            budget.ready += cost
            if not entry.recorded:
                return False
        self.recorder.add(entry, message)
        return entry.recorded

    def front(self) -> Entry | None:
        if self.returned:
            return self.returned[0]
        if not self.fresh.count:
            if not self.paged:
                return self.tail.first() if self.tail.count else None
            if not self._sketch():
                return None
        return self.fresh.first()

    def take(self, to_deliver: bool) -> Entry:
        self.count -= 1
        self.taken += 1
        if self.returned:
            entry = pop_lowest(self.returned)
            self.size -= entry.size
            if not self.returned:
                self._set_refilled([], 0)
            return entry
        if self.fresh.count:
            entry = self.fresh.pop_first()
            self.resident -= entry.cost
            self.budget.ready -= entry.cost
        else:
            entry = self.tail.pop_first()
        self.size -= entry.size
        entry.taken = True
        self.budget.taken += entry.cost
        if entry.position != self.cursor:  # those between did not survive the last restart
            self.recorder.settle(self.cursor, entry.position)
        self.cursor = entry.position + 1
        running_low = self.paged > 0 and self.reading is None and 2 * self.resident < self.window
        if running_low and to_deliver and self.cache.is_open():
            self._read_paged(self._widen() - self.resident)
        return entry

    def put_back(self, entry: Entry) -> None:
        Subqueue.put_back(self, entry)
        if entry.returns and entry.recorded:
            self.recorder.note_returns(entry)
        if entry.stored and self.budget.taken > self.budget.cache_limit:
            self.evict(entry)
            if not self.taken:
                self.recorder.on_idle = self._page_out_returned
                self.recorder.touch()

    def ack(self, entry: Entry) -> None:
        if entry.recorded and not entry.stored:
            self.recorder.note_early_ack(entry)
        self.forget(entry)

    def forget(self, entry: Entry) -> None:
        self.taken -= 1
        entry.taken = False
        self.budget.taken -= entry.cost
        if entry.message is None:
            self.evicted -= 1
        self.recorder.forget(entry)

    def purge(self) -> Iterator[Entry]:
        self.recorder.purge(self.cursor, self.next_position)
        self.cursor = self.next_position
        self.evicted -= sum([entry.message is None for entry in self.fresh.listed()])
        self.fresh, self.tail = Fifo(), Fifo()
        self._set_refilled([], 0)
        self._charge(-self.resident)
        self.paged = 0
        self.reading = self.outline = None
        self.cache.remove(self)
        return Subqueue.purge(self)

    def browse(self) -> list[Entry]:
        self.recorder.journal.sequencer.finish()  # a compaction may be changing addresses
        index, entries = self.log_state.index, Subqueue.browse(self)
        for at, entry in enumerate(entries):
            if entry.message is None:
                [(position, message)] = copies_now(self.cache, index, entry.position, 1)
                entries[at] = Entry(message, self, position)
                entries[at].redelivered = entry.redelivered
        for position, message in copies_now(self.cache, index, self.load_from, self.paged):
            entries.append(self._stored_entry(message, position))
        return entries + self.tail.listed()

    def upcoming(self, position: int, count: int) -> list[Entry]:
        if found := Subqueue.upcoming(self, position, count):
            return found
        index, start = self.log_state.index, max(position, self.load_from)
        if self.paged and index.reaches(start):
            stop = self.tail.first().position if self.tail.count else self.next_position
            positions = index.starting_at(start, count, _ANY_SIZE).positions
            found = [self._stored_entry(None, each) for each in positions if each < stop]
        return found or self.tail.starting_at(position, count)

    def read_copies(self, positions: list[int], done: OnCopies) -> None:
        read_copies(self.cache, self.log_state.index, self, positions, done)

    def on_disk_only(self) -> int:
        return self.paged + self.evicted

    # Paging out

    def evict(self, entry: Entry) -> None:
        if entry.message is not None:
            entry.message = None
            self.evicted += 1
            self._set_cost(entry, ENTRY_COST)

    def shelve(self, entry: Entry) -> None:
        self.evict(entry)
        self._set_cost(entry, 0)
        entry.taken = False

    def shelve_all(self) -> None:
        """Take and shelve all that recovery found."""
        self.taken = self.evicted = self.count
        self.count = self.size = self.paged = 0
        self.cursor, self.outline = self.next_position, None

    def shrink(self) -> bool:
        """The first entry stays, if without its message, so that its deadline is still known."""
        fresh, wanted = self.fresh, Subqueue.front(self) if self.awaited else None
        while fresh.count > 1 and fresh.last().stored:
            self._page_out(fresh.pop_last())
        for entry in [*fresh.listed(), *[entry for entry in self.refilled if entry.taken]]:
            if entry.stored and entry is not wanted:
                self.evict(entry)
        self._set_refilled([], 0)
        self.window = BUSY_MEMORY
        return wanted is not None

    def _page_out(self, entry: Entry) -> None:
        """It comes just before the paged ones."""
        self._set_cost(entry, 0)
        self.evicted -= entry.message is None
        self.paged += 1
        self.load_from = entry.position
        self.reading = None

    def _page_out_returned(self) -> None:
        """With nothing taken or unsealed, the index holds just the ready entries, so rewind."""
        if self.taken or self.awaited or not 0 < len(self.returned) <= _MOST_REWOUND:
            return
        entries = self.fresh.listed() + self.returned
        # Nothing would remember the count of one that is not recorded, or that one was only lent.
        if all(entry.redelivered for entry in self.returned) and all(
            entry.stored and (entry.recorded or not entry.returns) for entry in entries
        ):
            self.delivered_below = max(self.delivered_below, self.cursor)
            for entry in entries:
                self._page_out(entry)
            self.cursor = self.load_from = self.returned[0].position
            self.fresh, self.returned = Fifo(), []
            self._set_refilled([], 0)

    def keep_tail(self) -> None:
        """Before a seal: a consumer that lags a little may have more of the cache than is idle."""
        tail, budget = self.tail, self.budget
        busy, self.sealed_cursor = self.cursor != self.sealed_cursor, self.cursor
        if busy and not self.paged and budget.taken <= budget.spill_limit:
            while tail.count and self._has_room(tail.first().cost):
                self._charge(tail.first().cost)
                self.fresh.append(tail.pop_first())

    def needs_writing(self, entry: Entry) -> bool:
        """Whether memory calls for a copy in the log of an entry that a restart would drop."""
        if entry.taken:
            return self.budget.taken > self.budget.spill_limit
        return self.tail.count > 0 and entry.position >= self.tail.first().position

    def on_written(self, entries: list[Entry]) -> None:
        tail, budget, limited = self.tail, self.budget, self.backlog.limited
        if self.outline is not None and not self.outline.drop_below(self.cursor):
            self.outline = None
        for entry in entries:
            entry.stored = True
            if entry.position < self.cursor:
                if entry.taken and budget.taken > budget.cache_limit:
                    self.evict(entry)
            elif limited or entry.ttl >= 0 or self.outline is not None:
                if self.outline is None:
                    self.outline = Outline()
                self.outline.add(entry.position, entry.size, entry.arrived, entry.ttl)
        while tail.count and tail.first().stored:
            entry = tail.pop_first()
            if self.paged:
                self.paged += 1
            elif self.fresh.count:
                self.paged, self.load_from = 1, entry.position
            else:
                self.fresh.append(entry)
                self._charge(entry.cost)
                self.evict(entry)
        if self.fresh.count:
            self.cache.note_filled(self)

    # Paging in

    def load(self) -> None:
        self.awaited = True
        if self.reading is not None or not self.cache.admits(self):
            return
        size = self._widen()
        if self.returned:
            count = min(len(self.returned), _MOST_ENTRIES)
            first = [pop_lowest(self.returned) for _ in range(count)]
            for entry in first:
                push(self.returned, entry)
            self._read_again(first, size)
        elif self.fresh.count:
            self._read_again(self.fresh.listed(_MOST_ENTRIES), size)
        else:
            self._read_paged(size)

    def _read_again(self, entries: Iterable[Entry], size: int) -> None:
        wanted = [entry for entry in entries if entry.message is None]
        self.reading = self.log_state.index.look_up([entry.position for entry in wanted], size)
        self.cache.read(self.reading, partial(self._on_read, self.reading, wanted))

    def _read_paged(self, size: int) -> None:
        count = min(self.paged, max(0, size) // (ENTRY_COST + _MESSAGE_COST) + 1)
        self.reading = self.log_state.index.starting_at(self.load_from, count, size)
        self.cache.read(self.reading, partial(self._on_read, self.reading, None))

    def _on_read(self, slots: Slots, wanted: list[Entry] | None, messages: list[Message]) -> None:
        if slots is self.reading:  # and no purge or shrinking has overtaken it
            self.reading = None
            if wanted is not None:
                self._refill(wanted, dict(zip(slots.positions, messages, strict=True)))
            else:
                self._extend(slots, messages)
            self.cache.note_filled(self)
        self.notify()

    def _extend(self, slots: Slots, messages: list[Message]) -> None:
        if slots.positions[0] < self.load_from:  # some were sketched meanwhile
            self._refill(self.fresh.listed(), dict(zip(slots.positions, messages, strict=True)))
        for position, message in zip(slots.positions, messages, strict=True):
            if position >= self.load_from:
                self._page_in(self._stored_entry(message, position))
        if self.outline is not None and not self.outline.drop_below(self.cursor):
            self.outline = None

    def _refill(self, entries: list[Entry], messages: dict[int, Message]) -> None:
        refilled, cost = [], 0
        for entry in entries:
            message = messages.get(entry.position)
            is_alive = entry.taken or entry.position >= self.cursor
            if message is not None and entry.message is None and is_alive:
                entry.message = message
                entry.recorded = self.log_state.keeps(entry.position, message.persistent)
                self.evicted -= 1
                self._set_cost(entry, _cost(message))
                if entry.taken:
                    refilled.append(entry)
                    cost += entry.cost
        if refilled and self.returned:
            self._set_refilled(refilled, cost)

    def _sketch(self) -> bool:
        """Make entries, without messages, for the first paged ones. False if that takes a read."""
        if self.outline is None:
            return False
        count = min(self.paged, self.window // ENTRY_COST + 1, _MOST_ENTRIES)
        positions = self.log_state.index.starting_at(self.load_from, count, _ANY_SIZE).positions
        rows = self.outline.starting_at(positions[0], count)
        for position, row in zip(positions, rows, strict=False):
            if row[0] != position:
                break
            entry = self._stored_entry(None, position)
            _, entry.size, entry.arrived, entry.ttl = row
            self.evicted += 1
            self._page_in(entry)
        if self.fresh.count:
            self.cache.trim(self.budget.cache_limit)
            self.cache.note_filled(self)
        return self.fresh.count > 0

    def _page_in(self, entry: Entry) -> None:
        self.fresh.append(entry)
        self._charge(entry.cost)
        self.paged -= 1
        self.load_from = entry.position + 1

    def recall(self, start: int, stop: int, done: _OnRecalled) -> None:
        # No closures: compiled, one that calls another is a cycle with their shared scope.
        self.cache.when_steady(partial(self._read_shelved, start, stop, done))

    def _read_shelved(self, start: int, stop: int, done: _OnRecalled) -> None:
        slots = self.log_state.index.within(start, stop, _MOST_ENTRIES, _RECALL_BYTES)
        self.cache.read(slots, partial(self._on_recalled, start, slots, done))

    def _on_recalled(
        self, start: int, slots: Slots, done: _OnRecalled, messages: list[Message]
    ) -> None:
        entries = []
        for position, message in zip(slots.positions, messages, strict=True):
            if position != start:  # those between did not survive the last restart
                self.recorder.settle(start, position)
            start = position + 1
            entry = self._stored_entry(message, position)
            entry.taken = True
            self.budget.taken += entry.cost
            entries.append(entry)
        self.evicted -= len(entries)
        if not self.recorder.journal.closing:
            done(entries)

    def _stored_entry(self, message: Message | None, position: int) -> Entry:
        entry, log_state = Entry(message, self, position), self.log_state
        entry.listed = entry.stored = True
        entry.cost = ENTRY_COST if message is None else _cost(message)
        # If it turns out to be transient, recording that it is gone does no harm.
        entry.recorded = log_state.keeps(position, message is None or message.persistent)
        if position < self.delivered_below:
            entry.redelivered = True
            entry.returns = log_state.returns.get(position, 0)
        return entry

    def notify(self) -> None:
        if not self.recorder.journal.closing:
            self.on_loaded()

    # The budget

    def _has_room(self, cost: int) -> bool:
        budget = self.budget
        fits = self.resident + cost <= self.most_resident
        return fits and 4 * (budget.ready + cost) <= 3 * budget.cache_limit

    def _widen(self) -> int:
        room = 3 * self.budget.cache_limit // 4 - self.budget.ready + self.resident
        self.window = max(BUSY_MEMORY, min(2 * self.window, SUBQUEUE_MEMORY, room))
        return self.window

    def _charge(self, cost: int) -> None:
        self.resident += cost
        self.budget.ready += cost

    def _set_cost(self, entry: Entry, cost: int) -> None:
        """The entry is taken, or else in `fresh`."""
        if entry.taken:
            self.budget.taken += cost - entry.cost
        else:
            self._charge(cost - entry.cost)
        entry.cost = cost

    def _set_refilled(self, entries: list[Entry], cost: int) -> None:
        self._charge(cost - self.refilled_cost)
        self.refilled, self.refilled_cost = entries, cost
