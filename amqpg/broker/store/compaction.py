"""Copy the live messages of neighbouring segments into one new file."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator

from amqpg.broker.store import framing, records
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.messages import describe_message
from amqpg.broker.store.reader import damaged_message, read_stored
from amqpg.broker.store.segments import Segment

_GAP = 1 << 20
_FIRST_MESSAGE = len(framing.FILE_HEADER) + framing.COMMIT_HEADER_SIZE + framing.RECORD_HEADER_SIZE


class Compaction:
    """Planned and finished on the hub. In between, `copy` touches nothing that the hub changes.

    The new file is a single commit, so it is never larger than the group, and can take over its
    addresses. It takes the first one's number too, so names still sort in the order of the log.
    """

    def __init__(self, group: list[Segment], log_states: Iterable[LogState]) -> None:
        self.group = group
        self._start, self._stop = group[0].start, group[-1].start + group[-1].size
        self.output = Segment(
            framing.name_segment(framing.number_of(group[0].name)), self._start, 0
        )
        self._wanted = [
            (log_state, slots)
            for log_state in log_states
            if (slots := log_state.index.between(self._start, self._stop)).lengths
        ]
        self._moved: dict[int, int] = {}
        #: How many persistent messages each queue has in the new file.
        self.copied: Counter[int] = Counter()

    def copy(self, source: Directory, target: Directory, *, skip_damaged: bool = False) -> None:
        places: dict[int, int] = {}
        for _, slots in self._wanted:
            places.update(zip(slots.addresses, slots.lengths, strict=True))

        parts: list[bytes] = []
        persistent: dict[int, tuple[int, int]] = {}  # by old address: new offset, body size
        offset = _FIRST_MESSAGE
        for segment, within in self._by_segment(places):
            for address, stored in read_stored(source, segment, within, _GAP):
                if stored is None:
                    if skip_damaged:
                        continue
                    raise damaged_message(source, segment, address)
                parts.append(stored.tobytes())
                self._moved[address] = self._start + offset
                is_persistent, body_size = describe_message(stored)
                if is_persistent:
                    persistent[address] = offset, body_size
                offset += len(stored)

        messages_header = framing.messages_header(offset - _FIRST_MESSAGE)
        payload = b"".join([messages_header, *parts, *self._placements(persistent)])
        name = self.output.name
        header = framing.commit_header(framing.mark_of(name), len(framing.FILE_HEADER), payload)
        target.create(name, framing.FILE_HEADER, header, payload)
        self.output.size = len(framing.FILE_HEADER) + len(header) + len(payload)

    def relocate(self) -> None:
        """Point the subqueues at the new file. What they settled meanwhile is in it, and dead."""
        for log_state, _ in self._wanted:
            log_state.index.relocate(self._start, self._stop, self._moved)

    def _by_segment(
        self, places: dict[int, int]
    ) -> Iterator[tuple[Segment, list[tuple[int, int]]]]:
        ordered = sorted(places.items())
        for segment in self.group:
            low = bisect_left(ordered, (segment.start, 0))
            yield segment, ordered[low : bisect_left(ordered, (segment.start + segment.size, 0))]

    def _placements(self, persistent: dict[int, tuple[int, int]]) -> Iterator[bytes]:
        for log_state, slots in self._wanted:
            if not log_state.durable:
                continue
            kept = [at for at, address in enumerate(slots.addresses) if address in persistent]
            self.copied[log_state.queue] += len(kept)
            if kept:
                yield records.encode_placement(
                    log_state.queue,
                    log_state.priority,
                    [slots.positions[at] for at in kept],
                    [persistent[slots.addresses[at]][0] for at in kept],
                    [slots.lengths[at] for at in kept],
                    [persistent[slots.addresses[at]][1] for at in kept],
                )
