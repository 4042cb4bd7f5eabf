"""Whether the store takes more. It counts what is yet to be written, against memory and room.

When too much waits, the store is `congested` and publishers pause. When it would not fit, or cannot
be written, the store has a `refusal` for persistent publishes.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from amqpg.broker.model.budget import ENTRY_COST, Budget
from amqpg.broker.model.message import Message
from amqpg.broker.model.storage import Store
from amqpg.broker.store.errors import StoreError
from amqpg.broker.store.messages import stored_length
from amqpg.broker.store.recovery import Recovery
from amqpg.broker.store.worker import Worker
from amqpg.net.hub import IOHub
from amqpg.net.timer import LoopTimer

log = logging.getLogger("amqpg.broker.store")

#: After this many bytes of transient messages, their subqueues must decide whether to page.
_PAGING_BYTES = 1 << 20
_PLACEMENT_BYTES = 24
MEASURE_SECONDS = 1.0


class Admission:
    def __init__(
        self,
        store: Store,
        io: IOHub,
        path: Path,
        recovery: Recovery,
        budget: Budget,
        writing: Worker,
        seal_soon: Callable[[], None],
    ) -> None:
        self._store = store
        self._io = io
        self._path = path
        self._segments = recovery.segments
        self._space = recovery.space
        self._budget = budget
        self._worker = writing
        self._seal_soon = seal_soon

        #: The bytes and the entries that the next seal may take, and of which kinds they are.
        self.appended = 0
        self._entries = 0
        self.has_transient = self._has_recorded = False
        self._last_message: Message | None = None
        self._last_acked: Message | None = None
        #: The bytes of the commit that is being sealed or written, and the memory that it pins.
        self._is_writing = False
        self.writing_size = 0
        self._writing_cost = 0

        #: How many more bytes may be recorded.
        self.room = 0
        #: Why the writer is repeating a job.
        self.stall: str | None = None
        #: The refusal that was logged last. Near a limit, the real one comes and goes too often.
        self._logged: str | None = None
        self._recheck = LoopTimer(self._measure, ref=False)
        self._closing = False

    # Counting

    def add(self, message: Message, recorded: bool) -> None:
        size = _PLACEMENT_BYTES
        if message is not self._last_message:  # fan-out writes it once
            self._last_message = message
            size += stored_length(message)
        self.appended += size
        self._entries += 1
        if recorded:
            self._has_recorded = True
            self.room -= size
            if self.room < 0 and self._store.refusal is None:
                self._refuse(self._lack_of_room())
                self._seal_soon()
        else:
            self.has_transient = True
        if self.appended + self._entries * ENTRY_COST > _PAGING_BYTES:
            if self.has_transient:
                self._seal_soon()
            if self._is_behind():
                self.update_congestion()

    def discount(self, message: Message) -> None:
        """An entry was acked before its seal, and so were all before it."""
        if self.has_transient:  # which may share the message
            return
        size = _PLACEMENT_BYTES
        if message is not self._last_acked:
            self._last_acked = message
            size += stored_length(message)
        self.appended -= size
        self._entries -= 1
        self.room += size

    def begin_commit(self) -> None:
        self._is_writing = True
        self.writing_size, self._writing_cost = self.appended, self._entries * ENTRY_COST
        self.appended = self._entries = 0
        self._last_message = self._last_acked = None
        self.has_transient = self._has_recorded = False

    def end_commit(self) -> None:
        self._is_writing = False
        self.writing_size = self._writing_cost = 0

    # Judging

    def has_room_for(self, size: int) -> bool:
        if self._store.congested or not size or self._store.failure:
            return not self._store.congested
        if self._space.refresh():
            self.assess()
        # What is not yet written counts twice, so that a nearly full disk is approached slowly.
        size += 2 * (self.appended + self.writing_size)
        return not self.stall and self._space.fits(size, with_reserve=True)

    def assess(self) -> None:
        """Work out afresh whether publishes are refused or held back."""
        space = self._space
        spare = space.free - self.writing_size - 2 * space.segment_size
        space.is_low = spare < self.appended
        spare = min(spare, space.max_bytes - self._segments.size)
        self.room = spare - (self.appended if self._has_recorded else 0)
        if self.room < 0 or self.stall or self._store.refusal:
            lack = self._lack_of_room() if self.room < 0 else None
            self._refuse(self._store.failure or self.stall or lack)
        if (self._store.refusal or self._logged) and not (
            self._recheck.is_pending or self._closing
        ):
            self._recheck.start(MEASURE_SECONDS)
        self.update_congestion()

    def update_congestion(self) -> None:
        self._store.congested = self._is_behind() and not self.stall and not self._store.failure

    def _is_behind(self) -> bool:
        budget = self._budget
        if self.appended + self.writing_size > budget.unwritten_limit:
            return True
        return self._entries * ENTRY_COST + self._writing_cost > budget.unwritten_entries_limit

    # Trouble

    def note_stall(self, error: OSError) -> None:
        self.stall = f"the store cannot write: {error.strerror}"
        self.assess()

    def note_failure(self, error: BaseException) -> None:
        known = isinstance(error, (OSError, StoreError))
        self._store.failure = f"the store has failed: {error if known else repr(error)}"
        report = partial(log.error, exc_info=None if known else error)
        self._io.spawn(report, "%s: %s; restart the broker", self._path, self._store.failure)
        self._refuse(self._store.failure)
        self.assess()

    def keep_reserve(self) -> None:
        if self._space.lacks_reserve(self._segments.size) and not self._closing:
            self._worker.submit(partial(self._space.keep_reserve, self._segments.size))

    def close(self) -> None:
        self._closing = True
        self._recheck.cancel()

    def _measure(self) -> None:
        self._worker.submit(self._space.measure, self._measured)

    def _measured(self, _: None) -> None:
        if not self._is_writing:
            self.stall = None
        self.assess()
        if self._logged and not self._store.refusal:
            self._logged = None
            self._io.spawn(log.info, "%s: accepting persistent messages again", self._path)
        self._seal_soon()

    def _lack_of_room(self) -> str:
        if self._segments.size + self.appended > self._space.max_bytes:
            return f"the store has reached max_store_bytes ({self._space.max_bytes})"
        return "the disk is nearly full"

    def _refuse(self, reason: str | None) -> None:
        if reason and reason != self._logged and not self._store.failure:
            self._logged = reason
            # In a greenlet, since a log handler may block and this may be the hub.
            self._io.spawn(log.warning, "%s: refusing persistent messages: %s", self._path, reason)
        self._store.refusal = reason
