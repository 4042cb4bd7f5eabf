"""Lets us step in at one connection's commit, to prepare it, refuse it or add to it.

Adding and removing a listener for its "commit" event would cost as much as a statement, and a
listener for all engines would slow each transaction of the application. So the dialect's calls
are wrapped, once.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

Step = Callable[[sa.Connection], object]

#: By `Connection.connection`: what to call in place of the driver's commit.
substitutes: dict[object, Callable[[], None]] = {}

_steps: weakref.WeakKeyDictionary[object, dict[Step, weakref.ref[sa.Connection]]]
_steps = weakref.WeakKeyDictionary()


def install(dialect: Any) -> None:
    """Make `substitutes` hold for this dialect's engines. A second call changes nothing."""
    if hasattr(dialect, "substitutes_commits"):
        return
    commit = dialect.do_commit

    def commit_or_substitute(pooled: object) -> None:
        _take_steps(pooled)
        if substitute := substitutes.get(pooled):
            substitute()
        else:
            commit(pooled)

    def after_steps(call: Any, connection: sa.Connection, *arguments: Any, **options: Any) -> None:
        _take_steps(connection.connection)
        call(connection, *arguments, **options)

    for name in ("do_prepare_twophase", "do_commit_twophase"):
        setattr(dialect, name, functools.partial(after_steps, getattr(dialect, name)))
    dialect.do_commit, dialect.substitutes_commits = commit_or_substitute, True


def before_next(connection: sa.Connection, step: Step) -> None:
    """Call `step` once, before the connection next commits or prepares to."""
    install(connection.dialect)
    _steps.setdefault(connection.connection, {})[step] = weakref.ref(connection)


@functools.cache
def before_each(dialect_class: Any, name: str, step: Callable[[Any], object]) -> None:
    """From now on, give `step` the connection before that call, on any engine of that kind."""
    call = getattr(dialect_class, name)

    def after_step(dialect: sa.Dialect, connection: object, *arguments: Any) -> None:
        step(connection)
        call(dialect, connection, *arguments)

    setattr(dialect_class, name, after_step)


def _take_steps(pooled: object) -> None:
    if pooled in _steps:
        for step, reference in _steps.pop(pooled).items():
            if (connection := reference()) is not None:
                step(connection)
