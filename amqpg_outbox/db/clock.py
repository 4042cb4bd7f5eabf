"""Stored times are milliseconds since 1970, by the database's clock.

A plain integer means the same in every time zone and on every database, and one clock serves
all hosts, however far theirs have drifted.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any

from sqlalchemy import BigInteger
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

_MYSQL_NOW = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)"
_NOW = {
    "sqlite": "CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
    "postgresql": "CAST(date_part('epoch', statement_timestamp()) * 1000 AS BIGINT)",
    "mysql": _MYSQL_NOW,
    "mariadb": _MYSQL_NOW,
}
DIALECTS = frozenset(_NOW)


class Now(FunctionElement[int]):
    """The time at which the statement runs."""

    type = BigInteger()
    inherit_cache = True


@compiles(Now, *_NOW)
def _compile_now(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return _NOW[compiler.dialect.name]


def to_ms(seconds: float) -> int:
    return round(seconds * 1000)


def to_datetime(ms: int) -> datetime:
    return datetime.fromtimestamp(ms / 1000, timezone.utc)


def check_seconds(name: str, values: Iterable[float]) -> None:
    for value in values:
        if not (0.001 <= value < math.inf):
            raise ValueError(f"{name} must be a finite time of 0.001 seconds or more, not {value}")
