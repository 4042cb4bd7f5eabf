"""Positions in the order in which they fall due, in 16 bytes each."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

_BLOCK_SIZE = 1024


class Timetable:
    """Those that are due at the same time keep the order in which they were added."""

    def __init__(self) -> None:
        #: Two columns in blocks, none of them empty, so that an insertion moves little.
        self._times: list[array[int]] = []
        self._positions: list[array[int]] = []
        #: For each block but the first, a time that parts it from the one before.
        self._starts: list[int] = []

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Time and position, earliest first."""
        for times, positions in zip(self._times, self._positions, strict=True):
            yield from zip(times, positions, strict=True)

    def first(self) -> tuple[int, int] | None:
        return (self._times[0][0], self._positions[0][0]) if self._times else None

    def add(self, time: int, position: int) -> None:
        if not self._times:
            self._times.append(array("q"))
            self._positions.append(array("q"))
        block = bisect_right(self._starts, time)
        times, positions = self._times[block], self._positions[block]
        at = bisect_right(times, time)
        times.insert(at, time)
        positions.insert(at, position)
        if len(times) > _BLOCK_SIZE:
            half = _BLOCK_SIZE // 2
            self._times[block : block + 1] = times[:half], times[half:]
            self._positions[block : block + 1] = positions[:half], positions[half:]
            self._starts.insert(block, times[half])

    def drop_first(self) -> None:
        self._delete(0, 0)

    # These three need positions to have been added in rising order.

    def after(self, time: int, position: int) -> Iterator[tuple[int, int]]:
        """The times and positions that follow these."""
        for block, at in self._places_from(time, position + 1):
            yield self._times[block][at], self._positions[block][at]

    def has(self, time: int, position: int) -> bool:
        return next(self.after(time, position - 1), None) == (time, position)

    def remove(self, time: int, position: int) -> None:
        """Remove what it `has`."""
        self._delete(*next(self._places_from(time, position)))

    def _places_from(self, time: int, position: int) -> Iterator[tuple[int, int]]:
        for block in range(bisect_left(self._starts, time), len(self._times)):
            times, positions = self._times[block], self._positions[block]
            low, high = bisect_left(times, time), bisect_right(times, time)
            for at in range(bisect_left(positions, position, low, high), len(times)):
                yield block, at

    def _delete(self, block: int, at: int) -> None:
        del self._times[block][at], self._positions[block][at]
        if not self._times[block]:
            start = max(0, block - 1)
            del self._times[block], self._positions[block], self._starts[start : start + 1]
