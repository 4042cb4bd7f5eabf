"""The recorded entries that a crash could still lose, and the confirms that wait for them.

An entry is safe once it is on the disk, or once a consumer has acked it, since a crash then loses
nothing that anyone is owed. A confirm waits until every entry before it is safe.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from amqpg.broker.model.fifo import Fifo
from amqpg.broker.model.message import Entry


class Unsynced:
    __slots__ = ("_cut", "_waiters", "added", "sealed", "unsealed")

    def __init__(self) -> None:
        #: Those of the commit under way, and the later ones.
        self.sealed = Fifo()
        self.unsealed = Fifo()
        #: How many there have ever been.
        self.added = 0
        #: How many the commit under way began with.
        self._cut = 0
        #: Each with how many entries must be safe for it.
        self._waiters: deque[tuple[int, Callable[[bool], None]]] = deque()

    def add(self, entry: Entry) -> None:
        self.unsealed.append(entry)
        self.added += 1

    def wait(self, callback: Callable[[bool], None]) -> None:
        self._waiters.append((self.added, callback))

    def are_safe(self, count: int) -> bool:
        """Whether the first `count` that were ever added are."""
        return count <= self.added - self.sealed.count - self.unsealed.count

    def cut(self) -> None:
        self.sealed, self.unsealed = self.unsealed, Fifo()
        self._cut = self.sealed.count

    def acks_lead(self) -> bool:
        """Whether acks have made over half of the commit under way needless."""
        return 2 * self.sealed.count < self._cut

    def drop_sealed(self) -> None:
        self.sealed = Fifo()

    def pop_acked(self) -> Entry | None:
        """Drop acked ones from the front, up to one that no commit holds, and return that."""
        sealed, unsealed = self.sealed, self.unsealed
        while sealed.count:
            if not sealed.first().acked:
                return None
            sealed.pop_first()
        return unsealed.pop_first() if unsealed.count and unsealed.first().acked else None

    def confirm(self) -> None:
        waiters = self._waiters
        while waiters and self.are_safe(waiters[0][0]):
            waiters.popleft()[1](True)

    def disappoint(self) -> None:
        while self._waiters:
            self._waiters.popleft()[1](False)
