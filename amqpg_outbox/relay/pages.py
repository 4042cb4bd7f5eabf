"""The statements that read a page of events from the lanes `first` to `last`.

A page leaves out large payloads, so its size is bounded whatever the rows turn out to hold.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db.clock import to_datetime
from amqpg_outbox.db.dialects import MYSQL
from amqpg_outbox.db.statements import Identified, is_one_of
from amqpg_outbox.event import Envelope

_LARGE_PAYLOAD = 16 * 2**10

_FIRST = sa.bindparam("first", type_=sa.BigInteger)
_LAST = sa.bindparam("last", type_=sa.BigInteger)
_LIMIT = sa.bindparam("limit", type_=sa.Integer)


COLUMNS = (
    *("lane", "id", "event_id", "event_type", "event_key", "tenant", "headers", "created_ms"),
    *("attempts", "retry_ms", "size", "payload"),
)


class Row:
    """Made from the values of COLUMNS, in that order."""

    __slots__ = COLUMNS

    def __init__(self, values: Any) -> None:
        self.lane: int
        self.id: int
        self.size: int
        #: None while a large one has yet to be fetched.
        self.payload: Any
        self.attempts: int
        self.retry_ms: int | None
        (
            self.lane,
            self.id,
            self.event_id,
            self.event_type,
            self.event_key,
            self.tenant,
            self.headers,
            self.created_ms,
            self.attempts,
            self.retry_ms,
            self.size,
            self.payload,
        ) = values

    def identity(self) -> Identified:
        return self.id, self.created_ms, self.event_id

    def envelope(self) -> Envelope:
        values = (
            self.event_id,
            self.event_type,
            self.payload.encode(),
            self.event_key,
            self.tenant,
            to_datetime(self.created_ms),
            json.loads(self.headers) if self.headers else {},
        )
        return tuple.__new__(Envelope, values)  # in half the time of its constructor


def _select_rows(events: sa.Table, dialect: str) -> sa.Select[Any]:
    payload = events.c.payload
    size = sa.func.octet_length(payload)
    if dialect == "sqlite":  # which has that function only from 3.43 on
        size = sa.func.length(sa.cast(payload, sa.LargeBinary))
    computed = {"size": size, "payload": sa.case((size <= _LARGE_PAYLOAD, payload))}
    columns = (
        computed[name].label(name) if name in computed else events.c[name] for name in COLUMNS
    )
    return sa.select(*columns)


def select_payloads(
    connection: sa.Connection, events: sa.Table, rows: Sequence[Row]
) -> sa.Select[Any]:
    chosen = is_one_of(connection, events, [row.identity() for row in rows])
    return sa.select(events.c.id, events.c.payload).where(chosen)


def select_page(events: sa.Table, dialect: str) -> sa.Select[Any]:
    """The first `limit` events, by lane and id."""
    page = (
        _select_rows(events, dialect)
        .where(events.c.lane.between(_FIRST, _LAST))
        .order_by(events.c.lane, events.c.id)
        .limit(_LIMIT)
    )
    if dialect in MYSQL:
        page = page.with_hint(events, f"FORCE INDEX (ix_{events.name}_lane)", dialect)
    return page


def select_fronts(events: sa.Table) -> sa.Select[Any]:
    """The first `limit` events of each of the first `lanes` lanes, unsorted. PostgreSQL only."""

    def next_lane(start: sa.ColumnElement[int]) -> sa.ScalarSelect[int]:
        lanes = sa.select(events.c.lane).where(events.c.lane.between(start, _LAST))
        return lanes.order_by(events.c.lane).limit(1).scalar_subquery()

    step = sa.literal_column("1", sa.Integer).label("step")
    walk = sa.select(next_lane(_FIRST).label("lane"), step).cte("walk", recursive=True)
    walk = walk.union_all(
        sa.select(next_lane(walk.c.lane + 1), walk.c.step + 1).where(
            walk.c.lane < _LAST, walk.c.step < sa.bindparam("lanes", type_=sa.Integer)
        )
    )
    # Given `=`, the planner could drop the lane from the order and walk the primary key.
    front = (
        _select_rows(events, "postgresql")
        .where(events.c.lane.between(walk.c.lane, walk.c.lane))
        .order_by(events.c.lane, events.c.id)
        .limit(_LIMIT)
        .lateral("front")
    )
    return sa.select(front).select_from(walk.join(front, sa.true()))


def select_lanes(events: sa.Table) -> sa.Select[Any]:
    """The first `depth` events of each of `lanes`, from its id in `starts`. PostgreSQL only.

    The join can only be a loop over the lanes, so `limit` cuts it like a page. Both arrays are
    given by `array_of`.
    """
    texts = (sa.cast(sa.bindparam(name), sa.Text) for name in ("lanes", "starts"))
    arrays = (sa.cast(text, sa.ARRAY(sa.BigInteger)) for text in texts)
    wanted = sa.func.unnest(*arrays).table_valued("lane", "start").render_derived("wanted")
    front = (
        _select_rows(events, "postgresql")
        .where(events.c.lane.between(wanted.c.lane, wanted.c.lane), events.c.id >= wanted.c.start)
        .order_by(events.c.lane, events.c.id)
        .limit(sa.bindparam("depth", type_=sa.Integer))
        .lateral("front")
    )
    return sa.select(front).select_from(wanted.join(front, sa.true())).limit(_LIMIT)


def array_of(numbers: Sequence[int]) -> str:
    """As text, since a driver takes several times longer to convert a list."""
    return f"{{{','.join(map(str, numbers))}}}"


def keep_to_indexes(connection: sa.Connection) -> None:
    """Keep PostgreSQL from sorting a whole backlog that its statistics do not know of yet."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET LOCAL enable_sort = off")
