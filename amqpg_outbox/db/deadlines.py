"""Ends the wait for a database that has gone silent.

Drivers have no common time-out, and a server's own does not help when the server is gone. What
ends a wait in every driver, in a thread or a greenlet, is to shut its socket down. So each round
trip inside `deadline()` is known to a watchdog, which does that when the time is up.

SQLAlchemy has no event around a pool's ping or a commit, so `install` wraps the dialect's calls.
Outside `deadline()` they do as before: the application's own statements get no limit from us.
"""

from __future__ import annotations

import _socket
import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import gevent
import sqlalchemy as sa
from gevent import monkey

import amqpg

SECONDS = 10.0

_TICK = 0.2
_CALLS_ON_A_CURSOR = ("do_execute", "do_executemany", "do_execute_no_params")
_CALLS_ON_A_CONNECTION = ("do_ping", "do_commit", "do_rollback", "set_isolation_level")
_SOCKET = "amqpg_outbox_socket"
# With these drivers, only a limit on every read ends the wait for the server's greeting.
_READ_TIMEOUTS = {"pymysql": "read_timeout", "pg8000": "timeout"}

_current: ContextVar[_Deadline | None] = ContextVar("amqpg_outbox.deadline", default=None)


def deadline(seconds: float | None = None) -> contextlib.AbstractContextManager[None]:
    """Give each connect, ping, statement and commit in the block that long, or else `SECONDS`.

    One that takes longer raises `OperationalError`, and its pool replaces all its connections.
    """
    return _Deadline(SECONDS if seconds is None else seconds)


def cut(connection: sa.Connection) -> None:
    """From any thread: fail the statement in progress, and all later ones. Not for SQLite."""
    if not (connection.closed or connection.invalidated):
        _shut_down(connection.connection.dbapi_connection)


def is_overdue(error: BaseException) -> bool:
    return isinstance(error, sa.exc.DBAPIError) and hasattr(error.orig, "overdue_after")


def install(dialect: Any, is_unavailable: Callable[[BaseException], bool]) -> None:
    """Make `deadline()` hold for this dialect's engines. A second call changes nothing.

    Inside it, an error that `is_unavailable` also makes the pool replace its connections.
    """
    if hasattr(dialect, "keeps_deadlines"):
        return
    dialect.keeps_deadlines = True
    for name in _CALLS_ON_A_CURSOR + _CALLS_ON_A_CONNECTION:
        setattr(dialect, name, _limited(dialect, name))
    connect, is_disconnect = dialect.connect, dialect.is_disconnect

    def connect_in_time(*arguments: Any, **parameters: Any) -> Any:
        limit = _current.get()
        if limit is None:
            return connect(*arguments, **parameters)
        with _connect_timeout(dialect, parameters, min(limit.seconds, SECONDS)):
            raw = connect(*arguments, **parameters)
        if dialect.driver == "pymysql":
            raw._read_timeout = parameters["read_timeout"]
        elif dialect.driver == "pg8000":
            raw._usock.settimeout(parameters["timeout"])
        elif dialect.driver == "mysqldb":
            _note_socket(raw)
        _watchdog.watch(limit, raw)  # until the next call, for what `connect` listeners send
        return raw

    def is_useless(error: BaseException, connection: Any, cursor: Any) -> bool:
        limit = _current.get()
        if limit is not None and (limit.has_passed or is_unavailable(error)):
            return True
        return bool(is_disconnect(error, connection, cursor))

    dialect.connect, dialect.is_disconnect = connect_in_time, is_useless


def _limited(dialect: Any, name: str) -> Callable[..., Any]:
    call, takes_cursor = getattr(dialect, name), name in _CALLS_ON_A_CURSOR
    owner = "_c" if dialect.driver == "pg8000" else "connection"  # at which pg8000 would warn
    hides_socket = dialect.driver == "mysqldb"

    def limited(target: Any, *arguments: Any, **options: Any) -> Any:
        limit = _current.get()
        if limit is None:
            return call(target, *arguments, **options)
        raw = getattr(target, owner, None) if takes_cursor else target
        if hides_socket:
            _note_socket(raw)
        _watchdog.watch(limit, raw)
        try:
            return call(target, *arguments, **options)
        except Exception as error:
            if limit.has_passed:
                raise _overdue(dialect, limit.seconds) from error
            raise
        finally:
            _watchdog.forget(limit)

    return limited


@contextlib.contextmanager
def _connect_timeout(dialect: Any, parameters: dict[str, Any], seconds: float) -> Iterator[None]:
    """There is no socket to watch yet, and only the driver can go on to the URL's next host."""
    if dialect.driver in ("psycopg", "psycopg2", "pymysql", "mysqldb"):
        seconds = float(parameters.setdefault("connect_timeout", math.ceil(seconds))) or seconds
    if option := _READ_TIMEOUTS.get(dialect.driver):
        afterwards = parameters.get(option)
        parameters[option] = seconds
        yield
        parameters[option] = afterwards
    elif dialect.driver == "psycopg2" and monkey.is_module_patched("socket"):
        with gevent.Timeout(seconds, _overdue(dialect, seconds)):  # psycogreen ignores the option
            yield
    else:
        yield


def _overdue(dialect: Any, seconds: float) -> Exception:
    error = dialect.loaded_dbapi.OperationalError(f"the database gave no answer in {seconds:g} s")
    error.overdue_after = seconds
    return error  # type: ignore[no-any-return]


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.left = seconds
        self.has_passed = False

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *error: object) -> None:
        _watchdog.forget(self)
        _current.reset(self._token)


class _Watchdog:
    """It runs only while it has connections to watch.

    It counts its own ticks, so time in which the whole process stood still is not held against
    the database.
    """

    def __init__(self) -> None:
        self._watched: dict[_Deadline, Any] = {}
        self._running = threading.Lock()  # never waited for
        self._pid = os.getpid()

    def watch(self, limit: _Deadline, raw: Any) -> None:
        if self._pid != os.getpid():  # what it has watched so far is the parent's
            self._watched, self._running, self._pid = {}, threading.Lock(), os.getpid()
        limit.left, limit.has_passed = limit.seconds, False
        self._watched[limit] = raw
        # When gevent's acquire() fails, it yields to the hub.
        if not self._running.locked() and self._running.acquire(blocking=False):
            amqpg.spawn_worker(self._run)

    def forget(self, limit: _Deadline) -> None:
        self._watched.pop(limit, None)

    def _run(self) -> None:
        pid, running = self._pid, self._running
        while True:
            time.sleep(_TICK)
            if pid != os.getpid():
                return
            for limit in self._watched.copy():
                limit.left -= _TICK
                if limit.left <= -_TICK:  # its first tick may have come at once
                    limit.has_passed = True
                    _shut_down(self._watched.pop(limit, None))
            if not self._watched:
                running.release()
                if not (self._watched and running.acquire(blocking=False)):
                    return


_watchdog = _Watchdog()


def _note_socket(raw: Any) -> None:
    """mysqlclient 2.3 refuses to name its socket while another thread waits for it."""
    with contextlib.suppress(Exception):  # it is closed, or is PyMySQL under that name
        number = raw.fileno()
        setattr(raw.fileno.__self__, _SOCKET, (number, os.fstat(number).st_ino))  # past any proxy


def _shut_down(raw: Any) -> None:
    """In another thread, the driver may close its socket, and the number be given out again."""
    with contextlib.suppress(Exception):  # it is closed, which each driver says in its own way
        holder = getattr(raw, "_usock", None) or getattr(raw, "_sock", raw)  # pg8000; PyMySQL
        number, inode = getattr(raw, _SOCKET, None) or (holder.fileno(), None)
        with contextlib.closing(_socket.socket(fileno=_socket.dup(number))) as duplicate:
            if inode is None:
                is_same = holder.fileno() == number
            else:
                is_same = os.fstat(duplicate.fileno()).st_ino == inode
            if is_same:
                duplicate.shutdown(_socket.SHUT_RDWR)
