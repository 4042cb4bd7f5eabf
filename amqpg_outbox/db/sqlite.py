"""Makes SQLite wait for its lock without stalling the hub.

sqlite3 waits inside C. If the lock's holder is a greenlet that has yielded, as a handler may,
the waiter stalls the very hub that the holder needs, until it fails with "database is locked".
So on an engine that a relay or a subscriber uses, statements and commits are tried without
waiting and then sleep in Python, for as long as the connection's own time-out allows. That has
to include the application's statements, since they wait for our handlers too.
"""

from __future__ import annotations

import contextlib
import sqlite3
import time
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

_RETRY_INTERVAL = 0.002
_MOST_TURNS_GIVEN = 25

_waiting: set[int] = set()  # the ids of this process's connections that wait for a lock


def wait_cooperatively(engine: sa.Engine) -> None:
    """Calling this again for the same engine changes nothing."""
    if _execute not in engine.dialect.dispatch.do_execute:
        sa.event.listen(engine, "do_execute", _execute)
        sa.event.listen(engine, "do_executemany", _execute_many)
    if _commit not in engine.dispatch.commit:
        sa.event.listen(engine, "commit", _commit)


def begin_before_savepoints(engine: sa.Engine) -> None:
    """sqlite3 does not, so the end of a leading savepoint would commit, events included."""
    if _begin not in engine.dispatch.savepoint:
        sa.event.listen(engine, "savepoint", _begin)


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


def _begin(connection: sa.Connection, savepoint: str | None) -> None:
    raw: Any = connection.connection.dbapi_connection
    if not (raw.in_transaction or autocommits(raw)):
        connection.exec_driver_sql("BEGIN")


def _execute(cursor: sqlite3.Cursor, statement: str, parameters: Any, context: Any) -> bool:
    if "busy_timeout" in statement:
        return False  # it must see, and may change, the real setting
    _patiently(cursor.connection, lambda: cursor.execute(statement, parameters))
    return True


def _execute_many(cursor: sqlite3.Cursor, statement: str, parameters: Any, context: Any) -> bool:
    _patiently(cursor.connection, lambda: cursor.executemany(statement, parameters))
    return True


def _commit(connection: sa.Connection) -> None:
    """Wait for readers here. SQLAlchemy's own commit follows, and has nothing left to do."""
    raw: Any = connection.connection.dbapi_connection
    try:
        _patiently(raw, raw.commit)
    except sqlite3.Error as error:
        # An error from this hook bypasses SQLAlchemy's own rollback and wrapping.
        with contextlib.suppress(sqlite3.Error):
            raw.rollback()
        raise sa.exc.DBAPIError.instance(None, None, error, sqlite3.Error) from error


def _patiently(raw: sqlite3.Connection, action: Callable[[], object]) -> None:
    [(timeout_ms,)] = raw.execute("PRAGMA busy_timeout")
    deadline = time.monotonic() + timeout_ms / 1000
    changes = raw.total_changes
    raw.execute("PRAGMA busy_timeout = 0")
    try:
        while True:
            try:
                action()
                return
            except sqlite3.OperationalError as error:
                partly_done = raw.total_changes != changes
                if not is_locked(error) or partly_done or time.monotonic() >= deadline:
                    raise
            _waiting.add(id(raw))
            time.sleep(_RETRY_INTERVAL)
    finally:
        _waiting.discard(id(raw))
        raw.execute(f"PRAGMA busy_timeout = {timeout_ms}")
