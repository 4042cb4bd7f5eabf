"""A set of positions whose size follows its gaps, not its members."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence


def merged(bounds: Sequence[int]) -> list[tuple[int, int]]:
    """From starts and stops in any order, rising ranges of which no two touch."""
    ranges: list[tuple[int, int]] = []
    for start, stop in sorted(zip(bounds[::2], bounds[1::2], strict=True)):
        if ranges and start <= ranges[-1][1]:
            ranges[-1] = ranges[-1][0], max(stop, ranges[-1][1])
        elif start < stop:
            ranges.append((start, stop))
    return ranges


class Ranges:
    __slots__ = ("bounds",)

    def __init__(self) -> None:
        #: Start, stop, start, stop and so on, strictly rising.
        self.bounds: list[int] = []

    def add(self, ranges: list[tuple[int, int]]) -> None:
        """Add what `merged` gives. The bounds move once for all, not once for each."""
        if not ranges:
            return
        bounds = self.bounds
        first = at = bisect_left(bounds, ranges[0][0])
        between = []
        for start, stop in ranges:
            low = bisect_left(bounds, start, at)
            between += bounds[at:low]
            at = bisect_right(bounds, stop, low)
            # An odd index lies within or against a range, whose own bound then stays.
            if not low & 1:
                between.append(start)
            if not at & 1:
                between.append(stop)
        bounds[first:at] = between

    def covers(self, start: int, stop: int) -> bool:
        at = bisect_right(self.bounds, start)
        return at & 1 == 1 and stop <= self.bounds[at]

    def avoids(self, start: int, stop: int) -> bool:
        at = bisect_right(self.bounds, start)
        return at & 1 == 0 and (at == len(self.bounds) or stop <= self.bounds[at])

    def __contains__(self, position: int) -> bool:
        return bisect_right(self.bounds, position) & 1 == 1
