"""Waiting for the I/O hub, from any thread or greenlet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from amqpg.errors import Closed
from amqpg.net.hub import IOHub, Signal, seconds_until

T = TypeVar("T")

FOREVER = float("inf")
#: Where the I/O hub keeps a deadline, the caller waits this much longer, in case it has stalled.
STALL_GRACE = 2.0


class Expired(Exception):
    """A deadline passed. Whoever knows what was being waited for turns this into a public error."""


class Condition:
    """Lets any thread wait for a condition. Whoever makes it true calls `notify`."""

    __slots__ = ("_signals",)

    def __init__(self) -> None:
        self._signals: dict[Signal, None] = {}

    def notify(self) -> None:
        if self._signals:
            for signal in self._signals.copy():
                signal.set()

    def wait(self, condition: Callable[[], object], deadline: float) -> bool:
        """Whether `condition` held before `deadline`, on the monotonic clock."""
        while not condition():
            left = seconds_until(deadline)
            if not left:
                return False
            signal = Signal()
            try:
                self._signals[signal] = None
                if not condition():  # it may have come true before we enlisted
                    signal.wait(left)
            finally:
                self._signals.pop(signal, None)
        return True


class HubCall(Generic[T]):
    """Work on the I/O hub that goes on when its caller stops waiting.

    If the caller never takes the result, `undo` gets it, in a greenlet on that hub.
    """

    def __init__(
        self, io: IOHub, work: Callable[[], T], undo: Callable[[T], object] | None
    ) -> None:
        self._io = io
        self._work = work
        self._undo = undo
        self._finished = Signal()
        self._error: BaseException | None = None
        self._result: T

    def run(self, deadline: float) -> T:
        """Return or raise as the work does, or raise `Expired`."""
        try:
            self._io.spawn(self._perform)
            if not self._finished.wait(seconds_until(deadline)):
                raise Expired
        except BaseException:
            if self._undo is not None:
                self._io.spawn(self._clean_up, self._undo)
            raise
        if self._error is not None:
            raise self._error
        return self._result

    def _perform(self) -> None:
        try:
            self._result = self._work()
        except Exception as error:
            self._error = error
        except BaseException:
            self._error = Closed("the call was cut short by a fork or an interrupt")
            raise
        finally:
            self._finished.set()

    def _clean_up(self, undo: Callable[[T], object]) -> None:
        self._finished.park()
        if self._error is None:
            undo(self._result)
