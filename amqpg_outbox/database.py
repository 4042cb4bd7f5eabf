"""A database connection for our own bookkeeping, and the statements that need care on it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from amqpg_outbox import sqlite

MYSQL = ("mysql", "mariadb")
ROWS_PER_STATEMENT = 999  # from 1,000 on, MariaDB turns an IN list into a join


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


def chunks(values: Sequence[int]) -> Iterator[Sequence[int]]:
    for start in range(0, len(values), ROWS_PER_STATEMENT):
        yield values[start : start + ROWS_PER_STATEMENT]


def has_id_in(table: sa.Table, ids: Sequence[int]) -> sa.ColumnElement[bool]:
    """The ids are written into the statement.

    That is several times faster than a parameter each, and PostgreSQL cannot reuse a plan
    that it made while the table was empty, which would be to read all of it.
    """
    return table.c.id.op("IN", is_comparison=True)(
        sa.bindparam(None, ids, _IdList(), literal_execute=True)
    )


def has_event_id_in(table: sa.Table, ids: Collection[str]) -> sa.ColumnElement[bool]:
    """Even MariaDB's binary collation ignores trailing spaces, so each id is given an end."""
    return table.c.event_id.concat("$").in_([f"{id}$" for id in ids])


class _IdList(sa.TypeDecorator[Sequence[int]]):
    impl = sa.Integer
    cache_ok = True

    def literal_processor(self, dialect: sa.Dialect) -> Callable[[Sequence[int]], str]:
        return lambda ids: f"({','.join([f'{id:d}' for id in ids])})"


def delete_by_key(
    connection: sa.Connection, table: sa.Table, keys: Sequence[Any], *also: sa.ColumnElement[bool]
) -> int:
    """Delete rows by the first column of their primary key, and wait for no other row."""
    key = table.primary_key.columns[0]
    if connection.dialect.name in MYSQL:
        joined = _JoinedDelete(table).where(key == sa.literal_column("wanted.k"), *also)
        return connection.execute(joined, {"keys": json.dumps(keys)}).rowcount
    wanted = has_id_in(table, keys) if key.name == "id" else key.in_(keys)
    return connection.execute(table.delete().where(wanted, *also)).rowcount


class _JoinedDelete(sa.Delete):
    """MariaDB answers a plain IN by scanning a small table, whatever the hint says, and then
    waits for each row that an open transaction has inserted. A join looks up one row at a time.
    """

    inherit_cache = True


@compiles(_JoinedDelete, *MYSQL)
def _compile_joined_delete(delete: _JoinedDelete, compiler: Any, **options: Any) -> str:
    table = compiler.preparer.format_table(delete.table)
    keys = compiler.process(sa.bindparam("keys"), **options)
    kind = next(iter(delete.table.primary_key)).type.compile(compiler.dialect)
    join = (
        f"USING JSON_TABLE({keys}, '$[*]' COLUMNS (k {kind} PATH '$')) AS wanted "
        f"STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY)"
    )
    statement: str = compiler.visit_delete(delete, **options)
    return statement.replace(" WHERE ", f" {join} WHERE ", 1)
