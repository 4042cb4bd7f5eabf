"""How long work that only reads the model lets its caller yield."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from greenlet import getcurrent, greenlet

from amqpg.broker.model.scheduler import STEPS_PER_LOOK, Scheduler

T = TypeVar("T")

#: Called often. It may yield, and the model may change meanwhile.
Pause = Callable[[], None]
#: How many very small steps, such as visits to the branches of a trie, come between two pauses.
STEPS_PER_PAUSE = 256


def no_pause() -> None:
    """For a caller that must not yield."""


def paced(items: Iterable[T], pause: Pause) -> Iterator[T]:
    """The items as they are when the iteration begins, with a pause before each."""
    left = list(items)
    left.reverse()
    while left:  # it lets go of each, or all that were deleted meanwhile would be freed in one step
        pause()
        yield left.pop()


class _Overdue(Exception):
    pass


def as_task(work: Callable[[Pause], T], scheduler: Scheduler) -> Generator[None, None, T]:
    """Let a task do such work: the task yields where the work pauses.

    That takes a greenlet, so the work is first tried without one, and begun again if it is long.
    """
    runner: greenlet | None = None

    def pause() -> None:
        if scheduler.spend(STEPS_PER_LOOK):
            if runner is None or runner.parent is None:
                raise _Overdue
            runner.parent.switch()

    with suppress(_Overdue):
        return work(pause)
    runner = greenlet(lambda: work(pause))
    while True:
        yield None
        runner.parent = getcurrent()
        result: T = runner.switch()
        if runner.dead:
            return result
