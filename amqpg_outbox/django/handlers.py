"""`@subscribe`, and how a handler's ORM gets into the transaction that holds the dedup row.

The subscriber begins and commits that transaction, as for any handler. While the handler runs,
Django's connection for the alias is the subscriber's, inside an atomic() block that never ends.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import sqlalchemy as sa
from django.db import Error, connections
from django.db.transaction import atomic
from sqlalchemy.orm import Session

from amqpg.errors import causes
from amqpg_outbox.db import dialects
from amqpg_outbox.django import conf
from amqpg_outbox.django.borrowing import JOINED
from amqpg_outbox.django.engines import WRAPPER
from amqpg_outbox.errors import SetupError, TransactionEnded
from amqpg_outbox.router import H, Handler, Router
from amqpg_outbox.subscriber.attempt import foreign_statements

log = logging.getLogger("amqpg_outbox.subscriber")


class Queue(NamedTuple):
    alias: str
    router: Router


queues: dict[str, Queue] = {}

_commit_hooks: ContextVar[list[Any]] = ContextVar("amqpg_outbox.django.commit_hooks")


def subscribe(
    *patterns: str,
    queue: str,
    using: str | None = None,
    batch: int | None = None,
    transaction: bool = True,
) -> Callable[[H], H]:
    """Register `handler(event)`. What it writes to the database `using` commits once."""

    def register(handler: H) -> H:
        alias = conf.current().alias(using)
        if inspect.iscoroutinefunction(handler) or not _takes_one_argument(handler):
            raise TypeError("a handler must be a plain function of one argument, the event")
        known = queues.get(queue) or Queue(alias, Router())
        if known.alias != alias:
            raise SetupError(
                f"the queue {queue!r} has handlers on the database {known.alias!r}; "
                f"give those on {alias!r} a queue of their own"
            )

        @functools.wraps(handler)
        def call(session: Session, event: object) -> object:
            return _call_in(session, alias, handler, event) if transaction else handler(event)

        known.router.add(patterns, call, batch=batch, transaction=transaction)
        queues[queue] = known
        return handler

    return register


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """Run a committed attempt's on_commit hooks, and close the connections that it has opened."""
    already_open, pid = set(_open_connections()), os.getpid()
    hooks: list[Any] = []
    token = _commit_hooks.set(hooks)
    try:
        yield
        for _, hook, is_robust in hooks:
            try:
                hook()
            except Exception:
                log.exception("an on_commit hook failed, after its event had taken effect")
                if not is_robust:
                    break
    finally:
        _commit_hooks.reset(token)
        if os.getpid() == pid:  # or they are the parent's
            for wrapper in set(_open_connections()) - already_open:
                wrapper.close()


def _open_connections() -> Iterator[Any]:
    return (each for each in connections.all(initialized_only=True) if each.connection is not None)


def _takes_one_argument(handler: Handler) -> bool:
    try:
        inspect.signature(handler, follow_wrapped=False).bind(None)
    except TypeError:
        return False
    return True


def _call_in(session: Session, alias: str, handler: Handler, event: object) -> object:
    connection = session.connection()
    statements = _Statements(connection)
    with _lent(connection, alias) as wrapper:
        try:
            with wrapper.execute_wrapper(statements), atomic(alias, savepoint=False):
                result = handler(event)
                if statements.rollback is not None:
                    raise statements.rollback
                if wrapper.needs_rollback:
                    raise TransactionEnded(
                        "the handler closed its connection, called set_rollback(), or caught a "
                        "database error that had no atomic() block of its own around it"
                    ) from wrapper.rollback_exc
        except Error as error:
            conflict = statements.conflict
            if conflict is not None and any(cause is conflict.orig for cause in causes(error)):
                raise conflict from error
            raise
        hooks, due = wrapper.run_on_commit, _commit_hooks.get()
    if hooks:
        sa.event.listen(session, "after_commit", lambda _: due.extend(hooks))
    return result


@contextlib.contextmanager
def _lent(connection: sa.Connection, alias: str) -> Iterator[Any]:
    """In a test, the subscriber has borrowed Django's connection, so that wrapper stays."""
    usual = connections[alias]
    wrapper: Any = connection.info.get(WRAPPER, usual)
    lent: dict[str, Any] = {
        "in_atomic_block": True,
        "needs_rollback": False,
        "rollback_exc": None,
        "closed_in_transaction": False,
        "run_on_commit": [],
        "_close": lambda: None,
        JOINED: connection,
    }
    before = {name: getattr(wrapper, name, None) for name in lent}
    wrapper.__dict__.update(lent)
    connections[alias] = wrapper
    try:
        yield wrapper
    finally:
        connections[alias] = usual
        wrapper.__dict__.update(before)


class _Statements:
    """Tells the subscriber of the ORM's statements what SQLAlchemy would of its own."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        #: The latest error that is not the event's fault, such as a deadlock.
        self.conflict: sa.exc.DBAPIError | None = None
        #: One with which MariaDB has rolled the transaction back, though the handler may go on.
        self.rollback: sa.exc.DBAPIError | None = None

    def __call__(self, execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
        foreign_statements[self._connection] = object()
        try:
            return execute(sql, *rest)
        except Error as error:
            wrapped = sa.exc.OperationalError(sql, None, error.__cause__ or error)
            if dialects.is_conflict(wrapped) or dialects.is_unavailable(wrapped):
                self.conflict = wrapped
            if dialects.has_rolled_back(wrapped.orig):
                self.rollback = wrapped
            raise
        finally:
            foreign_statements.pop(self._connection, None)
