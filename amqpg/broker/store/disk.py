"""The store of a broker with a data directory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from amqpg.broker.model.arguments import UNLIMITED
from amqpg.broker.model.budget import Budget
from amqpg.broker.model.registry import Definition, Key
from amqpg.broker.model.storage import (
    Backlog,
    BindingSpec,
    Discards,
    ExchangeSpec,
    QueueSpec,
    Remainder,
    Store,
    Topology,
)
from amqpg.broker.model.subqueue import Subqueue
from amqpg.broker.model.timers import Timers
from amqpg.broker.store import records, remainders
from amqpg.broker.store.directory import Directory, make_directory
from amqpg.broker.store.errors import StoreError
from amqpg.broker.store.journal import Journal
from amqpg.broker.store.log_state import TRANSIENT, LogState
from amqpg.broker.store.paging import PagedSubqueue
from amqpg.broker.store.recovery import Recovery
from amqpg.broker.store.remainders import Run
from amqpg.broker.store.scan import FoundSubqueue, OnProgress, Scan
from amqpg.broker.store.schedule import PagedSchedule
from amqpg.net.hub import IOHub, let_others_run

_Paged = PagedSubqueue | PagedSchedule


def open_store(
    directory: Path,
    *,
    io: IOHub,
    max_bytes: int | None,
    budget: Budget,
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
            return DiskStore(opened, Scan(opened, report), io, max_bytes, budget, on_flush)
        except BaseException:
            opened.close()
            raise
    except OSError as error:
        raise StoreError(f"cannot use data directory {directory}: {error}") from error


class DiskStore(Store):
    def __init__(
        self,
        directory: Directory,
        scan: Scan,
        io: IOHub,
        max_bytes: int | None,
        budget: Budget,
        on_flush: Callable[[int, float], None],
    ) -> None:
        super().__init__()
        self._directory = directory
        recovery = Recovery(directory, scan, max_bytes)
        self._catalog = recovery.catalog
        self._next_id = self._catalog.next_id
        self._subqueues: set[_Paged] = set()
        self._topology = scan.topology()
        #: Exchanges and bindings, by their encoded form.
        self._ids: dict[tuple[int, bytes], int] = {}
        #: Recovered queues that the model has yet to open.
        self._unopened: dict[tuple[str, str], tuple[int, dict[int, FoundSubqueue]]] = {}
        for identity, spec in scan.specs.items():
            if isinstance(spec, QueueSpec):
                self._unopened[spec.vhost, spec.name] = identity, scan.subqueues.get(identity, {})
            else:
                self._ids[records.encode_spec(spec)] = identity
        self._unopened_remainders = {
            identity: (found, scan.subqueues[identity])
            for identity, found in scan.remainders.items()
        }
        self._entry_ids: dict[tuple[str, Key], int] = {
            (each.section, each.key): identity for identity, each in scan.definitions.items()
        }
        self._journal = Journal(self, io, directory, recovery, budget, on_flush)

    def topology(self) -> Topology:
        return self._topology

    def open_queue(self, spec: QueueSpec, on_loaded: Callable[[], None]) -> Backlog:
        identity, found = self._identify(spec)
        return DiskBacklog(self, identity, spec.keeps_transient, found, on_loaded)

    def _identify(self, spec: QueueSpec) -> tuple[int, dict[int, FoundSubqueue]]:
        """A queue's id, and what recovery found of it. A new one is recorded."""
        if not spec.survives_restart:
            return TRANSIENT, {}
        return self._unopened.pop((spec.vhost, spec.name), None) or (self._define(spec), {})

    def open_schedule(self, spec: QueueSpec, timers: Timers, on_due: Callable[[], None]) -> Backlog:
        identity, subqueues = self._identify(spec)
        found = subqueues.get(0)
        if found is None or not found.count:
            found = FoundSubqueue(self.new_log_state(identity, 0))
        found.log_state.keeps_below = UNLIMITED
        schedule = PagedSchedule(self._journal, found.log_state, timers, on_due)
        schedule.count, schedule.size = found.count, found.size
        schedule.timetable = found.timetable or schedule.timetable
        self._catalog.log_states.add(found.log_state)
        self._subqueues.add(schedule)
        return ScheduleBacklog(self, identity, schedule)

    def open_remainder(self, remainder: Remainder) -> tuple[Backlog, Iterator[Discards]]:
        found, subqueues = self._unopened_remainders.pop(remainder.id)
        backlog = DiskBacklog(self, remainder.id, False, subqueues, _ignore)
        return backlog, backlog.shelve_all(found.runs())

    def open_subqueue(
        self, found: FoundSubqueue, backlog: Backlog, on_loaded: Callable[[], None]
    ) -> PagedSubqueue:
        subqueue = PagedSubqueue(self._journal, found.log_state, backlog, on_loaded)
        subqueue.count = subqueue.paged = found.count
        subqueue.size, subqueue.outline = found.size, found.outline
        if not found.count:
            subqueue.cursor = subqueue.next_position
        self._catalog.log_states.add(found.log_state)
        self._subqueues.add(subqueue)
        return subqueue

    def new_log_state(self, identity: int, priority: int) -> LogState:
        log_state = LogState(identity, priority)
        log_state.placed_below = self._catalog.floor(identity, priority)
        log_state.settle([0, log_state.placed_below])
        return log_state

    def close_subqueue(self, subqueue: _Paged) -> None:
        """It is empty, and the last seal has recorded that."""
        log_state = subqueue.log_state
        self._catalog.log_states.remove(log_state)
        # Not `placed_below`: the log may call positions gone at which it never placed a message.
        self._catalog.set_floor(log_state.queue, log_state.priority, subqueue.next_position)
        self._subqueues.remove(subqueue)
        self._journal.cache.remove(subqueue)
        subqueue.recorder.close()

    def leave_remainder(self, remainder: Remainder, runs: Iterator[Run | None]) -> None:
        self._journal.define(remainder.id, remainders.encode(remainder, runs))

    def delete_queue(self, identity: int, subqueues: list[_Paged]) -> None:
        for subqueue in subqueues:
            subqueue.on_loaded = _ignore
            subqueue.recorder.on_emptied = partial(self.close_subqueue, subqueue)
            subqueue.recorder.touch()
        if identity != TRANSIENT:
            self._delete(identity)

    def replace_definition(self, old: Definition | None, new: Definition | None) -> None:
        if old is not None:
            self._delete(self._entry_ids.pop((old.section, old.key)))
        if new is not None:
            identity = self._entry_ids[new.section, new.key] = self._new_id()
            self._journal.define(identity, records.encode_entry(identity, new))

    def add_exchange(self, spec: ExchangeSpec) -> None:
        self._ids[records.encode_spec(spec)] = self._define(spec)

    def remove_exchange(self, spec: ExchangeSpec) -> None:
        self._delete(self._ids.pop(records.encode_spec(spec)))

    def add_binding(self, spec: BindingSpec) -> None:
        self._ids[records.encode_spec(spec)] = self._define(spec)

    def remove_binding(self, spec: BindingSpec) -> None:
        self._delete(self._ids.pop(records.encode_spec(spec)))

    def _new_id(self) -> int:
        self._next_id += 1
        return self._next_id - 1

    def _define(self, spec: records.Spec) -> int:
        identity = self._new_id()
        self._journal.define(identity, records.encode_definition(identity, spec))
        return identity

    def _delete(self, identity: int) -> None:
        self._journal.define(identity, None)

    def hold(self) -> bool:
        return self._journal.hold()

    def release(self) -> None:
        self._journal.release()

    def has_room_for(self, size: int) -> bool:
        return self._journal.admission.has_room_for(size)

    def look_around(self, low_on_memory: bool) -> None:
        self._journal.check_clock()
        if low_on_memory:
            self._journal.cache.trim(0)

    def has_unsynced(self) -> bool:
        return self._journal.has_unsynced()

    def when_synced(self, callback: Callable[[bool], None]) -> None:
        self._journal.when_synced(callback)

    def when_safe(self, callback: Callable[[bool], None]) -> None:
        self._journal.when_safe(callback)

    def when_relieved(self, callback: Callable[[bool], None]) -> None:
        self._journal.when_relieved(callback)

    def stats(self) -> dict[str, int]:
        journal = self._journal
        return {
            "bytes": journal.segments.size,
            "files": len(journal.segments.ordered) + len(journal.segments.replaced),
            "paged_messages": sum(subqueue.on_disk_only() for subqueue in self._subqueues),
            "commits": journal.commits,
            "checkpoints": journal.reclaimer.checkpoints,
            "compactions": journal.reclaimer.compactions,
        }

    def close(self) -> None:
        if self._journal.closing:
            return
        for subqueue in self._subqueues:
            if isinstance(subqueue, PagedSubqueue):
                subqueue.recorder.note_stop(max(subqueue.cursor, subqueue.delivered_below))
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
        keeps_transient: bool,
        found: dict[int, FoundSubqueue],
        on_loaded: Callable[[], None],
    ) -> None:
        super().__init__()
        self._store = store
        self._identity = identity
        self._keeps_transient = keeps_transient
        self._on_loaded = on_loaded
        for subqueue in found.values():
            if subqueue.count:
                self._open(subqueue)

    def add_subqueue(self, priority: int) -> Subqueue:
        return self._open(FoundSubqueue(self._store.new_log_state(self._identity, priority)))

    def _open(self, found: FoundSubqueue) -> PagedSubqueue:
        if self._keeps_transient:
            found.log_state.keeps_below = UNLIMITED
        subqueue = self._store.open_subqueue(found, self, self._on_loaded)
        self.subqueues[found.log_state.priority] = subqueue
        return subqueue

    def remove_subqueue(self, priority: int) -> bool:
        subqueue = self.subqueues[priority]
        assert isinstance(subqueue, PagedSubqueue)
        if not subqueue.recorder.is_idle():
            return False
        self._store.close_subqueue(subqueue)
        return super().remove_subqueue(priority)

    def leave_remainder(self, spec: QueueSpec, waiting: Callable[[], Iterator[Discards]]) -> None:
        if self._identity != TRANSIENT:
            priorities = {subqueue: priority for priority, subqueue in self.subqueues.items()}
            runs = (
                Run(priorities[subqueue], start, stop, cause)
                if subqueue in priorities and cause.exchange is not None
                else None
                for subqueue, start, stop, cause, _ in waiting()
            )
            self._store.leave_remainder(Remainder(self._identity, spec.vhost, spec.name), runs)

    def shelve_all(self, runs: Iterator[Run]) -> Iterator[Discards]:
        """Take all that recovery found, and return what is left of these runs."""
        subqueues = {p: s for p, s in self.subqueues.items() if isinstance(s, PagedSubqueue)}
        for subqueue in subqueues.values():
            subqueue.shelve_all()
        return _still_waiting(runs, subqueues)

    def delete(self) -> None:
        self._on_loaded = _ignore
        subqueues = self.subqueues.values()
        self._store.delete_queue(
            self._identity, [s for s in subqueues if isinstance(s, PagedSubqueue)]
        )


class ScheduleBacklog(Backlog):
    def __init__(self, store: DiskStore, identity: int, schedule: PagedSchedule) -> None:
        super().__init__()
        self._store = store
        self._identity = identity
        self._schedule = self.subqueues[0] = schedule

    def delete(self) -> None:
        super().delete()
        self._store.delete_queue(self._identity, [self._schedule])


def _still_waiting(runs: Iterator[Run], subqueues: dict[int, PagedSubqueue]) -> Iterator[Discards]:
    for priority, start, stop, cause in runs:
        if priority in subqueues:
            end, size = subqueues[priority].log_state.index.measure(start, stop)
            if size:
                yield Discards(subqueues[priority], start, end, cause, size)


def _ignore() -> None:
    """Stands in for the callback of a queue that was deleted."""
