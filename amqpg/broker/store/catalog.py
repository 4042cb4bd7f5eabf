"""All that a manifest must restate, as of the last sealed commit."""

from __future__ import annotations

from amqpg.broker.store import manifest, records
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.segments import Segment
from amqpg.broker.store.steps import Steps


class Catalog:
    def __init__(self) -> None:
        #: The record of each exchange, queue, binding, entry and remainder. No id is used again,
        #: but a remainder takes over its queue's.
        self.definitions: dict[int, bytes] = {}
        self.next_id = 1
        self.clock_lead = 0
        self.log_states: set[LogState] = set()
        #: All that is kept of an empty subqueue, by queue and priority: the position below which
        #: everything is gone. Old segments may still place messages there.
        self._floors: dict[int, dict[int, int]] = {}
        self._encoded_floors: dict[int, bytes] = {}

    def apply(self, identity: int, record: bytes | None) -> bytes:
        """Add a definition, or with None delete one. Return the record that says so."""
        if record is None:
            del self.definitions[identity]
            self._floors.pop(identity, None)
            self._encoded_floors.pop(identity, None)
            return records.encode_deletion(identity)
        self.definitions[identity] = record
        self.next_id = max(self.next_id, identity + 1)
        return record

    def floor(self, queue: int, priority: int) -> int:
        return self._floors.get(queue, {}).get(priority, 0)

    def set_floor(self, queue: int, priority: int, position: int) -> None:
        if position and queue in self.definitions:
            self._floors.setdefault(queue, {})[priority] = position
            self._encoded_floors.pop(queue, None)

    def prepare_manifest(self) -> Steps:
        """Do the costly part of `manifest` beforehand."""
        for log_state in list(self.log_states):
            if log_state.durable:
                yield from log_state.summarize()
        for queue in list(self._floors):
            self._encode_floors(queue)
            yield None

    def manifest(self, sealed: list[Segment], head: str) -> bytes:
        files = manifest.Files({s.name: s.size for s in sealed}, head, self.next_id)
        state = [records.encode_clock(self.clock_lead)] if self.clock_lead else []
        state += self.definitions.values()
        state += [self._encode_floors(queue) for queue in self._floors]
        state += [each.summary() for each in self.log_states if each.queue in self.definitions]
        return manifest.encode(files, state)

    def _encode_floors(self, queue: int) -> bytes:
        if queue not in self._encoded_floors:
            self._encoded_floors[queue] = b"".join(
                records.encode_progress(queue, priority, 0, [0, floor], {})
                for priority, floor in self._floors[queue].items()
            )
        return self._encoded_floors[queue]
