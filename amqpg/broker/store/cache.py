"""Reading messages back into memory, and making room for them within the budget."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Protocol

from amqpg.broker.model.budget import Budget
from amqpg.broker.model.message import Message
from amqpg.broker.model.timers import SLICE_SECONDS
from amqpg.broker.store.index import Slots
from amqpg.broker.store.reader import Reader
from amqpg.broker.store.segments import Segments
from amqpg.broker.store.worker import Worker

#: Reads for fronts wait while this many bytes are being read. A small read counts as a larger one.
_READING_LIMIT = 8 << 20
_SMALLEST_READ = 128 << 10

OnRead = Callable[[list[Message]], None]


class Front(Protocol):
    def shrink(self) -> bool:
        """Drop what can be read again. Return whether some of it had to stay for now."""

    def notify(self) -> None:
        """Have the queue look again at what it needs."""


class Cache:
    def __init__(self, budget: Budget, segments: Segments, reader: Reader, worker: Worker) -> None:
        self._budget = budget
        self._segments = segments
        self._reader = reader
        self._worker = worker
        #: Those that hold something that can be read again, least recently filled first.
        self._fronts: OrderedDict[Front, None] = OrderedDict()
        self._reading = 0
        self._turned_away: OrderedDict[Front, None] = OrderedDict()
        #: What waits for the end of a pause, during which addresses are changing.
        self._after_pause: list[Callable[[], None]] | None = None

    # Room

    def note_filled(self, front: Front) -> None:
        self._fronts[front] = None
        self._fronts.move_to_end(front)

    def remove(self, front: Front) -> None:
        self._fronts.pop(front, None)

    def trim(self, limit: int) -> None:
        """Shrink fronts until all of them take no more than `limit`, if they can."""
        if self._budget.ready <= limit:
            return
        ends = monotonic() + SLICE_SECONDS  # the next read, or look at the alarm, goes on
        for _ in range(len(self._fronts)):
            if self._budget.ready <= limit or monotonic() > ends:
                break
            front = self._fronts.popitem(last=False)[0]
            if front.shrink():
                self._fronts[front] = None

    # Reading

    def is_open(self) -> bool:
        return self._reading < _READING_LIMIT and self._after_pause is None

    def admits(self, front: Front) -> bool:
        """Whether it may read now. If not it is notified later, and may have lost interest."""
        if not self.is_open():
            self._turned_away[front] = None
        return self.is_open()

    def when_steady(self, read: Callable[[], None]) -> None:
        """Call `read` as soon as addresses can be looked up."""
        if self._after_pause is None:
            read()
        else:
            self._after_pause.append(read)

    def read(self, slots: Slots, done: OnRead) -> None:
        size = max(sum(slots.lengths), _SMALLEST_READ)
        self._reading += size
        job = partial(self._reader.load, slots, self._segments.split(slots.addresses))
        self._worker.submit(job, partial(self._on_read, size, done))

    def read_now(self, slots: Slots) -> list[Message]:
        """This blocks the hub."""
        return self._reader.load(slots, self._segments.split(slots.addresses))

    def _on_read(self, size: int, done: OnRead, messages: list[Message]) -> None:
        self._reading -= size
        done(messages)
        self.trim(self._budget.cache_limit)
        self._admit_more()

    def _admit_more(self) -> None:
        while self._turned_away and self.is_open():
            self._turned_away.popitem(last=False)[0].notify()

    def pause(self) -> None:
        self._after_pause = []

    def resume(self) -> None:
        reads, self._after_pause = self._after_pause or [], None
        for read in reads:
            read()
        self._admit_more()
