"""When a relay takes scheduled events in, and how it keeps younger ones from passing them."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import sqlalchemy as sa

from amqpg_outbox.db.connections import PrivateConnection
from amqpg_outbox.db.schedule import Schedule
from amqpg_outbox.relay.polling import MAX_SECONDS, Lane, Poller

_LEAST_REST, _MOST_REST = 0.02, 0.25  # between two tries
_FRUITLESS_SHARE = 0.1  # of the time, for passing over events that must wait for their lanes


class Releaser:
    def __init__(
        self, schedule: Schedule, database: PrivateConnection, poller: Poller, relay_id: str
    ) -> None:
        #: Whether scheduled events count as due.
        self.skips_delays = False
        #: When, by the monotonic clock, the next of them that is known of falls due.
        self.next_due = math.inf
        self._schedule, self._database, self._poller = schedule, database, poller
        self._relay_id = relay_id
        self._next_try = 0.0
        self._first_ms = self._wait = math.inf  # as of the last look
        self._looked = -math.inf

    def look(self, connection: sa.Connection) -> None:
        """At the front of an index. Call this after reading lanes, for `make_way`."""
        self._first_ms, self._wait = self._schedule.first_due(connection)
        self._looked = time.monotonic()

    def release(self, *, at_once: bool = False) -> bool:
        """Say whether any fell due."""
        if (started := time.monotonic()) < self._next_try and not at_once:
            return False
        if at_once or started - self._looked > _MOST_REST:
            with self._database.read() as connection:
                self.look(connection)
        wait = self._wait - (time.monotonic() - self._looked)
        rest = min(max(wait, _LEAST_REST), _MOST_REST)
        if wait <= 0 or (self.skips_delays and wait < math.inf):
            if self._move(partial(self._schedule.release, early=self.skips_delays)):
                self._next_try = 0.0
                return True
            spent = time.monotonic() - started
            wait = rest = max(min(-wait, _MOST_REST), _LEAST_REST, spent / _FRUITLESS_SHARE)
        now = time.monotonic()
        self.next_due, self._next_try = now + max(wait, rest), now + rest
        return False

    def make_way(self, lanes: list[Lane]) -> tuple[list[Lane], bool]:
        """End each lane where a scheduled event belongs, and if that is its front, put it there.

        Returns what may be published now, and whether any event was put in.
        """
        if self._first_ms == math.inf:
            return lanes, False
        newest = max([row.created_ms for lane in lanes for row in lane])
        if self._first_ms >= newest:
            return lanes, False
        with self._database.read() as connection:
            dues = self._schedule.due_before(connection, [lane[0].lane for lane in lanes], newest)
        free, moved, deadline = [], False, time.monotonic() + MAX_SECONDS
        for lane in lanes:
            head = lane[0]
            if (due := dues.get(head.lane)) is None:
                free.append(lane)
            elif head.created_ms <= due:
                free.append(_up_to(lane, due))
            elif not moved or time.monotonic() < deadline:
                ahead = partial(self._schedule.release_before, lane=head.lane, ms=head.created_ms)
                moved |= self._move(ahead)
        return free, moved

    def _move(self, release: Callable[[sa.Connection, str], set[int]]) -> bool:
        self._looked = -math.inf
        with self._database.use() as connection:
            lanes = release(connection, self._relay_id)
            for lane in lanes:  # before the commit, whose answer may be lost
                self._poller.reopen(lane)
        return bool(lanes)


def _up_to(lane: Lane, ms: int) -> Lane:
    return deque(itertools.takewhile(lambda row: row.created_ms <= ms, lane))
