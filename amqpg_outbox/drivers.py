"""What an engine must be like, checked before it is trusted with events."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import sqlalchemy as sa
from gevent import monkey

from amqpg_outbox import clock, failures, sqlite
from amqpg_outbox.database import MYSQL
from amqpg_outbox.errors import SetupError

EngineSource = sa.Engine | Callable[[], sa.Engine]
Context = Callable[[], AbstractContextManager[Any]]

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
    if engine.name == "sqlite":
        sqlite.wait_cooperatively(engine)
        sqlite.begin_before_savepoints(engine)
    elif engine.name in MYSQL:
        failures.watch_for_rollbacks(engine)
    return engine


def require_transaction(connection: sa.Connection) -> None:
    """Refuse a connection that commits each statement by itself."""
    _check_dialect(connection.dialect)
    raw: Any = connection.connection.dbapi_connection
    if connection.dialect.name == "sqlite":
        sqlite.begin_before_savepoints(connection.engine)
        if not connection.in_transaction():
            connection.begin()  # the application may send its own BEGIN from that event
        autocommits = sqlite.autocommits(raw)
    else:
        autocommits = connection.dialect.detect_autocommit_setting(raw)
    if autocommits:
        raise SetupError(
            "this connection is in autocommit mode, so an event and the writes that belong to it "
            "could not commit together; use an engine without isolation_level='AUTOCOMMIT'"
        )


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
