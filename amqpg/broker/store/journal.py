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

import time
from collections.abc import Callable, Generator
from functools import partial
from typing import TYPE_CHECKING, Any

from amqpg.broker.model.budget import Budget
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.storage import Store
from amqpg.broker.store import records
from amqpg.broker.store.admission import Admission
from amqpg.broker.store.cache import Cache
from amqpg.broker.store.commit import Commit
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.grace import Grace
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

#: Acks wait this long for a publish to share a sync with. Alone, they would delay its confirm.
_LINGER_SECONDS = 0.05
#: A smaller correction of the time of day is not worth a record.
_CLOCK_MILLISECONDS = 500

#: A record, the steps that make one, or None for a deletion.
_Record = bytes | Generator[None, None, bytes] | None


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
        self._loop: Any = io.hub.loop
        self._catalog = recovery.catalog
        self._on_flush = on_flush
        store.clock_lead = self._catalog.clock_lead
        self._clock_origin = store.clock_lead - _monotonic_lead()

        # What the next seal will take.
        self._touched: list[Recorder] = []
        self._definitions: list[tuple[int, _Record]] = []
        self._waiters: list[Callable[[bool], None]] = []
        self._due = False
        self._hold_delays_seal = False

        self._unsynced = Unsynced()
        self._review_due = False
        self._grace = Grace(self._end_grace)
        #: How many entries must be safe by its end.
        self._awaited = 0

        #: The commit that is being sealed or written.
        self._writing: Commit | None = None
        self._linger = LoopTimer(self._soon, ref=False)

        self._writer = recovery.writer
        self.sequencer = Sequencer(self._fail)
        self.workers = Workers(io, self._fail, self._stalled)
        self.admission = Admission(
            store, io, directory.path, recovery, budget, self.workers.writing, self._soon
        )
        self.cache = Cache(budget, self.segments, Reader(directory), self.workers.reading)
        self.reclaimer = Reclaimer(
            directory, recovery, self.workers, self.sequencer, self.cache, self._soon
        )
        for job in recovery.unfinished:
            self.workers.writing.submit(job)
        if recovery.shortage is not None:
            self._stalled(recovery.shortage)
        self.admission.assess()
        self.admission.keep_reserve()
        self._soon()

    # Gathering

    def define(self, identity: int, record: _Record) -> None:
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
        self.admission.add(message, entry.recorded)
        if entry.recorded:
            self._unsynced.add(entry)
            self.changed = True
            if self._writing is None:
                self.review_soon()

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

    def has_unsynced(self) -> bool:
        return self.changed or self._writing is not None or self._store.failure is not None

    def when_synced(self, callback: Callable[[bool], None]) -> None:
        if self.admission.stall or self._store.failure:
            self._loop.run_callback(callback, False)
        elif self._writing is None or self.changed or self._waiters:
            self._waiters.append(callback)
            self._soon()
        else:
            self._writing.waiters.append(callback)

    def when_safe(self, callback: Callable[[bool], None]) -> None:
        if self.admission.stall or self._store.failure:
            self._loop.run_callback(callback, False)
        else:
            self._unsynced.wait(callback)
            self.review_soon()

    def when_relieved(self, callback: Callable[[bool], None]) -> None:
        # Acks free the memory as a commit would.
        if self._grace.granted and not self.admission.has_transient:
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
            message, entry.message = entry.message, None
            assert message is not None
            self.admission.discount(message)
        if self._store.congested:
            self.admission.update_congestion()
        self._unsynced.confirm()

    def _end_grace(self) -> None:
        self._confirm()
        if not self._unsynced.are_safe(self._awaited):
            self._grace.extend(self.admission.appended)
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
        self.admission.assess()
        if not self.closing:
            yield from self.reclaimer.consider(self.admission.room < 0)

    def _gather(self, commit: Commit) -> Steps:
        self.check_clock()
        touched = [recorder for recorder in self._touched if recorder.cut()]
        definitions, commit.waiters = self._definitions, self._waiters
        self._touched, self._definitions, self._waiters = [], [], []
        self._due = self.changed = False
        self.admission.begin_commit()
        self._unsynced.cut()
        self._grace.note_seal()
        if self._store.failure:
            self.admission.end_commit()
            for recorder in touched:
                recorder.drop_changes()
                yield None
            return
        self._writing = commit

        if self._catalog.clock_lead != self._store.clock_lead:
            self._catalog.clock_lead = self._store.clock_lead
            commit.records.append(records.encode_clock(self._store.clock_lead))
        for identity, record in definitions:
            if not (record is None or isinstance(record, bytes)):
                record = yield from record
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
        self.admission.writing_size = commit.size()
        self.segments.grow(self.admission.writing_size)
        self.workers.writing.submit(partial(self._writer.append, commit), self._written)

    def _written(self, seconds: float) -> None:
        commit, size = self._writing, self.admission.writing_size
        if commit is None:  # a read failed meanwhile, and the waiters have had their answer
            return
        self.admission.stall = None
        self.commits += 1
        self._confirm()
        self._grace.note_commit(size, self._unsynced.acks_lead())
        self._unsynced.drop_sealed()
        if commit.placed:
            self.sequencer.add(commit.let_go())
        self._end_commit(commit)
        self.admission.keep_reserve()
        self._on_flush(size, seconds)

    def _end_commit(self, commit: Commit) -> None:
        self._writing = None
        self.admission.end_commit()
        if self._due:
            self._loop.run_callback(self._begin_seal)
        elif self._unsynced.unsealed.count:
            self.review_soon()
        self.admission.assess()
        self._confirm()
        self._answer(commit.waiters, True)

    def _answer(self, waiters: list[Callable[[bool], None]], synced: bool) -> None:
        for waiter in waiters:
            waiter(synced)

    # Trouble

    def _stalled(self, error: OSError) -> None:
        """The writer will try again, but nobody is kept waiting for that."""
        self.admission.note_stall(error)
        self._disappoint_waiters()

    def _fail(self, error: BaseException) -> None:
        if self._store.failure:
            return
        self.admission.note_failure(error)
        self._disappoint_waiters()
        self._writing, self._due = None, False
        self.admission.end_commit()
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
        if self._writing is not None and not self.admission.stall:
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
        self.admission.close()
        self.sequencer.abandon()


def _monotonic_lead() -> int:
    return int((time.monotonic() - time.time()) * 1000)
