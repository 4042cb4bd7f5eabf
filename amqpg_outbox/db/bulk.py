"""Statements about many rows, which go to PostgreSQL as one parameter.

There, a parameter for each value costs SQLAlchemy and the driver more than the server's own work,
and each length of a list is another statement to plan.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    array = sa.func.string_to_array(sa.bindparam("each", type_=_Joined()), sa.text("','"))
    if isinstance(column.type, sa.Integer):
        array = sa.cast(array, sa.ARRAY(sa.BigInteger))  # type: ignore[assignment]
    return compiler.process(column == sa.any_(array), **options)


class _Joined(sa.TypeDecorator[Sequence[object]]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, values: Sequence[object] | None, dialect: sa.Dialect) -> str:
        return ",".join(map(str, values or ()))


class BulkInsert:
    """Inserts rows that have values for `names`. They all get the `common` values."""

    def __init__(self, table: sa.Table, names: Sequence[str], **common: Any) -> None:
        self._each = table.insert().values(common)
        binary = {name for name in names if isinstance(table.c[name].type, sa.LargeBinary)}
        columns = (sa.column(n, sa.Text if n in binary else table.c[n].type) for n in names)
        document = sa.cast(sa.bindparam("rows", type_=sa.Text), sa.JSON)
        records = sa.func.json_to_recordset(document).table_valued(*columns)
        given = records.render_derived(with_types=True).c
        values = sa.select(
            *(sa.func.decode(given[n], "base64") if n in binary else given[n] for n in names),
            *(sa.type_coerce(value, table.c[name].type) for name, value in common.items()),
        )
        self._all = table.insert().from_select([*names, *common], values)

    def execute(self, connection: sa.Connection, rows: Sequence[Mapping[str, Any]]) -> None:
        for chunk in chunks(rows):
            if connection.dialect.name == "postgresql":
                import msgspec  # many times quicker than json, and loaded once it is needed

                connection.execute(self._all, {"rows": msgspec.json.encode(chunk).decode()})
            else:
                connection.execute(self._each, chunk)
