"""A queue's discarded messages that wait to be dead-lettered, and how they slow its publishers."""

from __future__ import annotations

#: With more dead letters waiting than this, a queue takes one publish for every two that leave.
_LIMIT = 1000


class Burials:
    __slots__ = ("_credit", "done", "waiting")

    def __init__(self) -> None:
        self.waiting = 0
        self.done = 0
        self._credit = 0

    def are_many(self) -> bool:
        return self.waiting > _LIMIT

    def hold_up_publishers(self) -> bool:
        return self.are_many() and self._credit < 0

    def are_far_behind(self, ready: int) -> bool:
        """`ready` is how many more the queue may discard."""
        return self.are_many() and ready + self.waiting > 10 * _LIMIT

    def count_publish(self) -> None:
        if self.are_many():
            self._credit = max(self._credit - 2, -_LIMIT)

    def count_one(self) -> bool:
        """One has been dead-lettered. True means that just now they have become few again."""
        self.waiting -= 1
        self.done += 1
        self._credit = min(self._credit + 1, _LIMIT)
        return self.waiting == _LIMIT // 2
