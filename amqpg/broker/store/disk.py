"""The store of a broker with a data directory."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from amqpg.broker.model.lane import Lane
from amqpg.broker.model.storage import (
    Backlog,
    BindingSpec,
    ExchangeSpec,
    QueueSpec,
    Store,
    Topology,
)
from amqpg.broker.store import records
from amqpg.broker.store.directory import Directory, make_directory
from amqpg.broker.store.errors import StoreError
from amqpg.broker.store.journal import Journal
from amqpg.broker.store.ledger import TRANSIENT, Ledger
from amqpg.broker.store.paging import PagedLane
from amqpg.broker.store.recovery import recover
from amqpg.broker.store.survey import FoundLane, OnProgress, Survey
from amqpg.net.hub import IOHub, let_others_run


def open_store(
    directory: Path,
    *,
    io: IOHub,
    max_bytes: int | None,
    on_flush: Callable[[int, float], None],
    on_progress: OnProgress | None,
) -> Store:
    """Lock and recover `directory`, creating it if need be. Call it in a greenlet on `io`.

    `on_flush` gets each commit's bytes and seconds, `on_progress` the bytes read and in all.
    """

    def report(done: int, total: int) -> None:
        if on_progress is not None:
            on_progress(done, total)
        let_others_run()

    try:
        make_directory(directory)
        opened = Directory(directory)
        try:
            return DiskStore(opened, Survey(opened, report), io, max_bytes, on_flush)
        except BaseException:
            opened.close()
            raise
    except OSError as error:
        raise StoreError(f"cannot use data directory {directory}: {error}") from error


class DiskStore(Store):
    def __init__(
        self,
        directory: Directory,
        survey: Survey,
        io: IOHub,
        max_bytes: int | None,
        on_flush: Callable[[int, float], None],
    ) -> None:
        super().__init__()
        self._directory = directory
        self._catalog, segments = recover(directory, survey)
        self._lanes: set[PagedLane] = set()
        self._topology = survey.topology()
        #: Exchanges and bindings, by their encoded form.
        self._ids: dict[tuple[int, bytes], int] = {}
        #: Recovered queues that the model has yet to open.
        self._unopened: dict[tuple[str, str], tuple[int, dict[int, FoundLane]]] = {}
        for identity, spec in survey.specs.items():
            if isinstance(spec, QueueSpec):
                self._unopened[spec.vhost, spec.name] = identity, survey.lanes.get(identity, {})
            else:
                self._ids[records.encode_spec(spec)] = identity
        self._journal = Journal(self, io, directory, self._catalog, segments, max_bytes, on_flush)

    def topology(self) -> Topology:
        return self._topology

    def open_queue(self, spec: QueueSpec, on_loaded: Callable[[], None]) -> Backlog:
        found: dict[int, FoundLane] = {}
        if not spec.survives_restart:
            identity = TRANSIENT
        elif (spec.vhost, spec.name) in self._unopened:
            identity, found = self._unopened.pop((spec.vhost, spec.name))
        else:
            identity = self._define(spec)
        return DiskBacklog(self, identity, found, on_loaded)

    def open_lane(self, found: FoundLane, on_loaded: Callable[[], None]) -> PagedLane:
        lane = PagedLane(self._journal, found.ledger, on_loaded, found.count, found.size)
        self._catalog.ledgers.add(found.ledger)
        self._lanes.add(lane)
        return lane

    def delete_queue(self, identity: int, lanes: list[PagedLane]) -> None:
        for lane in lanes:
            lane.delete()
            self._catalog.ledgers.remove(lane.ledger)
            self._lanes.remove(lane)
        if identity != TRANSIENT:
            self._delete(identity)

    def add_exchange(self, spec: ExchangeSpec) -> None:
        self._ids[records.encode_spec(spec)] = self._define(spec)

    def remove_exchange(self, spec: ExchangeSpec) -> None:
        self._delete(self._ids.pop(records.encode_spec(spec)))

    def add_binding(self, spec: BindingSpec) -> None:
        self._ids[records.encode_spec(spec)] = self._define(spec)

    def remove_binding(self, spec: BindingSpec) -> None:
        self._delete(self._ids.pop(records.encode_spec(spec)))

    def _define(self, spec: records.Spec) -> int:
        identity = self._catalog.next_id
        self._journal.record(self._catalog.define(identity, spec))
        return identity

    def _delete(self, identity: int) -> None:
        del self._catalog.definitions[identity]
        self._journal.record(records.encode_deletion(identity))

    def has_unsynced(self) -> bool:
        return self._journal.has_unsynced()

    def when_synced(self, callback: Callable[[bool], None]) -> None:
        self._journal.when_synced(callback)

    def stats(self) -> dict[str, int]:
        journal = self._journal
        return {
            "bytes": journal.segments.size,
            "files": len(journal.segments.ordered) + len(journal.segments.replaced),
            "paged_messages": sum(lane.on_disk_only() for lane in self._lanes),
            "commits": journal.commits,
            "checkpoints": journal.upkeep.checkpoints,
            "compactions": journal.upkeep.compactions,
        }

    def close(self) -> None:
        if self._journal.closing:
            return
        for lane in self._lanes:
            lane.note_stop()
        self._journal.close()
        self._directory.close()

    def abandon(self) -> None:
        self._journal.abandon()
        self._directory.abandon()


class DiskBacklog(Backlog):
    def __init__(
        self,
        store: DiskStore,
        identity: int,
        found: dict[int, FoundLane],
        on_loaded: Callable[[], None],
    ) -> None:
        super().__init__()
        self._store = store
        self._identity = identity
        self._on_loaded = on_loaded
        self._opened: list[PagedLane] = []
        for lane in found.values():
            self._open(lane)

    def add_lane(self, priority: int) -> Lane:
        return self._open(FoundLane(Ledger(self._identity, priority)))

    def _open(self, found: FoundLane) -> PagedLane:
        lane = self.lanes[found.ledger.priority] = self._store.open_lane(found, self._on_loaded)
        self._opened.append(lane)
        return lane

    def delete(self) -> None:
        self._store.delete_queue(self._identity, self._opened)
