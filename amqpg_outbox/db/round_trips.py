"""Lets a statement share its round trip with PostgreSQL's BEGIN or COMMIT.

psycopg sends each by itself, and a round trip costs the client more than the server's planning
does. Several statements fit in one message only as plain text, so libpq quotes their values.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db import driver, libpq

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
        if begin := libpq.due_begin(self.connection):
            text = f"{begin.decode()}; {text}"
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
            if libpq.is_aborted(self.connection):
                dialect.do_rollback(self._outer.connection)
            raise

    def execute(self, text: str, values: _Values) -> None:
        raw = self.connection
        encoding = raw.info.encoding.replace("ascii", "utf-8")  # as psycopg takes SQL_ASCII
        quote = sys.modules["psycopg"].pq.Escaping(raw.pgconn).escape_literal
        literals: dict[str, str | int] = {}
        for name, value in values.items():
            if isinstance(value, str):
                literals[name] = quote(value.encode(encoding)).decode(encoding)
            else:
                literals[name] = "NULL" if value is None else int(value)
        self._rowcount = libpq.run_text(raw, text % literals, encoding).command_tuples or 0


def of(connection: sa.Connection) -> RoundTrips | None:
    """None for other drivers, and where a log, a listener or a subclass is to see each step."""
    raw = libpq.of(connection)
    if raw is None or connection.dialect.positional or driver.is_watched(connection):
        return None
    return RoundTrips(connection, raw)
