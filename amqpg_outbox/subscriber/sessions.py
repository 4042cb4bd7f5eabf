"""The guards that keep a handler's writes in the transaction that holds its dedup row."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from amqpg_outbox.background import inherited
from amqpg_outbox.db.deadlines import deadline
from amqpg_outbox.errors import SetupError, TransactionEnded

SessionFactory = Callable[[], Session | scoped_session[Any]]

_ENDING_METHODS = ("commit", "rollback", "close", "reset", "invalidate")
_WRITES = re.compile(
    r"\s*(/\*.*?\*/\s*)*(insert|update|delete|replace|merge|create|alter|drop|truncate|call)\b",
    re.IGNORECASE | re.DOTALL,
)

_sessions_in_use: dict[Session, object] = {}
_current: ContextVar[Sessions | None] = ContextVar("amqpg_outbox.sessions", default=None)


class Sessions:
    """The session that one attempt lends its handler, and any others that the handler begins.

    A handler may use another session if it commits that. One that it leaves open, as code written
    for a `scoped_session` does, would lose its writes while the event counted as done.
    """

    def __init__(self) -> None:
        self.connection: sa.Connection | None = None
        #: Whether the lent session's connection turned out to be broken.
        self.is_lost = False
        self._lent: Session | None = None
        self._others: dict[Session, list[sa.Connection]] = {}
        self._writers: set[sa.Connection] = set()
        self._pid = os.getpid()

    @staticmethod
    def install() -> None:
        """Calling this again changes nothing."""
        if not sa.event.contains(Session, "after_begin", _note_connection):
            sa.event.listen(Session, "after_transaction_create", _note_session)
            sa.event.listen(Session, "after_begin", _note_connection)

    @property
    def another_has_written(self) -> bool:
        return bool(self._writers)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            if os.getpid() == self._pid:
                for session, connections in self._others.items():
                    if self.connection not in connections:
                        with contextlib.suppress(sa.exc.SQLAlchemyError), deadline():
                            session.rollback()  # or it would keep its connection, and its locks

    @contextlib.contextmanager
    def lending(self, engine: sa.Engine, factory: SessionFactory | None) -> Iterator[Session]:
        made = Session(engine) if factory is None else factory()
        session = made() if isinstance(made, scoped_session) else made
        if _sessions_in_use.setdefault(session, self) is not self:
            raise SetupError("session_factory must give each handler a session of its own")
        self._lent = session
        self._others.pop(session, None)
        try:
            if not session.in_transaction():
                session.begin()
            yield session
        finally:
            try:
                if os.getpid() == self._pid:
                    self._take_back(session)
                else:
                    inherited.append(session)
            finally:
                del _sessions_in_use[session]

    def require_no_lost_writes(self) -> None:
        for session, connections in self._others.items():
            is_pending = (
                session.new or session.deleted or any(map(session.is_modified, session.dirty))
            )
            if is_pending or any(map(self._has_uncommitted, connections)):
                raise SetupError(
                    "the handler left writes in a session that is not the one it was given, and "
                    "nothing would commit them; pass the application's scoped_session as "
                    "session_factory=, or write through the handler's first argument"
                )

    def _has_uncommitted(self, connection: sa.Connection) -> bool:
        if connection is self.connection or connection.closed or not connection.in_transaction():
            return False
        if connection in self._writers:
            return True
        # There, a SELECT of a function or a WITH may write as well.
        asking = "SELECT txid_current_if_assigned()"
        is_postgresql = connection.dialect.name == "postgresql"
        return is_postgresql and connection.exec_driver_sql(asking).scalar() is not None

    def _take_back(self, session: Session) -> None:
        self.is_lost = self.connection is not None and self.connection.invalidated
        if session.in_transaction():
            # After a failed commit, close() alone would pool the connection with its work in it.
            try:
                with deadline():
                    session.rollback()
            except sa.exc.SQLAlchemyError as error:
                self.is_lost |= getattr(error, "connection_invalidated", False)
        session.close()

    def _add(self, session: Session, connection: sa.Connection | None = None) -> None:
        if session is not self._lent:
            connections = self._others.setdefault(session, [])
            if connection is not None:
                connections.append(connection)
                if connection is not self.connection:
                    sa.event.listen(connection, "before_cursor_execute", self._note_statement)

    def _note_statement(self, connection: sa.Connection, _: object, sql: str, *rest: Any) -> None:
        if _WRITES.match(sql):
            self._writers.add(connection)


def _note_session(session: Session, transaction: SessionTransaction) -> None:
    if (sessions := _current.get()) is not None:
        sessions._add(session)


def _note_connection(session: Session, _: SessionTransaction, connection: sa.Connection) -> None:
    if (sessions := _current.get()) is not None:
        sessions._add(session, connection)


@contextlib.contextmanager
def kept_open(session: Session, connection: sa.Connection) -> Iterator[None]:
    """Make every way of ending the transaction raise, and raise again if that is swallowed."""
    transaction = connection.get_transaction()
    refusals: list[TransactionEnded] = []

    def forbid(method: str) -> Callable[..., NoReturn]:
        def refuse(*args: object) -> NoReturn:
            refusals.append(
                TransactionEnded(
                    f"a handler must not call {method}(), which would part its work from the "
                    "dedup row; return to commit, raise to roll back, or use begin_nested()"
                )
            )
            raise refusals[-1]

        return refuse

    on_commit = forbid("commit")
    sa.event.listen(connection, "commit", on_commit)
    for method in _ENDING_METHODS:
        setattr(session, method, forbid(method))
    try:
        yield
    finally:
        for method in _ENDING_METHODS:
            delattr(session, method)
        sa.event.remove(connection, "commit", on_commit)
    if refusals:
        raise refusals[0]
    if transaction is None or not transaction.is_active:
        raise TransactionEnded("the handler rolled back the transaction that holds the dedup row")
