"""The application's side: adding events in its own transactions."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from amqpg_outbox import message, payloads, telemetry
from amqpg_outbox.db import commits, dialects, savepoints, sqlite
from amqpg_outbox.db.clock import Now, to_datetime
from amqpg_outbox.db.commit_order import Inserter, before_commit
from amqpg_outbox.db.schedule import Due, Schedule, due_of
from amqpg_outbox.db.statements import Identity, bury, has_event_id_in
from amqpg_outbox.db.tables import define_outbox, lane_of
from amqpg_outbox.dead_filter import UNSUBSCRIBED
from amqpg_outbox.errors import SetupError
from amqpg_outbox.event import (
    CORRELATION,
    Event,
    Identifier,
    check_field,
    check_identifier,
    current_correlation,
)
from amqpg_outbox.wakeups import Doorbell

Transaction = Session | scoped_session[Any] | sa.Connection
AsyncTransaction = AsyncSession | async_scoped_session[Any] | AsyncConnection

_STUCK_SHOWN = 10


@dataclass(frozen=True, slots=True)
class RelayStatus:
    name: str
    shards: int
    lease_left: float


@dataclass(frozen=True, slots=True)
class StuckEvent:
    id: str
    type: str
    key: str | None
    attempts: int
    error: str


@dataclass(frozen=True, slots=True)
class Status:
    """`refused` counts the pending events that were refused, and `stuck` has the oldest of them."""

    pending: int
    oldest_age: float
    refused: int
    dead: int
    relays: list[RelayStatus]
    stuck: list[StuckEvent]
    scheduled: int
    #: Of the `dead`, those that no queue took. The others were skipped.
    unsubscribed: int


class Outbox:
    """Adds its tables to `metadata`. Their names start with `name`.

    With `notify=True`, a commit on PostgreSQL also wakes the relays of other processes.
    """

    def __init__(
        self,
        metadata: sa.MetaData,
        *,
        name: str = "outbox",
        notify: bool = False,
        max_payload_bytes: int = 2**20,
    ) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):
            raise ValueError(
                f"an outbox's name is up to 40 lower-case letters, digits and _, not {name!r}"
            )
        sqlite.begin_before_savepoints()
        savepoints.install()
        self.name = name
        self.notify = notify
        self.tables = define_outbox(metadata, name)
        self.doorbell = Doorbell()
        self.schedule = Schedule(self.tables)
        self._max_payload_bytes = max_payload_bytes
        self._inserter = Inserter(self.tables.events)
        self._writing = self.tables.events.insert()  # by which a session chooses its engine

    def add(
        self,
        session: Transaction,
        type: str,
        payload: object,
        *,
        key: Identifier | None = None,
        tenant: Identifier | None = None,
        event_id: Identifier | None = None,
        headers: Mapping[str, str | int | bool] | None = None,
        correlation_id: Identifier | None = None,
        delay: float | timedelta | None = None,
        deliver_at: datetime | None = None,
    ) -> str:
        """Write an event in the caller's transaction, and return its id.

        Events with the same `key` are published in the order of their transactions' commits, and
        those of one transaction in the order they were added. One with `delay` or `deliver_at`
        joins that order when it falls due.
        """
        row = self._row(type, payload, key, tenant, event_id, headers, correlation_id)
        return self._insert(session, row, due_of(delay, deliver_at))

    async def add_async(
        self,
        session: AsyncTransaction,
        type: str,
        payload: object,
        *,
        key: Identifier | None = None,
        tenant: Identifier | None = None,
        event_id: Identifier | None = None,
        headers: Mapping[str, str | int | bool] | None = None,
        correlation_id: Identifier | None = None,
        delay: float | timedelta | None = None,
        deliver_at: datetime | None = None,
    ) -> str:
        """`add`, for SQLAlchemy's asyncio."""
        row = self._row(type, payload, key, tenant, event_id, headers, correlation_id)
        return await _async(session).run_sync(self._insert, row, due_of(delay, deliver_at))

    def cancel(self, session: Transaction, event_id: Identifier) -> bool:
        """Withdraw a scheduled event, in the caller's transaction. False if it is too late."""
        connection = self._connection(session)
        return self.schedule.cancel(connection, check_identifier("event_id", event_id))

    async def cancel_async(self, session: AsyncTransaction, event_id: Identifier) -> bool:
        return await _async(session).run_sync(self.cancel, event_id)

    def pending(self, session: Transaction) -> list[Event]:
        """Every event that is due and not yet delivered, oldest first. For tests."""
        events = self.tables.events
        rows = self._connection(session).execute(events.select().order_by(events.c.id))
        return [_event_of(row, row.attempts) for row in rows]

    def scheduled(self, session: Transaction) -> list[Event]:
        """Every event that waits for its time, soonest first. For tests: `status` only counts."""
        table = self.tables.scheduled
        listing = table.select().order_by(table.c.due_ms, table.c.id)
        return [_event_of(row, 0) for row in self._connection(session).execute(listing)]

    def backlog(self, session: Transaction) -> tuple[int, float]:
        """How many events are pending, and the age of the oldest in seconds."""
        age = Now() - sa.func.min(self.tables.events.c.created_ms)
        count, age_ms = self._connection(session).execute(sa.select(sa.func.count(), age)).one()
        return count, max(0, age_ms or 0) / 1000

    def status(self, session: Transaction) -> Status:
        events, dead, relays, shards = self.tables[:4]
        connection = self._connection(session)
        count = sa.select(sa.func.count())
        held = count.where(shards.c.relay_id == relays.c.id).scalar_subquery()
        living = sa.select(relays.c.name, held, relays.c.expires_ms - Now())
        living = living.where(relays.c.expires_ms >= Now()).order_by(relays.c.name)
        refused = events.c.attempts > 0
        stuck = sa.select(
            *events.c["event_id", "event_type", "event_key", "attempts", "last_error"]
        )
        stuck = stuck.where(refused).order_by(events.c.id).limit(_STUCK_SHOWN)
        return Status(
            *self.backlog(connection),
            refused=connection.execute(count.where(refused)).scalar_one(),
            dead=connection.execute(count.select_from(dead)).scalar_one(),
            relays=[RelayStatus(name, n, ms / 1000) for name, n, ms in connection.execute(living)],
            stuck=[StuckEvent(*row) for row in connection.execute(stuck)],
            scheduled=connection.execute(count.select_from(self.tables.scheduled)).scalar_one(),
            unsubscribed=connection.execute(
                count.where(dead.c.error.startswith(UNSUBSCRIBED))
            ).scalar_one(),
        )

    def skip(self, session: Transaction, event_id: str) -> bool:
        """Move a pending event to the dead table, so that its key moves on. Say if it was there."""
        events, connection = self.tables.events, self._connection(session)
        finding = sa.select(events.c.last_error, *events.c[Identity._fields])
        rows = connection.execute(finding.where(has_event_id_in(events, [event_id]))).all()
        for row in rows:
            error = f"skipped after {row.last_error}" if row.last_error else "skipped"
            bury(connection, self.tables, [Identity(*row[1:])], error)
        return bool(rows)

    def _row(
        self,
        type: str,
        payload: object,
        key: Identifier | None,
        tenant: Identifier | None,
        event_id: Identifier | None,
        headers: Mapping[str, Any] | None,
        correlation_id: Identifier | None,
    ) -> dict[str, Any]:
        id = str(uuid.uuid4()) if event_id is None else check_identifier("event_id", event_id)
        key = None if key is None else check_identifier("key", key)
        stored = {} if headers is None else message.check_headers(headers)
        stored |= telemetry.current_trace_context()
        if correlation_id is not None:
            stored[CORRELATION] = check_identifier("correlation_id", correlation_id)
        elif inherited := current_correlation.get():
            stored[CORRELATION] = inherited
        row = {
            "event_id": id,
            "event_type": check_field("type", type),
            "payload": payloads.encode(payload, self._max_payload_bytes),
            "lane": lane_of(key or id),
        }
        if key is not None:
            row["event_key"] = key
        if tenant is not None:
            row["tenant"] = check_identifier("tenant", tenant)
        if stored:
            row["headers"] = json.dumps(stored)
        return row

    def _insert(self, session: Transaction, row: Mapping[str, Any], due: Due | None) -> str:
        writer = session() if isinstance(session, scoped_session) else session
        connection = self._connection(writer)
        dialects.require_transaction(connection)
        if due is None:
            table, write = self.tables.events, partial(self._inserter.insert, row=row)
        else:
            table, write = self.tables.scheduled, partial(self.schedule.add, row=row, due=due)
        if followed := savepoints.of(connection):
            followed.add(connection, table.name, write)
            commits.before_next(connection, before_commit)
        else:
            write(connection)
        if self.notify and connection.dialect.name == "postgresql":
            connection.execute(sa.select(sa.func.pg_notify(self.tables.events.name, "")))
        self.doorbell.ring_on_commit(writer)
        return str(row["event_id"])

    def _connection(self, session: Transaction) -> sa.Connection:
        if isinstance(session, sa.Connection):
            return session
        if isinstance(session, Session | scoped_session):
            return session.connection(bind_arguments={"clause": self._writing})
        if isinstance(session, AsyncSession | async_scoped_session | AsyncConnection):
            raise SetupError(
                f"with an {type(session).__name__}, use `await outbox.add_async(...)` or "
                "cancel_async, and for other calls the session's run_sync()"
            )
        raise SetupError(
            "expected the Session, scoped_session or Connection of your transaction, "
            f"not {type(session).__name__}"
        )


def _async(session: AsyncTransaction) -> AsyncSession | AsyncConnection:
    writer = session() if isinstance(session, async_scoped_session) else session
    if not isinstance(writer, AsyncSession | AsyncConnection):
        raise SetupError(
            f"expected an AsyncSession or an AsyncConnection, not {type(session).__name__}; "
            "for a Session or a Connection, use add() or cancel()"
        )
    return writer


def _event_of(row: sa.Row[Any], attempts: int) -> Event:
    headers = json.loads(row.headers or "{}")
    return Event(
        id=row.event_id,
        type=row.event_type,
        payload=json.loads(row.payload),
        key=row.event_key,
        tenant=row.tenant,
        created_at=to_datetime(row.created_ms),
        attempt=attempts + 1,
        headers=message.own_headers(headers),
        correlation_id=headers.get(CORRELATION),
    )
