"""The store's work on the hub, in slices."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic

from amqpg.broker.model.timers import SLICE_SECONDS
from amqpg.net.timer import LoopTimer

#: A generator that yields wherever the model may run.
Steps = Iterator[None]


class Sequencer:
    """Runs one job to its end before the next begins, so the jobs need not fear each other."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._jobs: deque[Steps] = deque()
        self._next_slice = LoopTimer(self._run)

    def add(self, job: Steps) -> None:
        self._jobs.append(job)
        if len(self._jobs) == 1:
            self._run()

    def finish(self) -> None:
        """Run all that is left, now."""
        self._next_slice.cancel()
        self._run(to_the_end=True)

    def abandon(self) -> None:
        self._next_slice.cancel()

    def _run(self, to_the_end: bool = False) -> None:
        ends = math.inf if to_the_end else monotonic() + SLICE_SECONDS
        try:
            while self._jobs:
                for _ in self._jobs[0]:
                    if monotonic() > ends:
                        return
                self._jobs.popleft()
        except BaseException as error:  # Ctrl-C, say. No commit may follow half of one.
            self._on_error(error)
            raise
        finally:
            if self._jobs:
                self._next_slice.start(0)
