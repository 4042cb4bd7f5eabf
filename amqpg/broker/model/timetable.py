"""Positions in the order in which they fall due, in 16 bytes each."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterator

_BLOCK_SIZE = 1024


class Timetable:
    """Those that are due at the same time keep the order in which they were added."""

    def __init__(self) -> None:
        #: Two columns in blocks, none of them empty, so that an insertion moves little.
        self._times: list[array[int]] = []
        self._positions: list[array[int]] = []
        #: The first time in each block but the first.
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
        del self._times[0][0], self._positions[0][0]
        if not self._times[0]:
            del self._times[0], self._positions[0], self._starts[:1]
