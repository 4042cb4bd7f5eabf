"""A cheaper way for psycopg to wait under gevent, on a connection that we hold.

psycopg waits through gevent's imitation of poll(), which builds an event, a time-out and a
watcher each time, and goes round the hub twice for each row of an executemany(). That is a fifth
of a short transaction's CPU. Here the hub watches the socket directly. The choice is made for one
connection and for a while, so the rest of the process keeps psycopg's own way.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import gevent
import sqlalchemy as sa
from gevent import monkey
from gevent.hub import Waiter

from amqpg_outbox.db import libpq

_READ, _WRITE = 1, 2  # to psycopg and to gevent alike

# The hub says nothing of a socket that another greenlet has closed, so look this often.
_LOOK_SECONDS = 0.5
# A socket nearly always takes a write, and psycopg asks again if not. So it is told to try this
# many times in a row, before it waits its turn and reads what has come.
_HOPEFUL_WRITES = 64


def quicken(connection: sa.Connection) -> object:
    """Return what to give to `restore`. A second call changes nothing."""
    proxy: Any = connection.connection.dbapi_connection
    if type(getattr(proxy, "wait", None)) is _Waits:
        return proxy.connection
    if not (libpq.is_known_psycopg(connection.dialect) and monkey.is_module_patched("select")):
        return None
    raw = proxy.connection  # itself, unless somebody has wrapped it
    raw.wait = _Waits(raw)
    return raw


def restore(raw: object) -> None:
    if raw is not None and (waits := vars(raw).pop("wait", None)) is not None:
        waits.close()


class _Waits:
    """Stands in for a connection's `wait`. A new watcher would cost each wait a system call."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        # By hub and by what they watch for: a socket's watcher and a timer, while not in use.
        self._idle: dict[tuple[object, int], tuple[Any, Any]] = {}

    def __call__(self, steps: Generator[int, int, Any], *limits: Any, **options: Any) -> Any:
        """`steps` yields what it waits for, and is told what is ready."""
        if limits or options:
            return type(self._raw).wait(self._raw, steps, *limits, **options)
        writes = 0
        try:
            wanted = next(steps)
            while True:
                if wanted & _WRITE and writes < _HOPEFUL_WRITES:
                    ready, writes = _WRITE, writes + 1
                else:
                    ready = writes = 0
                    while not ready:
                        ready = self._await(wanted)
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value

    def close(self) -> None:
        while self._idle:
            for watcher in self._idle.popitem()[1]:
                watcher.close()

    def _await(self, wanted: int) -> int:
        """Return what is ready, or 0 after a while."""
        socket, hub = self._raw.pgconn.socket, gevent.get_hub()  # which raises once it is closed
        watcher, timer = watchers = self._idle.pop((hub, wanted), None) or (
            hub.loop.io(socket, wanted),
            hub.loop.timer(_LOOK_SECONDS, _LOOK_SECONDS, priority=-1),  # if both are due, it loses
        )
        waiter: Any = Waiter(hub)
        try:
            watcher.start(waiter.switch, pass_events=True)
            timer.again(waiter.switch, 0, update=False)
            return waiter.get() & wanted  # type: ignore[no-any-return]
        finally:
            watcher.stop()
            timer.stop()
            self._idle[hub, wanted] = watchers
