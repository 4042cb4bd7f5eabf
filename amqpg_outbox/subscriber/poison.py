"""Finds the event that kills the process, without blaming its neighbours.

A dead process leaves only its claims behind, and any of their events may be the cause. So the
next time, each is noted in the database while its handler runs. A note that is still there the
time after means that the process died meanwhile, perhaps of another event. From then on the event
runs while no other handler in the process does, so that further notes are its own doing. Other
events, which are nearly all, cost no write.

A handler that freezes its process for longer than the lease is found in the same way.
"""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from amqpg.errors import describe
from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.text import storable_field
from amqpg_outbox.errors import PermanentFailure
from amqpg_outbox.event import Event
from amqpg_outbox.subscriber.endings import Ending, Outcome
from amqpg_outbox.subscriber.store import Store

log = logging.getLogger("amqpg_outbox.subscriber")

_POLL = 0.005
# How long a suspect and the other handlers wait for each other. One that merely hangs must not
# hold up every key, so they wait long only in the run that decides whether it is parked.
_PATIENCE, _LAST_PATIENCE = 1.0, 60.0


class Suspect:
    """An event whose key was taken from a dead process."""

    def __init__(self, store: Store, event: Event, fingerprint: str) -> None:
        self._store = store
        self._event = event
        self._fingerprint = fingerprint
        self._started = store.tables.started
        self._is_note = self._started.c.fingerprint == fingerprint

    def run(
        self,
        attempt: Callable[[], Outcome],
        max_crashes: int,
        is_claimed: Callable[[sa.Connection], bool],
    ) -> Outcome:
        starts = self._store.read(self._unfinished_starts)
        if starts is None:
            outcome = Outcome(Ending.DUPLICATE)
        elif starts + 1 >= max_crashes:  # the first death left no note
            reason = (
                f"the process died {starts + 1} times while it handled this event, "
                "or stood still for longer than the subscriber's lease"
            )
            outcome = Outcome(Ending.FAILED, PermanentFailure(reason))
        else:
            patience = _LAST_PATIENCE if starts + 2 >= max_crashes else _PATIENCE
            with alone(patience) if starts else beside_others():
                self._store.write(lambda connection: self._note_start(connection, starts + 1))
                outcome = attempt()

        def acquit(connection: sa.Connection) -> None:
            """A process that has lost the key meanwhile was frozen, so its note still counts."""
            if outcome.ending in (Ending.DONE, Ending.DUPLICATE) or is_claimed(connection):
                self._forget(connection)

        try:
            self._store.write(acquit)
        except sa.exc.SQLAlchemyError as error:
            log.info("a row stays in %s for now: %r", self._started.name, describe(error))
        return outcome

    def _unfinished_starts(self, connection: sa.Connection) -> int | None:
        """None if the event is done."""
        if self._store.events.processed(connection, [self._fingerprint]):
            return None
        return connection.scalar(sa.select(self._started.c.starts).where(self._is_note)) or 0

    def _note_start(self, connection: sa.Connection, starts: int) -> None:
        self._forget(connection)
        noting = self._started.insert().values(
            fingerprint=self._fingerprint,
            subscriber=self._store.name,
            tenant=storable_field(connection, self._event.tenant),
            event_id=storable_field(connection, self._event.id),
            starts=starts,
            started_ms=Now(),
        )
        connection.execute(noting)

    def _forget(self, connection: sa.Connection) -> None:
        connection.execute(self._started.delete().where(self._is_note))


@dataclass(eq=False, slots=True)
class _Solo:
    until: float = math.inf


# Greenlets and threads share these without a lock. Each side enlists and then looks at the other.
_running: dict[object, float] = {}  # with when each began
_solos: list[_Solo] = []


class beside_others:
    """Nearly every attempt enters this, and a class costs it less than a generator would."""

    def __enter__(self) -> None:
        _running[self] = time.monotonic()
        while _solos and _current_solo():
            del _running[self]
            time.sleep(_POLL)
            _running[self] = time.monotonic()

    def __exit__(self, *error: object) -> None:
        del _running[self]


@contextlib.contextmanager
def alone(patience: float) -> Iterator[None]:
    solo = _Solo()
    try:
        _solos.append(solo)
        while _current_solo() is not solo:
            time.sleep(_POLL)
        while time.monotonic() < max(_running.copy().values(), default=-math.inf) + patience:
            time.sleep(_POLL)
        solo.until = time.monotonic() + patience
        yield
    finally:
        _solos.remove(solo)


def _current_solo() -> _Solo | None:
    for solo in _solos.copy():
        if time.monotonic() < solo.until:
            return solo
    return None
