"""The statements that need care: those that find, delete and move rows by their keys."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.dialects import MYSQL
from amqpg_outbox.db.tables import CONTENT, OutboxTables

ROWS_PER_STATEMENT = 999  # from 1,000 on, MariaDB turns an IN list into a join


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


def bury(connection: sa.Connection, tables: OutboxTables, ids: Sequence[int], error: str) -> int:
    """Move events to the dead table. It copies first, so it is safe without a transaction."""
    events, dead = tables.events, tables.dead
    copied = sa.exists().where(dead.c.id == events.c.id, dead.c.event_id == events.c.event_id)
    copies = sa.select(events.c.id, *events.c[CONTENT], Now(), sa.literal(error, sa.Text))
    copies = copies.where(has_id_in(events, ids), ~copied)
    connection.execute(dead.insert().from_select(["id", *CONTENT, "died_ms", "error"], copies))
    return delete_by_key(connection, events, ids)
