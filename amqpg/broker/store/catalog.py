"""The durable definitions and every lane's ledger: all that a manifest must restate."""

from __future__ import annotations

from amqpg.broker.store import manifest, records
from amqpg.broker.store.ledger import Ledger
from amqpg.broker.store.segments import Segment


class Catalog:
    def __init__(self) -> None:
        #: The record of each exchange, queue and binding, by an id that is never used again.
        self.definitions: dict[int, bytes] = {}
        self.next_id = 1
        self.ledgers: set[Ledger] = set()

    def define(self, identity: int, spec: records.Spec) -> bytes:
        record = self.definitions[identity] = records.encode_definition(identity, spec)
        self.next_id = max(self.next_id, identity + 1)
        return record

    def manifest(self, sealed: list[Segment], head: str) -> bytes:
        files = manifest.Files({s.name: s.size for s in sealed}, head, self.next_id)
        summaries = [ledger.summary() for ledger in self.ledgers if ledger.durable]
        return manifest.encode(files, [*self.definitions.values(), *summaries])
