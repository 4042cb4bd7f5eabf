"""Lets us step in just before one connection's commit, to refuse it or to add to it.

Adding and removing a listener for its "commit" event would cost as much as a statement, and slow
each statement in between. So the dialect's call is wrapped, once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

#: By `Connection.connection`. A hook runs after the listeners, and an error in it fails the commit.
hooks: dict[object, Callable[[], None]] = {}


def install(dialect: Any) -> None:
    """Make `hooks` hold for this dialect's engines. A second call changes nothing."""
    if hasattr(dialect, "runs_commit_hooks"):
        return
    dialect.runs_commit_hooks, commit = True, dialect.do_commit

    def commit_after_hook(pooled: object) -> None:
        run_hook(pooled)
        commit(pooled)

    dialect.do_commit = commit_after_hook


def run_hook(pooled: object) -> None:
    if hook := hooks.get(pooled):
        hook()
