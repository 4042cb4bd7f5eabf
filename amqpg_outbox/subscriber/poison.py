"""Finds the message that kills the process, without blaming its neighbours.

A classic queue says only that a message was delivered before, and says it of everything that was
prefetched. So a redelivered event is noted in the database while its handler runs. A note that is
still there the next time means that the process died meanwhile, perhaps of another event. From
then on the event runs while no other handler in the process does, so that further notes are its
own doing. First deliveries, which are nearly all, cost no write.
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
from amqpg_outbox.errors import PermanentFailure
from amqpg_outbox.event import Event
from amqpg_outbox.inbox import Inbox
from amqpg_outbox.subscriber.attempt import Ending, Outcome

log = logging.getLogger("amqpg_outbox.subscriber")

_POLL = 0.005
_PATIENCE = 60.0  # a handler that hangs must not stop every subscriber for good


class Redelivery:
    """The attempts at one redelivered event. Those that an outage cuts off count as one start."""

    def __init__(
        self, inbox: Inbox, subscriber: str, engine: sa.Engine, event: Event, max_crashes: int
    ) -> None:
        self._inbox = inbox
        self._subscriber = subscriber
        self._engine = engine
        self._event = event
        self._max_crashes = max_crashes
        self._starts = 0
        self._noted = False

    def run(self, attempt: Callable[[], Outcome]) -> Outcome:
        try:
            outcome = self._run_noted(attempt)
        except sa.exc.SQLAlchemyError as error:
            return Outcome(Ending.UNAVAILABLE, error)
        try:
            with self._engine.begin() as connection:
                self._inbox.note_end(connection, self._subscriber, self._event)
            self._noted = False
        except sa.exc.SQLAlchemyError as error:
            log.info("a row stays in started_events for now: %r", describe(error))
        return outcome

    def _run_noted(self, attempt: Callable[[], Outcome]) -> Outcome:
        inbox, subscriber, event = self._inbox, self._subscriber, self._event
        if not self._noted:
            with self._engine.connect() as connection:
                if inbox.holds(connection, subscriber, event):
                    return Outcome(Ending.DUPLICATE)
                self._starts = inbox.unfinished_starts(connection, subscriber, event)
        crashes = self._starts + 1  # the first delivery left no note
        if crashes >= self._max_crashes:
            reason = f"the process died {crashes} times while it handled this event"
            return Outcome(Ending.FAILED, PermanentFailure(reason))
        with alone() if self._starts else beside_others():
            if not self._noted:
                with self._engine.begin() as connection:
                    inbox.note_start(connection, subscriber, event)
                self._noted = True
            return attempt()


@dataclass(eq=False, slots=True)
class _Turn:
    until: float = math.inf


# Greenlets and threads share these without a lock. Each side enlists and then looks at the other.
_running: set[object] = set()
_turns: list[_Turn] = []


@contextlib.contextmanager
def beside_others() -> Iterator[None]:
    token = object()
    try:
        _running.add(token)
        while _current_turn():
            _running.discard(token)
            time.sleep(_POLL)
            _running.add(token)
        yield
    finally:
        _running.discard(token)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    turn = _Turn()
    try:
        _turns.append(turn)
        while _current_turn() is not turn:
            time.sleep(_POLL)
        deadline = time.monotonic() + _PATIENCE
        while _running and time.monotonic() < deadline:
            time.sleep(_POLL)
        turn.until = time.monotonic() + _PATIENCE
        yield
    finally:
        _turns.remove(turn)


def _current_turn() -> _Turn | None:
    for turn in _turns.copy():
        if time.monotonic() < turn.until:
            return turn
    return None
