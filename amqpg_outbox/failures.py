"""What an error from the database means, in each driver's terms."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

import sqlalchemy as sa

from amqpg_outbox import sqlite

_POSTGRESQL_DUPLICATE = "23505"
_POSTGRESQL_CONFLICTS = ("40001", "40P01")  # could not serialize; deadlock
_MYSQL_DUPLICATE = 1062
_MYSQL_ROLLBACKS = (1020, 1213)  # changed since read; deadlock
_MYSQL_CONFLICTS = (*_MYSQL_ROLLBACKS, 1205)  # lock wait time-out

_watched: dict[sa.Connection, list[BaseException]] = {}


def is_duplicate(error: sa.exc.IntegrityError) -> bool:
    return (
        _state(error.orig) == _POSTGRESQL_DUPLICATE
        or _number(error.orig) == _MYSQL_DUPLICATE
        or str(error.orig).startswith("UNIQUE constraint failed")
    )


def is_conflict(error: sa.exc.DBAPIError) -> bool:
    return (
        _state(error.orig) in _POSTGRESQL_CONFLICTS
        or _number(error.orig) in _MYSQL_CONFLICTS
        or sqlite.is_locked(error.orig)
    )


def is_from_connecting(error: sa.exc.DBAPIError) -> bool:
    """Only the traceback tells: an error in fetching rows has the same class, and no statement."""
    connecting = sa.Engine.raw_connection.__code__
    return isinstance(error, sa.exc.OperationalError) and any(
        frame.f_code is connecting for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def watch_for_rollbacks(engine: sa.Engine) -> None:
    """Calling this again for the same engine changes nothing."""
    if _note_rollback not in engine.dialect.dispatch.handle_error:
        sa.event.listen(engine, "handle_error", _note_rollback)


@contextlib.contextmanager
def rollbacks_raised(connection: sa.Connection) -> Iterator[None]:
    """If the block swallows an error with which MariaDB rolled back, raise it afterwards."""
    rollbacks = _watched[connection] = []
    try:
        yield
    finally:
        del _watched[connection]
    if rollbacks:
        raise rollbacks[0]


def _note_rollback(context: sa.engine.ExceptionContext) -> None:
    error = context.original_exception
    if context.connection in _watched and _number(error) in _MYSQL_ROLLBACKS:
        _watched[context.connection].append(context.sqlalchemy_exception or error)


def _state(error: BaseException | None) -> object:
    """psycopg 3, psycopg2 and pg8000 each keep PostgreSQL's code in a place of their own."""
    if isinstance(fields := _number(error), dict):
        return fields.get("C")
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _number(error: BaseException | None) -> object:
    return error.args[0] if error is not None and error.args else None
