"""Reads the events that are due, lane by lane, without locks.

A poll walks the index on (lane, id) a page at a time, and after each page jumps to the start of
the next lane. So a lane is always read from its oldest event, and it costs at most one page
however long it is: neither a hot key nor one that is held back can hide the others. Nothing is
remembered about ids, since a lower one may commit later.

Where lanes are long, PostgreSQL makes those jumps itself, and one page holds the fronts of many.
"""

from __future__ import annotations

import itertools
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from operator import attrgetter

import sqlalchemy as sa

from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.connections import PrivateConnection
from amqpg_outbox.db.statements import chunks
from amqpg_outbox.db.tables import LANES_PER_SHARD
from amqpg_outbox.relay import pages
from amqpg_outbox.relay.pages import Row

MIN_PAGE = 32
MAX_PAGE = 1000
MAX_ROWS = 20_000
MAX_BYTES = 16 * 2**20
MAX_SECONDS = 0.5

Lane = deque[Row]


class Poller:
    def __init__(self, events: sa.Table, database: PrivateConnection, dialect: str) -> None:
        self._events = events
        self._database = database
        self._shards: list[int] = []
        self._ahead: deque[tuple[int, int]] = deque()  # the first and last lane of each range
        self._rows_that_fit = MIN_PAGE  # in MAX_BYTES, to judge by the last page
        self._page = pages.select_page(events, dialect)
        self._fronts = pages.select_fronts(events)
        self._can_jump = dialect == "postgresql"

    @property
    def is_finished(self) -> bool:
        return not self._ahead

    def cover(self, shards: list[int]) -> None:
        """Poll these shards from now on."""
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
        limit, are_long = depth, False
        deadline = time.monotonic() + MAX_SECONDS
        with self._database.read() as connection:
            pages.keep_to_indexes(connection)
            while self._ahead and len(lanes) < width and rows < MAX_ROWS and size < MAX_BYTES:
                limit = min(limit, self._rows_that_fit)
                if are_long and self._can_jump and limit >= depth:
                    count = min(limit // depth, width - len(lanes))
                    page = self._next_fronts(connection, count, depth)
                    are_long = 2 * len(page) > count * depth
                else:
                    page = self._next_page(connection, limit)
                    are_long = len(page) >= depth and page[-depth].lane == page[-1].lane
                for lane in _due_lanes(connection, page, depth):
                    lanes.append(lane)
                    rows += len(lane)
                size += sum([row.size for row in page])
                # Many lanes are read to a page, unless that would read a long one too deep.
                limit = depth if are_long and not self._can_jump else min(2 * limit, MAX_PAGE)
                if time.monotonic() >= deadline:
                    break
                time.sleep(0)  # SQLite never yields by itself
        return sorted(lanes, key=lambda lane: lane[0].id)

    def _next_page(self, connection: sa.Connection, limit: int) -> list[Row]:
        first, last = self._ahead[0]
        found = connection.execute(self._page, {"first": first, "last": last, "limit": limit})
        page = [Row(values) for values in found.all()]
        return self._take(connection, page, len(page) < limit)

    def _next_fronts(self, connection: sa.Connection, lanes: int, depth: int) -> list[Row]:
        first, last = self._ahead[0]
        bounds = {"first": first, "last": last, "lanes": lanes, "limit": depth}
        page = [Row(values) for values in connection.execute(self._fronts, bounds).all()]
        page.sort(key=attrgetter("lane", "id"))
        return self._take(connection, page, not page)

    def _take(self, connection: sa.Connection, page: list[Row], ends_range: bool) -> list[Row]:
        """As much of the page as fits in MAX_BYTES, with every payload. The poll moves past it."""
        sizes = list(itertools.accumulate([row.size for row in page]))
        taken = page[: max(1, bisect_right(sizes, MAX_BYTES))]
        if sizes and sizes[-1]:
            self._rows_that_fit = max(1, MAX_BYTES * len(page) // sizes[-1])
        last = self._ahead.popleft()[1]
        if (len(taken) < len(page) or not ends_range) and taken[-1].lane < last:
            self._ahead.appendleft((taken[-1].lane + 1, last))

        large = {row.id: row for row in taken if row.payload is None}
        if not large:
            return taken
        for ids in chunks(list(large)):
            for found in connection.execute(pages.select_payloads(self._events, ids)):
                large[found.id].payload = found.payload
        return [row for row in taken if row.payload is not None]  # the others are deleted by now


def _due_lanes(connection: sa.Connection, page: list[Row], depth: int) -> Iterator[Lane]:
    """An event that is backing off ends its lane."""
    backing_off = any(row.retry_ms for row in page)
    now = connection.execute(sa.select(Now())).scalar_one() if backing_off else 0
    for _, rows in itertools.groupby(page, attrgetter("lane")):
        lane: Lane = deque()
        for row in itertools.islice(rows, depth):
            if row.retry_ms and row.retry_ms > now:
                break
            lane.append(row)
        if lane:
            yield lane
