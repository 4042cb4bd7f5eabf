"""What subscribers keep in the database, as an application and an operator see it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session, scoped_session

from amqpg.service import LONG_RUN
from amqpg_outbox.db.clock import Now, check_seconds
from amqpg_outbox.db.connections import PrivateConnection
from amqpg_outbox.db.inbox_tables import (
    DEFAULT_NAME,
    PARKED,
    PARKING,
    RELEASED,
    RETRYING,
    define_inbox,
    scope_of,
)
from amqpg_outbox.db.statements import delete_by_key, has_event_id_in
from amqpg_outbox.db.text import storable
from amqpg_outbox.db.waiting import WaitingEvents

WEEK = 7 * 24 * 3600.0

_PURGE_BATCH = 500
_HELD_SHOWN = 10

Transaction = Session | scoped_session[Any] | sa.Connection


@dataclass(frozen=True, slots=True)
class HeldKey:
    """A key whose first event is "parked", "retrying" or still "running" after a minute."""

    key: str
    cause: str
    age: float
    event_id: str | None
    attempts: int
    behind: int
    error: str | None


@dataclass(frozen=True, slots=True)
class SubscriberStatus:
    """`held` counts the held keys, and `held_keys` has the oldest for each cause."""

    name: str
    queue: str
    processes: list[str]
    waiting: int
    held: dict[str, int]
    held_keys: list[HeldKey]
    #: With no process to count the dead queue, only those that the inbox remembers.
    parked: int


class Inbox:
    """Adds its tables to `metadata`. Dedup rows are kept for `retention` seconds, or for ever."""

    def __init__(
        self, metadata: sa.MetaData, *, name: str = DEFAULT_NAME, retention: float | None = WEEK
    ) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name):
            raise ValueError(
                f"an inbox's name is up to 32 lower-case letters, digits and _, not {name!r}"
            )
        check_seconds("retention", [] if retention is None else [retention])
        self.name = name
        self.retention = retention
        self.tables = define_inbox(metadata, name)

    def status(self, session: Transaction) -> list[SubscriberStatus]:
        """Each subscriber that has ever read its queue into this inbox."""
        subscribers, connection = self.tables.subscribers, self._connection(session)
        listing = subscribers.select().order_by(subscribers.c.name, subscribers.c.queue)
        return [
            self.status_of(connection, r.name, r.queue) for r in connection.execute(listing).all()
        ]

    def release(self, session: Transaction, event_id: str, *, queue: str | None = None) -> int:
        """Let the keys that this parked event holds move on, and count them. It stays parked."""
        waiting, subscribers = self.tables.waiting, self.tables.subscribers
        connection = self._connection(session)
        finding = sa.select(waiting.c.scope, waiting.c.fingerprint).where(
            waiting.c.state == PARKED, has_event_id_in(waiting, [storable(connection, event_id)])
        )
        if queue is not None:
            scopes = sa.select(subscribers.c.scope).where(subscribers.c.queue == queue)
            finding = finding.where(waiting.c.scope.in_(scopes))
        return sum(
            WaitingEvents(self.tables, scope).release(connection, [fingerprint])
            for scope, fingerprint in connection.execute(finding).all()
        )

    def purge(self, database: PrivateConnection, subscriber: str, before_ms: int) -> Iterator[int]:
        """Delete what that subscriber had finished by then, yielding each batch's size."""
        processed, started, waiting = self.tables[:3]
        subscribers = self.tables.subscribers
        scopes = sa.select(subscribers.c.scope).where(subscribers.c.name == subscriber)
        is_released = (waiting.c.state == RELEASED) & waiting.c.scope.in_(scopes)
        # An event may be done and still in its lane, if its process died in between.
        is_unused = ~sa.exists().where(
            waiting.c.fingerprint == processed.c.fingerprint, waiting.c.lane.is_not(None)
        )
        for table, time, is_theirs, may_go in (
            (processed, processed.c.processed_ms, processed.c.subscriber == subscriber, is_unused),
            (started, started.c.started_ms, started.c.subscriber == subscriber, sa.true()),
            (waiting, waiting.c.failed_ms, is_released, sa.true()),
        ):
            finding = sa.select(table.c.fingerprint, time).where(is_theirs, may_go)
            finding = finding.order_by(time).limit(_PURGE_BATCH)
            since = 0  # skips what was just deleted, which stays in the index for a while
            while True:
                with database.read() as connection:
                    rows = connection.execute(finding.where(time.between(since, before_ms))).all()
                if not rows:
                    break
                with database.use() as connection:
                    old = [row.fingerprint for row in rows]
                    deleted = delete_by_key(connection, table, old, is_theirs, time <= before_ms)
                since = rows[-1][1]
                yield deleted

    def subscribers(self, connection: sa.Connection) -> list[str]:
        processed, started = self.tables[:2]
        names = (processed.c.subscriber, started.c.subscriber, self.tables.subscribers.c.name)
        return sorted(connection.scalars(sa.union(*(sa.select(n).distinct() for n in names))))

    def status_of(self, connection: sa.Connection, name: str, queue: str) -> SubscriberStatus:
        scope = scope_of(name, queue)
        waiting, keys, processes = self.tables.waiting, self.tables.keys, self.tables.processes
        living = sa.select(processes.c.name).order_by(processes.c.name)
        living = living.where(processes.c.scope == scope, processes.c.expires_ms >= Now())
        is_done = sa.exists().where(self.tables.processed.c.fingerprint == waiting.c.fingerprint)
        waits = (waiting.c.scope == scope) & waiting.c.lane.is_not(None) & ~is_done
        count = sa.select(sa.func.count()).select_from(waiting)
        other = waiting.alias()
        behind = sa.select(sa.func.count()).select_from(other)
        behind = behind.where(other.c.lane == waiting.c.lane, other.c.position > waiting.c.position)
        is_running_long = sa.and_(
            keys.c.lane == waiting.c.lane,
            keys.c.position == waiting.c.position,
            keys.c.claimed_ms < Now() - round(LONG_RUN * 1000),
            waiting.c.state.is_(None),
        )
        held, held_keys = {}, []
        for cause, since, has_cause in (
            ("parked", waiting.c.failed_ms, waiting.c.state.in_([PARKING, PARKED])),
            ("running", keys.c.claimed_ms, is_running_long),
            ("retrying", waiting.c.failed_ms, waiting.c.state == RETRYING),
        ):
            is_held = (waits, waiting.c.event_key.is_not(None), has_cause)
            if number := connection.execute(count.where(*is_held)).scalar_one():
                held[cause] = number
                oldest = sa.select(
                    *waiting.c["event_key", "event_id", "attempts", "error"],
                    (Now() - since).label("age_ms"),
                    behind.label("behind"),
                )
                oldest = oldest.where(*is_held).order_by(since).limit(_HELD_SHOWN)
                held_keys += [
                    HeldKey(
                        r.event_key,
                        cause,
                        r.age_ms / 1000,
                        r.event_id,
                        r.attempts,
                        r.behind,
                        r.error,
                    )
                    for r in connection.execute(oldest)
                ]
        is_parked = sa.and_(
            waiting.c.scope == scope,
            waiting.c.state.in_([PARKING, PARKED, RELEASED]),
            waiting.c.error.is_not(None),  # a discard clears it
            waiting.c.event_id.is_not(None),  # or no replay or discard could be matched with it
        )
        names, subscribers = list(connection.scalars(living)), self.tables.subscribers
        seen = sa.select(subscribers.c.dead).where(subscribers.c.scope == scope)
        in_dead_queue = (connection.scalar(seen) or 0) if names else 0
        return SubscriberStatus(
            name,
            queue,
            names,
            connection.execute(count.where(waits)).scalar_one(),
            held,
            held_keys,
            max(in_dead_queue, connection.execute(count.where(is_parked)).scalar_one()),
        )

    def _connection(self, session: Transaction) -> sa.Connection:
        if isinstance(session, sa.Connection):
            return session
        return session.connection(bind_arguments={"clause": self.tables.processed.insert()})
