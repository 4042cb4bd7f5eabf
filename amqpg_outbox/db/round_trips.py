"""Lets a statement share its round trip with PostgreSQL's BEGIN or COMMIT.

psycopg sends each by itself, and a round trip costs the client more than the server's planning
does. Several statements fit in one message only as plain text, so libpq quotes their values.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db import driver
from amqpg_outbox.db.psycopg_waits import psycopg_connection

# libpq's numbers for the states of a transaction, and of a result.
_IDLE, _IN_ERROR, _FATAL_ERROR = 0, 3, 7

_Values = Mapping[str, str | int | None]


def can_share(connection: sa.Connection) -> bool:
    """A log or a listener is to see each statement as usual."""
    return connection.dialect.driver == "psycopg" and not driver.is_watched(connection)


def begin_with(connection: sa.Connection, purpose: str, text: str, values: Any) -> int:
    """Like `driver.execute`, for what may be a transaction's first. Return its count of rows."""
    if can_share(connection):
        raw = psycopg_connection(connection)
        is_plain = raw.isolation_level is raw.read_only is raw.deferrable is None
        if is_plain and raw.pgconn.transaction_status == _IDLE:
            script = _Script(raw)
            driver.execute(connection, purpose, f"BEGIN; {text}", values, script)
            return script.rowcount
    return driver.execute(connection, purpose, text, values).rowcount  # type: ignore[no-any-return]


def commit_with(connection: sa.Connection, text: str, values: _Values) -> None:
    """For `commits.hooks`, if `can_share`. It commits unless the statement fails."""
    script: Any = _Script(psycopg_connection(connection))
    try:
        connection.dialect.do_execute(script, f"{text}; COMMIT", values)
    except connection.dialect.loaded_dbapi.Error:
        # After a failed commit, SQLAlchemy takes the transaction to have ended.
        if script.connection.pgconn.transaction_status == _IN_ERROR:
            connection.dialect.do_rollback(connection.connection)
        raise


class _Script:
    """As much of a cursor as a dialect needs. `rowcount` is that of the last statement."""

    def __init__(self, raw: Any) -> None:
        self.connection = raw
        self.rowcount = 0

    def execute(self, text: str, values: _Values) -> None:
        raw, psycopg = self.connection, sys.modules["psycopg"]
        encoding = raw.info.encoding.replace("ascii", "utf-8")  # as psycopg takes SQL_ASCII
        quote = psycopg.pq.Escaping(raw.pgconn).escape_literal
        literals = {
            name: quote(value.encode(encoding)).decode(encoding)
            if isinstance(value, str)
            else ("NULL" if value is None else f"{value:d}")
            for name, value in values.items()
        }
        with raw.lock:
            raw.pgconn.send_query((text % literals).encode(encoding))
            results = raw.wait(psycopg.generators.execute(raw.pgconn))
        for result in results:
            if result.status == _FATAL_ERROR:
                raise psycopg.errors.error_from_result(result, encoding)
        self.rowcount = results[-1].command_tuples or 0
