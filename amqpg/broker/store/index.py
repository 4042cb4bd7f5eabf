"""Where one subqueue's messages lie in the log, in 12 bytes each."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from amqpg.broker.store.ranges import first_from

#: Small enough that removing one message from the middle of a block is cheap.
BLOCK_SIZE = 1024
_NO_POSITIONS = range(0)
_ANY_SIZE = 1 << 62


class Slots:
    """Messages as three columns, by rising position.

    Addresses rise from segment to segment, though not within one. That is enough to bisect them
    for a segment's bounds.
    """

    __slots__ = ("positions", "addresses", "lengths")

    def __init__(self) -> None:
        #: A range as long as there is no gap, which saves 8 bytes a message.
        self.positions: range | array[int] = _NO_POSITIONS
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

    def take(self, bounds: list[int]) -> Slots:
        """Remove what lies within these rising starts and stops. The result lacks positions."""
        taken = Slots()
        addresses, lengths = taken.addresses, taken.lengths
        low = 0
        for at in range(0, len(bounds), 2):
            start, stop = bounds[at], bounds[at + 1]
            low = self._find(start, low)
            if low == len(self.lengths) or self.positions[low] >= stop:
                continue
            if low and stop - start == 1:  # an ack out of order, which this spares five slices
                del self._spelt_out()[low]
                addresses.append(self.addresses.pop(low))
                lengths.append(self.lengths.pop(low))
            else:
                high = self._find(stop, low)
                addresses += self.addresses[low:high]
                lengths += self.lengths[low:high]
                self._delete(low, high)
        return taken

    def _find(self, position: int, low: int) -> int:
        """Where the positions from this one on begin, given that none stands before `low`."""
        positions = self.positions
        if isinstance(positions, range):
            return min(max(position - positions.start, low), len(positions))
        return first_from(positions, position, low)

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
            if low or high < len(positions):
                blocks[-1].extend(positions[low:high], addresses[low:high], lengths[low:high])
            else:
                blocks[-1].extend(positions, addresses, lengths)
            low = high

    def remove(self, bounds: list[int]) -> Slots | None:
        """Take out what one block has within these rising starts and stops.

        The ranges that this finishes leave `bounds`, so call it until none is left.
        """
        blocks, at = self.blocks, 0
        if blocks and _last_position(blocks[0]) < bounds[0]:
            at = bisect_left(blocks, bounds[0], key=_last_position)
        if at == len(blocks):
            bounds.clear()
            return None
        removed = block = blocks[at]
        high = bisect_right(bounds, block.positions[-1])
        if high != 1 or bounds[0] > block.positions[0]:  # or the first range covers it all
            removed = block.take(bounds[: high + (high & 1)])
        if removed is block or not block.lengths:
            del blocks[at]
        del bounds[: high - (high & 1)]  # a range that is still open may reach into the next block
        if not blocks:
            bounds.clear()
        return removed

    def reaches(self, position: int) -> bool:
        """Whether it holds this position or a later one."""
        return bool(self.blocks) and self.blocks[-1].positions[-1] >= position

    def holds(self, position: int) -> bool:
        return self.reaches(position) and self.starting_at(position, 1, 0).positions[0] == position

    def look_up(self, positions: list[int], size: int) -> Slots:
        """The first of these rising positions, up to `size` bytes, but at least one."""
        addresses: list[int] = []
        lengths: list[int] = []
        block, at = Slots(), 0
        for position in positions:
            at = block._find(position, at)
            if at == len(block.lengths):
                block = self.blocks[bisect_left(self.blocks, position, key=_last_position)]
                at = block._find(position, 0)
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

    def within(self, start: int, stop: int, count: int, size: int) -> Slots:
        """As `starting_at`, but only below `stop`, so there may be none."""
        if start >= stop or not self.reaches(start):
            return Slots()
        found = self.starting_at(start, min(count, stop - start), size)
        if found.positions[-1] < stop:
            return found
        some = Slots()
        some.copy_from(found, 0, bisect_left(found.positions, stop))
        return some

    def measure(self, start: int, stop: int) -> tuple[int, int]:
        """Of the messages at these positions: where the last one ends, and their stored bytes."""
        size = 0
        while (found := self.within(start, stop, BLOCK_SIZE, _ANY_SIZE)).lengths:
            start, size = found.positions[-1] + 1, size + sum(found.lengths)
        return start, size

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
