"""What the reader's process does beside reading: it looks after parked events and dedup rows.

The jobs are generators, which yield wherever they have to wait. They begin anew with each term.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import sqlalchemy as sa

import amqpg
from amqpg.errors import describe
from amqpg_outbox.background import is_interrupt
from amqpg_outbox.db import sqlite
from amqpg_outbox.db.bulk import IsEach, in_chunks
from amqpg_outbox.db.clock import Now, to_ms
from amqpg_outbox.db.inbox_tables import PARKED, PARKING
from amqpg_outbox.subscriber.filing import fingerprints_of
from amqpg_outbox.subscriber.queues import Topology, each_parked
from amqpg_outbox.subscriber.reader import PREFETCH, Reader, Term
from amqpg_outbox.subscriber.store import Store

log = logging.getLogger("amqpg_outbox.subscriber")

_TICK = 0.5
_TIMEOUT = 2.0
_PAUSE_AFTER_ERROR = 5.0
_COUNT_INTERVAL = 2.0
_REPORT_INTERVAL = 60.0
_SCAN_INTERVAL = 600.0
_PURGE_INTERVAL = 60.0
_PURGE_INTERVAL_WITH_SCAN = 3600.0

_Job = Iterator[None]


class Housekeeping:
    def __init__(
        self,
        store: Store,
        reader: Reader,
        channel: amqpg.Channel,
        topology: Topology,
        stopping: amqpg.Signal,
        *,
        holds_parked: bool,
    ) -> None:
        self._store = store
        self._reader = reader
        self._channel = channel
        self._topology = topology
        self._stopping = stopping
        self._holds_parked = holds_parked
        waiting = store.tables.waiting
        self._is_parked = store.events.is_ours & waiting.c.state.in_([PARKING, PARKED])

    def run(self) -> None:
        term: Term | None = None
        jobs: list[_Job] = []
        while not self._stopping.wait(_TICK):
            if self._reader.term is not term:
                term, jobs = self._reader.term, []
                if term is not None:
                    jobs.append(self._keep_on(self._watch_parked, term, "look at its dead queue"))
                    jobs.append(self._keep_on(self._note_depth, term, "count its dead queue"))
                    jobs.append(self._keep_on(self._watch_stranded, term, "look at its inbox"))
                    if self._store.inbox.retention is not None:
                        jobs.append(self._keep_on(self._purge, term, "purge old dedup rows"))
            for job in jobs:
                next(job)

    def _keep_on(self, job: Callable[[Term], _Job], term: Term, what: str) -> _Job:
        while True:
            try:
                yield from job(term)
            except BaseException as error:
                if isinstance(error, GeneratorExit) or is_interrupt(error):
                    raise
                if not self._stopping.is_set():
                    log.warning("%r cannot %s: %r", self._store.name, what, describe(error))
            yield from _pause(_PAUSE_AFTER_ERROR)

    # Parked events

    def _watch_parked(self, term: Term) -> _Job:
        """An event that holds a key must be in the dead queue, where an operator can release it.

        Looking through that queue takes time, and hides its messages meanwhile. So it is done when
        the counts show a loss, and otherwise only a while after more events were parked.
        """
        surplus = known = 0
        pause, scan_seconds = _TICK, 0.0
        next_report, next_scan = 0.0, math.inf
        while True:
            yield
            held, depth = self._count_parked()
            if not held:
                surplus, known, pause, next_scan = 0, 0, _TICK, math.inf
                continue
            if not self._holds_parked:  # they were parked under the other setting
                self._store.write(lambda c: self._store.events.release(c, self._tickets(c)))
                continue
            if (now := time.monotonic()) >= next_report:
                next_report = now + _REPORT_INTERVAL
                self._report_held_keys()
            if held > known:  # other messages could hide the loss of a new one from the counts
                next_scan = min(next_scan, now + max(10 * _TICK, 20 * scan_seconds))
            if depth - held < surplus:  # or a copy is just on its way in or out
                yield from self._await_backlog(term, or_full=True)
                held, depth = self._count_parked()
            is_short, known, surplus = depth - held < surplus, held, max(0, depth - held)
            if held and (is_short or now >= next_scan):
                began = time.monotonic()
                lost = self._find_lost_copies()
                scan_seconds, next_scan = time.monotonic() - began, began + _SCAN_INTERVAL
                if lost:
                    yield from self._await_backlog(term, or_full=True)  # or they were replayed
                    self._park_again(lost)
                if is_short:  # somebody may be taking them as fast as they come
                    yield from _pause(pause)
                    pause = min(2 * pause, _SCAN_INTERVAL)

    def _note_depth(self, term: Term) -> _Job:
        """For a status without the broker: the inbox does not keep track of all that is parked."""
        store, subscribers = self._store, self._store.tables.subscribers
        noting = subscribers.update().where(subscribers.c.scope == store.scope)
        noted = None
        while True:
            if (depth := self._depth(self._topology.parking.dead_queue)) != noted:
                store.write(lambda connection: connection.execute(noting, {"dead": depth}))
                noted = depth
            yield from _pause(_COUNT_INTERVAL)

    def _count_parked(self) -> tuple[int, int]:
        """The parked events that hold keys and, if there are any, the dead queue's messages."""
        counting = sa.select(sa.func.count()).where(self._is_parked)
        held = self._store.read(lambda connection: connection.execute(counting).scalar_one())
        return held, held and self._depth(self._topology.parking.dead_queue)

    def _tickets(self, connection: sa.Connection) -> dict[str, Any]:
        waiting = self._store.tables.waiting
        finding = sa.select(*waiting.c["fingerprint", "ticket", "lane"])
        finding = finding.where(self._store.events.is_ours, waiting.c.state == PARKED)
        return {row.fingerprint: row for row in connection.execute(finding)}

    def _find_lost_copies(self) -> dict[str, Any]:
        queue = self._look_at(self._topology.parking.dead_queue)
        if queue is not None and queue.consumer_count:
            return {}  # whoever that is has them, or wants them gone
        parked = self._store.read(self._tickets)
        return {each: parked[each] for each in parked.keys() - self._scan_dead_queue()}

    def _park_again(self, lost: dict[str, Any]) -> None:
        store, waiting = self._store, self._store.tables.waiting

        def park_again(connection: sa.Connection) -> int:
            lanes = store.events.lock(connection, (row.lane for row in lost.values()))
            now = self._tickets(connection)
            still = [each for each in lost if now.get(each) == lost[each]]
            again = waiting.update().where(store.events.is_ours, IsEach(waiting.c.fingerprint))
            for chunk in in_chunks(still):
                connection.execute(again.values(state=PARKING, due_ms=0), chunk)
            store.events.refresh(connection, lanes)
            return len(still)

        if count := store.write(park_again):
            log.warning(
                "%d parked events that hold keys have gone from %r, and are put back; to let "
                "their keys move on, use `amqpg-outbox dead discard`",
                count,
                self._topology.parking.dead_queue,
            )

    def _scan_dead_queue(self) -> set[str]:
        """The fingerprints of its events. Another connection's lock keeps operators' calls out."""
        found: set[str] = set()
        if self._depth(self._topology.parking.dead_queue):
            with (
                self._channel.connection.clone() as connection,
                each_parked(connection, self._topology.queue, patience=0) as (_, deliveries),
            ):
                for delivery in deliveries:
                    if self._stopping.is_set():
                        raise amqpg.Closed("the subscriber stops")
                    found.update(fingerprints_of(self._store.name, delivery))
        return found

    def _report_held_keys(self) -> None:
        status = self._store.status()
        parked = [held for held in status.held_keys if held.cause == "parked"]
        if parked:
            log.warning(
                "%r holds %d keys behind events that are parked in %r: %s",
                self._store.name,
                status.held["parked"],
                self._topology.parking.dead_queue,
                ", ".join(f"{h.key!r} for {h.age:.0f} s, with {h.behind} behind" for h in parked),
            )

    def _watch_stranded(self, term: Term) -> _Job:
        """After a change of the name or the queue, nobody works on what was filed before."""
        store, subscribers = self._store, self._store.tables.subscribers
        keys, processes = store.tables.keys, store.tables.processes
        is_alive = (processes.c.scope == subscribers.c.scope) & (processes.c.expires_ms >= Now())
        finding = sa.select(*subscribers.c["name", "queue"]).where(
            (subscribers.c.name == store.name) != (subscribers.c.queue == store.queue),
            sa.exists().where(keys.c.scope == subscribers.c.scope),
            ~sa.exists().where(is_alive),
        )
        while True:
            for name, queue in store.read(lambda connection: connection.execute(finding).all()):
                log.warning(
                    "events wait in the inbox for the subscriber %r of the queue %r, which does "
                    "not run; start it with that name and queue until they are done",
                    name,
                    queue,
                )
            yield from _pause(_REPORT_INTERVAL)

    # Dedup rows

    def _purge(self, term: Term) -> _Job:
        """A row goes once all copies that came within the retention have been seen and acked."""
        store, processed = self._store, self._store.tables.processed
        assert store.inbox.retention is not None
        retention = store.inbox.retention
        oldest = sa.select(Now(), sa.func.min(processed.c.processed_ms))
        oldest = oldest.where(processed.c.subscriber == store.name)
        while True:
            now_ms, oldest_ms = store.read(lambda connection: connection.execute(oldest).one())
            parked: set[str] = set()
            if oldest_ms is not None and oldest_ms < now_ms - to_ms(retention):
                # The queues are looked at in the order in which a copy goes through them.
                parked = self._scan_dead_queue()
                self._renew_dedup_rows(parked)
                delays = self._topology.parking.delays_ms
                now_ms -= max((ms for name, ms in delays.items() if self._depth(name)), default=0)
                yield from self._await_backlog(term)
                filed = term.filed
                while term.settled < filed:
                    yield
                yield from self._delete_before(self._note_caught_up(now_ms) - to_ms(retention))
            interval = _PURGE_INTERVAL_WITH_SCAN if parked else _PURGE_INTERVAL
            yield from _pause(min(retention / 2, interval))

    def _renew_dedup_rows(self, fingerprints: set[str]) -> None:
        processed = self._store.tables.processed
        renewing = processed.update().where(IsEach(processed.c.fingerprint))
        renewing = renewing.values(processed_ms=Now())
        found = self._store.read(lambda c: self._store.events.processed(c, fingerprints))
        for chunk in in_chunks(found):
            self._store.write(lambda c, chunk=chunk: c.execute(renewing, chunk))  # type: ignore[misc]

    def _note_caught_up(self, now_ms: int) -> int:
        """Return how far all queues have come that share these dedup rows, and still exist."""
        store, subscribers = self._store, self._store.tables.subscribers
        noting = subscribers.update().where(subscribers.c.scope == store.scope)
        store.write(lambda connection: connection.execute(noting.values(caught_up_ms=now_ms)))
        finding = subscribers.select().where(subscribers.c.name == store.name)
        rows = store.read(lambda connection: connection.execute(finding).all())
        living = [row.caught_up_ms for row in rows if self._look_at(row.queue) is not None]
        return min([now_ms, *living])

    def _delete_before(self, limit_ms: int) -> _Job:
        store = self._store
        batches = store.inbox.purge(store.database, store.name, limit_ms)
        slice_ends = time.monotonic() + _TICK
        while True:
            with store.lock:
                if next(batches, None) is None:
                    return
            sqlite.let_waiters_pass()
            if time.monotonic() > slice_ends:
                yield
                slice_ends = time.monotonic() + _TICK

    # The broker

    def _await_backlog(self, term: Term, *, or_full: bool = False) -> _Job:
        """Wait until the reader has filed all that is in its queues now."""
        queue = self._topology.queue
        depth = self._depth(queue)
        enough = term.filed + PREFETCH + depth
        while True:
            yield
            # By now, what was on its way when the queue was empty has arrived.
            is_through = (not depth and term.is_idle) or term.filed >= enough
            may_end = is_through or (or_full and term.has_left_queue)
            if may_end and not self._depth(self._topology.released_queue):
                return
            depth = self._depth(queue)

    def _depth(self, name: str) -> int:
        queue = self._look_at(name)
        return 0 if queue is None else queue.message_count

    def _look_at(self, name: str) -> amqpg.Queue | None:
        try:
            return self._channel.declare_queue(name, passive=True, timeout=_TIMEOUT)
        except amqpg.NotFound:
            return None


def _pause(seconds: float) -> _Job:
    until = time.monotonic() + seconds
    yield
    while time.monotonic() < until:
        yield
