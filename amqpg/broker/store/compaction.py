"""Copy the live messages of neighbouring segments into one new file."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

from amqpg.broker.store import framing, records
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.index import Slots
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.messages import describe_message
from amqpg.broker.store.reader import damaged_message, read_stored
from amqpg.broker.store.segments import Segment
from amqpg.broker.store.steps import Steps

_GAP = 1 << 20
_FIRST_MESSAGE = len(framing.FILE_HEADER) + framing.COMMIT_HEADER_SIZE + framing.RECORD_HEADER_SIZE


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
        places: dict[int, int] = {}
        for _, slots in self._wanted:
            places.update(zip(slots.addresses, slots.lengths, strict=True))

        parts: list[bytes] = []
        described: dict[int, tuple[bool, int]] = {}  # by old address: persistent, body size
        offset = _FIRST_MESSAGE
        for segment, within in self._by_segment(places):
            for address, stored in read_stored(source, segment, within, _GAP):
                if stored is None:
                    if skip_damaged:
                        continue
                    raise damaged_message(source, segment, address)
                parts.append(stored.tobytes())
                self._moved[address] = self._start + offset
                described[address] = describe_message(stored)
                offset += len(stored)

        messages_header = framing.messages_header(offset - _FIRST_MESSAGE)
        payload = b"".join([messages_header, *parts, *self._placements(described)])
        name = self.output.name
        header = framing.commit_header(framing.mark_of(name), len(framing.FILE_HEADER), payload)
        target.create(name, framing.FILE_HEADER, header, payload)
        self.output.size = len(framing.FILE_HEADER) + len(header) + len(payload)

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

    def _by_segment(
        self, places: dict[int, int]
    ) -> Iterator[tuple[Segment, list[tuple[int, int]]]]:
        ordered = sorted(places.items())
        for segment in self.group:
            low = bisect_left(ordered, (segment.start, 0))
            yield segment, ordered[low : bisect_left(ordered, (segment.start + segment.size, 0))]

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
