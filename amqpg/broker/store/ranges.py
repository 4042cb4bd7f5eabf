"""A set of positions whose size follows its gaps, not its members.

Ranges are written flat, as bounds: start, stop, start, stop and so on. A range may be empty, but
its stop must not lie before its start.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Sequence

_MOST_UNMERGED = 2048


def merged(bounds: Sequence[int]) -> list[int]:
    """From ranges in any order, strictly rising bounds that cover the same positions."""
    if len(bounds) == 2 and bounds[0] < bounds[1]:
        return list(bounds)
    result: list[int] = []
    # What is covered does not depend on which stop belongs to which start.
    for start, stop in zip(sorted(bounds[::2]), sorted(bounds[1::2]), strict=True):
        if result and start <= result[-1]:
            result[-1] = stop
        elif start < stop:
            result.append(start)
            result.append(stop)
    return result


def first_from(numbers: array[int], least: int, low: int) -> int:
    """As `bisect_left`, but quickest just after `low`. Compiled, a step makes no object."""
    high, step, size = low, 1, len(numbers)
    while high < size and numbers[high] < least:
        low, high, step = high + 1, high + step, 2 * step
    high = min(high, size)
    while low < high:
        middle = (low + high) >> 1
        if numbers[middle] < least:
            low = middle + 1
        else:
            high = middle
    return low


class Ranges:
    """Delayed messages leave in any order, so there may be a gap for every other position."""

    __slots__ = ("_added", "_bounds")

    def __init__(self) -> None:
        self._bounds = array("Q")
        #: What is yet to be merged into them. A merge copies them all, so it waits for many.
        self._added: list[int] = []

    def add(self, bounds: Sequence[int]) -> None:
        if len(bounds) == 2 and self._bounds and self._bounds[-1] == bounds[0]:  # acks in order
            self._bounds[-1] = bounds[1]
            return
        self._added += bounds
        if len(self._added) > min(len(self._bounds), _MOST_UNMERGED):
            self.bounds()

    def bounds(self) -> array[int]:
        """Strictly rising."""
        if self._added:
            added, old, new, high = merged(self._added), self._bounds, array("Q"), 0
            for at in range(0, len(added), 2):
                low = first_from(old, added[at], high)
                if high < low:
                    new += old[high:low]
                high = first_from(old, added[at + 1] + 1, low)
                if not low & 1:  # or it begins within an old range
                    new.append(added[at])
                if not high & 1:
                    new.append(added[at + 1])
            new += old[high:]
            self._bounds, self._added = new, []
        return self._bounds

    def covers(self, start: int, stop: int) -> bool:
        bounds = self.bounds()
        at = bisect_right(bounds, start)
        return at & 1 == 1 and stop <= bounds[at]

    def avoids(self, start: int, stop: int) -> bool:
        bounds = self.bounds()
        at = bisect_right(bounds, start)
        return at & 1 == 0 and (at == len(bounds) or stop <= bounds[at])

    def __contains__(self, position: int) -> bool:
        return bisect_right(self.bounds(), position) & 1 == 1
