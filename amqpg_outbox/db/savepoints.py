"""On MySQL, keeps the rows that are added inside a savepoint in memory until it is released.

At REPEATABLE READ, MySQL turns an insert that a savepoint undoes into a lock on the gap that it
leaves. That would stop every other transaction's events until this one ends, and be a deadlock if
this one then needs a row of theirs.

So the driver's connection is followed, which sees what goes past SQLAlchemy too. Rows are written
before any call that might commit, and any statement that names their table. While they wait, the
innermost savepoint is a marker of ours. If that is gone, the server has rolled the transaction
back, as it does at a deadlock, and the rows are dropped.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.mysql.base import MySQLDialect
from sqlalchemy.util import await_only, greenlet_spawn

from amqpg_outbox.db import commits, driver
from amqpg_outbox.db.dialects import MYSQL

Write = Callable[[sa.Connection], None]
Call = Callable[..., Any]

_FOLLOWER = "amqpg_outbox_savepoints"
_MARKER = "amqpg_outbox_waiting"
_NO_SUCH_SAVEPOINT = 1305

# Unambiguous, or each comment doubles the work.
_START = r"(?is)(?:[(\s]|/\*(?:[^*]|\*(?!/))*\*/|(?:--|#)[^\n]*\n)*"
_COMMITS_NOTHING = re.compile(
    _START + r"(?:SELECT|INSERT|UPDATE|DELETE|REPLACE|WITH|SHOW|EXPLAIN|DO"
    r"|SET(?!.*(?:AUTOCOMMIT|PASSWORD|ROLE|RESOURCE)))\b"
)
_SAVEPOINT = re.compile(
    _START + r"(SAVEPOINT|RELEASE|ROLLBACK(?=\s+(?:WORK\s+)?TO\b))"
    r"\s+(?:WORK\s+)?(?:TO\s+)?(?:SAVEPOINT\s+)?(?:[`\"]([^`\"]+)|([^\s;]+))"
)
_QUOTED = re.compile(r"""(?s)'(?:[^'\\]+|\\.)*'?|"(?:[^"\\]+|\\.)*"?|`[^`]*`?|/\*.*?(?:\*/|$)""")


class _Progress(NamedTuple):
    added: int
    written: int


class Savepoints:
    """Those of one driver's connection, and the rows that wait for them."""

    def __init__(self, raw: Any) -> None:
        # Outermost first, with what a rollback returns to. The server may have dropped some.
        self._open: dict[str, _Progress] = {}
        self._writes: list[Write] = []
        self._written = 0
        self._tables: set[str] = set()
        self._is_writing = False
        self._connection: Callable[[], sa.Connection | None] = lambda: None
        self._send = _intercept(raw, "query", self._query)
        _intercept(raw, "autocommit", self._might_commit)
        _intercept(raw, "begin", self._commit)
        _intercept(raw, "commit", self._commit)
        _intercept(raw, "rollback", self._end)

    def add(self, connection: sa.Connection, table: str, write: Write) -> None:
        if not connection.in_transaction():
            connection.begin()  # or its commit() would do nothing
        try:
            with self._unmarked():
                if self._open:
                    self._connection = weakref.ref(connection)  # or the pool would keep it alive
                    self._writes.append(write)
                    self._tables.add(table)
                    return
        except connection.dialect.loaded_dbapi.Error as error:
            driver.fail(connection, error, f"SAVEPOINT {_MARKER}", None)
        write(connection)

    def write(self) -> None:
        """Write the rows that wait."""
        with self._unmarked():
            self._write_unmarked()

    @property
    def _waiting(self) -> bool:
        return self._written < len(self._writes)

    def _query(self, send: Call, sql: str | bytes, *rest: Any, **options: Any) -> Any:
        text = sql if isinstance(sql, str) else sql.decode("latin-1")
        if self._is_writing or not (self._open or _SAVEPOINT.match(text)):
            return send(sql, *rest, **options)
        statements = _split(text)
        changes = [change for each in statements if (change := _savepoint_change(each))]
        if self._waiting and self._needs_rows(statements):
            self.write()
        if not changes:
            return send(sql, *rest, **options)
        with self._unmarked():
            result = send(sql, *rest, **options)
            for verb, name in changes:
                self._change(verb, name)
        return result

    def _needs_rows(self, statements: list[str]) -> bool:
        if len(statements) > 1:
            return True
        [statement] = statements
        if change := _savepoint_change(statement):
            verb, name = change
            return verb != "SAVEPOINT" and name not in self._open
        return not _COMMITS_NOTHING.match(statement) or any(t in statement for t in self._tables)

    def _change(self, verb: str, name: str) -> None:
        if verb == "SAVEPOINT":
            self._open.pop(name, None)
            self._open[name] = _Progress(len(self._writes), self._written)
        elif progress := self._open.get(name):
            while self._open.popitem()[0] != name:
                pass
            if verb == "ROLLBACK":
                self._open[name], self._written = progress, progress.written
                del self._writes[progress.added :]
            elif not self._open:
                self._write_unmarked()
                self._forget()

    def _might_commit(self, call: Call, *arguments: Any, **options: Any) -> Any:
        self.write()
        return call(*arguments, **options)

    def _commit(self, call: Call) -> Any:
        self.write()
        return self._end(call)

    def _end(self, call: Call) -> Any:
        self._forget()
        return call()

    def _forget(self) -> None:
        self._open, self._writes, self._written = {}, [], 0

    @contextlib.contextmanager
    def _unmarked(self) -> Iterator[None]:
        if self._waiting:
            with self._ended_by_errors():
                try:
                    self._send(f"RELEASE SAVEPOINT {_MARKER}")
                except Exception as error:
                    if error.args[:1] != (_NO_SUCH_SAVEPOINT,):
                        raise
                    self._forget()
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):
                self._mark()
            raise
        self._mark()

    def _mark(self) -> None:
        if self._waiting:
            with self._ended_by_errors():
                self._send(f"SAVEPOINT {_MARKER}")

    def _write_unmarked(self) -> None:
        writes, self._written = self._writes[self._written :], len(self._writes)
        if not writes:
            return
        with self._ended_by_errors():
            connection = self._connection()
            if connection is None:
                raise sa.exc.ResourceClosedError("the Connection that added events is gone")
            self._is_writing = True
            try:
                with _reentrant(connection):
                    for write in writes:
                        write(connection)
            except sa.exc.DBAPIError as error:
                raise error.orig or error from None  # as the driver's caller expects
            finally:
                self._is_writing = False

    @contextlib.contextmanager
    def _ended_by_errors(self) -> Iterator[None]:
        """The caller was told that its events are added, so it must not commit without them."""
        try:
            yield
        except BaseException:
            self._forget()
            with contextlib.suppress(Exception):
                if (connection := self._connection()) is not None:
                    connection.invalidate()
                self._send("ROLLBACK")  # that has not closed one which is borrowed from Django
            raise


def install() -> None:
    """For every engine: by the time `add` meets one, its savepoint is open."""
    for call in ("do_begin", "do_begin_twophase"):
        commits.before_each(MySQLDialect, call, _follow_engine)


def follow(connection: Any) -> None:
    """On a driver whose statements do not pass `query`, no savepoint is seen, and no row waits."""
    if hasattr(connection, _FOLLOWER):
        return
    raw = getattr(getattr(connection, "query", None), "__self__", None)  # from behind any proxy
    if hasattr(raw, "__dict__") and leaves_locks(raw):
        setattr(raw, _FOLLOWER, Savepoints(raw))


def leaves_locks(raw: Any) -> bool:
    return "MariaDB" not in raw.get_server_info()


def of(connection: sa.Connection) -> Savepoints | None:
    if connection.dialect.name not in MYSQL:
        return None
    return getattr(connection.connection.driver_connection, _FOLLOWER, None)


def _follow_engine(connection: Any) -> None:
    pooled = connection.connection if isinstance(connection, sa.Connection) else connection
    follow(pooled.driver_connection)


def _split(text: str) -> list[str]:
    if ";" in text:
        text = _QUOTED.sub(lambda quoted: quoted[0].replace(";", " "), text)
    return text.rstrip("; \t\r\n").split(";")


def _savepoint_change(statement: str) -> tuple[str, str] | None:
    found = _SAVEPOINT.match(statement)
    return (found[1].upper(), (found[2] or found[3]).lower()) if found else None


def _intercept(raw: Any, name: str, handler: Call) -> Call:
    """Give the calls of that method to `handler`, with the original, which is also returned.

    Both are plain functions, even if the driver is for asyncio.
    """
    method: Call = getattr(raw, name)
    if not inspect.iscoroutinefunction(method):
        setattr(raw, name, functools.partial(handler, method))
        return method

    def blocking(*arguments: Any, **options: Any) -> Any:
        return await_only(method(*arguments, **options))

    setattr(raw, name, functools.partial(greenlet_spawn, handler, blocking))
    return blocking


@contextlib.contextmanager
def _reentrant(connection: sa.Connection) -> Iterator[None]:
    """SQLAlchemy's asyncio holds a lock during the statement that has made us write."""
    if not connection.dialect.is_async:
        yield
        return
    adapter: Any = connection.connection.dbapi_connection
    held, adapter._execute_mutex = adapter._execute_mutex, asyncio.Lock()
    try:
        yield
    finally:
        adapter._execute_mutex = held
