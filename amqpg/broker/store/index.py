"""Where one subqueue's messages lie in the log, in 12 bytes each."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

#: Small enough that removing one message from the middle of a block is cheap.
BLOCK_SIZE = 1024

#: Addresses and lengths.
Columns = tuple[Sequence[int], Sequence[int]]


class Slots:
    """Messages as three columns, by rising position.

    Addresses rise from segment to segment, though not within one. That is enough to bisect them
    for a segment's bounds.
    """

    __slots__ = ("positions", "addresses", "lengths")

    def __init__(self) -> None:
        #: A range as long as there is no gap, which saves 8 bytes a message.
        self.positions: range | array[int] = range(0)
        self.addresses = array("Q")
        self.lengths = array("I")

    def extend(
        self, positions: Sequence[int], addresses: Sequence[int], lengths: Sequence[int]
    ) -> None:
        if not positions:
            return
        self.addresses.extend(addresses)
        self.lengths.extend(lengths)
        first = self.positions[0] if self.positions else positions[0]
        if positions[-1] - first + 1 == len(self.lengths):
            self.positions = range(first, positions[-1] + 1)
        else:
            self._spelt_out().extend(positions)

    def copy_from(self, other: Slots, low: int, high: int) -> None:
        self.extend(other.positions[low:high], other.addresses[low:high], other.lengths[low:high])

    def take(self, bounds: list[int]) -> Columns:
        """Remove what lies within these rising starts and stops."""
        addresses, lengths = array("Q"), array("I")
        low = 0
        for at in range(0, len(bounds), 2):
            start, stop = bounds[at], bounds[at + 1]
            low = bisect_left(self.positions, start, low)
            if low == len(self.lengths) or self.positions[low] >= stop:
                continue
            if low and stop - start == 1:  # an ack out of order, which this spares five slices
                del self._spelt_out()[low]
                addresses.append(self.addresses.pop(low))
                lengths.append(self.lengths.pop(low))
            else:
                high = bisect_left(self.positions, stop, low)
                addresses += self.addresses[low:high]
                lengths += self.lengths[low:high]
                self._delete(low, high)
        return addresses, lengths

    def _delete(self, low: int, high: int) -> None:
        if low == 0 and isinstance(self.positions, range):
            self.positions = self.positions[high:]
        else:
            del self._spelt_out()[low:high]
        del self.addresses[low:high]
        del self.lengths[low:high]

    def _spelt_out(self) -> array[int]:
        if isinstance(self.positions, range):
            self.positions = array("Q", self.positions)
        return self.positions


def _last_position(block: Slots) -> int:
    return block.positions[-1]


def _last_address(block: Slots) -> int:
    return block.addresses[-1]


class Index:
    __slots__ = ("blocks",)

    def __init__(self) -> None:
        self.blocks: list[Slots] = []  # none is empty

    def extend(
        self, positions: Sequence[int], addresses: Sequence[int], lengths: Sequence[int]
    ) -> None:
        blocks = self.blocks
        low = 0
        while low < len(positions):
            if not blocks or len(blocks[-1].lengths) == BLOCK_SIZE:
                blocks.append(Slots())
            high = low + BLOCK_SIZE - len(blocks[-1].lengths)
            blocks[-1].extend(positions[low:high], addresses[low:high], lengths[low:high])
            low = high

    def remove(self, bounds: list[int]) -> Iterator[Columns]:
        """Take out whatever lies within these rising starts and stops, a block at a time."""
        blocks, low = self.blocks, 0
        while low < len(bounds):
            at = bisect_left(blocks, bounds[low], key=_last_position)
            if at == len(blocks):
                break
            block = blocks[at]
            high = bisect_right(bounds, block.positions[-1], low)
            removed = block.take(bounds[low : high + (high & 1)])
            low = high - (high & 1)  # a range that is still open may reach into the next block
            if not block.lengths:
                del blocks[at]
            yield removed

    def reaches(self, position: int) -> bool:
        """Whether it holds this position or a later one."""
        return bool(self.blocks) and self.blocks[-1].positions[-1] >= position

    def holds(self, position: int) -> bool:
        return self.reaches(position) and self.starting_at(position, 1, 0).positions[0] == position

    def look_up(self, positions: list[int], size: int) -> Slots:
        """The first of these rising positions, up to `size` bytes, but at least one."""
        addresses: list[int] = []
        lengths: list[int] = []
        for position in positions:
            block = self.blocks[bisect_left(self.blocks, position, key=_last_position)]
            at = bisect_left(block.positions, position)
            size -= block.lengths[at]
            if lengths and size < 0:
                break
            addresses.append(block.addresses[at])
            lengths.append(block.lengths[at])
        found = Slots()
        found.extend(positions[: len(lengths)], addresses, lengths)
        return found

    def starting_at(self, position: int, count: int, size: int) -> Slots:
        """Up to `count` messages within one block and `size` bytes, but at least one."""
        block = self.blocks[bisect_left(self.blocks, position, key=_last_position)]
        low = bisect_left(block.positions, position)
        fitting = bisect_right(list(accumulate(block.lengths[low : low + count])), size)
        found = Slots()
        found.copy_from(block, low, low + max(1, fitting))
        return found

    def between(self, start: int, stop: int) -> Iterator[Slots]:
        """The messages at these addresses, which are bounds of segments, a block at a time."""
        for block, low, high in self._stretches(start, stop):
            found = Slots()
            found.copy_from(block, low, high)
            yield found

    def relocate(self, start: int, stop: int, moved: dict[int, int]) -> Iterator[None]:
        for block, low, high in self._stretches(start, stop):
            block.addresses[low:high] = array(
                "Q", [moved[old] for old in block.addresses[low:high]]
            )
            yield None

    def _stretches(self, start: int, stop: int) -> list[tuple[Slots, int, int]]:
        stretches = []
        at = bisect_left(self.blocks, start, key=_last_address)
        while at < len(self.blocks) and self.blocks[at].addresses[0] < stop:
            block = self.blocks[at]
            low, high = bisect_left(block.addresses, start), bisect_left(block.addresses, stop)
            if low < high:
                stretches.append((block, low, high))
            at += 1
        return stretches
