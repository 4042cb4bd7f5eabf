"""Lets us step in at one connection's commit, to refuse it or to add to it.

Adding and removing a listener for its "commit" event would cost as much as a statement, and slow
each statement in between. So the dialect's call is wrapped, once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

#: By `Connection.connection`: what to call in place of the driver's commit.
substitutes: dict[object, Callable[[], None]] = {}


def install(dialect: Any) -> None:
    """Make `substitutes` hold for this dialect's engines. A second call changes nothing."""
    if hasattr(dialect, "substitutes_commits"):
        return
    dialect.substitutes_commits, commit = True, dialect.do_commit

    def commit_or_substitute(pooled: object) -> None:
        if substitute := substitutes.get(pooled):
            substitute()
        else:
            commit(pooled)

    dialect.do_commit = commit_or_substitute
