"""Tells idle relays about a commit. A lost wake-up costs only the wait for the next poll."""

from __future__ import annotations

import weakref

import sqlalchemy as sa
from sqlalchemy.orm import Session

import amqpg
from amqpg_outbox.db import commits


class Sleeper:
    """A relay's wait. It arms before it looks for work, so no later wake-up is missed."""

    def __init__(self) -> None:
        self._signal = amqpg.Signal()

    @property
    def is_woken(self) -> bool:
        return self._signal.is_set()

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
        if not sa.event.contains(Session, "after_commit", _ring):
            sa.event.listen(Session, "after_commit", _ring)

    def ring_on_commit(self, writer: Session | sa.Connection) -> None:
        """A Connection tells only that it is about to commit. The relay's probes cover that."""
        if self.sleepers:
            _to_ring.setdefault(writer, set()).add(self)
            if isinstance(writer, sa.Connection):
                commits.before_next(writer, _ring)


_to_ring: weakref.WeakKeyDictionary[object, set[Doorbell]] = weakref.WeakKeyDictionary()


def _ring(writer: Session | sa.Connection) -> None:
    """A session calls this for the release of a savepoint too."""
    if isinstance(writer, Session) and writer.in_nested_transaction():
        return
    for doorbell in _to_ring.pop(writer, ()):
        for sleeper in list(doorbell.sleepers):
            sleeper.wake()
