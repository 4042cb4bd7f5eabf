"""The files of the log, how much of each is alive, and which are worth rewriting.

An address is a segment's start plus an offset in its file. Addresses exist in memory only.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter

from amqpg.broker.store import framing

#: No less than what a placement adds to one message, so a rewritten file never looks sparse.
_PLACEMENT_SIZE = 56
_EMPTY_SIZE = 64

_start_of = attrgetter("start")


class Segment:
    __slots__ = ("name", "start", "size", "live", "pinned", "shared", "sharers")

    def __init__(self, name: str, start: int, size: int) -> None:
        self.name = name
        self.start = start
        self.size = size
        #: The weight of its live messages: each one's length, and a placement for each holder.
        self.live = 0
        #: A compaction is reading it.
        self.pinned = False
        #: The rising addresses of messages in several queues, and how many more than one hold each.
        self.shared = array("Q")
        self.sharers = array("I")

    def retain(self, size: int, references: int, shares: dict[int, int]) -> int:
        """Count new messages, whose `shares` are by offset. Return their weight."""
        for offset in sorted(shares):
            self.shared.append(self.start + offset)
            self.sharers.append(shares[offset])
        weight = size + _PLACEMENT_SIZE * references
        self.live += weight
        return weight

    def release(self, addresses: Sequence[int], lengths: Sequence[int]) -> int:
        """One queue has let go of these. Return the weight that this takes off."""
        weight = sum(lengths) + _PLACEMENT_SIZE * len(lengths)
        shared, sharers = self.shared, self.sharers
        if shared:
            for address, length in zip(addresses, lengths, strict=True):
                at = bisect_left(shared, address)
                if at < len(shared) and shared[at] == address and sharers[at]:
                    sharers[at] -= 1
                    weight -= length
        self.live -= weight
        return weight


class Segments:
    __slots__ = ("ordered", "head", "replaced", "size", "live", "dead")

    def __init__(self, ordered: list[Segment]) -> None:
        #: By address. The last is the head, and the others never change.
        self.ordered = ordered
        self.head = ordered[-1]
        #: Compacted, but still named by the manifest.
        self.replaced: list[Segment] = []
        self.size = sum(segment.size for segment in ordered)
        self.live = sum(segment.live for segment in ordered)
        #: The bytes of the sealed files in which nothing is alive.
        self.dead = sum(segment.size for segment in ordered[:-1] if not segment.live)

    def split(self, addresses: Sequence[int]) -> list[tuple[Segment, int, int]]:
        """Each segment that one subqueue's `addresses` touch, with the slice that lies in it."""
        parts = []
        low = 0
        while low < len(addresses):
            segment = self.ordered[bisect_right(self.ordered, addresses[low], key=_start_of) - 1]
            if segment is self.head:  # whose size lacks the commit that is being sealed
                high = len(addresses)
            else:
                high = bisect_left(addresses, segment.start + segment.size, low + 1)
            parts.append((segment, low, high))
            low = high
        return parts

    def grow(self, size: int) -> None:
        self.head.size += size
        self.size += size

    def retain(self, size: int, references: int, shares: dict[int, int]) -> None:
        """Count messages that are being appended to the head."""
        self.live += self.head.retain(size, references, shares)

    def release(self, addresses: Sequence[int], lengths: Sequence[int]) -> None:
        if addresses and addresses[0] >= self.head.start:
            self.live -= self.head.release(addresses, lengths)
            return
        for segment, low, high in self.split(addresses):
            self.live -= segment.release(addresses[low:high], lengths[low:high])
            if not segment.live and segment is not self.head and not segment.pinned:
                self.dead += segment.size

    def roll(self) -> list[Segment]:
        """Start a new head. Return the files that the manifest for it will no longer name."""
        name = framing.name_segment(framing.number_of(self.head.name) + 1)
        self.head = Segment(name, self.head.start + self.head.size, len(framing.FILE_HEADER))
        dropped = self.replaced + [s for s in self.ordered if not s.live and not s.pinned]
        self.ordered = [s for s in self.ordered if s.live or s.pinned] + [self.head]
        self.replaced = []
        self.size += self.head.size - sum(segment.size for segment in dropped)
        self.dead = 0
        return dropped

    def sparsest(self, live_limit: int) -> list[Segment]:
        """The neighbours that free the most when rewritten as one file; none if no group pays."""
        groups: list[list[Segment]] = []
        live = 0
        for segment in self.ordered[:-1]:
            if segment.live:
                if not groups or live + segment.live > live_limit:
                    groups.append([])
                    live = 0
                groups[-1].append(segment)
                live += segment.live

        best: list[Segment] = []
        best_gain = 0
        for group in groups:
            size, live = sum(s.size for s in group), sum(s.live for s in group)
            if len(group) > 1 or 4 * (live + _EMPTY_SIZE) < 3 * size:
                gain = max(size - live, 0) + (len(group) - 1) * (live_limit // 8 + 1)
                if gain > best_gain:
                    best, best_gain = group, gain
        return best

    def unpin(self, group: list[Segment]) -> None:
        for segment in group:
            segment.pinned = False
            if not segment.live:
                self.dead += segment.size

    def replace(self, group: list[Segment], compacted: Segment) -> None:
        """Put `compacted` in the place of the pinned `group`. A checkpoint must follow."""
        low, high = self.ordered.index(group[0]), self.ordered.index(group[-1]) + 1
        self.replaced += self.ordered[low:high]  # with any dead ones in between
        self.ordered[low:high] = [compacted]
        compacted.live = sum(segment.live for segment in group)
        self.size += compacted.size
