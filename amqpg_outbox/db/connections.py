"""A database connection for our own bookkeeping."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import sqlalchemy as sa

from amqpg_outbox.db import sqlite
from amqpg_outbox.db.dialects import MYSQL


class PrivateConnection:
    """Connects as the application's engine does, but outside its pool, which may be exhausted.

    On the servers each statement commits by itself. A process that freezes between two of them
    therefore holds no row lock, and nobody has to wait for it.
    """

    def __init__(self, engine: sa.Engine) -> None:
        self._shared = sqlite.shares_one_connection(engine)
        self._application = engine
        self._engine = engine if self._shared else _beside(engine)
        self._connection: sa.Connection | None = None

    @contextlib.contextmanager
    def use(self) -> Iterator[sa.Connection]:
        """After any error, the next use connects anew."""
        try:
            connection = self._connection or self._connect()
            with connection.begin():
                yield connection
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(sa.exc.SQLAlchemyError):
                connection.close()
        if not self._shared:
            self._engine.dispose()

    def _connect(self) -> sa.Connection:
        if not hasattr(self._engine.dialect, "default_isolation_level"):
            # An engine's first connection examines the server, and only others from the same
            # pool wait for that. Since nothing has connected yet, that pool has room.
            self._application.connect().close()
        self._connection = connection = self._engine.connect()
        if connection.dialect.name != "sqlite":
            if connection.dialect.name in MYSQL:
                # The default level locks the gaps between rows, and so holds up inserts.
                connection.execution_options(isolation_level="READ COMMITTED")
            connection.execution_options(isolation_level="AUTOCOMMIT")
        return connection


def _beside(engine: sa.Engine) -> sa.Engine:
    schemas = engine.get_execution_options().get("schema_translate_map")
    private = sa.Engine(
        engine.pool.recreate(),
        engine.dialect,
        engine.url,
        hide_parameters=True,
        execution_options={"schema_translate_map": schemas} if schemas else None,
    )
    if private.name == "sqlite":
        sqlite.wait_cooperatively(private)
    return private
