"""One run of a handler, in the transaction that holds the event's dedup row."""

from __future__ import annotations

import contextlib
import enum
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import sqlalchemy as sa
from sqlalchemy.orm import Session, scoped_session

from amqpg.errors import causes
from amqpg_outbox.background import FAILURES, inherited
from amqpg_outbox.db import dialects
from amqpg_outbox.errors import PermanentFailure, SetupError, TransactionEnded
from amqpg_outbox.event import Event
from amqpg_outbox.inbox import Inbox

Handler = Callable[[Session, Event], object]
SessionFactory = Callable[[], Session | scoped_session[Any]]

_PLAIN_FUNCTION = "the handler must be a plain function of a session and an event"
_ENDING_METHODS = ("commit", "rollback", "close", "reset", "invalidate")

_sessions_in_use: dict[Session, object] = {}


class Ending(enum.Enum):
    DONE = enum.auto()
    DUPLICATE = enum.auto()
    FAILED = enum.auto()
    UNAVAILABLE = enum.auto()  # no connection or lock to be had, which is not the event's fault
    INTERRUPTED = enum.auto()  # a lost connection or a deadlock, which seldom is


class Outcome(NamedTuple):
    ending: Ending
    error: BaseException | None = None


class Attempts:
    def __init__(
        self,
        inbox: Inbox,
        subscriber: str,
        handler: Handler,
        context: dialects.Context,
        session_factory: SessionFactory | None,
    ) -> None:
        if not callable(handler) or inspect.iscoroutinefunction(handler):
            raise TypeError(_PLAIN_FUNCTION)
        if session_factory is None and "bind_key" in inbox.tables.processed.metadata.info:
            raise SetupError(
                "with Flask-SQLAlchemy, pass session_factory=db.session and "
                "context=app.app_context, or db.session would write outside the transaction "
                "that holds the dedup row"
            )
        self._inbox = inbox
        self._subscriber = subscriber
        self._handler = handler
        self._context = context
        self._session_factory = session_factory

    def run(self, engine: sa.Engine, event: Event) -> Outcome:
        claimed = committing = False
        try:
            with self._context(), self._session(engine) as session:
                connection = session.connection(bind_arguments={"clause": self._inbox.insert})
                dialects.require_transaction(connection)
                if not self._inbox.claim(connection, self._subscriber, event):
                    return Outcome(Ending.DUPLICATE)
                claimed = True
                with _kept_open(session, connection), dialects.rollbacks_raised(connection):
                    _require_finished(self._handler(session, event))
                    session.flush()
                # A database error that the handler swallowed may have ended the transaction.
                # PostgreSQL would then answer COMMIT with a silent rollback, and MariaDB would
                # commit only the later writes. After a deadlock, which is raised above, this check
                # would not do: the row that it finds may be another copy's.
                if not self._inbox.holds(connection, self._subscriber, event):
                    raise TransactionEnded("the database rolled back the handler's transaction")
                committing = True
                session.commit()
                return Outcome(Ending.DONE)
        except FAILURES as error:
            ending = _classify(error) if claimed else Ending.UNAVAILABLE
            if committing and ending is Ending.UNAVAILABLE:  # it may fail like that every time
                ending = Ending.INTERRUPTED
            return Outcome(ending, error)
        # Only a context that swallows exceptions gets here, and that must not pass for success.
        ending = Ending.FAILED if claimed else Ending.UNAVAILABLE
        return Outcome(ending, SetupError("context() swallowed an exception"))

    @contextlib.contextmanager
    def _session(self, engine: sa.Engine) -> Iterator[Session]:
        made = Session(engine) if self._session_factory is None else self._session_factory()
        session = made() if isinstance(made, scoped_session) else made
        token, pid = object(), os.getpid()
        if _sessions_in_use.setdefault(session, token) is not token:
            raise SetupError("session_factory must give each handler a session of its own")
        try:
            if not session.in_transaction():
                session.begin()
            yield session
        finally:
            try:
                if os.getpid() == pid:
                    _release(session)
                else:
                    inherited.append(session)
            finally:
                del _sessions_in_use[session]


def _release(session: Session) -> None:
    # After a failed commit, close() alone would pool the connection with its work still in it.
    with contextlib.suppress(sa.exc.SQLAlchemyError):
        session.rollback()
    session.close()


@contextlib.contextmanager
def _kept_open(session: Session, connection: sa.Connection) -> Iterator[None]:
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


def _classify(error: BaseException) -> Ending:
    for cause in causes(error):
        if isinstance(cause, PermanentFailure | TransactionEnded):
            break
        if isinstance(cause, sa.exc.TimeoutError):  # the pool is exhausted
            return Ending.UNAVAILABLE
        if isinstance(cause, sa.exc.DBAPIError):
            if cause.connection_invalidated or dialects.is_conflict(cause):
                return Ending.INTERRUPTED
            if dialects.is_from_connecting(cause):
                return Ending.UNAVAILABLE
    return Ending.FAILED


def _require_finished(result: object) -> None:
    """A coroutine or a generator has done none of its work, and must not pass for success."""
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(_PLAIN_FUNCTION)
