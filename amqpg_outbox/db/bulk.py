"""Statements about many rows, which go to PostgreSQL as one parameter.

There, a parameter for each value costs SQLAlchemy and the driver more than the server's own work,
and each length of a list is another statement to plan.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from amqpg_outbox.db.statements import chunks

T = TypeVar("T")


class IsEach(FunctionElement[Any]):
    """The column has one of the values of a chunk: numbers, or hashes in hex."""

    inherit_cache = True


def in_chunks(values: Iterable[T]) -> Iterator[dict[str, Sequence[T]]]:
    """The parameters with which to run a statement that has `IsEach`."""
    return ({"each": chunk} for chunk in chunks(list(values)))


@compiles(IsEach)
def _compile_list(element: IsEach, compiler: Any, **options: Any) -> Any:
    [column] = element.clauses
    return compiler.process(column.in_(sa.bindparam("each", expanding=True)), **options)


@compiles(IsEach, "postgresql")
def _compile_array(element: IsEach, compiler: Any, **options: Any) -> Any:
    [column] = element.clauses
    return compiler.process(is_listed(column, sa.bindparam("each", type_=_Joined())), **options)


def is_listed(column: sa.ColumnElement[Any], text: sa.BindParameter[Any]) -> sa.ColumnElement[bool]:
    """On PostgreSQL: the column has one of the values that commas part in the text."""
    array = sa.func.string_to_array(text, sa.text("','"))
    if isinstance(column.type, sa.Integer):
        array = sa.cast(array, sa.ARRAY(sa.BigInteger))  # type: ignore[assignment]
    return column == sa.any_(array)


class _Joined(sa.TypeDecorator[Sequence[object]]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, values: Sequence[object] | None, dialect: sa.Dialect) -> str:
        return ",".join(map(str, values or ()))


class BulkInsert:
    """Inserts rows that have values for `names`. They all get the `common` values.

    PostgreSQL gets them as JSON. It would be slow to read bytes from that, so one column may be
    binary: its values go end to end in a parameter of their own, and each row says where.
    """

    def __init__(self, table: sa.Table, names: Sequence[str], **common: Any) -> None:
        self._each = table.insert().values(common)
        types = {name: table.c[name].type for name in names}
        self._binary = next((n for n in names if isinstance(types[n], sa.LargeBinary)), None)
        if self._binary:
            types[self._binary] = types["length"] = sa.Integer()
        document = sa.cast(sa.bindparam("rows", type_=sa.Text), sa.JSON)
        records = sa.func.json_to_recordset(document).table_valued(
            *starmap(sa.column, types.items())
        )
        given = records.render_derived(with_types=True).c
        values: dict[str, Any] = {name: given[name] for name in names}
        if self._binary:
            joined = sa.cast(sa.bindparam("bytes", type_=sa.LargeBinary), sa.LargeBinary)
            values[self._binary] = sa.func.substr(joined, given[self._binary], given.length)
        values |= {n: sa.type_coerce(value, table.c[n].type) for n, value in common.items()}
        self._all = table.insert().from_select([*values], sa.select(*values.values()))

    def execute(self, connection: sa.Connection, rows: Sequence[Mapping[str, Any]]) -> None:
        for chunk in chunks(rows):
            if connection.dialect.name == "postgresql":
                connection.execute(self._all, self._parameters(chunk))
            else:
                connection.execute(self._each, chunk)

    def _parameters(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, object]:
        import msgspec  # many times quicker than json, and loaded once it is needed

        if (name := self._binary) is None:
            return {"rows": msgspec.json.encode(rows).decode()}
        joined, placed = bytearray(), []
        for row in rows:
            if (value := row[name]) is not None:
                row = {**row, name: len(joined) + 1, "length": len(value)}
                joined += value
            placed.append(row)
        return {"rows": msgspec.json.encode(placed).decode(), "bytes": bytes(joined)}
