"""Events that are not due yet. They wait in a table of their own.

The relay that has its lane moves each to the events table, with its due time as its creation.
Moving and cancelling both lock the row, so only one of them gets it.

It waits until its lane has no older event, and then gets a negative id. So it is ahead of every
younger one, even of one that commits at that moment, and no event has to be renumbered.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta, timezone
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.dialects import MYSQL
from amqpg_outbox.db.statements import ROWS_PER_STATEMENT, chunks, delete_by_key, has_id_in, is_in
from amqpg_outbox.db.tables import CONTENT, LANES_PER_SHARD, OutboxTables
from amqpg_outbox.errors import InvalidEvent

Due = sa.ColumnElement[int]

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_LONGEST_DELAY = 1000 * 365 * 86400
_BYTES_AT_ONCE = 8 * 2**20
_FIRST_ID, _IDS_PER_MS = -(2**62), 1024


def due_of(delay: float | timedelta | None, deliver_at: datetime | None) -> Due | None:
    """In milliseconds, rounded up so that no event is early. A past time counts as now."""
    if deliver_at is not None:
        if delay is not None:
            raise InvalidEvent("give either delay or deliver_at")
        if not isinstance(deliver_at, datetime) or deliver_at.utcoffset() is None:
            raise InvalidEvent(
                "deliver_at must be a datetime with a time zone, such as "
                f"datetime.now(timezone.utc), not a naive one or {deliver_at!r}"
            )
        ms = sa.literal(-((_EPOCH - deliver_at) // timedelta(milliseconds=1)), sa.BigInteger)
        return sa.case((ms > Now(), ms), else_=Now())
    if delay is None:
        return None
    seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
    if not (isinstance(seconds, int | float) and abs(seconds) <= _LONGEST_DELAY):
        raise InvalidEvent(f"delay is seconds or a timedelta, up to 1,000 years, not {delay!r}")
    return Now() + max(0, math.ceil(seconds * 1000))


class Schedule:
    """The statements on one outbox's scheduled events. Each runs in the caller's transaction."""

    def __init__(self, tables: OutboxTables) -> None:
        self._tables, self._table = tables, tables.scheduled
        self._first_due = sa.select(sa.func.min(self._table.c.due_ms), Now())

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

    def first_due(self, connection: sa.Connection) -> tuple[float, float]:
        """When the next event falls due: as a stored time, and in seconds from now."""
        due, now = connection.execute(self._first_due).one()
        return (math.inf, math.inf) if due is None else (due, (due - now) / 1000)

    def due_before(
        self, connection: sa.Connection, lanes: Sequence[int], ms: int
    ) -> dict[int, int]:
        """When the first event of each of these lanes fell due, if that was before `ms`."""
        table, first = self._table, sa.func.min(self._table.c.due_ms)
        finding = sa.select(table.c.lane, first).where(table.c.due_ms < ms).group_by(table.c.lane)
        return {
            lane: due
            for some in chunks(lanes)
            for lane, due in connection.execute(finding.where(is_in(table.c.lane, some)))
        }

    def release(self, connection: sa.Connection, relay_id: str, *, early: bool = False) -> set[int]:
        """Move some that are due, or with `early` any, whose lanes hold only released events.

        Returns those lanes.
        """
        table, events = self._table, self._tables.events
        in_lane = events.c.lane == table.c.lane
        if connection.dialect.name == "postgresql":  # which might walk the primary key for `=`
            in_lane = events.c.lane.between(table.c.lane, table.c.lane)
        last = sa.select(events.c.id).where(in_lane).limit(1)
        last = last.order_by(events.c.lane.desc(), events.c.id.desc())
        for dialect in MYSQL:
            last = last.with_hint(events, f"FORCE INDEX (ix_{events.name}_lane)", dialect)
        wanted = sa.func.coalesce(last.scalar_subquery(), -1) < 0
        if not early:
            wanted &= table.c.due_ms <= Now()
        return self._move(connection, relay_id, wanted, "due")

    def release_before(
        self, connection: sa.Connection, relay_id: str, lane: int, ms: int
    ) -> set[int]:
        """Likewise for those of one lane that fell due before `ms`, when its first was added."""
        wanted = (self._table.c.lane == lane) & (self._table.c.due_ms < ms)
        return self._move(connection, relay_id, wanted, "lane")

    def _move(
        self, connection: sa.Connection, relay_id: str, wanted: sa.ColumnElement[bool], index: str
    ) -> set[int]:
        table, events, shards = self._table, self._tables.events, self._tables.shards
        # One relay at a time, since each chooses the ids itself.
        turn = sa.select(self._tables.destination.c.id).with_for_update(skip_locked=True)
        if connection.scalar(turn) is None:
            return set()
        ours = connection.scalars(sa.select(shards.c.shard).where(shards.c.relay_id == relay_id))
        shard = table.c.lane.op(">>")(sa.literal_column(f"{LANES_PER_SHARD.bit_length() - 1}"))
        in_order = table.c.due_ms, table.c.id
        finding = sa.select(*table.c["id", "lane", "size", "due_ms"])
        finding = finding.where(is_in(shard, [-1, *ours]), wanted)
        finding = finding.order_by(*in_order).limit(ROWS_PER_STATEMENT)
        for dialect in MYSQL:
            finding = finding.with_hint(table, f"FORCE INDEX (ix_{table.name}_{index})", dialect)
        rows = self._lock_fronts(connection, finding)
        sizes = list(itertools.accumulate(row.size for row in rows))
        rows = rows[: max(1, bisect_right(sizes, _BYTES_AT_ONCE))]
        if ids := [row.id for row in rows]:
            number = sa.func.row_number(type_=sa.BigInteger).over(order_by=in_order)
            values: dict[str, Any] = {name: table.c[name] for name in CONTENT}
            values["created_ms"] = table.c.due_ms
            values["id"] = sa.cast(number, sa.BigInteger) + self._last_id(connection)
            copies = sa.select(*values.values()).where(has_id_in(table, ids))
            connection.execute(events.insert().from_select([*values], copies))
            delete_by_key(connection, table, ids)
        return {row.lane for row in rows}

    def _lock_fronts(
        self, connection: sa.Connection, finding: sa.Select[Any]
    ) -> Sequence[sa.Row[Any]]:
        """An open `cancel` has locked its event, and may roll back. So its lane ends there."""
        table = self._table
        while rows := connection.execute(finding.with_for_update(skip_locked=True)).all():
            last, due = rows[-1], table.c.due_ms
            passed = sa.select(*table.c["lane", "due_ms", "id"]).where(
                is_in(table.c.lane, list({row.lane for row in rows})),
                (due < last.due_ms) | ((due == last.due_ms) & (table.c.id < last.id)),
                ~has_id_in(table, [row.id for row in rows]),
            )
            ends: dict[int, tuple[float, int]] = {}
            for lane, due_ms, id in sorted(map(tuple, connection.execute(passed)), reverse=True):
                ends[lane] = due_ms, id
            if free := [r for r in rows if (r.due_ms, r.id) < ends.get(r.lane, (math.inf, 0))]:
                return free
            finding = finding.where(~is_in(table.c.lane, list(ends)))
        return []

    def _last_id(self, connection: sa.Connection) -> int:
        """No released event has a higher id. It follows the clock, to pass no deleted rows."""
        id = self._tables.events.c.id
        least = _FIRST_ID + _IDS_PER_MS * connection.execute(sa.select(Now())).scalar_one()
        return int(
            connection.scalar(sa.select(sa.func.max(id)).where(id.between(least, -1))) or least
        )
