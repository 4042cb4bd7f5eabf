"""The guards that keep a handler's writes in the transaction that holds its dedup row."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import sqlalchemy as sa
from sqlalchemy.orm import ORMExecuteState, Session, SessionTransaction, scoped_session

from amqpg_outbox.background import inherited
from amqpg_outbox.db import commits, psycopg_waits
from amqpg_outbox.db.deadlines import deadline
from amqpg_outbox.db.dialects import MYSQL, Bind
from amqpg_outbox.errors import SetupError, TransactionEnded
from amqpg_outbox.subscriber.keeping import Keeper

SessionFactory = Callable[[], Session | scoped_session[Any]]

_ENDING_METHODS = ("commit", "rollback", "close", "reset", "invalidate")
_WRITES = re.compile(
    r"(?:\s|/\*(?:[^*]|\*(?!/))*\*/|(?:--|#)[^\n]*\n)*"
    r"(?:insert|update|delete|replace|merge|create|alter|drop|truncate|call|load"
    r"|with\b.*\)\s*(?:insert|update|delete))\b",
    re.IGNORECASE | re.DOTALL,
)
_COUNTING = (
    "SHOW SESSION STATUS WHERE Variable_name "
    "REGEXP '^Com_(commit|rollback|(insert|replace|update|delete)(_select|_multi)?)$'"
)

_sessions_in_use: dict[Session, object] = {}
_current: ContextVar[Sessions | None] = ContextVar("amqpg_outbox.sessions", default=None)


class _Counts(NamedTuple):
    """Of the statements that MySQL has run for one connection, those in functions included."""

    ends: int
    writes: int

    @classmethod
    def of(cls, connection: sa.Connection) -> _Counts:
        counts = {name: int(count) for name, count in connection.exec_driver_sql(_COUNTING)}
        ends = counts.pop("Com_commit", 0) + counts.pop("Com_rollback", 0)
        return cls(ends, sum(counts.values()))


class Sessions:
    """The session that one attempt lends its handler, and any others that the handler begins.

    A handler may use another session if it commits that. One that it leaves open or removes, as
    code for a `scoped_session` does, would lose its writes while the event counted as done.
    """

    def __init__(self) -> None:
        self.connection: sa.Connection | None = None
        #: Whether the lent session's connection turned out to be broken.
        self.is_lost = False
        self._lent: Session | None = None
        self._lent_connections: set[sa.Connection] = set()
        self._keeper: Keeper | None = None  # if that has made the connection
        self._quickened: object = None
        self._others: dict[Session, list[sa.Connection]] = {}
        self._writers: set[sa.Connection] = set()
        self._counted: dict[sa.Connection, _Counts] = {}  # on MySQL, as each began
        self._begun: set[SessionTransaction] = set()
        self._joined: set[SessionTransaction] = set()  # older ones, in which the handler wrote
        self._has_dropped_writes = False
        self._pid = os.getpid()

    @staticmethod
    def install() -> None:
        """Calling this again changes nothing."""
        if not sa.event.contains(Session, "after_begin", _note_connection):
            sa.event.listen(Session, "after_transaction_create", _note_session)
            sa.event.listen(Session, "after_begin", _note_connection)

    @staticmethod
    def install_for_callers() -> None:
        """A handler that runs in the application's own thread may find a session already begun."""
        if not sa.event.contains(Session, "do_orm_execute", _note_execution):
            sa.event.listen(Session, "transient_to_pending", _note_write)
            sa.event.listen(Session, "before_flush", _note_write)
            sa.event.listen(Session, "do_orm_execute", _note_execution)

    @property
    def another_has_written(self) -> bool:
        return bool(self._writers or self._joined)

    @property
    def has_one_connection(self) -> bool:
        """Whether the lent session has no other, as `bind_arguments` would give it."""
        return all(each is self.connection or each.closed for each in self._lent_connections)

    def __enter__(self) -> None:
        """Watch for other sessions."""
        self._token = _current.set(self)

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)
        if self._others and os.getpid() == self._pid:
            for session, connections in self._others.items():
                vars(session).pop("close", None)
                if self.connection not in connections:
                    with contextlib.suppress(sa.exc.SQLAlchemyError), deadline():
                        session.rollback()  # or it would keep its connection, and its locks

    def lend(self, bind: Bind, factory: SessionFactory | None) -> Session:
        """Follow this with `take_back`, even if it fails."""
        made = (
            Session(bind, join_transaction_mode="create_savepoint")
            if factory is None
            else factory()
        )
        session = made() if isinstance(made, scoped_session) else made
        if _sessions_in_use.setdefault(session, self) is not self:
            raise SetupError("session_factory must give each handler a session of its own")
        self._lent = session
        self._others.pop(session, None)
        vars(session).pop("close", None)
        if not session.in_transaction():
            session.begin()
        return session

    def connect_through(self, keeper: Keeper) -> None:
        """The lent session is still bound to the engine, and finds this connection for it."""
        assert self._lent is not None
        if (connection := keeper.connect()) is not None:
            self._keeper, self.connection = keeper, connection
            self._lent.connection(bind_arguments={"bind": connection})

    def take_back(self, *, has_committed: bool) -> None:
        if (session := self._lent) is None:
            return
        try:
            if os.getpid() == self._pid:
                self._close(session, has_committed)
            else:
                inherited.append((session, self.connection))
        finally:
            del _sessions_in_use[session]
            psycopg_waits.restore(self._quickened)

    def hold(self, connection: sa.Connection) -> None:
        """Note the lent session's connection."""
        self.connection, self._quickened = connection, psycopg_waits.quicken(connection)

    def require_no_lost_writes(self) -> None:
        if self._has_dropped_writes or any(map(self._has_writes, self._others)):
            raise SetupError(
                "the handler left writes in a session that is not the one it was given, and "
                "nothing would commit them; pass the application's scoped_session as "
                "session_factory= and stay in its scope, or write through the handler's first "
                "argument"
            )

    def _has_writes(self, session: Session) -> bool:
        return bool(
            session.new
            or session.deleted
            or any(map(session.is_modified, session.dirty))
            or session.get_transaction() in self._joined
            or any(map(self._has_uncommitted, self._others.get(session, ())))
        )

    def _has_uncommitted(self, connection: sa.Connection) -> bool:
        if connection is self.connection or connection.closed or not connection.in_transaction():
            return False
        if connection in self._writers:
            return True
        # A function may have written, or the driver's own cursor. Only the server knows.
        if before := self._counted.get(connection):
            now = _Counts.of(connection)
            return now.ends == before.ends and now.writes > before.writes
        asking = "SELECT txid_current_if_assigned()"
        is_postgresql = connection.dialect.name == "postgresql"
        return is_postgresql and connection.exec_driver_sql(asking).scalar() is not None

    def _close(self, session: Session, has_committed: bool) -> None:
        try:
            self._close_session(session)
        finally:
            keeper, connection = self._keeper, self.connection
            if keeper and connection and keeper.close(connection, has_committed=has_committed):
                self._quickened = None  # the keeper restores it

    def _close_session(self, session: Session) -> None:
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
            if session not in self._others:
                self._watch_removal(session)
            connections = self._others.setdefault(session, [])
            if connection is not None:
                connections.append(connection)
                if connection is not self.connection:
                    sa.event.listen(connection, "before_cursor_execute", self._note_statement)
                    if connection.dialect.name in MYSQL and connection not in self._counted:
                        self._counted[connection] = _Counts.of(connection)
        elif connection is not None:
            self._lent_connections.add(connection)

    def _watch_removal(self, session: Session) -> None:
        """The end of a scope, such as a second app context of Flask's, drops its session's writes.

        Whoever closes a plain session, or leaves the scope with an error, means to drop them.
        """

        def close() -> None:
            is_removal = isinstance(sys._getframe(1).f_locals.get("self"), scoped_session)
            if is_removal and _current.get() is self and sys.exc_info()[1] is None:
                with contextlib.suppress(sa.exc.SQLAlchemyError):
                    self._has_dropped_writes |= self._has_writes(session)
            type(session).close(session)

        vars(session)["close"] = close

    def _note_statement(self, connection: sa.Connection, _: object, sql: str, *rest: Any) -> None:
        if _WRITES.match(sql):
            self._writers.add(connection)


def _note_session(session: Session, transaction: SessionTransaction) -> None:
    if (sessions := _current.get()) is not None:
        sessions._add(session)
        if transaction.parent is None:
            sessions._begun.add(transaction)


def _note_write(session: Session, *details: object) -> None:
    if (sessions := _current.get()) is not None and session is not sessions._lent:
        sessions._add(session)
        transaction = session.get_transaction()
        if transaction is not None and transaction not in sessions._begun:
            sessions._joined.add(transaction)


def _note_execution(state: ORMExecuteState) -> None:
    if (sessions := _current.get()) is not None:
        sessions._add(state.session)
        if state.statement.is_dml or _WRITES.match(getattr(state.statement, "text", "")):
            _note_write(state.session)


def _note_connection(session: Session, _: SessionTransaction, connection: sa.Connection) -> None:
    if (sessions := _current.get()) is not None:
        sessions._add(session, connection)


class KeptOpen:
    """Makes every way of ending the transaction raise, and raises again if that is swallowed."""

    def __init__(self, session: Session, connection: sa.Connection) -> None:
        commits.install(connection.dialect)
        self._session, self._pooled = session, connection.connection
        self._dialect = connection.dialect
        self._transaction = connection.get_transaction()
        self._refusal: TransactionEnded | None = None

    def __enter__(self) -> None:
        replaced, refuse = vars(self._session), self._refuse
        for method in _ENDING_METHODS:
            replaced[method] = functools.partial(refuse, method)
        commits.substitutes[self._pooled] = self._refuse_connections_commit

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        del commits.substitutes[self._pooled]
        for method in _ENDING_METHODS:
            delattr(self._session, method)
        if error is not None:
            return
        if self._refusal is not None:
            raise self._refusal
        if self._transaction is None or not self._transaction.is_active:
            raise TransactionEnded(
                "the handler rolled back the transaction that holds the dedup row"
            )

    def _refuse_connections_commit(self) -> NoReturn:
        """SQLAlchemy takes the transaction to have ended, and would pool it with its work in it."""
        with contextlib.suppress(self._dialect.loaded_dbapi.Error), deadline():
            self._dialect.do_rollback(self._pooled)
        self._refuse("commit")

    def _refuse(self, method: str, *arguments: object) -> NoReturn:
        refusal = TransactionEnded(
            f"a handler must not call {method}(), which would part its work from the "
            "dedup row; return to commit, raise to roll back, or use begin_nested()"
        )
        self._refusal = self._refusal or refusal
        raise refusal
