"""The one heap that holds all of the model's timers. Times are milliseconds since the epoch."""

from __future__ import annotations

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from time import monotonic

#: How long one kind of work may keep the hub before the sockets get a turn.
SLICE_SECONDS = 0.004


class Timer:
    """A deadline that can be set again and again, and calls back once for each."""

    __slots__ = ("_timers", "callback", "deadline")

    def __init__(self, timers: Timers, callback: Callable[[], object]) -> None:
        self._timers = timers
        self.callback = callback
        #: 0 while it is not set.
        self.deadline = 0

    def set_by(self, deadline: int) -> None:
        """Fire at `deadline` at the latest. Callbacks look for themselves at what is due."""
        if not self.deadline or deadline < self.deadline:
            self.cancel()
            self.deadline = deadline
            self._timers.push(self)

    def cancel(self) -> None:
        if self.deadline:
            self.deadline = 0
            self._timers.count_stale()

    def close(self) -> None:
        """Never call back again. An owner that ends must do this, or the two would be a cycle."""
        self.cancel()
        self.callback = _nothing


def _nothing() -> None:
    pass


class Timers:
    __slots__ = ("_heap", "_pushed", "_stale", "_wake_at", "clock")

    def __init__(self, clock: Callable[[], int], wake_at: Callable[[int], None]) -> None:
        """`wake_at(time)` asks for one call of `run_due` then, in place of any asked for before."""
        self.clock = clock
        self._wake_at = wake_at
        self._heap: list[tuple[int, int, Timer]] = []
        self._pushed = 0
        self._stale = 0

    def push(self, timer: Timer) -> None:
        self._pushed += 1
        heappush(self._heap, (timer.deadline, self._pushed, timer))
        if self._heap[0][2] is timer:
            self._wake_at(timer.deadline)

    def count_stale(self) -> None:
        """Rebuild once half the heap is stale, or far-off deadlines would pile up in it."""
        self._stale += 1
        if self._stale > 16 and 2 * self._stale > len(self._heap):
            self._heap = [item for item in self._heap if item[0] == item[2].deadline]
            heapify(self._heap)
            self._stale = 0

    def run_due(self) -> None:
        now, ends = self.clock(), monotonic() + SLICE_SECONDS
        try:
            while self._heap and self._heap[0][0] <= now:
                deadline, _, timer = heappop(self._heap)
                if deadline == timer.deadline:
                    timer.deadline = 0
                    timer.callback()
                elif self._stale:
                    self._stale -= 1
                if monotonic() > ends:
                    break
        finally:
            if self._heap:
                self._wake_at(self._heap[0][0])
