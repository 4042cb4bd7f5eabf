"""How an attempt can end, and whose fault its error is.

Only trouble with the subscriber's own database spares the event an attempt. Whatever else the
handler talks to, another engine included, fails as any code may.
"""

from __future__ import annotations

import enum
import traceback
from typing import NamedTuple

import sqlalchemy as sa

from amqpg.errors import causes
from amqpg_outbox.db import dialects
from amqpg_outbox.db.deadlines import deadline
from amqpg_outbox.errors import PermanentFailure, Retry, SetupError, TransactionEnded

_POSTGRESQL_LIMITS = (
    "SELECT setting::float / 1000 FROM pg_settings "
    "WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')"
)
_MYSQL_LIMITS = (
    "SHOW SESSION VARIABLES WHERE Variable_name IN "
    "('idle_transaction_timeout', 'idle_write_transaction_timeout', 'wait_timeout')"
)
_LIMIT_ERRORS = ("IdleInTransactionSessionTimeout", "TransactionTimeout")
_PGBOUNCER_LIMIT = "idle transaction timeout"


class Ending(enum.Enum):
    DONE = enum.auto()
    DUPLICATE = enum.auto()
    FAILED = enum.auto()
    TIMED_OUT = enum.auto()  # failed, and the server may still be at work for it
    UNAVAILABLE = enum.auto()  # no connection or lock to be had, which is not the event's fault
    INTERRUPTED = enum.auto()  # a lost connection or a deadlock, which seldom is
    BLOCKED = enum.auto()  # an earlier attempt at this key has left its transaction open
    OUT_OF_TURN = enum.auto()  # the claim is lost, or a failover has lost the event before


class Outcome(NamedTuple):
    ending: Ending
    error: BaseException | None = None


def judge(error: BaseException, engine: sa.Engine, *, is_lost: bool, seconds: float) -> Outcome:
    """The error came `seconds` after the handler began. `is_lost` is about its connection."""
    for cause in causes(error):
        if isinstance(cause, PermanentFailure | Retry) or not isinstance(cause, Exception):
            return Outcome(Ending.FAILED, error)  # a time-out costs the connection, too
        if isinstance(cause, TransactionEnded):
            break
        if isinstance(cause, sa.exc.SQLAlchemyError) and _is_from(cause, engine):
            if isinstance(cause, sa.exc.TimeoutError):
                return Outcome(Ending.UNAVAILABLE, _pool_is_too_small(engine, error))
            if isinstance(cause, sa.exc.DBAPIError):
                if dialects.is_from_connecting(cause):
                    return Outcome(Ending.UNAVAILABLE, error)
                if cause.connection_invalidated:
                    is_lost = True
                elif dialects.is_conflict(cause) or dialects.is_unavailable(cause):
                    return Outcome(Ending.INTERRUPTED, error)
        if _is_from_connecting(cause, engine):  # as from a token service; the next run will tell
            return Outcome(Ending.INTERRUPTED, error)
    if is_lost and not _outlasted_a_limit(error, engine, seconds):
        return Outcome(Ending.INTERRUPTED, error)
    return Outcome(Ending.FAILED, error)


def explain_outage(error: BaseException, engine: sa.Engine) -> BaseException:
    """For an error from before the handler began."""
    return _pool_is_too_small(engine, error) if isinstance(error, sa.exc.TimeoutError) else error


def _pool_is_too_small(engine: sa.Engine, error: BaseException) -> BaseException:
    explained = sa.exc.TimeoutError(
        f"the pool has no connection left ({engine.pool.status()}). Each running handler "
        "holds one, and may need more: raise pool_size or max_overflow, or lower concurrency"
    )
    explained.__cause__ = error
    return explained


def session_blocked_itself(error: BaseException) -> SetupError:
    explained = SetupError(
        "the handler wrote through a session of the application's, which waited in vain for the "
        "lock of the handler's own; pass that scoped_session as session_factory="
    )
    explained.__cause__ = error
    return explained


def _is_from(error: BaseException, engine: sa.Engine) -> bool:
    """SQLAlchemy's errors do not name their engine, but the frames that raised them do."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == sa.Engine.__module__:
            source = frame.f_locals.get("self")
            if isinstance(source, sa.Engine | sa.Connection):
                return source.dialect is engine.dialect
    return True


def _is_from_connecting(error: BaseException, engine: sa.Engine) -> bool:
    return any(
        frame.f_code is sa.Engine.raw_connection.__code__
        and frame.f_locals["self"].dialect is engine.dialect
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _outlasted_a_limit(error: BaseException, engine: sa.Engine, seconds: float) -> bool:
    """Whether the server closed the connection for being slow. It would do so every time.

    Its last words are often lost with the connection, so its settings are asked as well.
    """
    for cause in causes(error):
        if type(cause).__name__ in _LIMIT_ERRORS or _PGBOUNCER_LIMIT in str(cause):
            return True
    if engine.name == "sqlite":
        return False
    asking = _POSTGRESQL_LIMITS if engine.name == "postgresql" else _MYSQL_LIMITS
    try:
        with deadline(), engine.connect() as connection:
            return any(0 < float(row[-1]) <= seconds for row in connection.exec_driver_sql(asking))
    except Exception:  # so the database is down
        return False
