"""A cursor for `add`, which runs a statement straight on libpq once psycopg has prepared it.

That saves most of psycopg's work on a short statement, and a round trip if it is the transaction's
first. The values stay parameters, so no payload becomes part of a statement's text.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db import libpq

_MOST_KNOWN = 64


def cursor_for(connection: sa.Connection) -> Any:
    """For `driver.execute`, which makes another if the client's encoding changes.

    Values must be integers, or text with no NUL; results, one text.
    """
    cursor = connection.connection.cursor()
    if (raw := libpq.of(connection)) is None:
        return cursor
    psycopg = sys.modules["psycopg"]
    is_plain = type(cursor) is psycopg.Cursor and raw.info.encoding == "utf-8"
    return _Cursor(cursor) if is_plain and psycopg.capabilities.has_pipeline() else cursor


class _Cursor:
    def __init__(self, cursor: Any) -> None:
        self.connection = cursor.connection
        self._cursor = cursor
        self._known: dict[str, tuple[libpq.Key, Sequence[str | int]]] = {}
        self._result: Any = None

    def execute(self, text: str, values: Any) -> None:
        self._result = None
        if known := self._known.get(text):
            key, places = known
            encoded = map(_encode, map(values.__getitem__, places))
            self._result = libpq.run_if_prepared(self.connection, key, encoded)
        if self._result is None:
            self._execute_plainly(text, values)

    def fetchall(self) -> list[tuple[str]]:
        if (result := self._result) is None:
            return self._cursor.fetchall()  # type: ignore[no-any-return]
        return [(str(result.get_value(row, 0), "utf-8"),) for row in range(result.ntuples)]

    def _execute_plainly(self, text: str, values: Any) -> None:
        if isinstance(values, dict):
            values = {name: _widen(value) for name, value in values.items()}
        else:
            values = [_widen(value) for value in values]
        self._cursor.execute(text, values)
        if values and text not in self._known:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[text] = libpq.key_of(self._cursor, text, values)


def _widen(value: object) -> object:
    """psycopg would prepare for the narrowest type that this value fits."""
    return sys.modules["psycopg"].types.numeric.Int8(value) if isinstance(value, int) else value


def _encode(value: str | int) -> bytes:
    return value.encode() if isinstance(value, str) else b"%d" % value
