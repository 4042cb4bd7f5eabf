"""Group commit.

- Changes gather in memory. A seal, which runs as a hub callback and so only between two turns of
  the model, makes all of them one commit.
- One commit is written at a time, and the next is sealed only once it is synced. So only the last
  commit of the log can be torn, and whatever arrives meanwhile shares one sync.
- All state lives on the hub. The threads are handed jobs whose inputs no longer change.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from amqpg.broker.model.message import Message
from amqpg.broker.model.storage import Store
from amqpg.broker.store.catalog import Catalog
from amqpg.broker.store.commit import Commit
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.errors import StoreError
from amqpg.broker.store.reader import Reader
from amqpg.broker.store.reclaimer import Reclaimer
from amqpg.broker.store.records import encode_stop
from amqpg.broker.store.segments import Segments
from amqpg.broker.store.worker import Workers
from amqpg.broker.store.writer import Writer
from amqpg.net.hub import IOHub, Signal
from amqpg.net.timer import LoopTimer

if TYPE_CHECKING:
    from amqpg.broker.store.paging import PagedSubqueue

log = logging.getLogger("amqpg.broker.store")

SEGMENT_SIZE = 16 << 20
#: Publishers are held back while this much is waiting to be written.
UNWRITTEN_LIMIT = 16 << 20
#: Acks wait this long for a publish to share a sync with. Alone, they would delay its confirm.
_LINGER_SECONDS = 0.05
#: After this many bytes of transient messages, their subqueues must decide whether to page.
_REVIEW_BYTES = 1 << 20
MEASURE_SECONDS = 1.0
_UNLIMITED = 1 << 62


class Journal:
    def __init__(
        self,
        store: Store,
        io: IOHub,
        directory: Directory,
        catalog: Catalog,
        segments: Segments,
        max_bytes: int | None,
        on_flush: Callable[[int, float], None],
    ) -> None:
        self.segments = segments
        self.reader = Reader(directory)
        #: The memory that the fronts of all subqueues take.
        self.resident = 0
        #: The file system is nearly full, and what is left is kept for acks.
        self.disk_is_low = False
        #: A change since the last seal has to reach the disk.
        self.changed = False
        #: The subqueues to tell when the commit that is being written is on the disk.
        self.paging: list[PagedSubqueue] = []
        #: The subqueues that are waiting for a read.
        self.loading: set[PagedSubqueue] = set()
        self.closing = False
        self.commits = 0

        self._store = store
        self._io = io
        self._loop: Any = io.hub.loop
        self._path = directory.path
        self._max_bytes = _UNLIMITED if max_bytes is None else max_bytes
        # Room comes back a segment at a time, so a small store has small segments.
        self._segment_size = min(SEGMENT_SIZE, max(self._max_bytes // 8, 512))
        self._on_flush = on_flush

        self._touched: list[PagedSubqueue] = []
        self._records: list[bytes] = []
        self._waiters: list[Callable[[bool], None]] = []
        self._last_message: Message | None = None
        self._appended = 0
        self._room = 0
        self._due = False
        self._writing: Commit | None = None
        self._writing_size = 0
        self._stall: str | None = None
        self._linger = LoopTimer(self._soon, ref=False)
        self._recheck = LoopTimer(self._measure, ref=False)

        self._writer = Writer(directory, segments.head.name)
        self.workers = Workers(io, self._fail, self._stalled)
        self.reclaimer = Reclaimer(
            directory, catalog, segments, self._segment_size, self._writer, self.workers, self._soon
        )
        self._assess()
        self._soon()

    # Gathering

    def record(self, record: bytes) -> None:
        self._records.append(record)
        self.changed = True
        self._soon()

    def touch(self, subqueue: PagedSubqueue) -> None:
        """Have the next seal ask the subqueue for its changes."""
        self._touched.append(subqueue)
        if not self._linger.is_pending and not self.closing:
            self._linger.start(_LINGER_SECONDS)

    def count(self, message: Message, size: int, recorded: bool) -> None:
        """A subqueue has taken a message."""
        if message is not self._last_message:  # fan-out writes it once
            self._last_message = message
            self._appended += size
            if recorded:
                self._room -= size
                if self._room < 0 and self._store.refusal is None:
                    self._refuse(self._lack_of_room())
            if self._appended > _REVIEW_BYTES:
                self._soon()
                self._update_congestion()
        if recorded:
            self.changed = True
            if not self._due:
                self._soon()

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

    # Committing

    def _soon(self) -> None:
        if not self._due:
            self._due = True
            if self._writing is None:
                self._loop.run_callback(self._seal)

    def _seal(self) -> None:
        if self.closing:
            return
        waiters = self._waiters
        try:
            commit = self._gather()
            if self._store.failure:
                return
            if commit.messages or commit.records:
                self._write(commit)
            self._assess()
            self.reclaimer.consider(self._room < 0)
        except BaseException as error:  # Ctrl-C, say. No commit may follow half of one.
            if self._writing is None:
                self._waiters = waiters
            self._fail(error)
            raise
        if self._writing is None:
            self._answer(commit.waiters, True)

    def _gather(self) -> Commit:
        commit = Commit(self.segments.head.size, self._records, self._waiters)
        touched, self._touched, self._records, self._waiters = self._touched, [], [], []
        self._due = self.changed = False
        self._appended = 0
        self._last_message = None
        for subqueue in touched:
            if self._store.failure:
                subqueue.drop_changes()
            else:
                subqueue.seal(commit)
        return commit

    def _write(self, commit: Commit) -> None:
        self._writing = commit
        self._writing_size = commit.size()
        self.segments.grow(self._writing_size)
        self.workers.writing.submit(partial(self._writer.append, commit), self._written)

    def _written(self, seconds: float) -> None:
        commit, size = self._writing, self._writing_size
        if commit is None:  # a read failed meanwhile, and the waiters have had their answer
            return
        self._writing, self._writing_size, self._stall = None, 0, None
        self.commits += 1
        while self.paging:
            self.paging.pop().release_tail()
        if self._due:
            self._loop.run_callback(self._seal)
        self._assess()
        self._answer(commit.waiters, True)
        self._on_flush(size, seconds)

    def _answer(self, waiters: list[Callable[[bool], None]], synced: bool) -> None:
        for waiter in waiters:
            waiter(synced)

    # Trouble

    def _assess(self) -> None:
        """Work out afresh whether publishes are refused or held back."""
        spare = self._writer.free - self._writing_size - 2 * self._segment_size
        self.disk_is_low = spare < self._appended
        spare = min(spare, self._max_bytes - self.segments.size)
        self._room = spare - (self._appended if self.changed else 0)
        if self._room < 0 or self._stall or self._store.refusal:
            lack = self._lack_of_room() if self._room < 0 else None
            self._refuse(self._store.failure or self._stall or lack)
        if self._store.refusal and not self._recheck.is_pending and not self.closing:
            self._recheck.start(MEASURE_SECONDS)
        self._update_congestion()

    def _measure(self) -> None:
        self.workers.writing.submit(self._writer.measure, self._measured)

    def _measured(self, _: None) -> None:
        if self._writing is None:
            self._stall = None
        self._assess()
        self._soon()

    def _lack_of_room(self) -> str:
        if self.segments.size + self._appended > self._max_bytes:
            return f"the store has reached max_store_bytes ({self._max_bytes})"
        return "the disk is nearly full"

    def _refuse(self, reason: str | None) -> None:
        if reason != self._store.refusal and not self._store.failure:
            # In a greenlet, since a log handler may block and this may be the hub.
            if reason:
                self._io.spawn(
                    log.warning, "%s: refusing persistent messages: %s", self._path, reason
                )
            else:
                self._io.spawn(log.info, "%s: accepting persistent messages again", self._path)
        self._store.refusal = reason

    def _update_congestion(self) -> None:
        behind = self._appended + self._writing_size > UNWRITTEN_LIMIT
        self._store.congested = behind and not self._stall and not self._store.failure

    def _stalled(self, error: OSError) -> None:
        """The writer will try again, but nobody is kept waiting for that."""
        self._stall = f"the store cannot write: {error.strerror}"
        self._assess()
        self._fail_waiters()

    def _fail(self, error: BaseException) -> None:
        if self._store.failure:
            return
        known = isinstance(error, (OSError, StoreError))
        self._store.failure = f"the store has failed: {error if known else repr(error)}"
        report = partial(log.error, exc_info=None if known else error)
        self._io.spawn(report, "%s: %s; restart the broker", self._path, self._store.failure)
        self._assess()
        self._fail_waiters()
        self._writing, self._writing_size, self._due = None, 0, False
        self._soon()
        for subqueue in list(self.loading):
            subqueue.notify()

    def _fail_waiters(self) -> None:
        waiters, self._waiters = self._waiters, []
        if self._writing is not None:
            waiters, self._writing.waiters = self._writing.waiters + waiters, []
        self._answer(waiters, False)

    # The end

    def close(self) -> None:
        """Commit what is left, with the record of a clean stop, and end the threads."""
        self.abandon()
        if self._writing is not None and not self._stall:
            written = Signal()
            self._writing.waiters.append(lambda _: written.set())
            written.wait()
        if self._writing is None and not self._store.failure:
            commit = self._gather()
            commit.records.append(encode_stop())
            self._write(commit)
        self.workers.stop()

    def abandon(self) -> None:
        self.closing = True
        self._linger.cancel()
        self._recheck.cancel()
