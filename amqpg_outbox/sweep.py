"""Reads the events that are due, lane by lane, without locks.

A sweep walks the index on (lane, id) a page at a time, and after each page jumps to the start of
the next lane. So a lane is always read from its oldest event, and it costs at most one page
however long it is: neither a hot key nor one that is held back can hide the others. Nothing is
remembered about ids, since a lower one may commit later.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import sqlalchemy as sa

from amqpg_outbox.clock import Now
from amqpg_outbox.database import MYSQL, PrivateConnection
from amqpg_outbox.tables import CONTENT, LANES_PER_SHARD

MIN_PAGE = 32
MAX_PAGE = 1000
MAX_ROWS = 20_000
MAX_BYTES = 16 * 2**20
MAX_SECONDS = 0.5


class Row(NamedTuple):
    lane: int
    event_id: str
    event_type: str
    event_key: str | None
    tenant: str | None
    payload: str
    headers: str | None
    created_ms: int
    id: int
    attempts: int
    retry_ms: int | None


Lane = deque[Row]


class Sweep:
    def __init__(self, events: sa.Table, database: PrivateConnection) -> None:
        self._database = database
        self._shards: list[int] = []
        self._ahead: deque[tuple[int, int]] = deque()  # the first and last lane of each range
        self._rows_that_fit = MIN_PAGE  # in MAX_BYTES, to judge by the last page
        columns = (events.c[name] for name in (*CONTENT, "id", "attempts", "retry_ms"))
        self._page = (
            sa.select(*columns)
            .where(events.c.lane.between(sa.bindparam("first"), sa.bindparam("last")))
            .order_by(events.c.lane, events.c.id)
            .limit(sa.bindparam("limit", type_=sa.Integer))
        )
        for dialect in MYSQL:
            hint = f"FORCE INDEX (ix_{events.name}_lane)"
            self._page = self._page.with_hint(events, hint, dialect)

    @property
    def is_finished(self) -> bool:
        return not self._ahead

    def cover(self, shards: list[int]) -> None:
        """Sweep these shards from now on."""
        if shards != self._shards:
            self._shards = shards
            self.restart()

    def restart(self) -> None:
        self._ahead.clear()
        for shard in self._shards:
            first = shard * LANES_PER_SHARD
            if self._ahead and self._ahead[-1][1] == first - 1:
                first = self._ahead.pop()[0]
            self._ahead.append((first, (shard + 1) * LANES_PER_SHARD - 1))

    def read(self, width: int, depth: int) -> list[Lane]:
        """The next `width` lanes or so, oldest first, with up to `depth` events in each."""
        lanes: list[Lane] = []
        rows = size = 0
        limit = depth
        deadline = time.monotonic() + MAX_SECONDS
        with self._database.use() as connection, _by_index(connection):
            while self._ahead and len(lanes) < width and rows < MAX_ROWS and size < MAX_BYTES:
                page, page_size = self._next_page(connection, min(limit, self._rows_that_fit))
                for lane in _due_lanes(connection, page, depth):
                    lanes.append(lane)
                    rows += len(lane)
                size += page_size
                # Short lanes are read many to a page, and long ones no deeper than is needed.
                several = page and page[0].lane != page[-1].lane
                limit = min(2 * limit, MAX_PAGE) if several else depth
                if time.monotonic() >= deadline:
                    break
                time.sleep(0)  # SQLite never yields by itself
        return sorted(lanes, key=lambda lane: lane[0].id)

    def _next_page(self, connection: sa.Connection, limit: int) -> tuple[list[Row], int]:
        first, last = self._ahead[0]
        found = connection.execute(self._page, {"first": first, "last": last, "limit": limit})
        page = [Row._make(row) for row in found.all()]
        if len(page) < limit or page[-1].lane == last:
            self._ahead.popleft()
        else:
            self._ahead[0] = (page[-1].lane + 1, last)
        size = sum([len(row.payload) for row in page])
        if size:
            self._rows_that_fit = max(1, MAX_BYTES * len(page) // size)
        return page, size


def _due_lanes(connection: sa.Connection, page: list[Row], depth: int) -> Iterator[Lane]:
    """An event that is backing off ends its lane."""
    backing_off = any(row.retry_ms for row in page)
    now = connection.execute(sa.select(Now())).scalar_one() if backing_off else 0
    for _, rows in itertools.groupby(page, itemgetter(0)):
        lane: Lane = deque()
        for row in itertools.islice(rows, depth):
            if row.retry_ms and row.retry_ms > now:
                break
            lane.append(row)
        if lane:
            yield lane


@contextlib.contextmanager
def _by_index(connection: sa.Connection) -> Iterator[None]:
    """Keep PostgreSQL from sorting a whole backlog that its statistics do not know of yet."""
    if connection.dialect.name != "postgresql":
        yield
        return
    connection.exec_driver_sql("BEGIN READ ONLY")
    connection.exec_driver_sql("SET LOCAL enable_sort = off")
    yield
    connection.exec_driver_sql("COMMIT")
