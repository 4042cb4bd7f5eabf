"""Lets a busy worker keep its pooled connection from one event to the next.

A return to the pool and a checkout are a twentieth of a short attempt, and with `pool_pre_ping` a
round trip more. Each attempt still gets a `Connection` of its own, so nothing that a handler sets
on that reaches the next. One is kept only after a commit, and only while the pool has another.
"""

from __future__ import annotations

import os
import time
from contextvars import ContextVar
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.background import inherited
from amqpg_outbox.db import psycopg_waits
from amqpg_outbox.db.deadlines import deadline

# How long the pool may go without a chance to recycle a connection.
_MOST_SECONDS = 1.0

_current: ContextVar[Keeper | None] = ContextVar("amqpg_outbox.keeper", default=None)


class Keeper:
    """A worker enters this for as long as it has turns to take."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._kept: Any = None
        self._quickened: object = None
        self._until = 0.0
        self._pool = engine.pool
        self._pid = os.getpid()

    @staticmethod
    def of(bind: object) -> Keeper | None:
        """This worker's, if it is for that engine."""
        keeper = _current.get()
        return keeper if keeper is not None and keeper._engine is bind else None

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)
        self.release()

    def connect(self) -> sa.Connection | None:
        """None if the session must connect by itself."""
        engine, now = self._engine, time.monotonic()
        if self._kept is not None and now < self._until and engine.pool is self._pool:
            pooled, self._kept = self._kept, None
            return sa.Connection(engine, pooled)
        self.release()
        self._until, self._pool = now + _MOST_SECONDS, engine.pool
        return engine.connect() if _may_keep(engine) else None

    def close(self, connection: sa.Connection, *, has_committed: bool) -> bool:
        """For what `connect` has made. Return whether it is kept, which is as one more checkout."""
        is_sound = has_committed and not (connection.closed or connection.invalidated)
        if is_sound and _has_another(self._pool):
            self._kept = connection.connection._checkout_existing()
            self._quickened = psycopg_waits.quicken(connection)
            connection.close()
            return True
        with deadline():
            connection.close()
        return False

    def release(self) -> None:
        pooled, self._kept = self._kept, None
        if pooled is None:
            return
        if os.getpid() == self._pid:
            psycopg_waits.restore(self._quickened)
            with deadline():
                pooled.close()
        else:
            inherited.append(pooled)


def _may_keep(engine: sa.Engine) -> bool:
    """Listeners may set a connection up for each use, and MySQL's marks end with the return."""
    pool = engine.pool.dispatch
    is_watched = pool.checkout or pool.checkin or pool.reset or engine.dispatch.engine_connect
    return engine.name == "postgresql" and type(engine.pool) is sa.QueuePool and not is_watched


def _has_another(pool: Any) -> bool:
    """Whoever keeps one last leaves one over, so nobody waits for ever for a kept connection."""
    return bool(pool.overflow() < pool._max_overflow or pool._max_overflow < 0 or pool.checkedin())
