"""What an engine must be like to be trusted with events, and what each driver's errors mean."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import sqlalchemy as sa
from gevent import monkey

from amqpg_outbox.db import clock, deadlines, sqlite
from amqpg_outbox.errors import SetupError

#: A Connection is that of a test, and serves only `run_once` and `drain`.
Bind = sa.Engine | sa.Connection
EngineSource = Bind | Callable[[], Bind]
Context = Callable[[], AbstractContextManager[Any]]

MYSQL = ("mysql", "mariadb")

_POSTGRESQL_DUPLICATE = "23505"
_POSTGRESQL_ABORTED = "25P02"
_POSTGRESQL_CONFLICTS = ("40001", "40P01")  # could not serialize; deadlock
_MYSQL_DUPLICATE = 1062
_MYSQL_ROLLBACKS = (1020, 1213)  # changed since read; deadlock
_MYSQL_CONFLICTS = (*_MYSQL_ROLLBACKS, 1205)  # lock wait time-out
# Read-only, as an old primary is; shutting down; starting; or cut off from its cluster.
_POSTGRESQL_UNAVAILABLE = ("25006", "57P01", "57P02", "57P03", "08006", "08P01")
_MYSQL_UNAVAILABLE = (1290, 1792, 1836, 1053, 1927, 1047)

_SUITS_POOLER = "amqpg_outbox.suits_pooler"

_watched: dict[sa.Connection, list[BaseException]] = {}

_USE_PYMYSQL = "use PyMySQL instead, with a mysql+pymysql:// URL"


def prepare(source: EngineSource, context: Context, *, background: bool) -> sa.Engine:
    """Return the engine, if it is fit for work in the caller or in the `background`."""
    with context():
        engine = source() if callable(source) else source
    if not isinstance(engine, sa.Engine) or engine.dialect.is_async:
        raise SetupError(f"expected an Engine from create_engine(), not {type(engine).__name__}")
    _check_dialect(engine.dialect)
    if monkey.is_module_patched("socket") and (mend := _mend_for_blocking(engine.dialect)):
        raise SetupError(
            f"the database driver {engine.driver} would block every greenlet during each query; "
            f"{mend}"
        )
    if background and sqlite.shares_one_connection(engine):
        raise SetupError(
            "this SQLite engine has a single connection, so background work would mix with your "
            "transactions; use a database file, or call run_once() and drain()"
        )
    adapt(engine)
    return engine


def prepare_in_caller(source: EngineSource, context: Context) -> Bind:
    with context():
        bind = source() if callable(source) else source
    engine = bind.engine if isinstance(bind, sa.Connection) else bind
    prepare(engine, contextlib.nullcontext, background=False)
    return bind


def adapt(engine: sa.Engine) -> None:
    """Add the hooks that our work on this engine needs. A second call changes nothing."""
    if engine.name == "sqlite":
        sqlite.wait_cooperatively(engine)
        sqlite.begin_before_savepoints()
        return
    deadlines.install(engine.dialect, is_unavailable)
    if engine.name in MYSQL and _note_rollback not in engine.dialect.dispatch.handle_error:
        sa.event.listen(engine, "handle_error", _note_rollback)


def suit_pooler(connection: sa.Connection) -> None:
    """Behind a pooler, keep psycopg from preparing statements that the next server will not know.

    A pooler shows itself by the process id that it makes up. Each connection is asked once.
    """
    if connection.dialect.driver == "psycopg" and _SUITS_POOLER not in connection.info:
        proxy: Any = connection.connection.dbapi_connection  # a detached one has only this
        raw = connection.dialect.get_driver_connection(proxy)
        if raw.prepare_threshold is not None and (
            connection.exec_driver_sql("SELECT pg_backend_pid()").scalar() != raw.info.backend_pid
        ):
            raw.prepare_threshold = None
        connection.info[_SUITS_POOLER] = True


def require_transaction(connection: sa.Connection) -> None:
    """Refuse a connection that commits each statement by itself."""
    _check_dialect(connection.dialect)
    raw: Any = connection.connection.dbapi_connection
    if connection.dialect.name == "sqlite":
        if not connection.in_transaction():
            connection.begin()  # the application may send its own BEGIN from that event
        autocommits = sqlite.autocommits(raw)
    else:
        deadlines.install(connection.dialect, is_unavailable)  # beneath db/commits.py's wrapper
        autocommits = connection.dialect.detect_autocommit_setting(raw)
    if autocommits:
        raise SetupError(
            "this connection is in autocommit mode, so an event and the writes that belong to it "
            "could not commit together; use an engine without isolation_level='AUTOCOMMIT'"
        )
    suit_pooler(connection)


def _check_dialect(dialect: sa.Dialect) -> None:
    if dialect.name not in clock.DIALECTS:
        raise SetupError(f"{dialect.name} is not supported; use SQLite, PostgreSQL or MariaDB")


def _mend_for_blocking(dialect: sa.Dialect) -> str | None:
    if dialect.driver == "psycopg":
        # psycopg picks its way of waiting, and copies the selector, when it is imported.
        waiting = sys.modules["psycopg.waiting"]
        native = monkey.get_original("selectors", "DefaultSelector")
        if waiting.wait.__name__ == "wait_c" or waiting.DefaultSelector is native:
            return (
                "call gevent.monkey.patch_all() before psycopg is imported, which create_engine() "
                "does; with gunicorn --preload, call it at the top of gunicorn.conf.py"
            )
    elif dialect.driver == "psycopg2":
        if sys.modules["psycopg2.extensions"].get_wait_callback() is None:
            return "call psycogreen.gevent.patch_psycopg() first, or use postgresql+psycopg://"
    elif dialect.driver in ("mysqldb", "mariadbconnector", "mysqlconnector", "pyodbc"):
        return _USE_PYMYSQL
    return None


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


def has_rolled_back(error: BaseException | None) -> bool:
    """Whether MariaDB has ended the transaction with this error of the driver's."""
    return _number(error) in _MYSQL_ROLLBACKS


def is_aborted(error: BaseException) -> bool:
    """Whether an earlier error has left PostgreSQL's transaction able only to roll back."""
    return isinstance(error, sa.exc.DBAPIError) and _state(error.orig) == _POSTGRESQL_ABORTED


def is_unavailable(error: BaseException) -> bool:
    """Whether this server can take no writes now, though a new connection may find one that can."""
    cause = error.orig if isinstance(error, sa.exc.DBAPIError) else error
    return _state(cause) in _POSTGRESQL_UNAVAILABLE or _number(cause) in _MYSQL_UNAVAILABLE


def is_from_connecting(error: sa.exc.DBAPIError) -> bool:
    """Only the traceback tells: an error in fetching rows has the same class, and no statement."""
    connecting = sa.Engine.raw_connection.__code__
    return isinstance(error, sa.exc.OperationalError) and any(
        frame.f_code is connecting for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def rollbacks_raised(connection: sa.Connection) -> AbstractContextManager[None]:
    """If the block swallows an error with which MariaDB rolled back, raise it afterwards."""
    return _watching(connection) if connection.dialect.name in MYSQL else contextlib.nullcontext()


@contextlib.contextmanager
def _watching(connection: sa.Connection) -> Iterator[None]:
    rollbacks = _watched[connection] = []
    try:
        yield
    finally:
        del _watched[connection]
    if rollbacks:
        raise rollbacks[0]


def _note_rollback(context: sa.engine.ExceptionContext) -> None:
    error = context.original_exception
    if context.connection in _watched and has_rolled_back(error):
        _watched[context.connection].append(context.sqlalchemy_exception or error)


def _state(error: BaseException | None) -> object:
    """psycopg 3, psycopg2 and pg8000 each keep PostgreSQL's code in a place of their own."""
    if isinstance(fields := _number(error), dict):
        return fields.get("C")
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _number(error: BaseException | None) -> object:
    return error.args[0] if error is not None and error.args else None
