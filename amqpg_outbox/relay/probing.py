"""Lets a resting relay notice another process's commit within milliseconds.

A poll is too costly to repeat that often, and NOTIFY makes the application's commits take turns.
So between polls, a relay probes: it sums up the newest ids of its lanes, and polls once that sum
changes. The range of ids is bounded, so neither a backlog nor an old snapshot makes this slow.
A probe only ends a rest early: whatever it misses, the next poll finds.

Merely waking up that often costs a Python process about 1% of a core. So PostgreSQL repeats the
probe by itself. Elsewhere the relay does, and slows down when there has been no event for a while.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

import amqpg
from amqpg.errors import describe
from amqpg_outbox.db.connections import PrivateConnection
from amqpg_outbox.db.dialects import MYSQL, is_from_connecting
from amqpg_outbox.db.statements import exact_name
from amqpg_outbox.db.tables import LANES_PER_SHARD, SHARDS
from amqpg_outbox.wakeups import Sleeper

log = logging.getLogger("amqpg_outbox.relay")

_IDS = 128  # how many of the newest it looks at
_SHORTEST_PAUSE = 0.002
_RELAYS_AT_FULL_RATE = 4  # any more share what these would ask of the database
_ALERT_SECONDS, _DROWSY_FACTOR = 10.0, 8
# What probes take beyond this long, far away or among deleted rows, is kept to a share of the time.
_QUICK, _SHARE = 0.003, 0.1
_AFTER_FAILURES = amqpg.Backoff(initial=0.05, maximum=300.0)

_LONGEST_SERVER_PAUSE = 0.03  # longer ones cost the relay little
_SLICE = 0.2  # how long a stop may go unnoticed; and too short for most logs of slow statements

_PROBE = (
    "SELECT max(id) AS newest, sum(CASE WHEN lane BETWEEN {first} AND {last} THEN id END) AS ours "
    f"FROM (SELECT id, lane FROM {{table}} WHERE id > {{floor}} ORDER BY id DESC LIMIT {_IDS}) AS t"
)

# An engine's listeners may choose the schema anew for each transaction.
_FULL_NAME = sa.text(
    "SELECT concat(CAST(relnamespace AS regnamespace), '.', quote_ident(relname)) FROM pg_class "
    "WHERE oid = CAST(CAST(:table AS text) AS regclass)"
)

# A pooler shows itself by the process id that it makes up. A wait must not take its last server.
_BEFORE_WAITING = """
    SELECT pg_backend_pid() = {pid:d} OR EXISTS (
               SELECT FROM pg_stat_activity
               WHERE state = 'idle' AND datname = current_database() AND usename = session_user
                 AND client_addr IS NOT DISTINCT FROM inet_client_addr()),
           set_config('amqpg_outbox.wait', '{{{numbers}}}', true),
           set_config('amqpg_outbox.news', '', true), set_config('statement_timeout', '0', true)
"""
_NEWS = "SELECT current_setting('amqpg_outbox.news')"

# Its numbers come from a setting, or pg_stat_statements would keep each wait as a new statement.
# It reads the table only after some transaction has ended. The exception frees the table's lock.
_WAIT = f"""DECLARE
    given numeric[] := current_setting('amqpg_outbox.wait');
    first_lane bigint := given[1]; last_lane bigint := given[2]; floor_id bigint := given[3];
    seen numeric := given[4]; longest_pause float8 := given[5]; longest_rest float8 := given[6];
    ending float8 := least(
        date_part('epoch', statement_timestamp() - now()) + {_SLICE}, longest_rest);
    rested float8; took float8; commits text; found_id bigint; found_sum numeric; nothing text;
BEGIN
    LOOP
        rested := date_part('epoch', clock_timestamp() - now());
        EXIT WHEN rested >= ending;
        IF commits IS DISTINCT FROM CAST(txid_current_snapshot() AS text) THEN
            commits := txid_current_snapshot();
            BEGIN
                SELECT newest, ours INTO found_id, found_sum FROM ({{probe}}) AS probe;
                RAISE SQLSTATE 'P0002';
            EXCEPTION WHEN SQLSTATE 'P0002' THEN END;
            IF found_sum <> seen THEN
                nothing := set_config('amqpg_outbox.news', found_id || ' ' || found_sum, true);
                EXIT;
            END IF;
            took := date_part('epoch', clock_timestamp() - now()) - rested;
            nothing := pg_sleep(least((took - {_QUICK}) / {_SHARE}, longest_rest - rested));
        END IF;
        nothing := pg_sleep(least({_SHORTEST_PAUSE} + rested, longest_pause, ending - rested));
    END LOOP;
END"""


class Probe:
    def __init__(
        self, events: sa.Table, database: PrivateConnection, dialect: str, interval: float
    ) -> None:
        self._events, self._database, self._dialect = events, database, dialect
        self._interval = interval
        self._table = ""
        self._first = self._last = self._floor = 0
        self._seen: int | None = None  # the last sum, after which there has been a poll
        self._active_at = -math.inf
        self._failures = _AFTER_FAILURES.pauses()
        self._next_try = 0.0

    def note_activity(self) -> None:
        """More events are likely soon."""
        self._active_at = time.monotonic()

    def note_newest(self, id: int) -> None:
        """The floor moves in steps, so that the statement stays prepared."""
        self._floor = max(0, id - id % (_IDS // 2) - _IDS)

    def rest(
        self, sleeper: Sleeper, until: float, shards: Sequence[int], *, notified: bool
    ) -> None:
        """Return at that monotonic time, when woken, or when these shards may have a new event.

        A wait in the server cannot be woken, so a relay that is `notified` does without.
        """
        if not shards or time.monotonic() < self._next_try:
            sleeper.sleep(until - time.monotonic())
            return
        self._first, self._last = (
            shards[0] * LANES_PER_SHARD,
            (shards[-1] + 1) * LANES_PER_SHARD - 1,
        )
        relays = SHARDS / len(shards)
        interval = self._interval * max(1, relays / _RELAYS_AT_FULL_RATE)
        in_server = self._dialect == "postgresql" and interval < _LONGEST_SERVER_PAUSE
        in_server &= not notified
        try:
            self._table = self._table or self._find_table()
            if not (in_server and self._wait_in_server(sleeper, until, interval)):
                self._wait_here(sleeper, until, interval, _ALERT_SECONDS * relays)
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated or is_from_connecting(error):  # an outage
                raise
            log.warning("cannot probe for events, so only polling for now: %r", describe(error))
            self._table, self._next_try = "", time.monotonic() + next(self._failures)
        else:
            self._failures = _AFTER_FAILURES.pauses()
        if sleeper.is_woken:  # a Connection rings before its commit
            self.note_activity()

    def _wait_in_server(self, sleeper: Sleeper, until: float, interval: float) -> bool:
        """False if a pooler has no connection to spare for that."""
        seconds = until - time.monotonic()  # which the server counts from the transaction's start
        with self._database.read() as connection:
            raw: Any = connection.connection.driver_connection
            numbers = self._first, self._last, self._floor, self._seen or 0
            asking = _BEFORE_WAITING.format(
                pid=raw.info.backend_pid if hasattr(raw, "info") else 0,
                numbers=",".join(map(str, [*numbers, interval, seconds])),
            )
            if not _run(connection, asking).scalar():
                return False
            names = {"first": "first_lane", "last": "last_lane", "floor": "floor_id"}
            waiting = _do(_WAIT.format(probe=_PROBE.format(table=self._table, **names)))
            while not sleeper.is_woken and (started := time.monotonic()) < until:
                _run(connection, waiting)
                # One that found news and still took this long is followed by a short one.
                if time.monotonic() < min(started + _SLICE, until):
                    if news := _run(connection, _NEWS).scalar():
                        self._is_news(*map(int, news.split()))
                    break
            return True

    def _wait_here(self, sleeper: Sleeper, until: float, interval: float, alert: float) -> None:
        extra = 0.0
        with self._database.glance() as ask:
            while True:
                now = time.monotonic()
                quiet = now - self._active_at
                pause = min(_SHORTEST_PAUSE + quiet, interval)
                pause = extra + (pause if quiet < alert else _DROWSY_FACTOR * interval)
                if sleeper.sleep(min(pause, until - now)) or (now := time.monotonic()) >= until:
                    return
                if self._is_news(*ask(self._probe())):
                    return
                extra = max(0.0, time.monotonic() - now - _QUICK) / _SHARE

    def _probe(self) -> str:
        return _PROBE.format(
            table=self._table, first=self._first, last=self._last, floor=self._floor
        )

    def _is_news(self, newest: int | None, ours: int | None) -> bool:
        if newest is not None and newest > self._floor + 2 * _IDS:
            self.note_newest(newest)
        seen, self._seen = self._seen, ours
        return ours is not None and ours != seen

    def _find_table(self) -> str:
        with self._database.read() as connection:
            name = exact_name(connection, self._events)
            if self._dialect == "postgresql":
                return str(connection.scalar(_FULL_NAME, {"table": name}))
            return f"{name} FORCE INDEX (PRIMARY)" if self._dialect in MYSQL else name


def _do(block: str) -> str:
    quote = "$wait$"
    while quote in block:  # in a schema's name
        quote = f"$_{quote[1:]}"
    return f"DO {quote} {block} {quote}"


def _run(connection: sa.Connection, statement: str) -> sa.CursorResult[Any]:
    return connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
