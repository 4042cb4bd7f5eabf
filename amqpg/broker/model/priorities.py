"""A queue's subqueues: each is made for the first message of its priority, and goes when empty."""

from __future__ import annotations

from amqpg.broker.model.storage import Backlog
from amqpg.broker.model.subqueue import Subqueue
from amqpg.broker.model.timers import Timer, Timers

_TIDY_MILLISECONDS = 100


class Priorities:
    __slots__ = ("_backlog", "_timer", "_timers", "subqueues")

    def __init__(self, backlog: Backlog, timers: Timers) -> None:
        self._backlog = backlog
        self._timers = timers
        #: Made when it is first needed, which for most queues is never.
        self._timer: Timer | None = None
        #: Highest priority first. It is always the same list.
        self.subqueues: list[Subqueue] = []
        self._sort()

    def subqueue(self, priority: int) -> Subqueue:
        if priority not in self._backlog.subqueues:
            self._backlog.add_subqueue(priority)
            self._sort()
        return self._backlog.subqueues[priority]

    def tidy_soon(self) -> None:
        """Some may have become empty."""
        if self._timer is None or not self._timer.deadline:
            self._tidy_in(_TIDY_MILLISECONDS)

    def clear(self) -> None:
        self._backlog.subqueues.clear()
        self.subqueues.clear()
        if self._timer is not None:
            self._timer.close()

    def _sort(self) -> None:
        subqueues = self._backlog.subqueues
        self.subqueues[:] = [subqueues[priority] for priority in sorted(subqueues, reverse=True)]

    def _tidy_in(self, milliseconds: int) -> None:
        if len(self.subqueues) > 1:
            self._timer = self._timer or Timer(self._timers, self._remove_empty)
            self._timer.set_by(self._timers.clock() + milliseconds)

    def _remove_empty(self) -> None:
        for priority, subqueue in list(self._backlog.subqueues.items()):
            if subqueue.count:
                continue
            if subqueue.taken or not self._backlog.remove_subqueue(priority):
                self._tidy_in(_TIDY_MILLISECONDS * (20 if subqueue.taken else 1))
        self._sort()
