"""Waiting for the I/O hub, from any thread or greenlet."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from amqpg.errors import Closed
from amqpg.net.hub import Call, IOHub, Signal, seconds_until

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


def call_on_hub(
    io: IOHub, work: Callable[[], T], deadline: float, undo: Callable[[T], object] | None
) -> T:
    """Return or raise as `work` does, or raise `Expired`. It goes on if its caller stops waiting.

    If the caller never takes the result, `undo` gets it, in a greenlet on that hub.
    """
    call = Call(work, Closed("the call was cut short by a fork or an interrupt"))
    try:
        io.spawn(call.perform)
        if not call.finished.wait(seconds_until(deadline)):
            raise Expired
    except BaseException:
        if undo is not None:
            io.spawn(_clean_up, call, undo)
        raise
    return call.outcome()


def _clean_up(call: Call[T], undo: Callable[[T], object]) -> None:
    call.finished.park()
    if call.results:
        undo(call.results[0])
