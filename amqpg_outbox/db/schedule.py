"""Events that are not due yet. They wait in a table of their own, which no poll reads.

A relay moves each to the events table when it falls due, and there it goes behind what its key
has. Moving and cancelling both lock the row, so only one of them gets it.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.commit_order import burn_cached_ids
from amqpg_outbox.db.dialects import MYSQL
from amqpg_outbox.db.statements import ROWS_PER_STATEMENT, delete_by_key, has_id_in
from amqpg_outbox.db.tables import CONTENT, OutboxTables
from amqpg_outbox.errors import InvalidEvent

Due = int | sa.ColumnElement[int]

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_LONGEST_DELAY = 1000 * 365 * 86400
_BYTES_AT_ONCE = 8 * 2**20


def due_of(delay: float | timedelta | None, deliver_at: datetime | None) -> Due | None:
    """In milliseconds, rounded up so that no event is early. None if it is not scheduled."""
    if deliver_at is not None:
        if delay is not None:
            raise InvalidEvent("give either delay or deliver_at")
        if not isinstance(deliver_at, datetime) or deliver_at.utcoffset() is None:
            raise InvalidEvent(
                "deliver_at must be a datetime with a time zone, such as "
                f"datetime.now(timezone.utc), not a naive one or {deliver_at!r}"
            )
        return -((_EPOCH - deliver_at) // timedelta(milliseconds=1))
    if delay is None:
        return None
    seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
    if not (isinstance(seconds, int | float) and abs(seconds) <= _LONGEST_DELAY):
        raise InvalidEvent(f"delay is seconds or a timedelta, up to 1,000 years, not {delay!r}")
    return Now() + math.ceil(seconds * 1000)


class Schedule:
    """The statements on one outbox's scheduled events. Each runs in the caller's transaction."""

    def __init__(self, tables: OutboxTables) -> None:
        self._tables, self._table = tables, tables.scheduled

    def add(self, connection: sa.Connection, row: Mapping[str, Any], due: Due) -> None:
        inserting = self._table.insert().values(created_ms=Now(), due_ms=due).inline()
        connection.execute(inserting, {**row, "size": len(row["payload"])})

    def cancel(self, connection: sa.Connection, event_id: str) -> bool:
        """A delete by event id would make MariaDB lock gaps, and deadlock with other inserts."""
        table = self._table
        finding = sa.select(table.c.id, table.c.event_id).where(table.c.event_id == event_id)
        # Its collation ignores trailing spaces.
        ids = [row.id for row in connection.execute(finding) if row.event_id == event_id]
        return bool(ids and delete_by_key(connection, table, sorted(ids)))

    def seconds_to_next(self, connection: sa.Connection) -> float:
        ms = connection.scalar(sa.select(sa.func.min(self._table.c.due_ms) - Now()))
        return math.inf if ms is None else ms / 1000

    def release(self, connection: sa.Connection, *, early: bool = False) -> int:
        """Move some of the due events, or with `early` of any, and count them."""
        table, events = self._table, self._tables.events
        # One relay at a time, or a key's second event could get its id before the first.
        turn = sa.select(self._tables.destination.c.id).with_for_update(skip_locked=True)
        if connection.scalar(turn) is None:
            return 0
        in_order = table.c.due_ms, table.c.id
        finding = sa.select(table.c.id, table.c.size).order_by(*in_order).limit(ROWS_PER_STATEMENT)
        if not early:
            finding = finding.where(table.c.due_ms <= Now())
        for dialect in MYSQL:
            finding = finding.with_hint(table, f"FORCE INDEX (ix_{table.name}_due)", dialect)
        rows = connection.execute(finding.with_for_update(skip_locked=True)).all()
        sizes = list(itertools.accumulate(row.size for row in rows))
        if ids := [row.id for row in rows[: max(1, bisect_right(sizes, _BYTES_AT_ONCE))]]:
            burn_cached_ids(connection, events)
            content = (Now() if name == "created_ms" else table.c[name] for name in CONTENT)
            copies = sa.select(*content).where(has_id_in(table, ids)).order_by(*in_order)
            connection.execute(events.insert().from_select(CONTENT, copies))
            delete_by_key(connection, table, ids)
        return len(ids)
