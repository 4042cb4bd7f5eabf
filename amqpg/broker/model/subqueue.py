"""The ready messages of one queue at one priority."""

from __future__ import annotations

from collections import deque
from heapq import heappop, heappush

from amqpg.broker.model.message import Entry, Message


class Subqueue:
    """Entries in order of position, all in memory. The store's subclass records and pages them.

    Entries leave from the front only, so every entry that was put back lies before every fresh one.
    One that pages may have `count > 0` while `peek` and `take` return None. It is then reading,
    and calls its queue's `on_loaded` afterwards.
    """

    __slots__ = ("count", "fresh", "next_position", "returned", "size")

    def __init__(self) -> None:
        self.fresh: deque[Entry] = deque()
        self.returned: list[tuple[int, Entry]] = []  # a heap
        self.next_position = 0
        #: Ready messages and their body bytes, in memory or not.
        self.count = 0
        self.size = 0

    def append(self, message: Message) -> bool:
        """Add a message at the back. True means that its confirm must wait for the next sync."""
        self.fresh.append(Entry(message, self, self.next_position))
        self.next_position += 1
        self.count += 1
        self.size += len(message.body)
        return False

    def peek(self) -> Entry | None:
        if self.returned:
            return self.returned[0][1]
        return self.fresh[0] if self.count and self.fresh else None

    def take(self) -> Entry | None:
        """Remove the front entry. It ends in `put_back` or `forget`, or with its queue."""
        if self.returned:
            entry = heappop(self.returned)[1]
        elif self.fresh:
            entry = self.fresh.popleft()
        else:
            return None
        self.count -= 1
        self.size -= len(entry.message.body)
        return entry

    def put_back(self, entry: Entry) -> None:
        """Make a taken entry ready again, at its first position."""
        heappush(self.returned, (entry.position, entry))
        self.count += 1
        self.size += len(entry.message.body)

    def forget(self, entry: Entry) -> None:
        """A taken entry is gone for good: acked, expired, dropped or dead-lettered."""

    def purge(self) -> None:
        """Drop every ready entry for good. Taken entries stay alive."""
        self.fresh.clear()
        self.returned.clear()
        self.count = self.size = 0

    def browse(self) -> list[Entry]:
        """Every ready entry, front first, for tests and tools. May read the disk, blocking."""
        return [entry for _, entry in sorted(self.returned)] + list(self.fresh)
