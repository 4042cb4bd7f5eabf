"""A cheaper way for psycopg to wait under gevent, on a connection that we hold.

psycopg waits through gevent's imitation of poll(), which builds an event, a time-out and a
watcher each time, and goes round the hub twice for each row of an executemany(). That is a fifth
of a short transaction's CPU. Here the hub watches the socket directly. The choice is made for one
connection and for a while, so the rest of the process keeps psycopg's own way.
"""

from __future__ import annotations

import functools
import select
import time
from collections.abc import Callable, Generator
from typing import Any

import gevent
import sqlalchemy as sa
from gevent import monkey
from gevent.hub import Waiter

from amqpg_outbox.db import driver

_READ, _WRITE = 1, 2  # to psycopg and to gevent alike

# The hub says nothing of a socket that another greenlet has closed, so look this often.
_LOOK_SECONDS = 0.5
# How long a socket that is always ready may keep the other greenlets waiting.
_BUSY_SECONDS = 0.005

_native_poll: Callable[[], select.poll] = monkey.get_original("select", "poll")


def quicken(connection: sa.Connection) -> object:
    """Return what to give to `restore`."""
    if not (driver.is_known_psycopg(connection.dialect) and monkey.is_module_patched("select")):
        return None
    proxy: Any = connection.connection.dbapi_connection
    raw = proxy.connection  # itself, unless somebody has wrapped it
    raw.wait = functools.partial(_wait, raw)
    return raw


def restore(raw: object) -> None:
    if raw is not None:
        vars(raw).pop("wait", None)


def _wait(raw: Any, steps: Generator[int, int, Any], *limits: Any, **options: Any) -> Any:
    """`steps` yields what it waits for, and is told what is ready."""
    if limits or options:
        return type(raw).wait(raw, steps, *limits, **options)
    busy_until = 0.0
    try:
        wanted = next(steps)
        while True:
            ready = 0
            if wanted & _WRITE:  # for which a socket is nearly always ready
                now = time.monotonic()
                busy_until = busy_until or now + _BUSY_SECONDS
                if now < busy_until:
                    ready = _ready_now(raw.pgconn.socket) & wanted
            while not ready:
                ready, busy_until = _await(raw.pgconn.socket, wanted), 0.0  # raises once closed
            wanted = steps.send(ready)
    except StopIteration as end:
        return end.value


def _ready_now(socket: int) -> int:
    poll = _native_poll()
    poll.register(socket)
    for _, events in poll.poll(0):
        return (events & select.POLLIN and _READ) | (events & select.POLLOUT and _WRITE)
    return 0


def _await(socket: int, wanted: int) -> int:
    """Return what is ready, or 0 after a while."""
    hub = gevent.get_hub()
    waiter: Any = Waiter(hub)
    watcher, timer = hub.loop.io(socket, wanted), hub.loop.timer(_LOOK_SECONDS)
    try:
        watcher.start(waiter.switch, pass_events=True)
        timer.start(waiter.switch, 0)
        return waiter.get() & wanted  # type: ignore[no-any-return]
    finally:
        watcher.close()
        timer.close()
