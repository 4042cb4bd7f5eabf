"""Tells idle relays about a commit. A lost wake-up costs only the wait for the next poll."""

from __future__ import annotations

import logging
import weakref
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

import amqpg
from amqpg.errors import describe
from amqpg_outbox.db.connections import PrivateConnection

log = logging.getLogger("amqpg_outbox.relay")

_LISTEN_SLICE = 0.25  # how long a stop may go unnoticed
_LISTEN_RETRY = 1.0


class Sleeper:
    """A relay's wait. It arms before it looks for work, so no later wake-up is missed."""

    def __init__(self) -> None:
        self._signal = amqpg.Signal()

    def arm(self) -> None:
        self._signal = amqpg.Signal()

    def wake(self) -> None:
        self._signal.set()

    def sleep(self, seconds: float) -> bool:
        """Return True if woken since `arm`."""
        return self._signal.wait(seconds)


class Doorbell:
    """Wakes this process's relays of one outbox."""

    def __init__(self) -> None:
        self.sleepers: set[Sleeper] = set()
        self._watched: weakref.WeakSet[Session | sa.Connection] = weakref.WeakSet()

    def ring_on_commit(self, writer: Session | sa.Connection) -> None:
        """A Connection tells only that it is about to commit. The relay's next polls cover that."""
        if self.sleepers and writer not in self._watched:
            self._watched.add(writer)
            event = "after_commit" if isinstance(writer, Session) else "commit"
            sa.event.listen(writer, event, self._ring)

    def _ring(self, writer: object) -> None:
        for sleeper in list(self.sleepers):
            sleeper.wake()


def listen(engine: sa.Engine, channel: str, sleeper: Sleeper, stopping: amqpg.Signal) -> None:
    """Wake `sleeper` at each NOTIFY from PostgreSQL, until `stopping` is set."""
    database = PrivateConnection(engine)
    statement = f"LISTEN {engine.dialect.identifier_preparer.quote(channel)}"
    while not stopping.is_set():
        try:
            with database.use() as connection:
                connection.exec_driver_sql(statement)
                sleeper.wake()  # for what was committed while nobody listened
                raw: Any = connection.connection.driver_connection
                while not stopping.is_set():
                    for _ in raw.notifies(timeout=_LISTEN_SLICE):
                        sleeper.wake()
        except Exception as error:
            log.warning("cannot LISTEN, so only polling for now: %r", describe(error))
            stopping.wait(_LISTEN_RETRY)
    database.close()
