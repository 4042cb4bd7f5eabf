"""Runs a statement that psycopg has prepared straight on libpq, together with its BEGIN.

That saves a round trip, and most of psycopg's work on a short statement. psycopg still decides
what is prepared and for how long, so its settings hold, and those for a pooler too.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Sequence
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db import driver
from amqpg_outbox.db.round_trips import FATAL_ERROR, IDLE, begin_statement

_MOST_KNOWN = 64


def cursor_for(connection: sa.Connection) -> Any:
    """For `driver.execute`. Values must be integers, or text with no NUL; results, one text."""
    raw, cursor = connection.connection.dbapi_connection, connection.connection.cursor()
    if not driver.is_known_psycopg(connection.dialect):
        return cursor
    psycopg = sys.modules["psycopg"]
    is_plain = type(raw) is psycopg.Connection and type(cursor) is psycopg.Cursor
    return _Cursor(cursor, psycopg) if is_plain and psycopg.capabilities.has_pipeline() else cursor


class _Cursor:
    def __init__(self, cursor: Any, psycopg: Any) -> None:
        self.connection = cursor.connection
        self._cursor, self._psycopg = cursor, psycopg
        # For each text: psycopg's key to its statement, and where each value is to be found.
        self._known: dict[str, tuple[object, Sequence[str | int]]] = {}
        self._result: Any = None

    def execute(self, text: str, values: Any) -> None:
        raw, link = self.connection, self.connection.pgconn
        key, places = self._known.get(text, (None, ()))
        with raw.lock:
            name = raw._prepared._names.get(key)
            may_run = raw.prepare_threshold is not None and raw._pipeline is None
            if name and may_run and link.parameter_status(b"client_encoding") == b"UTF8":
                raw._prepared._names.move_to_end(key)
                self._result = self._run(name, [_encode(values[place]) for place in places])
                return
        self._execute_plainly(text, values)

    def fetchall(self) -> list[tuple[str]]:
        if (result := self._result) is None:
            return self._cursor.fetchall()  # type: ignore[no-any-return]
        return [(str(result.get_value(row, 0), "utf-8"),) for row in range(result.ntuples)]

    def _execute_plainly(self, text: str, values: Any) -> None:
        self._result = None
        if isinstance(values, dict):
            values = {name: self._widen(value) for name, value in values.items()}
        else:
            values = [self._widen(value) for value in values]
        self._cursor.execute(text, values)
        if values and text not in self._known:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            query = self._cursor._convert_query(text, values)
            key = self.connection._prepared.key(query)
            self._known[text] = key, query._order or range(len(values))

    def _widen(self, value: object) -> object:
        """psycopg would prepare for the narrowest type that this value fits."""
        return self._psycopg.types.numeric.Int8(value) if isinstance(value, int) else value

    def _run(self, name: bytes, values: list[bytes]) -> Any:
        raw, link = self.connection, self.connection.pgconn
        if link.transaction_status == IDLE and not raw.autocommit:
            results = self._begin_and_run(name, values)
        else:
            link.send_query_prepared(name, values)
            results = raw.wait(self._psycopg.generators.execute(link))
        for result in results:
            if result.status == FATAL_ERROR:
                raise self._psycopg.errors.error_from_result(result)
        return results[-1]

    def _begin_and_run(self, name: bytes, values: list[bytes]) -> Any:
        raw, link = self.connection, self.connection.pgconn
        begin = begin_statement(raw.isolation_level, raw.read_only, raw.deferrable)
        link.enter_pipeline_mode()
        try:
            link.send_query_params(begin.encode(), None)
            link.send_query_prepared(name, values)
            link.pipeline_sync()
            results = raw.wait(self._exchange(link))
            link.exit_pipeline_mode()
        except BaseException:
            link.finish()  # or the next statement would be given these results
            raise
        return results

    def _exchange(self, link: Any) -> Generator[int, int, list[Any]]:
        generators = self._psycopg.generators
        results: list[Any] = yield from generators.execute(link)
        results += yield from generators.fetch_many(link)
        yield from generators.fetch_many(link)  # the end of the pipeline
        return results


def _encode(value: str | int) -> bytes:
    return value.encode() if isinstance(value, str) else b"%d" % value
