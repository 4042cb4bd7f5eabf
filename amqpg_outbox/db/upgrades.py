"""Brings the tables in a database up to their definitions, and says when they are not.

There are no version numbers. A release may only add: a table, an index, or a column that is
nullable or has a server default. So the difference is the upgrade, Alembic autogenerates the same
one, and the release before goes on working on the new tables while a deploy rolls.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.errors import SetupError

Part = sa.Table | sa.Column[Any] | sa.Index

#: An execution option, for an engine whose tables are made in another way than this.
STEP = "amqpg_outbox_upgrade_step"
_USUAL_STEP = (
    "run `amqpg-outbox create-tables`, or autogenerate a migration with Alembic and run it"
)


def check(connection: sa.Connection, tables: Iterable[sa.Table]) -> None:
    """Raise `SetupError` if a table or a column is missing, or a table is somebody else's."""
    if _can_select(connection, tables := list(tables)):
        return
    missing = [
        f"no {'column' if isinstance(part, sa.Column) else 'table'} {_name(part)}"
        for part in _missing(connection, tables, indexes=False)
    ]
    if missing:
        step = connection.get_execution_options().get(STEP, _USUAL_STEP)
        raise SetupError(f"the database has {', '.join(missing)}; {step}")


def upgrade(connection: sa.Connection, tables: Iterable[sa.Table]) -> list[str]:
    """Add what is missing, and return its names. One that was cut short can be run again."""
    missing = list(_missing(connection, tables, indexes=True))
    for part in missing:
        if isinstance(part, sa.Column):
            column = sa.schema.CreateColumn(part).compile(connection)
            table = quoted_name(connection, part.table)
            connection.exec_driver_sql(f"ALTER TABLE {table} ADD COLUMN {column}")
        else:
            part.create(connection)
    return [_name(part) for part in missing]


def quoted_name(connection: sa.Connection, table: sa.Table) -> str:
    """The table's name for SQL text, after the connection's `schema_translate_map`."""
    preparer, schema = connection.dialect.identifier_preparer, connection.schema_for_object(table)
    name = preparer.quote(table.name)
    return f"{preparer.quote_schema(schema)}.{name}" if schema else name


def _can_select(connection: sa.Connection, tables: Iterable[sa.Table]) -> bool:
    """Many times quicker than asking what there is."""
    quote = connection.dialect.identifier_preparer.quote
    selects = [
        f"SELECT {', '.join(f't.{quote(column.name)}' for column in table.columns)} "
        f"FROM {quoted_name(connection, table)} AS t WHERE 1 = 0"
        for table in tables
    ]
    errors_abort = connection.dialect.name == "postgresql"
    try:
        with connection.begin_nested() if errors_abort else contextlib.nullcontext():
            for select in selects:
                connection.exec_driver_sql(select).close()
    except sa.exc.DBAPIError as error:
        if error.connection_invalidated:
            raise
        return False
    return True


def _missing(
    connection: sa.Connection, tables: Iterable[sa.Table], *, indexes: bool
) -> Iterator[Part]:
    inspector = sa.inspect(connection)
    for table in tables:
        place = table.name, connection.schema_for_object(table)
        if not inspector.has_table(*place):
            yield table
            continue
        found = {column["name"] for column in inspector.get_columns(*place)}
        columns = [column for column in table.columns if column.name not in found]
        if original := [c.name for c in columns if not c.nullable and c.server_default is None]:
            raise SetupError(
                f"the table {table.fullname} is not amqpg's, since it has no column "
                f"{', '.join(original)}; give the Outbox or the Inbox another name="
            )
        yield from columns
        if indexes:
            covered = [index["column_names"] for index in inspector.get_indexes(*place)]
            for index in sorted(table.indexes, key=_name):
                if index.columns.keys() not in covered:
                    yield index


def _name(part: Part) -> str:
    if isinstance(part, sa.Column):
        return f"{part.table.fullname}.{part.name}"
    return part.fullname if isinstance(part, sa.Table) else str(part.name)
