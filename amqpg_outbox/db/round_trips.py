"""Lets a statement share its round trip with PostgreSQL's BEGIN or COMMIT.

psycopg sends each by itself, and a round trip costs the client more than the server's planning
does. Several statements fit in one message only as plain text, so libpq quotes their values.
"""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db import driver

# libpq's numbers for the states of a transaction, and of a result.
IDLE, _IN_ERROR, FATAL_ERROR = 0, 3, 7

_Values = Mapping[str, str | int | None]


class RoundTrips:
    """Made by `of`. Texts have psycopg's placeholders."""

    def __init__(self, connection: sa.Connection, raw: Any) -> None:
        #: With `execute`, this makes as much of a cursor as a dialect needs.
        self.connection = raw
        self._outer = connection
        self._rowcount = 0

    def begin_with(self, text: str, values: _Values) -> int:
        """Run what may be the transaction's first statement, and return its count of rows."""
        raw = self.connection
        if raw.pgconn.transaction_status == IDLE:
            text = f"{begin_statement(raw.isolation_level, raw.read_only, raw.deferrable)}; {text}"
        try:
            self._outer.dialect.do_execute(self, text, values)  # type: ignore[arg-type]
        except BaseException as error:
            driver.fail(self._outer, error, text, values)
        return self._rowcount

    def commit_with(self, text: str, values: _Values) -> None:
        """For `commits.substitutes`. It commits unless the statement fails."""
        dialect = self._outer.dialect
        try:
            dialect.do_execute(self, f"{text}; COMMIT", values)  # type: ignore[arg-type]
        except dialect.loaded_dbapi.Error:
            # After a failed commit, SQLAlchemy takes the transaction to have ended.
            if self.connection.pgconn.transaction_status == _IN_ERROR:
                dialect.do_rollback(self._outer.connection)
            raise

    def execute(self, text: str, values: _Values) -> None:
        raw, psycopg, link = self.connection, sys.modules["psycopg"], self.connection.pgconn
        encoding = raw.info.encoding.replace("ascii", "utf-8")  # as psycopg takes SQL_ASCII
        quote = psycopg.pq.Escaping(link).escape_literal
        literals: dict[str, str | int] = {}
        for name, value in values.items():
            if isinstance(value, str):
                literals[name] = quote(value.encode(encoding)).decode(encoding)
            else:
                literals[name] = "NULL" if value is None else int(value)
        with raw.lock:
            link.send_query((text % literals).encode(encoding))
            results = raw.wait(psycopg.generators.execute(link))
        for result in results:
            if result.status == FATAL_ERROR:
                raise psycopg.errors.error_from_result(result, encoding)
        self._rowcount = results[-1].command_tuples or 0


def of(connection: sa.Connection) -> RoundTrips | None:
    """None for other drivers, and where a log, a listener or a subclass is to see each step."""
    dialect = connection.dialect
    if not driver.is_known_psycopg(dialect) or dialect.positional or driver.is_watched(connection):
        return None
    raw = connection.connection.dbapi_connection
    return RoundTrips(connection, raw) if type(raw) is sys.modules["psycopg"].Connection else None


@functools.cache
def begin_statement(
    level: enum.Enum | None, read_only: bool | None, deferrable: bool | None
) -> str:
    words = ["BEGIN"]
    if level is not None:
        words += ["ISOLATION LEVEL", *level.name.split("_")]
    if read_only is not None:
        words.append("READ ONLY" if read_only else "READ WRITE")
    if deferrable is not None:
        words.append("DEFERRABLE" if deferrable else "NOT DEFERRABLE")
    return " ".join(words)
