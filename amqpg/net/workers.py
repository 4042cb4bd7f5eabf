"""Where user code runs: reused greenlets, or threads in an unpatched process.

Any thread may call anything here, and nothing here blocks the one who submits.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any

from greenlet import getcurrent, greenlet

from amqpg.net.hub import Signal, let_others_run, native_rlock, seconds_until, spawn_worker

log = logging.getLogger("amqpg")

#: How long a worker whose items never yield may keep the hub from its sockets.
_TURN = 0.005
_MOST_WAITING_LOGS = 10_000
_RECOUNT = 0.1


class Workers:
    """Calls `work` on each item, in order, up to `size` at a time. Workers start on demand.

    Idle workers wake one by one: each wakes the next, if it finds more items than its own. So a
    burst of items that never wait wakes two, while items that do wait still get a worker each.
    """

    __slots__ = (
        "backlog",
        "_busy",
        "_count",
        "_idle",
        "_is_waking",
        "_linger",
        "_lock",
        "_size",
        "_vacated",
        "_work",
    )

    def __init__(self, work: Callable[[Any], object], size: int, linger: float = -1) -> None:
        """An idle worker ends after `linger` seconds, or by default only once released."""
        self.backlog: deque[Any] = deque()
        self._work = work
        self._size = size
        self._linger = linger
        self._lock = native_rlock()
        self._count = 0
        #: Each takes itself out, so that Ctrl-C in the one who wakes it cannot strand it.
        self._idle: dict[greenlet, Signal] = {}
        #: Whether one of those has been woken, and has yet to look at the backlog.
        self._is_waking = False
        self._busy: set[greenlet] = set()
        self._vacated = Signal()

    def submit(self, item: Any) -> None:
        # No lock: a worker looks at the backlog after it says that it is idle, or awake.
        self.backlog.append(item)
        if not self._is_waking and (self._idle or self._count < self._size):
            self._wake()

    def clear(self) -> list[Any]:
        """Take back the items that no worker has started."""
        items = []
        try:
            while True:
                items.append(self.backlog.popleft())
        except IndexError:
            return items

    def is_inside(self) -> bool:
        """Whether the caller is one of these workers, which must not wait for itself."""
        return getcurrent() in self._busy

    def release(self) -> None:
        """From now on, a worker with nothing to do ends."""
        with self._lock:
            self._linger = 0
            for signal in list(self._idle.values()):
                signal.set()
            if not self._count:
                self._vacated.set()

    def finish(self, timeout: float = math.inf) -> None:
        """Release the workers, and wait until they have done every item, or for `timeout`."""
        self.release()
        deadline = monotonic() + timeout
        # Ctrl-C can land between any two steps in this class, and leave a worker counted that is
        # dead or will never wake. So go by who is at work, and not by the count alone.
        while (left := seconds_until(deadline)) and not self._vacated.wait(min(left, _RECOUNT)):
            if not self.backlog and all(worker.dead for worker in self._busy.copy()):
                return

    def abandon(self) -> None:
        """In a forked child: do no more work, and trust no lock."""
        self._lock = native_rlock()
        self._size = 0
        self._idle.clear()
        self.backlog.clear()

    def _wake(self) -> None:
        with self._lock:
            if self._idle:
                next(reversed(self._idle.values())).set()
                self._is_waking = True
            elif self._count < self._size:
                self._count += 1
                try:
                    spawn_worker(self._serve)
                except RuntimeError:  # no more threads; the next item tries again
                    self._count -= 1

    def _serve(self) -> None:
        try:
            self._drain()
            while self._rest():
                self._drain()
        finally:
            self._busy.discard(getcurrent())
            with self._lock:
                self._count -= 1
                self._end_rest()
                if self.backlog:
                    self._wake()
                elif not self._count and not self._linger:
                    self._vacated.set()

    def _drain(self) -> None:
        backlog, worker = self.backlog, getcurrent()
        self._busy.add(worker)
        with self._lock:
            self._end_rest()
            if len(backlog) > 1:
                self._wake()
        turn_ends = monotonic() + _TURN
        while backlog:
            try:
                item = backlog.popleft()
            except IndexError:  # another thread was quicker
                break
            try:
                self._work(item)
            except Exception:
                log.exception("a callback raised")
            if backlog and monotonic() > turn_ends:
                let_others_run()
                turn_ends = monotonic() + _TURN
        self._busy.discard(worker)

    def _rest(self) -> bool:
        """Wait for more work; False if this worker should end."""
        signal = Signal()
        with self._lock:
            linger = self._linger
            if not linger:
                return False
            self._idle[getcurrent()] = signal
        if self.backlog:
            return True
        if linger > 0:
            return signal.wait(linger)
        signal.park()
        return True

    def _end_rest(self) -> None:
        """Under the lock. The caller then sees to it that what is in the backlog has a worker."""
        self._idle.pop(getcurrent(), None)
        self._is_waking = False


class KeyedWorkers:
    """Like `Workers`, but items with one key run in order, one at a time. None is no key."""

    def __init__(
        self, work: Callable[[Any], object], size: int, key: Callable[[Any], Hashable]
    ) -> None:
        self._work = work
        self._key = key
        # `key` is user code and may yield, so one worker calls it, which keeps arrival order.
        self._sorter = Workers(self._sort, 1)
        self._runners = Workers(self._run, size)
        self._lock = native_rlock()
        #: For each key that has an item with the runners, the items behind that one.
        self._waiting: dict[Hashable, deque[Any]] = {}

    def submit(self, item: Any) -> None:
        self._sorter.submit(item)

    def clear(self) -> list[Any]:
        items = self._sorter.clear()
        with self._lock:
            for waiting in self._waiting.values():
                items += waiting
                waiting.clear()
            for key, item in self._runners.clear():
                items.append(item)
                self._waiting.pop(key, None)
        return items

    def is_inside(self) -> bool:
        return self._runners.is_inside() or self._sorter.is_inside()

    def finish(self) -> None:
        self._sorter.finish()
        self._runners.finish()

    def abandon(self) -> None:
        self._lock = native_rlock()
        self._sorter.abandon()
        self._runners.abandon()
        for waiting in self._waiting.values():
            waiting.clear()

    def _sort(self, item: Any) -> None:
        key = self._key(item)
        with self._lock:
            if key in self._waiting:
                self._waiting[key].append(item)
                return
            if key is not None:
                self._waiting[key] = deque()
            self._runners.submit((key, item))

    def _run(self, job: tuple[Hashable, Any]) -> None:
        key, item = job
        try:
            self._work(item)
        finally:
            with self._lock:
                if waiting := self._waiting.get(key):
                    self._runners.submit((key, waiting.popleft()))
                else:
                    self._waiting.pop(key, None)


class Notifier(Workers):
    """Runs callbacks and writes log records, one at a time and in order."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__(_call, 1, linger=1)

    def call(self, callback: Callable[..., object] | None, *args: object) -> None:
        if callback is not None:
            self.submit((callback, args))

    def log(self, level: int, message: str, *args: object) -> None:
        if len(self.backlog) < _MOST_WAITING_LOGS:
            self.call(log.log, level, message, *args)

    def catch_up(self, deadline: float) -> None:
        """Wait for the callbacks that are due so far, unless the caller is one of them."""
        if self._count and not self.is_inside():
            reached = Signal()
            self.call(reached.set)
            reached.wait(seconds_until(deadline))


def _call(job: tuple[Callable[..., object], tuple[object, ...]]) -> None:
    job[0](*job[1])
