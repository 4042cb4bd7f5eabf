"""A database connection for our own bookkeeping."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import gevent
import sqlalchemy as sa

from amqpg_outbox.db import dialects, psycopg_waits, round_trips, savepoints, sqlite
from amqpg_outbox.db.clock import to_ms
from amqpg_outbox.db.deadlines import deadline
from amqpg_outbox.db.dialects import MYSQL

# Shorter than the deadline, since a server goes on waiting for a lock after its client has gone.
_LOCK_SECONDS = 5

# An old primary may go on answering after its name has moved to the new one.
_MAX_AGE = 30.0

# A scan that cannot be avoided then looks so costly that PostgreSQL would compile it.
_BY_INDEX = {"enable_seqscan": "off", "jit": "off"}

_AT_LEAST_FOR_THE_DISK = "replace(current_setting('synchronous_commit'), 'off', 'local')"


class PrivateConnection:
    """Connects as the application's engine does, but outside its pool, which may be exhausted.

    Each block is one transaction at READ COMMITTED, with the engine's listeners. Each statement
    has a deadline, of `seconds` if given. After any error, the next block connects anew.
    """

    def __init__(
        self, engine: sa.Engine, *, max_freeze: float = 5.0, by_index: bool = False
    ) -> None:
        """The server ends a writing block that stalls for `max_freeze`, and frees its locks.

        With `by_index`, PostgreSQL uses an index wherever there is one. Otherwise, a plan that it
        made while a table was empty goes on reading all of that table when it has filled up.
        """
        dialects.adapt(engine)
        self._shared = sqlite.shares_one_connection(engine)
        self._application = engine
        self._engine = engine if self._shared else _beside(engine)
        self._max_freeze = max(1.0, max_freeze)
        self._settings = {"lock_timeout": f"{_LOCK_SECONDS}s", **(_BY_INDEX if by_index else {})}
        self._connection: sa.Connection | None = None
        self._quickened: object = None
        self._connected_at = 0.0
        self._pool_then = engine.pool

    @contextlib.contextmanager
    def read(self, seconds: float | None = None) -> Iterator[sa.Connection]:
        """For a block that locks no row."""
        with self._connected(seconds) as connection, connection.begin():
            if connection.dialect.name == "postgresql":
                _set_locally(connection, 0, self._settings)
            yield connection

    @contextlib.contextmanager
    def use(
        self, seconds: float | None = None, *, durable: bool | None = None
    ) -> Iterator[sa.Connection]:
        """For a block that writes.

        With `durable=False`, PostgreSQL's commit waits for no disk and no standby. A crash may
        then undo it, until any later transaction has committed durably. With `durable=True`, it
        waits for the disk even where the server is set not to.
        """
        with self._connected(seconds) as connection:
            name = connection.dialect.name
            with connection.begin():
                if name == "postgresql":
                    _set_locally(connection, self._max_freeze, self._settings, durable)
                elif name in MYSQL:
                    connection.exec_driver_sql(f"SET wait_timeout = {math.ceil(self._max_freeze)}")
                elif not self._shared:
                    sqlite.take_write_lock(connection)
                yield connection
            raw: Any = connection.connection.dbapi_connection
            if name in MYSQL:
                with raw.cursor() as cursor:  # by the driver, so that no transaction begins
                    connection.dialect.do_execute_no_params(cursor, "SET wait_timeout = DEFAULT")
            elif name == "sqlite":
                sqlite.ensure_committed(raw)

    @contextlib.contextmanager
    def glance(self) -> Iterator[Callable[[str], Any]]:
        """Yield a function that returns a query's one row, straight from the driver.

        No listener sees it, and no transaction is open between its calls.
        """
        with self._connected(None) as connection:
            dialect = connection.dialect
            raw: Any = connection.connection.dbapi_connection
            cursor = raw.cursor()

            def ask(query: str) -> Any:
                dialect.do_execute_no_params(cursor, query)
                return cursor.fetchall()[0]

            try:
                if dialect.name == "sqlite":
                    yield functools.partial(sqlite.glance, raw)
                else:
                    dialect.set_isolation_level(raw, "AUTOCOMMIT")
                    yield ask
                    dialect.set_isolation_level(raw, "READ COMMITTED")
            except dialect.loaded_dbapi.Error as error:
                connection._handle_dbapi_exception(error, None, None, None, None)
            cursor.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        psycopg_waits.restore(self._quickened)
        with deadline():
            if connection is not None:
                with contextlib.suppress(sa.exc.SQLAlchemyError):
                    connection.close()
            if not self._shared:
                self._engine.pool.dispose()
                self._engine.pool = self._engine.pool.recreate()

    @contextlib.contextmanager
    def _connected(self, seconds: float | None) -> Iterator[sa.Connection]:
        is_old = time.monotonic() - self._connected_at > _MAX_AGE
        was_disposed = self._application.pool is not self._pool_then
        if self._connection is not None and (is_old or was_disposed):
            self.close()
        try:
            with deadline(seconds):
                yield self._connection or self._connect()
        except gevent.GreenletExit:  # as in a forked child, where the connection is the parent's
            raise
        except BaseException:
            self.close()
            raise

    def _connect(self) -> sa.Connection:
        if not hasattr(self._engine.dialect, "default_isolation_level"):
            # An engine's first connection examines the server, and only others from the same
            # pool wait for that. Since nothing has connected yet, that pool has room.
            self._application.connect().close()
        self._connected_at, self._pool_then = time.monotonic(), self._application.pool
        self._connection = connection = self._engine.connect()
        if connection.dialect.name == "sqlite":
            return connection
        self._quickened = psycopg_waits.quicken(connection)
        connection.commit()  # whatever an `engine_connect` listener has begun
        # MariaDB's default level locks the gaps between rows, and so holds up inserts.
        connection.execution_options(isolation_level="READ COMMITTED")
        with connection.begin():
            dialects.suit_pooler(connection)
            if connection.dialect.name in MYSQL:
                connection.exec_driver_sql(
                    f"SET innodb_lock_wait_timeout = {_LOCK_SECONDS}, "
                    f"lock_wait_timeout = {_LOCK_SECONDS}"
                )
        return connection


class BorrowedConnection(PrivateConnection):
    """Works inside the transaction of a test that will roll it back. Each block is a savepoint."""

    def __init__(self, connection: sa.Connection) -> None:
        self._borrowed = connection

    @contextlib.contextmanager
    def read(self, seconds: float | None = None) -> Iterator[sa.Connection]:
        if followed := savepoints.of(self._borrowed):
            followed.write()  # or the rollback would take back the ids that were read
        with self._borrowed.begin_nested() as savepoint:
            yield self._borrowed
            savepoint.rollback()  # which undoes the block's settings

    @contextlib.contextmanager
    def use(
        self, seconds: float | None = None, *, durable: bool | None = None
    ) -> Iterator[sa.Connection]:
        with self._borrowed.begin_nested():
            yield self._borrowed

    def close(self) -> None:
        pass


def connection_for(
    bind: dialects.Bind, *, max_freeze: float, by_index: bool = False
) -> PrivateConnection:
    if isinstance(bind, sa.Connection):
        return BorrowedConnection(bind)
    return PrivateConnection(bind, max_freeze=max_freeze, by_index=by_index)


def _set_locally(
    connection: sa.Connection,
    max_freeze: float,
    settings: dict[str, str],
    durable: bool | None = None,
) -> None:
    """Behind a pooler, a setting that outlasted the transaction would reach other clients."""
    settings = settings | {"idle_in_transaction_session_timeout": str(to_ms(max_freeze))}
    calls = [f"set_config('{name}', '{value}', true)" for name, value in settings.items()]
    if durable is not None:
        waiting = _AT_LEAST_FOR_THE_DISK if durable else "'off'"
        calls.append(f"set_config('synchronous_commit', {waiting}, true)")
    statement = f"SELECT {', '.join(calls)}"
    if trips := round_trips.of(connection):
        trips.begin_with(statement, {})
    else:
        connection.exec_driver_sql(statement)


def _beside(engine: sa.Engine) -> sa.Engine:
    private = sa.Engine(
        engine.pool.recreate(),
        engine.dialect,
        engine.url,
        hide_parameters=True,
        execution_options=engine.get_execution_options(),
    )
    private.dispatch, private._has_events = engine.dispatch, True
    return private
