"""For the few statements that run so often that SQLAlchemy's own work on each would show."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import sqlalchemy as sa
from sqlalchemy.sql.compiler import SQLCompiler


class Statement:
    """A statement as one dialect's driver takes it. Its values must need no conversion."""

    def __init__(self, statement: sa.ClauseElement, dialect: sa.Dialect) -> None:
        compiled = statement.compile(dialect=dialect)
        assert isinstance(compiled, SQLCompiler)
        self.text = compiled.string
        self._order = compiled.positiontup

    def values(self, named: Mapping[str, Any]) -> Any:
        return named if self._order is None else tuple([named[name] for name in self._order])


def execute(
    connection: sa.Connection,
    purpose: str,
    text: str,
    values: Any,
    new_cursor: Callable[[sa.Connection], Any] = lambda connection: connection.connection.cursor(),
) -> Any:
    """Like `exec_driver_sql`, but straight on the driver unless a log or a listener is to see it.

    Then it returns a cursor, which is kept for the next statement with that `purpose`.
    """
    transaction = connection.get_nested_transaction() or connection.get_transaction()
    if not (transaction or connection.begin()).is_active or is_watched(connection):
        return connection.exec_driver_sql(text, values)
    pooled = connection.connection
    try:
        key = purpose, _encoding(connection.dialect, pooled)
        if (cursor := pooled.info.get(key)) is None:
            cursor = pooled.info[key] = new_cursor(connection)
        connection.dialect.do_execute(cursor, text, values)
    except BaseException as error:
        fail(connection, error, text, values)
    return cursor


def _encoding(dialect: sa.Dialect, pooled: Any) -> object:
    """A cursor of psycopg's goes on in the encoding in which it first ran a statement."""
    if dialect.driver != "psycopg":
        return None
    raw = dialect.get_driver_connection(pooled.dbapi_connection)
    return raw.pgconn.parameter_status(b"client_encoding")


def fail(connection: sa.Connection, error: BaseException, text: str, values: Any) -> NoReturn:
    """Raise the driver's error as SQLAlchemy would, which also drops a broken connection.

    Any other, such as that of a caller's time limit, would be wrapped too if it had a statement.
    """
    is_drivers = isinstance(error, connection.dialect.loaded_dbapi.Error)
    connection._handle_dbapi_exception(error, text if is_drivers else None, values, None, None)


def is_watched(connection: sa.Connection) -> bool:
    if connection._echo or connection.dialect._has_events:
        return True
    events = connection.dispatch
    has_events = connection._has_events or connection.engine._has_events
    return bool(has_events and (events.before_cursor_execute or events.after_cursor_execute))
