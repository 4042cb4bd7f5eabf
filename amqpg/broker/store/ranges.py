"""A set of positions whose size follows its gaps, not its members."""

from __future__ import annotations

from bisect import bisect_left, bisect_right


class Ranges:
    __slots__ = ("bounds",)

    def __init__(self) -> None:
        #: Start, stop, start, stop and so on, strictly rising.
        self.bounds: list[int] = []

    def add(self, start: int, stop: int) -> None:
        if start >= stop:
            return
        low = bisect_left(self.bounds, start)
        high = bisect_right(self.bounds, stop)
        # An odd index lies within or against a range, whose own bound then stays.
        self.bounds[low:high] = ([] if low & 1 else [start]) + ([] if high & 1 else [stop])

    def covers(self, start: int, stop: int) -> bool:
        at = bisect_right(self.bounds, start)
        return at & 1 == 1 and stop <= self.bounds[at]

    def avoids(self, start: int, stop: int) -> bool:
        at = bisect_right(self.bounds, start)
        return at & 1 == 0 and (at == len(self.bounds) or stop <= self.bounds[at])

    def __contains__(self, position: int) -> bool:
        return bisect_right(self.bounds, position) & 1 == 1
