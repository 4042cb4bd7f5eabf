"""Lets one process end a transaction that another has left open.

A process that freezes in a handler keeps its row locks, and its successor would wait for them
for ever. So each attempt holds a lock that the server lists by number: its key's `mark`. Whoever
has the claim on that key may look the holder up and end its session, which a user may do to its
own sessions with no privilege. SQLite has nothing of the kind.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from amqpg.errors import describe
from amqpg_outbox.db.dialects import MYSQL

log = logging.getLogger("amqpg_outbox.subscriber")

MARK = sa.bindparam("mark", type_=sa.BigInteger)
#: On PostgreSQL, this is a condition of the attempt's first statement, and costs no round trip.
TAKEN_ON_POSTGRESQL = sa.func.pg_try_advisory_xact_lock(MARK, type_=sa.Boolean)

_HELD = "amqpg_outbox.marks"
_POSTGRESQL_HOLDERS = (
    "FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 1 "
    "AND ((classid::bigint << 32) | objid::bigint) IN ({})"
)


def take_on_mysql(connection: sa.Connection, mark: int) -> bool:
    """MySQL's named locks outlast a transaction, so the connection's return to its pool ends it."""
    pool = connection.engine.pool
    if _give_back not in pool.dispatch.reset:
        sa.event.listen(pool, "reset", _give_back)
    connection.info.setdefault(_HELD, []).append((connection.dialect, mark))
    return connection.exec_driver_sql(f"SELECT GET_LOCK({_name(mark)}, 0)").scalar() == 1


def is_at_work(connection: sa.Connection, mark: int, seconds: float) -> bool:
    """Whether the mark's holder runs a statement, or has in that many seconds."""
    if connection.dialect.name in MYSQL:
        asking = (
            f"SELECT 1 FROM information_schema.processlist WHERE id = IS_USED_LOCK({_name(mark)}) "
            f"AND (command <> 'Sleep' OR time < {seconds:f})"
        )
    else:
        holders = _POSTGRESQL_HOLDERS.format(f"{mark:d}")
        asking = (
            f"SELECT 1 FROM pg_stat_activity WHERE pid IN (SELECT pid {holders}) AND NOT "
            f"(state = 'idle in transaction' AND state_change < now() - interval '{seconds:f} s')"
        )
    return connection.exec_driver_sql(asking).first() is not None


def end_holders(connection: sa.Connection, marks: Collection[int]) -> None:
    """End the other sessions that hold these marks, and so roll their transactions back."""
    if connection.dialect.name in MYSQL:
        for mark in marks:
            asking = f"SELECT NULLIF(IS_USED_LOCK({_name(mark)}), CONNECTION_ID())"
            if (thread := connection.exec_driver_sql(asking).scalar()) is not None:
                _try(connection, f"KILL {thread:d}")
    elif connection.dialect.name == "postgresql" and marks:
        holders = _POSTGRESQL_HOLDERS.format(", ".join(f"{mark:d}" for mark in marks))
        _try(connection, f"SELECT pg_terminate_backend(pid) {holders} AND pid <> pg_backend_pid()")


def _try(connection: sa.Connection, statement: str) -> None:
    try:
        with connection.begin_nested():
            connection.exec_driver_sql(statement)
    except sa.exc.DBAPIError as error:
        if error.connection_invalidated:
            raise
        log.warning(
            "cannot end a transaction that was left open, so its key waits for it; "
            "all processes of a subscriber should connect as one user: %r",
            describe(error),
        )


def _name(mark: int) -> str:
    return f"'amqpg_outbox {mark:d}'"


def _give_back(raw: Any, record: Any, state: sa.PoolResetState) -> None:
    held = record.info.pop(_HELD, ()) if record is not None else ()
    for dialect, mark in () if state.terminate_only else held:
        if not state.transaction_was_reset:  # or the mark would go before the row locks
            dialect.do_rollback(raw)
        with contextlib.closing(raw.cursor()) as cursor:
            dialect.do_execute_no_params(cursor, f"DO RELEASE_LOCK({_name(mark)})")
