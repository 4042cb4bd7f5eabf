"""The ready messages of one queue at one priority."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import attrgetter

from amqpg.broker.model.fifo import Fifo
from amqpg.broker.model.message import Entry, Message


class Subqueue:
    """Entries in order of position, all in memory. The store's subclass records and pages them.

    Entries leave from the front only, so every entry that was put back lies before every fresh one.
    Each entry that is taken ends in `put_back`, `forget` or `shelve`, even if its queue is deleted.
    """

    __slots__ = ("awaited", "count", "fresh", "next_position", "returned", "size", "taken")

    def __init__(self) -> None:
        self.fresh = Fifo()
        self.returned: list[Entry] = []  # a heap
        self.next_position = 0
        #: Ready messages and their body bytes, in memory or not.
        self.count = 0
        self.size = 0
        #: How many are taken, and neither put back nor forgotten.
        self.taken = 0
        #: Someone is about to take the front, so its body must stay in memory once it is there.
        self.awaited = False

    def append(self, message: Message) -> bool:
        """Add a message at the back. True means that its confirm must wait until it is safe."""
        self.fresh.append(Entry(message, self, self.next_position))
        self.next_position += 1
        self.count += 1
        self.size += len(message.body)
        return False

    def front(self) -> Entry | None:
        """The first entry, which may lack its message. None if not even that much is in memory."""
        if self.returned:
            return self.returned[0]
        return self.fresh.first() if self.fresh.count else None

    def take(self, to_deliver: bool) -> Entry:
        """Remove the entry that `front` gave."""
        entry = pop_lowest(self.returned) if self.returned else self.fresh.pop_first()
        self.count -= 1
        self.size -= entry.size
        self.taken += 1
        return entry

    def put_back(self, entry: Entry) -> None:
        """Make a taken entry ready again, at its first position."""
        push(self.returned, entry)
        self.count += 1
        self.size += entry.size
        self.taken -= 1

    def ack(self, entry: Entry) -> None:
        """Forget a taken entry that a consumer is done with, so that nothing takes its place."""
        self.forget(entry)

    def forget(self, entry: Entry) -> None:
        """A taken entry is gone for good: acked, expired, dropped or dead-lettered."""
        self.taken -= 1

    def purge(self) -> Iterator[Entry]:
        """Make it empty. Return entries that this has taken, for the caller to forget in slices."""
        fresh, returned = self.fresh, self.returned
        self.taken += fresh.count + len(returned)
        self.fresh, self.returned = Fifo(), []
        self.count = self.size = 0
        return _drain(returned, fresh)

    def browse(self) -> list[Entry]:
        """Every ready entry, front first, for tests and tools. May read the disk, blocking."""
        return sorted(self.returned, key=attrgetter("position")) + self.fresh.listed()

    def upcoming(self, position: int, count: int) -> list[Entry]:
        """The first entries from `position` on that were never taken. They may lack messages."""
        return self.fresh.starting_at(position, count)

    # Paging. None of it is asked of a subqueue whose entries are never `stored`.

    def load(self) -> None:
        """Begin to read the front's message. The backlog's `on_loaded` is called afterwards."""
        raise NotImplementedError

    def evict(self, entry: Entry) -> None:
        """Drop the message of a stored entry."""
        raise NotImplementedError

    def shelve(self, entry: Entry) -> None:
        """Keep no more of a taken and stored entry than its position, until `recall`."""
        raise NotImplementedError

    def recall(self, start: int, stop: int, done: Callable[[list[Entry]], None]) -> None:
        """Call back with the first one or more of those that are shelved between these positions.

        The last position must hold one.
        """
        raise NotImplementedError

    def read_copies(self, positions: list[int], done: Callable[[dict[int, Message]], None]) -> None:
        """Read the first one or more of these that are not gone, for the caller alone."""
        raise NotImplementedError


def _drain(returned: list[Entry], fresh: Fifo) -> Iterator[Entry]:
    """Freeing a long queue takes time too, so it happens entry by entry."""
    while returned:
        yield pop_lowest(returned)
    while fresh.count:
        yield fresh.pop_first()


# A heap by position. `heapq` would need a tuple for each entry, and two more look-ups to compare.


def push(heap: list[Entry], entry: Entry) -> None:
    heap.append(entry)
    _rise(heap, len(heap) - 1, entry)


def pop_lowest(heap: list[Entry]) -> Entry:
    lowest, last = heap[0], heap.pop()
    size = len(heap)
    if size:
        hole, child = 0, 1
        while child < size:
            lower = heap[child]
            if child + 1 < size:
                other = heap[child + 1]
                if other.position < lower.position:
                    lower, child = other, child + 1
            heap[hole] = lower
            hole, child = child, 2 * child + 1
        _rise(heap, hole, last)
    return lowest


def _rise(heap: list[Entry], hole: int, entry: Entry) -> None:
    """Put the entry into the hole, or as far above it as it belongs."""
    while hole:
        above = (hole - 1) >> 1
        parent = heap[above]
        if parent.position < entry.position:
            break
        heap[hole], hole = parent, above
    heap[hole] = entry
