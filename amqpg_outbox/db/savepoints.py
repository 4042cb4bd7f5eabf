"""On MySQL, keeps the rows that are added inside a savepoint in memory until it is released.

At REPEATABLE READ, MySQL turns an insert that a savepoint undoes into a lock on the gap that it
leaves. That would stop every other transaction's events until this one ends, and be a deadlock if
this one then needs a row of theirs.

So the transaction's statements are followed, to know which rows a savepoint takes with it. The
rows are written early for a statement that names their table, or that might commit.
"""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.mysql.base import MySQLDialect

from amqpg_outbox.db import commits
from amqpg_outbox.db.dialects import MYSQL

Write = Callable[[sa.Connection], None]

_START = r"(?i)(?:[(\s]|/\*(?:[^*]|\*(?!/))*\*/)*"  # unambiguous, or each comment doubles the work
_COMMITS_NOTHING = re.compile(_START + r"(?:SELECT|INSERT|UPDATE|DELETE|REPLACE|WITH)\b")
_SAVEPOINT = re.compile(
    _START + r"(SAVEPOINT|RELEASE|ROLLBACK)\s+(?:WORK\s+)?(?:TO\s+)?(?:SAVEPOINT\s+)?"
    r"(?:[`\"]([^`\"]+)|([\w$]+))"
)


class _Progress(NamedTuple):
    added: int
    written: int


class Savepoints:
    """Those of one transaction, and the rows that wait for them."""

    def __init__(self) -> None:
        self._open: dict[str, _Progress] = {}  # outermost first, with what a rollback returns to
        self._writes: list[Write] = []
        self._written = 0
        self._tables: set[str] = set()
        self._may_hold = True
        self._is_writing = False
        self._on_success: Callable[[sa.Connection], None] | None = None

    def learn(self, names: Iterable[str]) -> None:
        """These were opened unseen, since the last row was added."""
        for name in names:
            self._open.setdefault(name.lower(), _Progress(len(self._writes), self._written))

    def add(self, connection: sa.Connection, table: str, write: Write) -> None:
        if self._open and self._may_hold:
            self._writes.append(write)
            self._tables.add(table)
        else:
            write(connection)

    def before(self, connection: sa.Connection, statement: str) -> None:
        if self._is_writing:
            return
        self._on_success = None
        if found := _SAVEPOINT.match(statement):
            verb, name = found[1].upper(), (found[2] or found[3]).lower()
            if verb == "SAVEPOINT":
                self._open.pop(name, None)
                self.learn([name])
            else:
                self._end(name, is_rollback=verb == "ROLLBACK")
        elif self._open and not _COMMITS_NOTHING.match(statement):
            self.write(connection)
            self._may_hold = False  # the savepoints may be gone
        elif self._written < len(self._writes) and any(t in statement for t in self._tables):
            self.write(connection)

    def after(self, connection: sa.Connection) -> None:
        """The statement has succeeded."""
        on_success, self._on_success = self._on_success, None
        if on_success is not None:
            on_success(connection)

    def release(self, connection: sa.Connection) -> None:
        """Before a commit. This fails if a deadlock has rolled the transaction back meanwhile."""
        if self._written < len(self._writes):
            connection.exec_driver_sql(f"RELEASE SAVEPOINT `{next(iter(self._open))}`")

    def _end(self, name: str, *, is_rollback: bool) -> None:
        """An unknown savepoint is older than all the known ones."""
        savepoints, writes, written = self._open, self._writes, self._written
        if name in savepoints:  # if the server does not know it, the transaction has ended
            self._open, self._writes, self._written = {}, [], 0

        def on_success(connection: sa.Connection) -> None:
            progress = savepoints.get(name, _Progress(0, 0))
            while savepoints and savepoints.popitem()[0] != name:
                pass
            self._open, self._writes, self._written = savepoints, writes, written
            if is_rollback:
                del writes[progress.added :]
                self._written = progress.written
                if savepoints:  # it can be rolled back to again
                    savepoints[name] = progress
            if not (savepoints and self._may_hold):
                self.write(connection)
            if not savepoints:
                self._writes, self._written, self._may_hold = [], 0, True

        self._on_success = on_success

    def write(self, connection: sa.Connection) -> None:
        writes, self._written = self._writes[self._written :], len(self._writes)
        self._is_writing = True
        try:
            with ended_by_errors(connection):
                for write in writes:
                    write(connection)
        finally:
            self._is_writing = False


_followed: weakref.WeakKeyDictionary[Any, Savepoints] = weakref.WeakKeyDictionary()


def install() -> None:
    """For every engine: by the time `add` meets one, its savepoint is open."""
    commits.before_savepoints(MySQLDialect, follow)


def leaves_locks(dialect: Any) -> bool:
    return dialect.name in MYSQL and not dialect.is_mariadb


def follow(connection: sa.Connection) -> Savepoints | None:
    """Follow the rest of this transaction, where that is needed."""
    if not leaves_locks(connection.dialect):
        return None
    if _after not in connection.dispatch.after_cursor_execute:
        sa.event.listen(connection, "before_cursor_execute", _before)
        sa.event.listen(connection, "after_cursor_execute", _after)
    return _followed.setdefault(connection.get_transaction() or connection.begin(), Savepoints())


def of(connection: sa.Connection) -> Savepoints | None:
    transaction = connection.get_transaction()
    return None if transaction is None else _followed.get(transaction)


@contextlib.contextmanager
def ended_by_errors(connection: sa.Connection) -> Iterator[None]:
    """The caller was told that its events are added, so it must not commit without them."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):
            connection.invalidate()
        raise


def _before(connection: sa.Connection, cursor: object, statement: str, *details: object) -> None:
    if savepoints := of(connection):
        savepoints.before(connection, statement)


def _after(connection: sa.Connection, *details: object) -> None:
    if savepoints := of(connection):
        savepoints.after(connection)
