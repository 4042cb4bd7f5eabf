"""A set of positions whose size follows its gaps, not its members.

Ranges are written flat, as bounds: start, stop, start, stop and so on. A range may be empty, but
its stop must not lie before its start.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence


def merged(bounds: Sequence[int]) -> list[int]:
    """From ranges in any order, strictly rising bounds that cover the same positions."""
    result: list[int] = []
    # What is covered does not depend on which stop belongs to which start.
    for start, stop in zip(sorted(bounds[::2]), sorted(bounds[1::2]), strict=True):
        if result and start <= result[-1]:
            result[-1] = stop
        elif start < stop:
            result.append(start)
            result.append(stop)
    return result


class Ranges:
    __slots__ = ("_bounds", "_merged")

    def __init__(self) -> None:
        self._bounds: list[int] = []
        #: How many bounds the last merge left. The rest were added since.
        self._merged = 0

    def add(self, bounds: Sequence[int]) -> None:
        """Merging waits until the bounds have doubled, so an add costs the same among many gaps."""
        self._bounds += bounds
        if len(self._bounds) > 2 * self._merged:
            self.bounds()

    def bounds(self) -> list[int]:
        """Strictly rising."""
        if len(self._bounds) != self._merged:
            self._bounds = merged(self._bounds)
            self._merged = len(self._bounds)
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
