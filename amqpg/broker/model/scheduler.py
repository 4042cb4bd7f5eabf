"""Long work, cut into slices so that other clients are served in between.

A slice begins when a connection has read frames, and when the scheduler takes its own turn. Every
loop whose length a client can choose counts its steps with `spend`, and once the slice is spent
leaves the rest to `defer`. A loop with state of its own is a task: a generator that yields
between its steps.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic

from amqpg.broker.model.timers import SLICE_SECONDS, Timer, Timers

Task = Iterator[bool | None]
#: What a task yields when it cannot go on yet. It is then tried again a little later.
BLOCKED = True

#: A step is worth about one delivery. Every slice has at least this many, however busy the machine.
STEPS_PER_LOOK = 32
_RETRY_MILLISECONDS = 4


class Scheduler:
    __slots__ = ("_blocked", "_due", "_ends", "_retry", "_steps_left", "_timers", "_turn", "spent")

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._steps_left = STEPS_PER_LOOK
        self._ends = 0.0
        self.spent = False
        #: Jobs take turns, and each is here at most once.
        self._due: OrderedDict[Callable[[], object], None] = OrderedDict()
        self._blocked: list[Callable[[], object]] = []
        self._turn = Timer(timers, self._take_turn)
        self._retry = Timer(timers, self._unblock)

    def begin_slice(self) -> None:
        self._steps_left = STEPS_PER_LOOK
        self._ends = monotonic() + SLICE_SECONDS
        self.spent = False

    def is_overdue(self) -> bool:
        """Look at the clock now, after work that was not counted in steps."""
        return monotonic() > self._ends

    def spend(self, steps: int) -> bool:
        """Count work that was done. Return whether it is time to let others run."""
        self._steps_left -= steps
        if self._steps_left <= 0:
            self._steps_left = STEPS_PER_LOOK
            self.spent = self.is_overdue()
        return self.spent

    def defer(self, job: Callable[[], object]) -> None:
        """Call `job` in a later slice."""
        self._due[job] = None
        self._turn.set_by(self._timers.clock())

    def start(self, task: Task, on_end: Callable[[], object] | None = None) -> None:
        """Run the task's first step now, as many more as the slice allows, and the rest later."""
        ended = True
        try:
            for blocked in task:
                if blocked:
                    self._blocked.append(partial(self.start, task, on_end))
                    self._retry.set_by(self._timers.clock() + _RETRY_MILLISECONDS)
                elif self.spend(1):
                    self.defer(partial(self.start, task, on_end))
                else:
                    continue
                ended = False
                return
        finally:
            if ended and on_end is not None:
                on_end()

    def retry_soon(self) -> None:
        """What blocked a task may have passed."""
        if self._blocked:
            self._retry.set_by(self._timers.clock())

    def _unblock(self) -> None:
        blocked, self._blocked = self._blocked, []
        for job in blocked:
            self.defer(job)

    def _take_turn(self) -> None:
        self.begin_slice()
        try:
            while self._due and not self.spend(1):
                self._due.popitem(last=False)[0]()
        finally:
            if self._due:
                self._turn.set_by(self._timers.clock())
