"""A cheaper way for psycopg to wait under gevent, on a connection that we hold.

psycopg waits through gevent's imitation of poll(), which builds an event, a time-out and a
watcher each time, and goes round the hub twice for each row of an executemany(). That is a fifth
of a short transaction's CPU. Here the hub watches the socket directly. The choice is made for one
connection and for a while, so the rest of the process keeps psycopg's own way.
"""

from __future__ import annotations

import functools
from collections.abc import Generator
from typing import Any

import gevent
import sqlalchemy as sa
from gevent import monkey
from gevent.hub import Waiter

from amqpg_outbox.db import driver

_READ, _WRITE = 1, 2  # to psycopg and to gevent alike

# The hub says nothing of a socket that another greenlet has closed, so look this often.
_LOOK_SECONDS = 0.5
# A socket nearly always takes a write, and psycopg asks again if not. So it is told to try this
# many times in a row, before it waits its turn and reads what has come.
_HOPEFUL_WRITES = 64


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
    writes = 0
    try:
        wanted = next(steps)
        while True:
            if wanted & _WRITE and writes < _HOPEFUL_WRITES:
                ready, writes = _WRITE, writes + 1
            else:
                ready = writes = 0
                while not ready:
                    ready = _await(raw.pgconn.socket, wanted)  # raises once closed
            wanted = steps.send(ready)
    except StopIteration as end:
        return end.value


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
