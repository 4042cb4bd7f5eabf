"""A worker's turn at one key: it runs the key's next events, and stops at the first that fails.

A failure is written to the event's row, and only then copied to a retry queue or the dead queue.
The row is what counts. If the retry copy does not come back, the event runs a little later all
the same, and a parked event stays due until the broker has confirmed its copy. A delay that
the handler chooses has no retry queue, so the row alone keeps it.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import secrets
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any, NamedTuple

import sqlalchemy as sa

import amqpg
from amqpg.client.consuming.parking import Parking
from amqpg.errors import describe
from amqpg_outbox import message, telemetry
from amqpg_outbox.background import OUTAGE, is_interrupt
from amqpg_outbox.db import sqlite
from amqpg_outbox.db.clock import Now, to_ms
from amqpg_outbox.db.inbox_tables import PARKED, PARKING, RETRYING
from amqpg_outbox.db.text import storable
from amqpg_outbox.db.waiting import WaitingEvent
from amqpg_outbox.errors import InvalidEvent, PermanentFailure, Retry
from amqpg_outbox.event import DeadEvent, Event
from amqpg_outbox.router import Route
from amqpg_outbox.subscriber import poison
from amqpg_outbox.subscriber.attempt import Attempts
from amqpg_outbox.subscriber.claims import Claims, Turn
from amqpg_outbox.subscriber.decoding import NoHandler
from amqpg_outbox.subscriber.dedup import Fence
from amqpg_outbox.subscriber.endings import Ending, Outcome
from amqpg_outbox.subscriber.store import Store

log = logging.getLogger("amqpg_outbox.subscriber")

# A handler that loses its connection or a deadlock this often in a row, while the database takes
# its dedup row each time, is the cause itself.
_MAX_INTERRUPTIONS = 5
# Another process may have done the work since, and left this one nothing to show that it is well.
_TROUBLE_SECONDS = 60.0
_COPY_TIMEOUT = 5.0
_SLOWEST_LINK = 16 * 2**10  # bytes a second
# How much later than its copy an event is due by its own row.
_COPY_MARGIN = 2.0
# How long an event waits for a process of another release to take it.
_DEPLOY_SECONDS = 900.0


@dataclass(slots=True)
class Turns:
    """Without `stopping`, this works in the caller of `drain`, and an outage raises."""

    store: Store
    claims: Claims
    attempts: Attempts
    channel: amqpg.Channel
    parking: Parking
    holds_parked: bool
    max_crashes: int
    on_dead: Callable[[DeadEvent], object]
    stopping: amqpg.Signal | None
    skips_delays: bool = False
    #: In the caller of `drain`, what first failed an attempt.
    first_failure: BaseException | None = None
    #: How many events have come to a result.
    results: int = 0
    _trouble: str | None = None
    _troubled_at: float = 0.0
    _pauses: Iterator[float] = field(default_factory=OUTAGE.pauses)

    def troubles(self) -> Iterator[str]:
        if (trouble := self._trouble) and time.monotonic() < self._troubled_at + _TROUBLE_SECONDS:
            yield f"{self.store.name!r} cannot run its handler: {trouble}"

    def take(self, turn: Turn) -> None:
        ends = time.monotonic() + turn.seconds
        try:
            for row in turn.events:
                is_first = not turn.done
                may_run = row.state is None or (is_first and row.state != PARKED)
                if not (may_run and self.may_go_on(turn) and self.settle(turn, row)):
                    return
                turn.done += 1
                if self.store.engine.name == "sqlite":
                    sqlite.let_waiters_pass()
                if time.monotonic() > ends:
                    return
        except BaseException as error:
            if is_interrupt(error):
                raise
            self.pause(error)

    def may_go_on(self, turn: Turn) -> bool:
        return self.claims.holds(turn) and not (self.stopping and self.stopping.is_set())

    def note_no_outage(self) -> None:
        if self._trouble:
            self._trouble, self._pauses = None, OUTAGE.pauses()

    def pause(self, error: BaseException) -> None:
        if self.stopping is None:
            raise error
        self._trouble, self._troubled_at = describe(error), time.monotonic()
        log.warning("%r pauses: %r", self.store.name, self._trouble)
        self.stopping.wait(next(self._pauses))

    def settle(self, turn: Turn, row: WaitingEvent) -> bool:
        """Return whether the event has its dedup row."""
        packed = row.message or self.store.read(
            lambda connection: self.store.events.load_parts(connection, row.fingerprint)
        )
        if not packed:
            return False
        original = amqpg.Message.unpack(packed)
        if row.state == PARKING:
            assert row.error is not None and row.ticket is not None
            self._copy(turn, row, original, row.error, row.attempts, row.ticket, final=True)
            return False
        with self.channel.traced(original, self.store.queue):
            try:
                ending, error = self._attempt(
                    turn, row, *self.store.decoding.event_of(original, row)
                )
            except InvalidEvent as invalid:
                if not (isinstance(invalid, NoHandler) and self._leave(turn, row, invalid)):
                    self._fail(turn, row, original, invalid, final=True)
                return False
            if ending in (Ending.DONE, Ending.DUPLICATE):
                self.record("done" if ending is Ending.DONE else "duplicate")
                return True
            if ending is Ending.FAILED:
                assert error is not None
                self._fail(turn, row, original, error, final=isinstance(error, PermanentFailure))
        return False

    def _attempt(self, turn: Turn, row: WaitingEvent, route: Route, event: Event) -> Outcome:
        fence = fence_of(turn, turn.done, turn.done + 1)
        attempt = functools.partial(self.attempts.run, self.store.bind, route, [event], [fence])
        for runs in range(1, _MAX_INTERRUPTIONS + 1):
            turn.has_begun = True
            if turn.crashed_ms is None:
                with poison.beside_others():
                    ending, error = attempt()
            else:
                suspect = poison.Suspect(self.store, event, row.fingerprint)
                is_claimed = functools.partial(self.claims.is_claimed, turn=turn)
                ending, error = suspect.run(attempt, self.max_crashes, is_claimed)
            if ending is Ending.TIMED_OUT:
                self.claims.clear_way(turn)
                return Outcome(Ending.FAILED, error)
            if ending is Ending.INTERRUPTED and runs == _MAX_INTERRUPTIONS:
                return Outcome(Ending.FAILED, error)
            if ending is Ending.BLOCKED:
                time.sleep(0.01 * runs)  # a session that has just been ended takes a moment to go
                if not self.claims.clear_way(turn):
                    break
            elif ending in (Ending.INTERRUPTED, Ending.UNAVAILABLE):
                assert error is not None
                self.pause(error)
                # Another process may have the connection that this one lacks.
                if ending is Ending.UNAVAILABLE or not self.may_go_on(turn):
                    break
            else:
                self.note_no_outage()
                break
        return Outcome(ending, error)

    def _leave(self, turn: Turn, row: WaitingEvent, error: NoHandler) -> bool:
        """A new release binds its types while the old one still runs.

        So while another release is running, the event waits for it, and uses no attempt. The longer
        it has waited, the less often it is offered. False means that it is to be parked.
        """
        if self.stopping is None:
            return False
        since = sa.func.coalesce(self.store.tables.waiting.c.failed_ms, Now())
        leaving = self._update(row).where(since > Now() - to_ms(_DEPLOY_SECONDS))
        due = Now() + 1000 + (Now() - since) // 8
        leaving = leaving.values(state=RETRYING, due_ms=due, failed_ms=since)

        def leave(connection: sa.Connection) -> bool:
            if not self.claims.is_another_release_running(connection):
                return False
            text = storable(connection, describe(error))
            is_ours = self.claims.is_claimed(connection, turn)
            return is_ours and bool(connection.execute(leaving, {"error": text}).rowcount)

        is_left = self.store.write(leave)
        if is_left and row.state is None:
            log.warning("event %r waits for another release: %r", row.event_id, describe(error))
        return is_left

    def _fail(
        self,
        turn: Turn,
        row: WaitingEvent,
        original: amqpg.Message,
        error: BaseException,
        *,
        final: bool,
    ) -> None:
        waiting, attempt = self.store.tables.waiting, row.attempts + 1
        delay = None if final else self.parking.delay_after(attempt)
        chosen = 0.0 if self.skips_delays else error.after if isinstance(error, Retry) else None
        has_copy = delay is None or chosen is None
        delay = delay if has_copy else chosen
        is_retried, ticket = delay is not None, secrets.token_hex(16)
        if self.stopping is None and self.first_failure is None:
            self.first_failure = error
        noting = self._update(row).values(
            state=PARKING if delay is None else RETRYING,
            due_ms=Now() + to_ms((delay or 0) + (_COPY_MARGIN if has_copy else 0)),
            attempts=attempt,
            failed_ms=sa.func.coalesce(waiting.c.failed_ms, Now()),
            ticket=ticket,
        )
        telemetry.record_failure(error)
        if not self.store.write(
            lambda connection: (
                self.claims.is_claimed(connection, turn)
                and connection.execute(
                    noting, {"error": storable(connection, describe(error))}
                ).rowcount
            )
        ):
            return
        fate = (
            f"runs again in {delay:g} s" if is_retried else f"goes to {self.parking.dead_queue!r}"
        )
        if row.event_key is not None and (is_retried or self.holds_parked):
            until = "then" if is_retried else "it is replayed or discarded"
            fate += f", and holds the key {row.event_key!r} until {until}"
        log.log(
            logging.WARNING if is_retried else logging.ERROR,
            "attempt %d at event %r failed, so it %s",
            attempt,
            row.event_id,
            fate,
            exc_info=error,
        )
        try:
            if has_copy:
                self._copy(turn, row, original, error, attempt, ticket, final=not is_retried)
        finally:
            self.record("retried" if is_retried else "parked")

    def _copy(
        self,
        turn: Turn,
        row: WaitingEvent,
        original: amqpg.Message,
        error: BaseException | str,
        attempt: int,
        ticket: str,
        *,
        final: bool,
    ) -> None:
        waiting, events = self.store.tables.waiting, self.store.events
        is_that_failure = waiting.c.ticket == ticket

        def put_off(connection: sa.Connection) -> None:
            later = self._update(row).where(is_that_failure, waiting.c.state == PARKING)
            events.lock(connection, [turn.lane])
            connection.execute(later.values(due_ms=Now() + to_ms(_COPY_MARGIN)))

        def park(connection: sa.Connection) -> None:
            parking = self._update(row).where(is_that_failure, waiting.c.lane.is_not(None))
            events.lock(connection, [turn.lane])
            is_parked = connection.execute(parking.values(state=PARKED, due_ms=None)).rowcount
            if is_parked and (row.event_key is None or not self.holds_parked):
                events.release(connection, [row.fingerprint])

        ours = {message.TICKET: ticket}
        if row.event_id and not original.message_id:
            ours[message.DERIVED_ID] = row.event_id
        try:
            if self.channel.connection.is_blocked:  # waiting for it would tie up every worker
                raise amqpg.NotSent("the broker has paused publishers")
            queue = self.parking.set_aside(
                _WithTicket(self.channel, ours), original, error, attempt, final=final
            )
        except amqpg.Error as trouble:
            if self.stopping is None:
                raise
            log.warning("cannot copy event %r yet: %r", row.event_id, describe(trouble))
            with contextlib.suppress(sa.exc.SQLAlchemyError):
                self.store.write(put_off)
            return
        if queue == self.parking.dead_queue:
            self._tell_of_parking(row, original, error)  # first, so that a crash repeats it
            self.store.write(park)

    def _tell_of_parking(
        self, row: WaitingEvent, original: amqpg.Message, error: BaseException | str
    ) -> None:
        dead = message.dead_event_of(original)
        dead = replace(dead, id=dead.id or row.event_id, died_at=datetime.now(timezone.utc))
        if isinstance(error, str):
            dead = replace(dead, error=error)
        else:
            trace = "".join(traceback.format_exception(error))
            dead = replace(dead, error=describe(error), traceback=trace)
        try:
            self.on_dead(dead)
        except BaseException as failure:
            if is_interrupt(failure):
                raise
            log.exception("on_dead failed for event %r, which is parked all the same", dead.id)

    def _update(self, row: WaitingEvent) -> sa.Update:
        waiting = self.store.tables.waiting
        is_that_event = (self.store.events.is_ours, waiting.c.fingerprint == row.fingerprint)
        return waiting.update().where(*is_that_event)

    def record(self, result: str, count: int = 1) -> None:
        self.results += count
        telemetry.record_result(self.store.name, result, count)


def fence_of(turn: Turn, start: int, stop: int) -> Fence:
    """For that slice of the turn's events."""
    own = [row.fingerprint for row in turn.events[start:stop]]
    return Fence(own, turn.events[max(0, start - 1)].fingerprint, turn.lane, turn.claim, turn.mark)


class _WithTicket(NamedTuple):
    """Parking's calls, with a short time-out and the ticket, unless no header of ours has room."""

    channel: amqpg.Channel
    ours: Mapping[str, str]

    def declare_queue(
        self, name: str, *, arguments: Mapping[str, Any] | None = None, passive: bool = False
    ) -> None:
        self.channel.declare_queue(
            name, arguments=arguments, passive=passive, timeout=_COPY_TIMEOUT
        )

    def publish_copy(
        self,
        delivery: amqpg.Message,
        exchange: str,
        routing_key: str,
        *,
        headers: Mapping[str, Any] | None = None,
        drop_headers: Iterable[str] = (),
    ) -> None:
        self.channel.publish_copy(
            delivery,
            exchange,
            routing_key,
            headers={**headers, **self.ours} if headers else None,
            drop_headers=(*drop_headers, message.TICKET),
            timeout=_COPY_TIMEOUT + len(delivery.body) / _SLOWEST_LINK,
        )
