"""One run of a handler, in the transaction that holds the event's dedup row.

A batch has a dedup row for each event. A handler with `transaction=False` runs before the row is
written, once a query has shown that it is the event's turn.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import logging
import os
import sqlite3
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import gevent
import sqlalchemy as sa
from gevent import monkey
from sqlalchemy.orm import Session

import amqpg
from amqpg.errors import causes, describe
from amqpg.service import LONG_RUN
from amqpg_outbox.background import is_interrupt
from amqpg_outbox.db import deadlines, dialects, driver, marks, sqlite
from amqpg_outbox.errors import SetupError
from amqpg_outbox.event import Event, current_correlation
from amqpg_outbox.inbox import Inbox
from amqpg_outbox.router import PLAIN_FUNCTION, Route
from amqpg_outbox.subscriber import endings
from amqpg_outbox.subscriber.dedup import DedupRows, Fence
from amqpg_outbox.subscriber.endings import Ending, Outcome
from amqpg_outbox.subscriber.keeping import Keeper
from amqpg_outbox.subscriber.sessions import KeptOpen, SessionFactory, Sessions
from amqpg_outbox.subscriber.store import Store

log = logging.getLogger("amqpg_outbox.subscriber")

_UNWINDING_SECONDS = 1.0

_thread_id: Callable[[], int] = monkey.get_original("_thread", "get_ident")

# The functions that send a statement, and what each calls its connection.
_SENDERS = {sa.Connection._execute_context.__code__: "self", driver.execute.__code__: "connection"}

#: A token for each statement that another library is sending over a handler's connection.
foreign_statements: dict[sa.Connection | None, object] = {}


class Run:
    """An attempt in progress, as other workers see it."""

    def __init__(self, route: Route, events: Sequence[Event], fences: Sequence[Fence]) -> None:
        self.route, self.events, self.fences = route, events, fences
        #: The first stands for a batch: its id is logged, and its key's mark is held.
        self.event, self.fence = events[0], fences[0]
        self.sessions = Sessions()
        #: When the handler began.
        self.began: float | None = None
        self.next_report = LONG_RUN
        self.greenlet: Any = None
        self.thread = 0
        self._verdict: dict[None, bool] = {}

    @property
    def seconds(self) -> float:
        return 0.0 if self.began is None else time.monotonic() - self.began

    def decide(self, *, may_commit: bool) -> bool:
        """The handler's end and its time-out race for this. Return whether it may commit."""
        return self._verdict.setdefault(None, may_commit)

    def stack(self) -> str:
        return "".join(traceback.format_stack(frame)) if (frame := self._frame()) else ""

    def statement(self) -> object:
        """The call in which the handler waits for its own connection, if it does."""
        frame = self._frame()
        while frame is not None and not (
            (name := _SENDERS.get(frame.f_code))
            and frame.f_locals[name] is self.sessions.connection
        ):
            frame = frame.f_back
        return frame or foreign_statements.get(self.sessions.connection)

    def _frame(self) -> FrameType | None:
        return self.greenlet.gr_frame or sys._current_frames().get(self.thread)

    def cut_off(self) -> None:
        """Take its connection from a handler that goes on running, and make room in the pool."""
        connection = self.sessions.connection
        with contextlib.suppress(sa.exc.SQLAlchemyError, sqlite3.Error):
            if connection is None or connection.closed or connection.invalidated:
                return
            pooled = connection.connection
            if connection.dialect.name == "sqlite":
                raw: Any = pooled.dbapi_connection
                raw.interrupt()
                raw.rollback()
                raw.set_authorizer(lambda *_: sqlite3.SQLITE_DENY)
            else:
                deadlines.cut(connection)
            pooled.detach()


class Attempts:
    def __init__(
        self,
        inbox: Inbox,
        subscriber: str,
        context: dialects.Context,
        session_factory: SessionFactory | None,
        timeout: float | None,
    ) -> None:
        processed = inbox.tables.processed
        if session_factory is None and "bind_key" in processed.metadata.info:
            raise SetupError(
                "with Flask-SQLAlchemy, pass session_factory=db.session and "
                "context=app.app_context, or db.session would write outside the transaction "
                "that holds the dedup row"
            )
        Sessions.install()
        self._tables = inbox.tables
        self._subscriber = subscriber
        self._context = context
        self._session_factory = session_factory
        self._timeout = timeout
        self._running: set[Run] = set()
        self._inserting = processed.insert()

    def running(self) -> Iterator[Run]:
        return iter(self._running.copy())

    def report_long_runs(self) -> None:
        for run in self.running():
            if (seconds := run.seconds) >= run.next_report:
                run.next_report = 2 * seconds
                log.warning(
                    "the handler of event %r, with the key %r, has run for %.0f s, and is at:\n%s",
                    run.event.id,
                    run.event.key,
                    seconds,
                    run.stack(),
                )

    def cut_silent_connections(self, store: Store, seconds: float) -> None:
        """A handler's statement may take any time, but only while the server is at work on it."""
        for run in self.running() if store.engine.name != "sqlite" else ():
            if run.seconds > seconds and (statement := run.statement()) is not None:
                asking = functools.partial(marks.is_at_work, mark=run.fence.mark, seconds=seconds)
                with contextlib.suppress(Exception):  # the dispatcher reports an outage
                    if not store.read(asking) and run.statement() is statement:
                        assert run.sessions.connection is not None
                        deadlines.cut(run.sessions.connection)

    def is_inside(self) -> bool:
        return any(run.greenlet is gevent.getcurrent() for run in self.running())

    def run(
        self, bind: dialects.Bind, route: Route, events: Sequence[Event], fences: Sequence[Fence]
    ) -> Outcome:
        run = Run(route, events, fences)
        if (
            self._timeout is None
            or isinstance(bind, sa.Connection)
            or sqlite.shares_one_connection(bind)
        ):
            return self._run(bind, run)
        return self._run_in_time(bind, run, self._timeout)

    def _run_in_time(self, engine: sa.Engine, run: Run, timeout: float) -> Outcome:
        """The handler gets a worker of its own, so that this one can go on without it."""
        outcomes: list[Outcome] = []
        ended, variables = amqpg.Signal(), contextvars.copy_context()

        def work() -> None:
            try:
                outcomes.append(variables.run(self._run, engine, run))
            finally:
                ended.set()

        amqpg.spawn_worker(work)
        while not ended.wait(timeout - run.seconds) and run.seconds < timeout:
            pass
        if ended.is_set() or run.decide(may_commit=False):
            ended.wait()
            return outcomes[0] if outcomes else Outcome(Ending.OUT_OF_TURN)  # as after Ctrl-C
        error = TimeoutError(f"the handler ran for longer than handler_timeout, {timeout:g} s")
        log.warning("event %r is out of time, at:\n%s", run.event.id, run.stack())
        if isinstance(run.greenlet, gevent.Greenlet):  # a thread cannot be interrupted
            run.greenlet.kill(gevent.Timeout(timeout), block=False)
            ended.wait(_UNWINDING_SECONDS)
        if not ended.is_set():
            self._running.discard(run)
            run.cut_off()
        return Outcome(Ending.TIMED_OUT, error)

    def _run(self, bind: dialects.Bind, run: Run) -> Outcome:
        sessions, pid = run.sessions, os.getpid()
        run.greenlet, run.thread = gevent.getcurrent(), _thread_id()
        ending: Ending | None = None
        self._running.add(run)
        try:
            with sessions, self._context():
                try:
                    session = sessions.lend(bind, self._session_factory)
                    is_ours = self._session_factory is None and isinstance(bind, sa.Engine)
                    keeper = Keeper.of(bind) if is_ours else None
                    ending = self._transact(session, run, keeper, is_ours=is_ours)
                finally:
                    sessions.take_back(has_committed=ending is Ending.DONE)
            if ending is None:  # which must not pass for success
                raise SetupError("context() swallowed an exception")
            return Outcome(ending)
        except BaseException as error:  # sys.exit() in a library is one event's failure
            is_fatal = is_interrupt(error) and not isinstance(error, gevent.GreenletExit)
            if is_fatal or os.getpid() != pid:  # a forked child kills the workers that it inherits
                raise
            if ending is not None:
                log.warning("after event %r, tidying up failed: %r", run.event.id, describe(error))
                return Outcome(ending)
            return self._judge(error, bind.engine, run)
        finally:
            self._running.discard(run)

    def _transact(
        self, session: Session, run: Run, keeper: Keeper | None, *, is_ours: bool
    ) -> Ending:
        if not run.route.transaction and (refusal := self._call_outside(session, run)):
            return refusal
        with deadlines.deadline():
            if keeper is not None:
                run.sessions.connect_through(keeper)
            run.sessions.hold(connection := self._connection(session))
            rows = DedupRows(connection, self._tables, run.fences)
            if refusal := rows.insert(self._subscriber, run.events):
                return refusal
        run.began = run.began or time.monotonic()
        with (
            _Correlated(run.events),
            KeptOpen(session, connection),
            dialects.rollbacks_raised(connection),
        ):
            if run.route.transaction:
                _require_finished(run.route.call(session, run.events))
            session.flush()
        if not run.decide(may_commit=True):
            return Ending.TIMED_OUT
        with deadlines.deadline():
            run.sessions.require_no_lost_writes()
            return rows.commit(session, is_ours=is_ours and run.sessions.has_one_connection)

    def _call_outside(self, session: Session, run: Run) -> Ending | None:
        """The session takes a connection again only if the handler uses it."""
        with deadlines.deadline():
            rows = DedupRows(self._connection(session), self._tables, run.fences)
            if refusal := rows.look_ahead():
                return refusal
            session.commit()
        run.began = time.monotonic()
        with _Correlated(run.events):
            _require_finished(run.route.call(session, run.events))
        return None if run.decide(may_commit=True) else Ending.TIMED_OUT

    def _connection(self, session: Session) -> sa.Connection:
        connection = session.connection(bind_arguments={"clause": self._inserting})
        dialects.require_transaction(connection)
        return connection

    def _judge(self, error: BaseException, engine: sa.Engine, run: Run) -> Outcome:
        sessions = run.sessions
        if run.began is None:
            return Outcome(Ending.UNAVAILABLE, endings.explain_outage(error, engine))
        if not run.decide(may_commit=True):
            return Outcome(Ending.TIMED_OUT, error)
        if sessions.another_has_written and any(map(sqlite.is_locked, causes(error))):
            return Outcome(Ending.FAILED, endings.session_blocked_itself(error))
        return endings.judge(error, engine, is_lost=sessions.is_lost, seconds=run.seconds)


class _Correlated:
    """Events that are added meanwhile inherit the correlation id, if these have one in common."""

    def __init__(self, events: Sequence[Event]) -> None:
        ids = {event.correlation_id for event in events}
        self._id = ids.pop() if len(ids) == 1 else None

    def __enter__(self) -> None:
        self._token = current_correlation.set(self._id)

    def __exit__(self, *error: object) -> None:
        current_correlation.reset(self._token)


def _require_finished(result: object) -> None:
    """A coroutine or a generator has done none of its work, and must not pass for success."""
    if result is None:
        return
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(PLAIN_FUNCTION)
