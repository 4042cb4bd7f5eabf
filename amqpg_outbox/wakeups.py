"""Tells idle relays about a commit. A lost wake-up costs only the wait for the next poll."""

from __future__ import annotations

import weakref

import sqlalchemy as sa
from sqlalchemy.orm import Session

import amqpg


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
