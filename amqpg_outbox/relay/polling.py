"""Reads the events that are due, lane by lane, without locks.

A poll walks the index on (lane, id) a page at a time, and after each page jumps to the start of
the next lane. So a lane is always read from its oldest event, and it costs at most one page
however long it is: neither a hot key nor one that is held back can hide the others.

Where lanes are long, PostgreSQL makes those jumps itself, and one page holds the fronts of many.
And while the `Tail` can name the lanes that have events, only those are read.
"""

from __future__ import annotations

import itertools
import time
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from operator import attrgetter

import sqlalchemy as sa

from amqpg_outbox.db import deadlines
from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.connections import PrivateConnection
from amqpg_outbox.db.statements import ROWS_PER_STATEMENT, chunks, is_in
from amqpg_outbox.db.tables import LANES_PER_SHARD, SHARDS
from amqpg_outbox.relay import pages
from amqpg_outbox.relay.pages import Row
from amqpg_outbox.relay.tail import Tail

MIN_PAGE = 32
MAX_PAGE = 1000
MAX_ROWS = 20_000
MAX_BYTES = 16 * 2**20
MAX_SECONDS = 0.5

_MIN_BYTES = 16 * 2**10
_LONGEST_DEADLINE = 600.0

Lane = deque[Row]


class ByteBudget:
    """How many bytes of payload to move at a time, so that a slow link too gets them through."""

    def __init__(self, too_long: float) -> None:
        self.bytes = min(2**20, MAX_BYTES)
        self._too_long = too_long

    def note(self, size: int, seconds: float) -> None:
        in_a_second = int(size / max(seconds, 1e-6))
        if seconds > self._too_long:
            self.bytes = min(self.bytes, max(in_a_second, _MIN_BYTES))
        elif 2 * size >= self.bytes:
            self.bytes = max(self.bytes, min(in_a_second, 4 * self.bytes, MAX_BYTES))

    def note_failure(self) -> None:
        self.bytes = min(self.bytes, _MIN_BYTES)


class Poller:
    def __init__(self, events: sa.Table, database: PrivateConnection, dialect: str) -> None:
        self._events = events
        self._database = database
        self.shards: list[int] = []
        self._ahead: deque[tuple[int, int]] = deque()  # the first and last lane of each range
        self._rows_that_fit = MIN_PAGE  # in the budget, to judge by the last page
        self._page = pages.select_page(events, dialect)
        self._fronts = pages.select_fronts(events)
        self._lanes = pages.select_lanes(events)
        self._can_jump = dialect == "postgresql"
        self._has_tail = self._follows_tail = dialect != "sqlite"  # which keeps no deleted rows
        self._tail = Tail(events)
        self._budget = ByteBudget(too_long=4 * MAX_SECONDS)
        self._patience = deadlines.SECONDS
        self._newest_read: int | None = None
        self._refused = 0  # lanes, in this poll

    @property
    def is_finished(self) -> bool:
        return not self._ahead

    def cover(self, shards: list[int]) -> None:
        """Poll these shards from now on."""
        if shards != self.shards:
            self.shards = shards
            self._tail.forget()
            self.restart()

    def take_newest_id(self) -> int | None:
        """About the last id given out, if that is known afresh. After a failover, it may fall."""
        newest, self._newest_read = self._newest_read, None
        return self._tail.last_id or newest

    def reopen(self, lane: int) -> None:
        self._tail.reopen(lane)

    def restart(self) -> None:
        # The tail passes the other relays' lanes too.
        self._tail.make_room(self._refused * SHARDS // max(1, len(self.shards)))
        self._refused = 0
        self._follows_tail = self._has_tail
        self._ahead.clear()
        for shard in self.shards:
            first = shard * LANES_PER_SHARD
            if self._ahead and self._ahead[-1][1] == first - 1:
                first = self._ahead.pop()[0]
            self._ahead.append((first, (shard + 1) * LANES_PER_SHARD - 1))

    def read(self, width: int, depth: int, then: Callable[[sa.Connection], None]) -> list[Lane]:
        """The next `width` lanes or so, oldest first, with up to `depth` events in each.

        `then` reads what else it needs in the same transaction.
        """
        started = time.monotonic()
        try:
            with self._database.read(self._patience) as connection:
                lanes, size = self._read(connection, width, depth)
                then(connection)
        except Exception as error:
            self._tail.forget()
            if deadlines.is_overdue(error):  # perhaps it was only slow, so ask less and wait longer
                self._budget.note_failure()
                self._rows_that_fit = 1
                self._patience = min(2 * self._patience, _LONGEST_DEADLINE)
            raise
        elapsed = time.monotonic() - started
        self._budget.note(size, elapsed)
        self._patience = max(deadlines.SECONDS, 2 * elapsed)
        lanes.sort(key=lambda lane: lane[0].id)
        if lanes and (row := lanes[-1][-1]).id > 0 and not row.attempts:
            self._newest_read = max(row.id, self._newest_read or 0)
        return lanes

    def _read(self, connection: sa.Connection, width: int, depth: int) -> tuple[list[Lane], int]:
        pages.keep_to_indexes(connection)
        known = self._follow_tail(connection)
        lanes: list[Lane] = []
        rows = size = 0
        limit, are_long = depth, False
        deadline = time.monotonic() + MAX_SECONDS
        while self._ahead and len(lanes) < width and rows < MAX_ROWS and size < self._budget.bytes:
            if known is not None and self._can_jump:  # so no lane is read too deep
                limit = MAX_PAGE
            limit = min(limit, self._rows_that_fit)
            if known is not None:
                page = self._next_known(connection, known, limit, width - len(lanes), depth)
            elif are_long and self._can_jump and limit >= depth:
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
            self._refused += len([row for row in page if row.attempts])
            # Many lanes are read to a page, unless that would read a long one too deep.
            limit = depth if are_long and not self._can_jump else min(2 * limit, MAX_PAGE)
            if time.monotonic() >= deadline:
                break
            time.sleep(0)  # SQLite never yields by itself
        return lanes, size

    def _follow_tail(self, connection: sa.Connection) -> list[int] | None:
        """Once it cannot name the lanes, it is not asked again until the next poll."""
        if not self._follows_tail:
            return None
        shards = set(self.shards)
        known = self._tail.follow(connection, lambda lane: lane // LANES_PER_SHARD in shards)
        self._follows_tail = known is not None
        return known

    def _next_page(self, connection: sa.Connection, limit: int) -> list[Row]:
        first, last = self._ahead[0]
        found = connection.execute(self._page, {"first": first, "last": last, "limit": limit})
        page = [Row(values) for values in found.all()]
        return self._take(connection, page, last if len(page) < limit else page[-1].lane)

    def _next_fronts(self, connection: sa.Connection, lanes: int, depth: int) -> list[Row]:
        first, last = self._ahead[0]
        bounds = {"first": first, "last": last, "lanes": lanes, "limit": depth}
        page = [Row(values) for values in connection.execute(self._fronts, bounds).all()]
        page.sort(key=attrgetter("lane", "id"))
        return self._take(connection, page, page[-1].lane if page else last)

    def _next_known(
        self, connection: sa.Connection, known: list[int], limit: int, width: int, depth: int
    ) -> list[Row]:
        first, last = self._ahead[0]
        ahead = known[bisect_left(known, first) : bisect_right(known, last)]
        if not (lanes := ahead[: min(limit, width, ROWS_PER_STATEMENT)]):
            return self._take(connection, [], last)
        if self._can_jump:
            starts = [self._tail.start_of(lane) for lane in lanes]
            arrays = {"lanes": pages.array_of(lanes), "starts": pages.array_of(starts)}
            found = connection.execute(self._lanes, {**arrays, "depth": depth, "limit": limit})
        else:
            these = self._page.where(is_in(self._events.c.lane, lanes))
            found = connection.execute(these, {"first": first, "last": last, "limit": limit})
        page = [Row(values) for values in found.all()]
        if len(page) == limit:
            cut = page[-1].lane
            if page[0].lane != cut and (limit < depth or page[-depth].lane != cut):
                # The next page has that lane whole. One that lags would need waves of its own.
                del page[bisect_left(page, cut, key=attrgetter("lane")) :]
            lanes = lanes[: bisect_right(lanes, page[-1].lane)]
        self._tail.note(lanes, page)
        return self._take(connection, page, last if lanes == ahead else lanes[-1])

    def _take(self, connection: sa.Connection, page: list[Row], through: int) -> list[Row]:
        """As much of the page as fits in the budget, with every payload.

        The poll moves past that, or if all fits, past the lane `through`.
        """
        sizes = list(itertools.accumulate([row.size for row in page]))
        taken = page[: max(1, bisect_right(sizes, self._budget.bytes))]
        if sizes and sizes[-1]:
            self._rows_that_fit = max(1, self._budget.bytes * len(page) // sizes[-1])
        if len(taken) < len(page):
            through = taken[-1].lane
        last = self._ahead.popleft()[1]
        if through < last:
            self._ahead.appendleft((through + 1, last))

        large = {row.id: row for row in taken if row.payload is None}
        if not large:
            return taken
        for rows in chunks(list(large.values())):
            for found in connection.execute(pages.select_payloads(connection, self._events, rows)):
                large[found.id].payload = found.payload
        return [row for row in taken if row.payload is not None]  # the others are deleted by now


def _due_lanes(connection: sa.Connection, page: list[Row], depth: int) -> Iterator[Lane]:
    """An event that is backing off ends its lane."""
    backing_off = any(map(attrgetter("retry_ms"), page))
    now = connection.execute(sa.select(Now())).scalar_one() if backing_off else 0
    for _, rows in itertools.groupby(page, attrgetter("lane")):
        front: Iterator[Row] = itertools.islice(rows, depth)
        if backing_off:
            front = itertools.takewhile(lambda row: (row.retry_ms or 0) <= now, front)
        if lane := deque(front):
            yield lane
