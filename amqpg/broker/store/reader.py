"""Read messages back from the log. This runs off the hub."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from weakref import WeakValueDictionary

from amqpg.broker.model.message import Message
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.errors import StoreDamaged
from amqpg.broker.store.index import Slots
from amqpg.broker.store.messages import decode_message, is_sound
from amqpg.broker.store.segments import Segment

# Each call gives up the GIL and may wait for it, so neighbours are read together. The limits keep
# the work between two calls, during which the hub waits, to about a millisecond.
_READ_SIZE = 1 << 20
_READ_COUNT = 1024
_LOAD_GAP = 16 << 10

_SHARED_FROM = 16 << 10


def read_stored(
    directory: Directory, segment: Segment, places: Iterable[tuple[int, int]], gap: int
) -> Iterator[tuple[int, memoryview | None]]:
    """For each (address, length), the address and the stored message, or None if it is damaged.

    Up to `gap` unwanted bytes between two messages are read to save a call.
    """
    batches: list[list[tuple[int, int]]] = []
    start = end = 0
    for place in sorted(places):
        address = place[0]
        if (
            not batches
            or address - end > gap
            or address - start > _READ_SIZE
            or len(batches[-1]) == _READ_COUNT
        ):
            batches.append([])
            start = address
        batches[-1].append(place)
        end = address + place[1]
    if not batches:
        return
    with directory.opened(segment.name) as file:
        for batch in batches:
            start, end = batch[0][0], sum(batch[-1])
            data = memoryview(file.read(start - segment.start, end - start))
            for address, length in batch:
                stored = data[address - start : address - start + length]
                yield address, stored if is_sound(stored) else None


def damaged_message(directory: Directory, segment: Segment, address: int) -> StoreDamaged:
    return StoreDamaged(
        f"{directory.path / segment.name} is damaged at offset {address - segment.start}:"
        " a message fails its checksum; stop the broker and run `amqpg store check`"
    )


class Reader:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        # Queues that page the same large message in get one copy between them.
        self._shared: WeakValueDictionary[tuple[str, int], Message] = WeakValueDictionary()

    def load(self, slots: Slots, parts: list[tuple[Segment, int, int]]) -> list[Message]:
        found: dict[int, Message] = {}
        for segment, low, high in parts:
            wanted = []
            for place in zip(slots.addresses[low:high], slots.lengths[low:high], strict=True):
                if place[1] >= _SHARED_FROM and (
                    held := self._shared.get((segment.name, place[0]))
                ):
                    found[place[0]] = held
                else:
                    wanted.append(place)
            for address, stored in read_stored(self._directory, segment, wanted, _LOAD_GAP):
                if stored is None:
                    raise damaged_message(self._directory, segment, address)
                message = found[address] = decode_message(stored)
                if len(stored) >= _SHARED_FROM:
                    self._shared[segment.name, address] = message
        return [found[address] for address in slots.addresses]
