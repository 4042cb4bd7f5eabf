"""Runs the outbox's statements on Django's connection, in Django's transaction.

Django alone commits, rolls back and closes. It has no signal before a commit, which is when
db/commit_order.py must act. So a wrapper that has been borrowed from has its `commit` and
`rollback` replaced, by ones that first end SQLAlchemy's idea of the transaction.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from django.db import connections

from amqpg_outbox.django.engines import blank_engine

#: The wrapper's attribute that holds the `sa.Connection` of its transaction.
JOINED = "amqpg_outbox_connection"

_engines: dict[tuple[str, type], sa.Engine] = {}


class _Borrowed:
    """A driver's connection, whose transaction SQLAlchemy cannot end."""

    def __init__(self, raw: Any) -> None:
        vars(self)["raw"] = raw

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.raw, name, value)

    def commit(self) -> None:
        pass

    rollback = close = commit


def borrowing_engine(alias: str) -> sa.Engine:
    """Each of its connections is the one that Django has for the caller."""
    wrapper = connections[alias]
    key = alias, type(wrapper)
    if key not in _engines:
        blank = blank_engine(wrapper)
        # A pool of our own lacks the listeners with which SQLAlchemy configures a connection.
        pool = sa.NullPool(lambda: _borrow(alias), dialect=blank.dialect)
        engine = sa.Engine(pool, blank.dialect, blank.url, hide_parameters=True)
        engine.update_execution_options(**blank.get_execution_options())
        with engine.connect() as connection:
            engine.dialect.initialize(connection)
        _engines[key] = engine
    return _engines[key]


@contextlib.contextmanager
def joined(alias: str) -> Iterator[sa.Connection]:
    """The connection of Django's transaction. Errors are Django's, and spoil its atomic block."""
    wrapper: Any = connections[alias]
    wrapper.validate_no_broken_transaction()
    with wrapper.cursor():  # Django's checks of the thread and the connection's health
        pass
    try:
        with _djangos_errors(wrapper):
            if not wrapper.in_atomic_block:
                with borrowing_engine(alias).connect() as connection:
                    yield connection
            else:
                yield getattr(wrapper, JOINED, None) or _join(wrapper)
    except Exception as error:
        if isinstance(error.__cause__, wrapper.Database.Error) and wrapper.in_atomic_block:
            wrapper.needs_rollback, wrapper.rollback_exc = True, error
        raise


def _borrow(alias: str) -> Any:
    wrapper = connections[alias]
    wrapper.ensure_connection()
    return _Borrowed(wrapper.connection)


def _join(wrapper: Any) -> sa.Connection:
    connection = borrowing_engine(wrapper.alias).connect()
    if not hasattr(wrapper, JOINED):
        wrapper.commit = functools.partial(_commit, wrapper, wrapper.commit)
        for name in ("_rollback", "_close"):
            setattr(wrapper, name, functools.partial(_abandon, wrapper, getattr(wrapper, name)))
    setattr(wrapper, JOINED, connection)
    return connection


def _commit(wrapper: Any, commit: Any) -> None:
    wrapper.validate_no_atomic_block()
    if (connection := getattr(wrapper, JOINED)) is not None:
        setattr(wrapper, JOINED, None)
        try:
            with _djangos_errors(wrapper), connection:
                connection.commit()
        except BaseException:
            wrapper.close()  # or MySQL would commit when atomic() turns autocommit back on
            raise
    commit()


def _abandon(wrapper: Any, end: Any) -> None:
    if (connection := getattr(wrapper, JOINED)) is not None:
        setattr(wrapper, JOINED, None)
        connection.close()
    end()


@contextlib.contextmanager
def _djangos_errors(wrapper: Any) -> Iterator[None]:
    with wrapper.wrap_database_errors:
        try:
            yield
        except sa.exc.DBAPIError as error:
            raise error.orig or error from None
