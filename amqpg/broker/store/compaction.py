"""Copy the live messages of neighbouring segments into one new file."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator

from amqpg.broker.store import framing, records
from amqpg.broker.store.directory import Directory, File
from amqpg.broker.store.index import Slots
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.messages import describe_message
from amqpg.broker.store.reader import damaged_message, read_stored
from amqpg.broker.store.segments import Segment
from amqpg.broker.store.steps import Steps
from amqpg.broker.store.window import Window

_GAP = 1 << 20
_PLACES_AT_ONCE = 4096
_PAYLOAD = len(framing.FILE_HEADER) + framing.COMMIT_HEADER_SIZE
_FIRST_MESSAGE = _PAYLOAD + framing.RECORD_HEADER_SIZE


class Compaction:
    """Planned and finished on the hub. In between, `copy` touches nothing that the hub changes.

    The new file is a single commit, so it is never larger than the group, and can take over its
    addresses. It takes the first one's number too, so names still sort in the order of the log.
    """

    def __init__(self, group: list[Segment]) -> None:
        self.group = group
        self._start, self._stop = group[0].start, group[-1].start + group[-1].size
        self.output = Segment(
            framing.name_segment(framing.number_of(group[0].name)), self._start, 0
        )
        self._wanted: list[tuple[LogState, Slots]] = []
        self._moved: dict[int, int] = {}
        #: How many persistent messages each queue has in the new file.
        self.copied: Counter[int] = Counter()

    def plan(self, log_states: list[LogState]) -> Steps:
        for log_state in log_states:
            for slots in log_state.index.between(self._start, self._stop):
                self._wanted.append((log_state, slots))
                yield None
            yield None

    def copy(self, source: Directory, target: Directory, *, skip_damaged: bool = False) -> None:
        """A piece at a time. The headers come last: nothing names the file until it is synced."""
        name, start = self.output.name, len(framing.FILE_HEADER)
        with target.created(name) as file:
            described: dict[int, tuple[bool, int]] = {}  # by old address: persistent, body size
            end = _append(file, _FIRST_MESSAGE, self._messages(source, described, skip_damaged))
            file.write(_PAYLOAD, framing.messages_header(end - _FIRST_MESSAGE))
            end = _append(file, end, self._placements(described))
            payload = framing.in_pieces(Window(file, end), _PAYLOAD, end)
            header = framing.header_of(framing.mark_of(name), start, end - _PAYLOAD, payload)
            file.write(0, framing.FILE_HEADER, header)
        self.output.size = end

    def relocate(self) -> Steps:
        """Point the subqueues at the new file. What they settled meanwhile is in it, and dead."""
        for log_state in dict.fromkeys(log_state for log_state, _ in self._wanted):
            yield from log_state.index.relocate(self._start, self._stop, self._moved)
        for segment in self.group:
            for address, sharers in zip(segment.shared, segment.sharers, strict=True):
                if sharers:
                    self.output.shared.append(self._moved[address])
                    self.output.sharers.append(sharers)
                yield None

    def _messages(
        self, source: Directory, described: dict[int, tuple[bool, int]], skip_damaged: bool
    ) -> Iterator[memoryview]:
        """Each is noted in `described` and `_moved`."""
        offset = _FIRST_MESSAGE
        for segment, places in self._places():
            for address, stored in read_stored(source, segment, places, _GAP):
                if stored is None:
                    if skip_damaged:
                        continue
                    raise damaged_message(source, segment, address)
                self._moved[address] = self._start + offset
                described[address] = describe_message(stored)
                offset += len(stored)
                yield stored

    def _places(self) -> Iterator[tuple[Segment, list[tuple[int, int]]]]:
        """The address and length of each wanted message, in order, some at a time."""
        lengths: dict[int, int] = {}
        for _, slots in self._wanted:
            lengths.update(zip(slots.addresses, slots.lengths, strict=True))
        addresses = sorted(lengths)
        for segment in self.group:
            low = bisect_left(addresses, segment.start)
            high = bisect_left(addresses, segment.start + segment.size)
            for at in range(low, high, _PLACES_AT_ONCE):
                some = addresses[at : min(at + _PLACES_AT_ONCE, high)]
                yield segment, [(address, lengths[address]) for address in some]

    def _placements(self, described: dict[int, tuple[bool, int]]) -> Iterator[bytes]:
        for log_state, slots in self._wanted:
            kept = [
                (position, self._moved[address] - self._start, length, described[address][1])
                for position, address, length in zip(
                    slots.positions, slots.addresses, slots.lengths, strict=True
                )
                if address in described and log_state.keeps(position, described[address][0])
            ]
            if kept:
                self.copied[log_state.queue] += len(kept)
                columns = zip(*kept, strict=True)
                yield records.encode_placement(log_state.queue, log_state.priority, *columns)


def _append(file: File, offset: int, parts: Iterable[bytes | memoryview]) -> int:
    """Write them from `offset` on, and return where they end."""
    piece = bytearray()
    for part in parts:
        piece += part
        if len(piece) >= framing.PIECE_SIZE:
            file.write(offset, piece)
            offset, piece = offset + len(piece), bytearray()
    if piece:
        file.write(offset, piece)
    return offset + len(piece)
