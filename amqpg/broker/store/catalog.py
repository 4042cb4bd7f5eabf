"""The durable definitions and every subqueue's state: all that a manifest must restate."""

from __future__ import annotations

from amqpg.broker.store import manifest, records
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.segments import Segment


class Catalog:
    def __init__(self) -> None:
        #: The record of each exchange, queue and binding, by an id that is never used again.
        self.definitions: dict[int, bytes] = {}
        self.next_id = 1
        self.log_states: set[LogState] = set()

    def define(self, identity: int, spec: records.Spec) -> bytes:
        record = self.definitions[identity] = records.encode_definition(identity, spec)
        self.next_id = max(self.next_id, identity + 1)
        return record

    def manifest(self, sealed: list[Segment], head: str) -> bytes:
        files = manifest.Files({s.name: s.size for s in sealed}, head, self.next_id)
        summaries = [log_state.summary() for log_state in self.log_states if log_state.durable]
        return manifest.encode(files, [*self.definitions.values(), *summaries])
