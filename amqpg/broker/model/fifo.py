"""Entries in a row. An empty deque takes 760 bytes, which among many queues is too much."""

from __future__ import annotations

from bisect import bisect_left
from operator import attrgetter

from amqpg.broker.model.message import Entry


class Fifo:
    __slots__ = ("_entries", "_start", "count")

    def __init__(self) -> None:
        #: Those before `_start` have left, and are None.
        self._entries: list[Entry | None] = []
        self._start = 0
        self.count = 0

    def append(self, entry: Entry) -> None:
        self._entries.append(entry)
        self.count += 1

    def first(self) -> Entry:
        entry = self._entries[self._start]
        assert entry is not None
        return entry

    def last(self) -> Entry:
        entry = self._entries[-1]
        assert entry is not None
        return entry

    def pop_first(self) -> Entry:
        entry = self._entries[self._start]
        assert entry is not None
        self._entries[self._start] = None
        self._start += 1
        self.count -= 1
        if self._start > self.count and (self._start > 8 or self.count):
            del self._entries[: self._start]
            self._start = 0
        return entry

    def pop_last(self) -> Entry:
        entry = self.last()
        self._entries.pop()
        self.count -= 1
        return entry

    def listed(self, most: int | None = None) -> list[Entry]:
        some = self._entries[self._start : None if most is None else self._start + most]
        return [entry for entry in some if entry is not None]

    def starting_at(self, position: int, most: int) -> list[Entry]:
        """The first ones from that position on, if their positions rise."""
        start = bisect_left(self._entries, position, self._start, key=attrgetter("position"))
        return [entry for entry in self._entries[start : start + most] if entry is not None]
