"""The statements that read a page of events from the lanes `first` to `last`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.database import MYSQL
from amqpg_outbox.row import COLUMNS

_FIRST = sa.bindparam("first", type_=sa.BigInteger)
_LAST = sa.bindparam("last", type_=sa.BigInteger)
_LIMIT = sa.bindparam("limit", type_=sa.Integer)


def select_page(events: sa.Table) -> sa.Select[Any]:
    """The first `limit` events, by lane and id."""
    page = (
        sa.select(*(events.c[name] for name in COLUMNS))
        .where(events.c.lane.between(_FIRST, _LAST))
        .order_by(events.c.lane, events.c.id)
        .limit(_LIMIT)
    )
    for dialect in MYSQL:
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
        sa.select(*(events.c[name] for name in COLUMNS))
        .where(events.c.lane.between(walk.c.lane, walk.c.lane))
        .order_by(events.c.lane, events.c.id)
        .limit(_LIMIT)
        .lateral("front")
    )
    return sa.select(front).select_from(walk.join(front, sa.true()))


@contextlib.contextmanager
def by_index(connection: sa.Connection) -> Iterator[None]:
    """Keep PostgreSQL from sorting a whole backlog that its statistics do not know of yet."""
    if connection.dialect.name != "postgresql":
        yield
        return
    connection.exec_driver_sql("BEGIN READ ONLY")
    connection.exec_driver_sql("SET LOCAL enable_sort = off")
    yield
    connection.exec_driver_sql("COMMIT")
