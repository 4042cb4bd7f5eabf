"""Makes SQLite wait for its lock without stalling the hub.

sqlite3 waits inside C. If the lock's holder is a greenlet that has yielded, as a handler may,
the waiter stalls the very hub that the holder needs, until it fails with "database is locked".
So on an engine that a relay or a subscriber uses, statements and commits are tried without
waiting and then sleep in Python, for as long as the connection's own time-out allows. That has
to include the application's statements, since they wait for our handlers too.
"""

from __future__ import annotations

import contextlib
import itertools
import sqlite3
import time
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite.base import SQLiteDialect

from amqpg_outbox.db import commits

_RETRY_INTERVAL = 0.002
_MOST_TURNS_GIVEN = 25

# Where waiting would be a deadlock, SQLite gives the same error, but at once. So a few of the
# tries get a short time-out, to see whether SQLite itself would wait.
_PROBING_TRIES = (4, 16, 64, 256, 1024)
_PROBE_MS = 5

_waiting: set[int] = set()  # the ids of this process's connections that wait for a lock


def wait_cooperatively(engine: sa.Engine) -> None:
    """Calling this again for the same engine changes nothing."""
    if _execute not in engine.dialect.dispatch.do_execute:
        sa.event.listen(engine, "do_execute", _execute)
        sa.event.listen(engine, "do_executemany", _execute_many)
    if _commit not in engine.dispatch.commit:
        sa.event.listen(engine, "commit", _commit)


def begin_before_savepoints() -> None:
    """sqlite3 does not, so the end of a leading savepoint would commit, events included.

    This holds for every SQLite engine: by the time `add` meets one, its savepoint is open.
    """
    commits.before_each(SQLiteDialect, "do_savepoint", _begin)


def take_write_lock(connection: sa.Connection) -> None:
    """Call this first in a transaction. One that has read already could not wait for the lock."""
    raw: Any = connection.connection.dbapi_connection
    if raw.in_transaction:  # the application's listener has sent a BEGIN of its own
        connection.exec_driver_sql("COMMIT")
    connection.exec_driver_sql("BEGIN IMMEDIATE")


def ensure_committed(raw: sqlite3.Connection) -> None:
    """With `autocommit=True`, sqlite3's commit() does nothing."""
    if raw.in_transaction and getattr(raw, "autocommit", None) is True:
        patiently(raw, lambda: raw.execute("COMMIT"))


def glance(raw: sqlite3.Connection, query: str) -> Any:
    """Return the query's one row, and keep no lock."""
    rows: list[Any] = []
    patiently(raw, lambda: rows.extend(raw.execute(query)))
    if raw.in_transaction:  # as always, with `autocommit=False`
        raw.rollback()
    return rows[0]


def let_waiters_pass() -> None:
    """Call between transactions that follow each other too closely for a sleeper to get in."""
    time.sleep(0)
    for _ in range(_MOST_TURNS_GIVEN):
        if not _waiting:
            return
        time.sleep(_RETRY_INTERVAL)


def is_locked(error: BaseException | None) -> bool:
    return isinstance(error, sqlite3.OperationalError) and "database is locked" in str(error)


def autocommits(raw: sqlite3.Connection) -> bool:
    """Some applications turn sqlite3's own BEGIN off and send theirs. That is a transaction."""
    sends_no_begin = raw.isolation_level is None or getattr(raw, "autocommit", None) is True
    return sends_no_begin and not raw.in_transaction


def shares_one_connection(engine: sa.Engine) -> bool:
    return isinstance(engine.pool, sa.StaticPool | sa.SingletonThreadPool)


def _begin(connection: sa.Connection) -> None:
    raw: Any = connection.connection.driver_connection
    if not (raw.in_transaction or autocommits(raw)):
        connection.exec_driver_sql("BEGIN")


def _execute(cursor: sqlite3.Cursor, statement: str, parameters: Any, context: Any) -> bool:
    if "busy_timeout" in statement:
        return False  # it must see, and may change, the real setting
    patiently(cursor.connection, lambda: cursor.execute(statement, parameters))
    return True


def _execute_many(cursor: sqlite3.Cursor, statement: str, parameters: Any, context: Any) -> bool:
    patiently(cursor.connection, lambda: cursor.executemany(statement, parameters))
    return True


def _commit(connection: sa.Connection) -> None:
    """Wait for readers here. SQLAlchemy's own commit follows, and has nothing left to do."""
    if connection.connection in commits.substitutes:
        return
    raw: Any = connection.connection.dbapi_connection
    try:
        patiently(raw, raw.commit)
    except sqlite3.Error as error:
        # An error from this hook bypasses SQLAlchemy's own rollback and wrapping.
        with contextlib.suppress(sqlite3.Error):
            raw.rollback()
        raise sa.exc.DBAPIError.instance(None, None, error, sqlite3.Error) from error


def patiently(raw: sqlite3.Connection, action: Callable[[], object]) -> None:
    [(timeout_ms,)] = raw.execute("PRAGMA busy_timeout")
    deadline = time.monotonic() + timeout_ms / 1000
    changes = raw.total_changes
    try:
        for tries in itertools.count(1):
            wait_ms = _PROBE_MS if tries in _PROBING_TRIES else 0
            raw.execute(f"PRAGMA busy_timeout = {wait_ms}")
            started = time.perf_counter()
            try:
                action()
                return
            except sqlite3.OperationalError as error:
                is_deadlock = (time.perf_counter() - started) * 1000 < wait_ms / 2
                is_final = is_deadlock or raw.total_changes != changes  # or it is partly done
                if not is_locked(error) or is_final or time.monotonic() >= deadline:
                    raise
            _waiting.add(id(raw))
            time.sleep(_RETRY_INTERVAL)
    finally:
        _waiting.discard(id(raw))
        raw.execute(f"PRAGMA busy_timeout = {timeout_ms}")
