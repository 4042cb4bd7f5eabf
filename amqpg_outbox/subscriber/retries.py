"""Takes one delivery to its end: done, duplicate, retried or parked.

A delivery is acked only after its transaction has committed, or after the broker has confirmed
its copy and has not returned it. Until then, an outage of either is waited out in place.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import sqlalchemy as sa

import amqpg
from amqpg.client.consuming.parking import failed_attempts
from amqpg.errors import describe
from amqpg_outbox import message, telemetry
from amqpg_outbox.background import OUTAGE
from amqpg_outbox.db import sqlite
from amqpg_outbox.errors import InvalidEvent, PermanentFailure
from amqpg_outbox.event import Event
from amqpg_outbox.inbox import Inbox
from amqpg_outbox.subscriber import poison
from amqpg_outbox.subscriber.attempt import Attempts, Ending, Outcome
from amqpg_outbox.subscriber.queues import Topology

log = logging.getLogger("amqpg_outbox.subscriber")

# A handler that loses its connection or a deadlock this often in a row, while the database takes
# its dedup row each time, is the cause itself.
_MAX_INTERRUPTIONS = 5

# Waits that long after the error, and says whether to try again.
Pause = Callable[[BaseException, float], bool]


class _Requeue(Exception):
    """The delivery goes back to its queue as it came."""


@dataclass(frozen=True, slots=True)
class Dispatch:
    inbox: Inbox
    name: str
    attempts: Attempts
    topology: Topology
    max_crashes: int
    engine: sa.Engine
    channel: amqpg.Channel
    pause: Pause

    def settle(self, delivery: amqpg.Delivery) -> None:
        try:
            result = self._process(delivery)
        except (_Requeue, amqpg.Closed):
            delivery.nack()
            return
        delivery.ack()
        telemetry.record_result(self.name, result)
        if self.engine.name == "sqlite":
            sqlite.let_waiters_pass()

    def _process(self, delivery: amqpg.Delivery) -> str:
        try:
            event = message.event_of(delivery)
        except InvalidEvent as invalid:
            log.error("%r parks a message: %r", self.name, describe(invalid))
            return self._set_aside(delivery, invalid, final=True)
        ending, error = self._handle(delivery, event)
        if error is None:
            return "done" if ending is Ending.DONE else "duplicate"
        parking, final = self.topology.parking, isinstance(error, PermanentFailure)
        queue = parking.dead_queue if final else parking.queue_after(event.attempt)
        log.log(
            logging.ERROR if queue == parking.dead_queue else logging.WARNING,
            "attempt %d at event %r failed, so it goes to %r",
            event.attempt,
            event.id,
            queue,
            exc_info=error,
        )
        return self._set_aside(delivery, error, final=final)

    def _handle(self, delivery: amqpg.Delivery, event: Event) -> Outcome:
        attempt = functools.partial(self.attempts.run, self.engine, event)
        redelivery = poison.Redelivery(self.inbox, self.name, self.engine, event, self.max_crashes)
        interruptions, outage = 0, OUTAGE.pauses()
        while True:
            if delivery.redelivered:
                outcome = redelivery.run(attempt)
            else:
                with poison.beside_others():
                    outcome = attempt()
            if outcome.error is None or outcome.ending is Ending.FAILED:
                return outcome
            interruptions = interruptions + 1 if outcome.ending is Ending.INTERRUPTED else 0
            if interruptions == _MAX_INTERRUPTIONS:
                return outcome
            if not (self.pause(outcome.error, next(outage)) and delivery.is_pending):
                raise _Requeue

    def _set_aside(self, delivery: amqpg.Delivery, error: BaseException, *, final: bool) -> str:
        telemetry.record_failure(error)
        parking, attempt = self.topology.parking, failed_attempts(delivery) + 1
        outage = OUTAGE.pauses()
        # Once its channel is lost the broker redelivers, and a copy would be a second message.
        while delivery.is_pending:
            try:
                queue = parking.set_aside(self.channel, delivery, error, attempt, final=final)
                return "parked" if queue == parking.dead_queue else "retried"
            except amqpg.Closed:
                break
            except amqpg.Error as trouble:
                if not self.pause(trouble, next(outage)):
                    break
        raise _Requeue
