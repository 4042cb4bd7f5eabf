"""The statements that need care: those that find, delete and move rows by their keys.

A row id is not an identity: a failover or a restore gives it out again. So a statement that acts
on events read in an earlier transaction names them by `is_one_of` or `delete_events`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.dialects import MYSQL
from amqpg_outbox.db.tables import CONTENT, OutboxTables
from amqpg_outbox.db.upgrades import quoted_name

ROWS_PER_STATEMENT = 999  # from 1,000 on, MariaDB turns an IN list into a join


T = TypeVar("T")


class Identity(NamedTuple):
    """Tells an event from any other that has, or had, its row id. `event_id` alone may repeat."""

    id: int
    created_ms: int
    event_id: str


#: An `Identity`'s values. A plain tuple is quicker to make, and cheaper for the cycle collector.
Identified = tuple[int, int, str]


def chunks(values: Sequence[T], size: int = ROWS_PER_STATEMENT) -> Iterator[Sequence[T]]:
    for start in range(0, len(values), size):
        yield values[start : start + size]


def exact_name(connection: sa.Connection, table: sa.Table) -> str:
    """`quoted_name` for a value, or for a statement sent with no parameters: no `%` is doubled."""
    name = quoted_name(connection, table)
    doubles = "%%" in connection.dialect.identifier_preparer.quote("%")
    return name.replace("%%", "%") if doubles else name


def has_id_in(table: sa.Table, ids: Sequence[int]) -> sa.ColumnElement[bool]:
    return is_in(table.c.id, ids)


def is_in(column: sa.ColumnElement[int], numbers: Sequence[int]) -> sa.ColumnElement[bool]:
    """The numbers are written into the statement.

    That is several times faster than a parameter each, and PostgreSQL cannot reuse a plan
    that it made while the table was empty, which would be to read all of it.
    """
    return _IsIn(column, sa.bindparam(None, numbers, _IdList(), literal_execute=True))


def is_one_of(
    connection: sa.Connection, table: sa.Table, events: Sequence[Identified]
) -> sa.ColumnElement[bool]:
    ids = [id for id, _, _ in events]
    return has_id_in(table, ids) & _has_identity_in(connection, table, events)


def delete_events(connection: sa.Connection, table: sa.Table, events: Sequence[Identified]) -> int:
    ids = sorted({id for id, _, _ in events})
    return delete_by_key(connection, table, ids, _has_identity_in(connection, table, events))


def _has_identity_in(
    connection: sa.Connection, table: sa.Table, events: Sequence[Identified]
) -> sa.ColumnElement[bool]:
    """As one text each, which no planner can make a join of."""
    identity = (
        table.c.event_id.concat(":").concat(table.c.created_ms).concat(":").concat(table.c.id)
    )
    texts = [f"{event_id}:{created_ms}:{id}" for id, created_ms, event_id in events]
    if connection.dialect.name == "postgresql":  # JSON is quicker to send than an array
        wanted = sa.cast(sa.literal(json.dumps(dict.fromkeys(texts), ensure_ascii=False)), JSONB)
        return sa.func.jsonb_exists(wanted, identity, type_=sa.Boolean)
    return identity.in_(texts)


def has_event_id_in(table: sa.Table, ids: Collection[str]) -> sa.ColumnElement[bool]:
    """Even MariaDB's binary collation ignores trailing spaces, so each id is given an end."""
    return table.c.event_id.concat("$").in_([f"{id}$" for id in ids])


class _IdList(sa.TypeDecorator[Sequence[int]]):
    impl = sa.Integer
    cache_ok = True

    def literal_processor(self, dialect: sa.Dialect) -> Callable[[Sequence[int]], str]:
        return lambda ids: ",".join(map(int.__repr__, ids))  # which takes nothing but integers


class _IsIn(FunctionElement[bool]):
    inherit_cache = True


@compiles(_IsIn)
def _compile_is_in(element: _IsIn, compiler: Any, **options: Any) -> str:
    """PostgreSQL reads an array far quicker than a list, whose every item is an expression."""
    column, numbers = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "postgresql":
        return f"({column} = ANY(CAST('{{{numbers}}}' AS BIGINT[])))"
    return f"({column} IN ({numbers}))"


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


def bury(
    connection: sa.Connection, tables: OutboxTables, chosen: Sequence[Identified], error: str
) -> int:
    """Move events to the dead table, and return how many were still there."""
    events, dead = tables.events, tables.dead
    is_chosen = is_one_of(connection, events, chosen)
    same_key = (dead.c.id == events.c.id) & (dead.c.event_id == events.c.event_id)
    # An older dead event may have had this row id and event id. It makes way, to the front.
    older = sa.select(*dead.c[Identity._fields]).where(same_key, is_chosen)
    older = older.where(dead.c.created_ms != events.c.created_ms).order_by(dead.c.id.desc())
    for row in connection.execute(older).all():
        front = connection.execute(sa.select(sa.func.min(dead.c.id))).scalar_one() - 1
        moving = dead.update().where(dead.c.id == row.id, dead.c.event_id == row.event_id)
        connection.execute(moving.values(id=front))
    copies = sa.select(events.c.id, *events.c[CONTENT], Now(), sa.literal(error, sa.Text))
    copies = copies.where(is_chosen, ~sa.exists().where(same_key))
    connection.execute(dead.insert().from_select(["id", *CONTENT, "died_ms", "error"], copies))
    return delete_events(connection, events, chosen)
