"""Group commit.

- Changes gather in memory. A seal, which begins as a hub callback and so only between two turns of
  the model, cuts them off from later ones. It then makes them one commit, in slices.
- One commit is written at a time, and the next is sealed only once it is synced. So only the last
  commit of the log can be torn, and whatever arrives meanwhile shares one sync.
- A message that is acked before its seal is never written. While consumers are faster than the
  disk, a seal gives them a little time.
- All state lives on the hub. The threads are handed jobs whose inputs no longer change.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from amqpg.broker.model.budget import ENTRY_COST, Budget
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.storage import Store
from amqpg.broker.store import records
from amqpg.broker.store.cache import Cache
from amqpg.broker.store.commit import Commit
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.errors import StoreError
from amqpg.broker.store.grace import Grace
from amqpg.broker.store.messages import stored_length
from amqpg.broker.store.reader import Reader
from amqpg.broker.store.reclaimer import Reclaimer
from amqpg.broker.store.recovery import Recovery
from amqpg.broker.store.steps import Sequencer, Steps
from amqpg.broker.store.unsynced import Unsynced
from amqpg.broker.store.worker import Workers
from amqpg.net.hub import IOHub, Signal
from amqpg.net.timer import LoopTimer

if TYPE_CHECKING:
    from amqpg.broker.store.recording import Recorder

log = logging.getLogger("amqpg.broker.store")

#: Acks wait this long for a publish to share a sync with. Alone, they would delay its confirm.
_LINGER_SECONDS = 0.05
#: After this many bytes of transient messages, their subqueues must decide whether to page.
_PAGING_BYTES = 1 << 20
_PLACEMENT_BYTES = 24
MEASURE_SECONDS = 1.0
#: A smaller correction of the time of day is not worth a record.
_CLOCK_MILLISECONDS = 500


class Journal:
    def __init__(
        self,
        store: Store,
        io: IOHub,
        directory: Directory,
        recovery: Recovery,
        budget: Budget,
        on_flush: Callable[[int, float], None],
    ) -> None:
        self.segments = recovery.segments
        self.space = recovery.space
        self.budget = budget
        #: A change since the last seal has to reach the disk.
        self.changed = False
        #: All that changes now must go into one commit.
        self.held = False
        self.closing = False
        self.commits = 0

        self._store = store
        self._io = io
        self._loop: Any = io.hub.loop
        self._path = directory.path
        self._catalog = recovery.catalog
        self._on_flush = on_flush
        store.clock_lead = self._catalog.clock_lead
        self._clock_origin = store.clock_lead - _monotonic_lead()

        # What the next seal will take.
        self._touched: list[Recorder] = []
        self._definitions: list[tuple[int, bytes | None]] = []
        self._waiters: list[Callable[[bool], None]] = []
        self._last_message: Message | None = None
        self._last_acked: Message | None = None
        self._has_transient = False
        self._appended = 0
        self._entries = 0
        self._room = 0
        self._due = False
        self._hold_delays_seal = False

        self._unsynced = Unsynced()
        self._review_due = False
        self._grace = Grace(self._end_grace)
        #: How many entries must be safe by its end.
        self._awaited = 0

        #: The commit that is being sealed or written, its bytes, and the memory that it pins.
        self._writing: Commit | None = None
        self._writing_size = 0
        self._writing_cost = 0
        self._stall: str | None = None
        #: The refusal that was logged last. Near a limit, the real one comes and goes too often.
        self._logged: str | None = None
        self._linger = LoopTimer(self._soon, ref=False)
        self._recheck = LoopTimer(self._measure, ref=False)

        self._writer = recovery.writer
        self.sequencer = Sequencer(self._fail)
        self.workers = Workers(io, self._fail, self._stalled)
        self.cache = Cache(budget, self.segments, Reader(directory), self.workers.reading)
        self.reclaimer = Reclaimer(
            directory, recovery, self.workers, self.sequencer, self.cache, self._soon
        )
        for job in recovery.unfinished:
            self.workers.writing.submit(job)
        if recovery.shortage is not None:
            self._stalled(recovery.shortage)
        self._assess()
        self._keep_reserve()
        self._soon()

    # Gathering

    def define(self, identity: int, record: bytes | None) -> None:
        """Record a definition, or with None its deletion."""
        self._definitions.append((identity, record))
        self.changed = True
        self._soon()

    def touch(self, recorder: Recorder) -> None:
        """Have the next seal ask for its changes."""
        if not self._touched and not self._linger.is_pending and not self.closing:
            self._linger.start(_LINGER_SECONDS)
        self._touched.append(recorder)

    def count(self, entry: Entry, message: Message) -> None:
        """A subqueue has taken a message that may be written."""
        size = _PLACEMENT_BYTES
        if message is not self._last_message:  # fan-out writes it once
            self._last_message = message
            size += stored_length(message)
        self._appended += size
        self._entries += 1
        if entry.recorded:
            self._unsynced.add(entry)
            self._room -= size
            if self._room < 0 and self._store.refusal is None:
                self._refuse(self._lack_of_room())
                self._soon()
            self.changed = True
            if self._writing is None:
                self.review_soon()
        else:
            self._has_transient = True
        if self._appended + self._entries * ENTRY_COST > _PAGING_BYTES:
            if self._has_transient:
                self._soon()
            if self._is_behind():
                self._update_congestion()

    def _discount(self, entry: Entry) -> None:
        """It was acked before its seal, and so were all before it."""
        message, entry.message = entry.message, None
        assert message is not None
        if self._has_transient:  # which may share the message
            return
        size = _PLACEMENT_BYTES
        if message is not self._last_acked:
            self._last_acked = message
            size += stored_length(message)
        self._appended -= size
        self._entries -= 1
        self._room += size

    def check_clock(self) -> None:
        """Stored times are on a clock that is never set. Record how far the time of day is off."""
        lead = self._clock_origin + _monotonic_lead()
        if abs(lead - self._store.clock_lead) > _CLOCK_MILLISECONDS:
            self._store.clock_lead = lead
            self.changed = True
            self._soon()

    def hold(self) -> bool:
        if self.held or self._hold_delays_seal or self._store.congested:
            return False
        self.held = True
        return True

    def release(self) -> None:
        self.held = False
        if self._hold_delays_seal:
            self._loop.run_callback(self._begin_seal)

    def has_room_for(self, size: int) -> bool:
        if self._store.congested or not size or self._store.failure:
            return not self._store.congested
        if self.space.refresh():
            self._assess()
        # What is not yet written counts twice, so that a nearly full disk is approached slowly.
        size += 2 * (self._appended + self._writing_size)
        return not self._stall and self.space.fits(size, with_reserve=True)

    def has_unsynced(self) -> bool:
        return self.changed or self._writing is not None or self._store.failure is not None

    def when_synced(self, callback: Callable[[bool], None]) -> None:
        if self._stall or self._store.failure:
            self._loop.run_callback(callback, False)
        elif self._writing is None or self.changed or self._waiters:
            self._waiters.append(callback)
            self._soon()
        else:
            self._writing.waiters.append(callback)

    def when_safe(self, callback: Callable[[bool], None]) -> None:
        if self._stall or self._store.failure:
            self._loop.run_callback(callback, False)
        else:
            self._unsynced.wait(callback)
            self.review_soon()

    def when_relieved(self, callback: Callable[[bool], None]) -> None:
        if (
            self._grace.granted and not self._has_transient
        ):  # acks free the memory as a commit would
            self.when_safe(callback)
        else:
            self.when_synced(callback)

    # Choosing the moment

    def review_soon(self) -> None:
        if not self._review_due:
            self._review_due = True
            self._loop.run_callback(self._review)

    def _review(self) -> None:
        """Confirm what acks have made safe, and see to a commit for the rest."""
        self._review_due = False
        if self.closing:
            return
        self._confirm()
        unsealed = self._unsynced.unsealed
        if not unsealed.count or self._due or self._writing is not None:
            return
        if not self._grace.granted or not unsealed.first().taken:
            self._due = True
            self._begin_seal()
        elif self._grace.begin():
            self._awaited = self._unsynced.added

    def _confirm(self) -> None:
        while (entry := self._unsynced.pop_acked()) is not None:
            self._discount(entry)
        if self._store.congested:
            self._update_congestion()
        self._unsynced.confirm()

    def _end_grace(self) -> None:
        self._confirm()
        if not self._unsynced.are_safe(self._awaited):
            self._grace.extend(self._appended)
        self.review_soon()

    # Committing

    def _soon(self) -> None:
        if not self._due:
            self._due = True
            if self._writing is None:
                self._loop.run_callback(self._begin_seal)

    def _begin_seal(self) -> None:
        if not self.closing:
            self.sequencer.add(self._seal())

    def _seal(self) -> Steps:
        if self.closing or self._writing is not None or not self._due:
            return
        self._hold_delays_seal = self.held
        if self.held:
            return
        commit = Commit(self.segments.head.size)
        yield from self._gather(commit)
        if self._store.failure:
            return
        if commit.messages or commit.records:
            self._write(commit)
        else:
            self._unsynced.drop_sealed()
            self._end_commit(commit)
        self._assess()
        if not self.closing:
            yield from self.reclaimer.consider(self._room < 0)

    def _gather(self, commit: Commit) -> Steps:
        self.check_clock()
        touched = [recorder for recorder in self._touched if recorder.cut()]
        definitions, commit.waiters = self._definitions, self._waiters
        self._touched, self._definitions, self._waiters = [], [], []
        size, cost = self._appended, self._entries * ENTRY_COST
        self._appended = self._entries = 0
        self._due = self.changed = False
        self._last_message = self._last_acked = None
        self._has_transient = False
        self._unsynced.cut()
        self._grace.note_seal()
        if self._store.failure:
            for recorder in touched:
                recorder.drop_changes()
                yield None
            return
        self._writing, self._writing_size, self._writing_cost = commit, size, cost

        if self._catalog.clock_lead != self._store.clock_lead:
            self._catalog.clock_lead = self._store.clock_lead
            commit.records.append(records.encode_clock(self._store.clock_lead))
        for identity, record in definitions:
            commit.records.append(self._catalog.apply(identity, record))
            yield None
        for recorder in touched:
            while recorder.place(commit):
                yield None
            yield None
        self.segments.retain(commit.messages_size, commit.references, commit.shares)
        for recorder in touched:
            while recorder.apply_progress(commit):
                yield None
            recorder.end_seal()
            yield None

    def _write(self, commit: Commit) -> None:
        self._writing_size = commit.size()
        self.segments.grow(self._writing_size)
        self.workers.writing.submit(partial(self._writer.append, commit), self._written)

    def _written(self, seconds: float) -> None:
        commit, size = self._writing, self._writing_size
        if commit is None:  # a read failed meanwhile, and the waiters have had their answer
            return
        self._stall = None
        self.commits += 1
        self._confirm()
        self._grace.note_commit(size, self._unsynced.acks_lead())
        self._unsynced.drop_sealed()
        if commit.placed:
            self.sequencer.add(commit.let_go())
        self._end_commit(commit)
        self._keep_reserve()
        self._on_flush(size, seconds)

    def _end_commit(self, commit: Commit) -> None:
        self._writing, self._writing_size, self._writing_cost = None, 0, 0
        if self._due:
            self._loop.run_callback(self._begin_seal)
        elif self._unsynced.unsealed.count:
            self.review_soon()
        self._assess()
        self._confirm()
        self._answer(commit.waiters, True)

    def _answer(self, waiters: list[Callable[[bool], None]], synced: bool) -> None:
        for waiter in waiters:
            waiter(synced)

    # Trouble

    def _assess(self) -> None:
        """Work out afresh whether publishes are refused or held back."""
        space = self.space
        spare = space.free - self._writing_size - 2 * space.segment_size
        space.is_low = spare < self._appended
        spare = min(spare, space.max_bytes - self.segments.size)
        self._room = spare - (self._appended if self.changed else 0)
        if self._room < 0 or self._stall or self._store.refusal:
            lack = self._lack_of_room() if self._room < 0 else None
            self._refuse(self._store.failure or self._stall or lack)
        if (
            (self._store.refusal or self._logged)
            and not self._recheck.is_pending
            and not self.closing
        ):
            self._recheck.start(MEASURE_SECONDS)
        self._update_congestion()

    def _keep_reserve(self) -> None:
        if self.space.lacks_reserve(self.segments.size) and not self.closing:
            self.workers.writing.submit(partial(self.space.keep_reserve, self.segments.size))

    def _measure(self) -> None:
        self.workers.writing.submit(self.space.measure, self._measured)

    def _measured(self, _: None) -> None:
        if self._writing is None:
            self._stall = None
        self._assess()
        if self._logged and not self._store.refusal:
            self._logged = None
            self._io.spawn(log.info, "%s: accepting persistent messages again", self._path)
        self._soon()

    def _lack_of_room(self) -> str:
        if self.segments.size + self._appended > self.space.max_bytes:
            return f"the store has reached max_store_bytes ({self.space.max_bytes})"
        return "the disk is nearly full"

    def _refuse(self, reason: str | None) -> None:
        if reason and reason != self._logged and not self._store.failure:
            self._logged = reason
            # In a greenlet, since a log handler may block and this may be the hub.
            self._io.spawn(log.warning, "%s: refusing persistent messages: %s", self._path, reason)
        self._store.refusal = reason

    def _is_behind(self) -> bool:
        if self._appended + self._writing_size > self.budget.unwritten_limit:
            return True
        return self._entries * ENTRY_COST + self._writing_cost > self.budget.unwritten_entries_limit

    def _update_congestion(self) -> None:
        self._store.congested = self._is_behind() and not self._stall and not self._store.failure

    def _stalled(self, error: OSError) -> None:
        """The writer will try again, but nobody is kept waiting for that."""
        self._stall = f"the store cannot write: {error.strerror}"
        self._assess()
        self._disappoint_waiters()

    def _fail(self, error: BaseException) -> None:
        if self._store.failure:
            return
        known = isinstance(error, (OSError, StoreError))
        self._store.failure = f"the store has failed: {error if known else repr(error)}"
        report = partial(log.error, exc_info=None if known else error)
        self._io.spawn(report, "%s: %s; restart the broker", self._path, self._store.failure)
        self._assess()
        self._disappoint_waiters()
        self._writing, self._writing_size, self._writing_cost, self._due = None, 0, 0, False
        self._soon()

    def _disappoint_waiters(self) -> None:
        waiters, self._waiters = self._waiters, []
        if self._writing is not None:
            waiters, self._writing.waiters = self._writing.waiters + waiters, []
        self._unsynced.disappoint()
        self._answer(waiters, False)

    # The end

    def close(self) -> None:
        """Commit what is left, with the record of a clean stop, and end the threads."""
        self.abandon()
        self.sequencer.finish()
        if self._writing is not None and not self._stall:
            written = Signal()
            self._writing.waiters.append(lambda _: written.set())
            written.wait()
            self.sequencer.finish()
        if self._writing is None and not self._store.failure:
            commit = Commit(self.segments.head.size)
            for _ in self._gather(commit):
                pass
            commit.records.append(records.encode_stop())
            self._write(commit)
        self.workers.stop()
        self.sequencer.abandon()

    def abandon(self) -> None:
        self.closing = True
        self._linger.cancel()
        self._grace.withdraw()
        self._recheck.cancel()
        self.sequencer.abandon()


def _monotonic_lead() -> int:
    return int((time.monotonic() - time.time()) * 1000)
