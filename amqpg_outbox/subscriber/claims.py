"""Which process works on which key.

A process claims keys that are due, a few more than it can start on, and frees each after one
turn. Its claims last as long as its lease. A claim only spares others the same work: what keeps
a process that has lost one from committing is the check at the end of each attempt.

Nothing here trusts that the database remembers what it was told. An event leaves its lane only
if its dedup row is there, so a failover that loses an effect brings the event back as well. So
claiming and giving back need not wait for the disk, unless a handler has `transaction=False`. Then
only the claim keeps others from overtaking its call, so that must outlast a crash of the server.
"""

from __future__ import annotations

import logging
import os
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import sqlalchemy as sa

from amqpg_outbox.db import marks
from amqpg_outbox.db.bulk import IsEach, in_chunks
from amqpg_outbox.db.clock import Now, to_ms
from amqpg_outbox.db.tables import lane_of
from amqpg_outbox.db.waiting import WaitingEvent
from amqpg_outbox.subscriber.store import Store

log = logging.getLogger("amqpg_outbox.subscriber")

#: After this long, a key with a backlog makes way for the others.
TURN_SECONDS = 0.25
_QUIET_TURN_SECONDS = 1.0  # if no other key was waiting
_MOST_EVENTS_IN_A_TURN = 100
_COMMIT_MARGIN_MS = 1000


@dataclass(eq=False, slots=True)
class Turn:
    """A claim on one key, and that key's next events."""

    lane: int
    claim: str
    mark: int
    crashed_ms: int | None
    lease_id: str
    seconds: float
    events: list[WaitingEvent] = field(default_factory=list)
    claimed_at: float = field(default_factory=time.monotonic)
    #: How many of `events` have their dedup rows.
    done: int = 0
    has_begun: bool = False
    is_batched: bool = False
    #: The other turns of its batch. They are taken and given back with it.
    companions: list[Turn] = field(default_factory=list)

    def with_companions(self) -> list[Turn]:
        return [self, *self.companions]


class Gatherer(Protocol):
    #: The most events of one key that it can use.
    depth: int

    def gather(self, turns: list[Turn], claim_more: Callable[[int], list[Turn]]) -> list[Turn]: ...


class Claims:
    def __init__(self, store: Store, lease: float, concurrency: int, batches: Gatherer) -> None:
        #: How many keys parked events held at the last renewal.
        self.parked_keys = 0
        self._batches = batches
        #: How often to `renew`. The stored lease is that much shorter, for others to see its end.
        self.interval = min(lease / 8, 2.0)
        self._store, self._events = store, store.events
        self._lease = lease
        self._concurrency = concurrency
        self._others = 0  # living processes, which are taken to have the same concurrency
        self._id: str | None = None
        # A lease's id begins with this, which stands for the types that have handlers.
        self._release = f"{lane_of(ascii(sorted(store.decoding.router.patterns))):016x}"
        self._valid_until = self._next_renewal = self._next_scan = 0.0
        self._clock_offset_ms = 0
        # No free key is due before this. It spares each look the index entries of deleted rows,
        # which PostgreSQL keeps for as long as an old snapshot or a hung handler may see them.
        self._floor_ms = 0
        keys, waiting = store.tables.keys, store.tables.waiting
        self._finding = (
            sa.select(keys.c.due_ms)
            .where(keys.c.scope == store.scope, keys.c.process_id.is_(None))
            .where(keys.c.due_ms.between(sa.bindparam("floor"), Now()))
            .order_by(keys.c.due_ms, keys.c.position)
            .limit(sa.bindparam("keys", type_=sa.Integer))
        )
        picking = self._finding.with_only_columns(*keys.c["lane", "mark", "crashed_ms"])
        self._picking = picking.with_for_update(skip_locked=True)
        self._claiming = keys.update().where(IsEach(keys.c.lane))
        self._claiming = self._claiming.values(due_ms=None, claimed_ms=Now())
        limit = sa.bindparam("events", type_=sa.Integer)
        one_more = sa.select(waiting.c.position).where(waiting.c.lane == keys.c.lane)
        one_more = one_more.order_by(waiting.c.position).limit(1).offset(limit)
        self._long_lanes = sa.select(keys.c.lane).where(
            IsEach(keys.c.lane), one_more.scalar_subquery().is_not(None)
        )
        events = sa.select(*waiting.c[WaitingEvent._fields])
        events = events.order_by(waiting.c.lane, waiting.c.position)
        self._whole_lanes = events.where(IsEach(waiting.c.lane))
        self._front = events.where(waiting.c.lane == sa.bindparam("of")).limit(limit)

    # The lease

    def holds(self, turn: Turn) -> bool:
        """Whether the turn is still this process's, as far as it can tell without asking."""
        return time.monotonic() < self._valid_until and turn.lease_id == self._id

    def is_renewal_due(self) -> bool:
        return time.monotonic() >= self._next_renewal

    def renew(self, in_hand: Collection[Turn]) -> None:
        """Extend the lease, and free the keys of processes whose leases have ended."""
        began = time.monotonic()
        self._store.check_tables()
        self._id, now_ms, expiries = self._store.write(self._renew)
        self._others = sum(expiry >= now_ms for expiry in expiries)
        self._valid_until = began + self._lease - self.interval
        self._clock_offset_ms = now_ms - to_ms(time.monotonic())
        if self._others < len(expiries) or began >= self._next_scan:
            self._store.write(lambda connection: self._free_orphans(connection, in_hand))
            self._next_scan, self._floor_ms = began + self._lease, 0
        self.parked_keys = self._store.read(self._events.count_parked_keys)
        self._next_renewal = began + self.interval

    def is_another_release_running(self, connection: sa.Connection) -> bool:
        processes = self._store.tables.processes
        is_living = (processes.c.scope == self._store.scope) & (processes.c.expires_ms >= Now())
        living = connection.scalars(sa.select(processes.c.id).where(is_living)).all()
        return not all(id.startswith(self._release) for id in living)

    def doubt(self) -> None:
        """After an error, the database may have claims of ours that we do not know of."""
        self._next_renewal = self._next_scan = 0.0

    def leave(self) -> None:
        """Free every claim now, so that the others need not wait for the lease to end."""
        processes = self._store.tables.processes

        def leave(connection: sa.Connection) -> None:
            self._free_orphans(connection, ())
            connection.execute(processes.delete().where(processes.c.id == self._id))

        if self._id is not None:
            self._store.write(leave)
            self._id = None

    # Turns

    def expect(self, since: float) -> None:
        """A transaction that began at that monotonic time has made keys due."""
        self._floor_ms = min(self._floor_ms, self._database_ms(since) - _COMMIT_MARGIN_MS)

    def is_any_due(self) -> bool:
        return bool(self._store.read(lambda connection: self._count_due(connection, 1)))

    def exchange(
        self, finished: Sequence[Turn], keys: int = 0, spare_keys: int = 0, event_seconds: float = 0
    ) -> list[Turn]:
        """Give turns back, and claim new ones, with enough events if each takes `event_seconds`.

        Beyond `keys`, it takes up to `spare_keys` of those that the other processes could not use.
        """
        left_to_others = self._others * self._concurrency

        def exchange(connection: sa.Connection) -> list[Turn]:
            if finished:
                self._give_back(
                    connection, [t for each in finished for t in each.with_companions()]
                )
            if not keys + spare_keys:
                return []
            due = self._count_due(connection, keys + spare_keys + left_to_others + 1)
            limit = keys + max(0, min(spare_keys, due - keys - left_to_others))
            wanted = {"floor": self._floor_ms, "keys": limit}
            rows = connection.execute(self._picking, wanted).all() if due and limit else []
            seconds = _QUIET_TURN_SECONDS if due <= keys else TURN_SECONDS
            events = int(min(seconds / max(event_seconds, 1e-6) + 1, _MOST_EVENTS_IN_A_TURN))
            if self._batches.depth == 1:
                return self._claim(connection, rows, seconds, events)
            events = max(events, self._batches.depth)

            def claim_more(count: int) -> list[Turn]:
                more = connection.execute(self._picking, wanted | {"keys": count}).all()
                return self._claim(connection, more, seconds, events)

            return self._batches.gather(self._claim(connection, rows, seconds, events), claim_more)

        is_fenced = self._store.decoding.router.is_transactional
        return self._store.write(exchange, durable=not is_fenced)

    def is_claimed(self, connection: sa.Connection, turn: Turn) -> bool:
        """Lock the turn's key, and say whether its claim still stands."""
        return self._events.lock(connection, [turn.lane]).get(turn.lane) == turn.claim

    def clear_way(self, *turns: Turn) -> bool:
        """End any transaction that is open on the turns' keys. False if a turn is lost."""

        def clear(connection: sa.Connection) -> bool:
            claims = self._events.lock(connection, (turn.lane for turn in turns))
            ours = [turn.mark for turn in turns if claims.get(turn.lane) == turn.claim]
            marks.end_holders(connection, ours)
            return len(ours) == len(turns)

        return self._store.write(clear)

    def _count_due(self, connection: sa.Connection, limit: int) -> int:
        """This raises the floor. The claiming query could not: it skips keys that are locked."""
        now_ms = self._database_ms(time.monotonic())
        due = connection.scalars(self._finding, {"floor": self._floor_ms, "keys": limit}).all()
        self._floor_ms = min([now_ms, *due]) - _COMMIT_MARGIN_MS
        return len(due)

    def _database_ms(self, moment: float) -> int:
        return to_ms(moment) + self._clock_offset_ms

    def _renew(self, connection: sa.Connection) -> tuple[str, int, list[int]]:
        """Return the lease's id, the time, and when the other processes' leases end."""
        processes, scope, id = self._store.tables.processes, self._store.scope, self._id
        expiry = Now() + to_ms(self._lease - self.interval)
        renewal = processes.update().where(processes.c.id == id).values(expires_ms=expiry)
        if id is None or not connection.execute(renewal).rowcount:
            if id is not None:
                log.warning("%r was taken for dead, and has lost its keys", self._store.name)
            id = self._release + secrets.token_hex(8)
            name = f"{socket.gethostname()[:200]}:{os.getpid()}"
            joining = processes.insert().values(id=id, scope=scope, name=name, expires_ms=expiry)
            connection.execute(joining)
        looking = sa.select(Now().label("now"), *processes.c["id", "expires_ms"])
        rows = connection.execute(looking.where(processes.c.scope == scope)).all()
        return id, rows[0].now, [row.expires_ms for row in rows if row.id != id]

    def _free_orphans(self, connection: sa.Connection, in_hand: Collection[Turn]) -> None:
        store, keys, processes = self._store, self._store.tables.keys, self._store.tables.processes
        has_ended = (processes.c.scope == store.scope) & (processes.c.expires_ms < Now())
        connection.execute(processes.delete().where(has_ended, processes.c.id != self._id))
        is_another = (processes.c.id == keys.c.process_id) & (processes.c.id != self._id)
        finding = sa.select(keys).where(
            keys.c.scope == store.scope, keys.c.claim.is_not(None), ~sa.exists().where(is_another)
        )
        known = {(turn.lane, turn.claim) for each in in_hand for turn in each.with_companions()}
        rows = [
            row
            for row in connection.execute(finding)
            if row.process_id != self._id or (row.lane, row.claim) not in known
        ]
        claims = self._events.lock(connection, (row.lane for row in rows))
        rows = [row for row in rows if claims.get(row.lane) == row.claim]
        marks.end_holders(connection, [row.mark for row in rows])
        theirs = [row.lane for row in rows if row.process_id != self._id]
        self._events.unclaim(connection, (row.lane for row in rows if row.process_id == self._id))
        self._events.unclaim(connection, theirs, self._database_ms(time.monotonic()))
        if theirs:
            log.warning("%r frees %d keys of a dead or frozen process", store.name, len(theirs))

    def _give_back(self, connection: sa.Connection, turns: Sequence[Turn]) -> None:
        events = self._events
        claims = events.lock(connection, (turn.lane for turn in turns))
        ours = [turn for turn in turns if claims.get(turn.lane) == turn.claim]
        if len(ours) < len(turns):
            self.doubt()
        rows = [row for turn in ours for row in turn.events[: turn.done]]
        done = events.processed(connection, (row.fingerprint for row in rows))
        events.delete(connection, done)
        large = {row.fingerprint for row in rows if row.message is None}
        events.delete_parts(connection, large & done)
        by_suspicion = defaultdict(list)
        for turn in ours:
            by_suspicion[None if turn.has_begun else turn.crashed_ms].append(turn.lane)
        for crashed_ms, lanes in by_suspicion.items():
            events.unclaim(connection, lanes, crashed_ms)
        for chunk in in_chunks(turn.lane for turn in ours if not turn.has_begun):
            # These have not had their turn, so they go back to the front.
            keys, first = self._store.tables.keys, {"floor": self._floor_ms, "keys": 1}
            if (front_ms := connection.scalar(self._finding, first)) is not None:
                are_due = (IsEach(keys.c.lane), keys.c.due_ms.between(front_ms, Now()))
                connection.execute(keys.update().where(*are_due).values(due_ms=front_ms), chunk)

    def _claim(
        self, connection: sa.Connection, keys: Sequence[sa.Row[Any]], seconds: float, limit: int
    ) -> list[Turn]:
        assert self._id is not None
        claim = secrets.token_hex(16)
        turns = {k.lane: Turn(k.lane, claim, k.mark, k.crashed_ms, self._id, seconds) for k in keys}
        for chunk in in_chunks(turns):
            connection.execute(self._claiming, {**chunk, "process_id": self._id, "claim": claim})
            long = set(chunk["each"])
            if len(long) > 1:  # one key's events take one query either way
                long = set(connection.scalars(self._long_lanes, {**chunk, "events": limit}))
            short = [lane for lane in chunk["each"] if lane not in long]
            rows: list[sa.Row[Any]] = []
            if short:
                rows += connection.execute(self._whole_lanes, {"each": short}).all()
            for lane in long:
                rows += connection.execute(self._front, {"of": lane, "events": limit}).all()
            for event in map(WaitingEvent._make, rows):
                turns[event.lane].events.append(event)
        return list(turns.values())
