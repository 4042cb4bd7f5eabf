"""The relay as the application sees it: its options, and when it runs and rests."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import sqlalchemy as sa

import amqpg
from amqpg.errors import describe
from amqpg_outbox import telemetry, wakeups
from amqpg_outbox.background import FAILURES, OUTAGE, Background, is_interrupt
from amqpg_outbox.db import dialects
from amqpg_outbox.db.clock import check_seconds
from amqpg_outbox.db.connections import PrivateConnection
from amqpg_outbox.db.deadlines import deadline
from amqpg_outbox.errors import SetupError
from amqpg_outbox.outbox import Outbox
from amqpg_outbox.relay.publishing import Publisher, Settings
from amqpg_outbox.relay.sinks import AmqpSink, ConnectionEnded, Sink
from amqpg_outbox.telemetry import Progress, quietly

log = logging.getLogger("amqpg_outbox.relay")

_LISTEN_SLICE = 0.25  # how long a stop may go unnoticed
_LISTEN_RETRY = 1.0
_LISTEN_CHECK = 5.0


class Relay(Background):
    """Moves committed events to `sink`. Any number may run, in any number of processes.

    `engine` may be a function that returns it, which is called inside `context()`.
    `retry_delays` are the waits after each refusal of an event; the last one repeats for ever.
    """

    def __init__(
        self,
        outbox: Outbox,
        engine: dialects.EngineSource,
        sink: Sink,
        *,
        context: dialects.Context = nullcontext,
        batch_size: int = 1000,
        lease: float = 15.0,
        poll_interval: float = 1.0,
        retry_delays: Sequence[float] = (1, 2, 5, 10, 30, 60),
        drop_undeliverable: bool = False,
    ) -> None:
        super().__init__("relay")
        if batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, not {batch_size}")
        if not retry_delays:
            raise ValueError("retry_delays needs at least one delay")
        check_seconds("lease", [lease])
        check_seconds("poll_interval", [poll_interval])
        check_seconds("each of retry_delays", retry_delays)
        self.last_error: BaseException | None = None
        """Why the relay is pausing, or None while it works."""
        self._outbox = outbox
        self._engine = engine
        self._sink = sink
        self._context = context
        self._settings = Settings(
            batch_size, lease, poll_interval, tuple(retry_delays), drop_undeliverable
        )
        self._sleeper = wakeups.Sleeper()

    def _begin(self, stopping: amqpg.Signal) -> None:
        engine = dialects.prepare(self._engine, self._context, background=True)
        listens = self._outbox.notify and engine.name == "postgresql"
        if listens and engine.driver != "psycopg":
            raise SetupError("notify=True needs psycopg 3, with a postgresql+psycopg:// URL")
        self.last_error = None
        channel = self._outbox.tables.events.name
        self._outbox.doorbell.sleepers.add(self._sleeper)
        telemetry.backlogs[self] = (self._outbox.name, lambda: self._measure_backlog(engine))
        self._spawn(lambda: self._work(engine, stopping))
        if listens:
            self._spawn(lambda: _listen(engine, channel, self._sleeper, stopping))

    def request_stop(self) -> None:
        super().request_stop()
        self._sleeper.wake()

    def _troubles(self) -> Iterator[str]:
        if (error := self.last_error) is not None:
            yield f"the relay pauses: {describe(error)}"
        elif isinstance(self._sink, AmqpSink) and (error := self._sink.outage) is not None:
            yield f"the relay has no connection to its broker: {describe(error)}"

    def run_once(
        self,
        progress: Progress = quietly,
        *,
        skip_delays: bool = False,
        connection: sa.Connection | None = None,
    ) -> int:
        """Deliver, in the caller, all that is due and that no other relay has leased.

        Returns the number delivered, which `progress` is told in parts. An outage raises.
        With `skip_delays`, scheduled events go out now. With `connection`, it works inside
        that one's transaction, for a test that rolls back.
        """
        bind = dialects.prepare_in_caller(connection or self._engine, self._context)
        if not self.wait(0):
            raise RuntimeError("this relay is running already")
        publisher = Publisher(self._outbox, bind, self._sink, self._settings, greedy=True)
        publisher.progress, publisher.releaser.skips_delays = progress, skip_delays
        try:
            while publisher.poll(amqpg.Signal()):
                pass
        except ConnectionEnded as ended:
            raise ended.__cause__ or ended from None
        finally:
            publisher.close()
        return publisher.delivered

    def _work(self, engine: sa.Engine, stopping: amqpg.Signal) -> None:
        publisher = Publisher(self._outbox, engine, self._sink, self._settings, greedy=False)
        ending = None
        try:
            self._deliver_until(stopping, publisher)
        except ConnectionEnded as ended:
            self.last_error = ending = ended.__cause__
        finally:
            self._outbox.doorbell.sleepers.discard(self._sleeper)
            telemetry.backlogs.pop(self, None)
        # Not under `finally`: a forked child kills this worker, and must leave the parent's lease.
        try:
            publisher.close()
        except FAILURES as error:
            log.warning("the relay stopped without handing over: %r", describe(error))
        if isinstance(ending, amqpg.ConnectionLost):
            raise ending

    def _deliver_until(self, stopping: amqpg.Signal, publisher: Publisher) -> None:
        outage = OUTAGE.pauses()
        while True:
            self._sleeper.arm()
            if stopping.is_set():
                return
            try:
                found = publisher.poll(stopping)
                if self.last_error is not None and not stopping.is_set():
                    self.last_error, outage = None, OUTAGE.pauses()
                    log.info("the relay works again")
                if not (found or stopping.is_set()):
                    publisher.rest(self._sleeper)
            except BaseException as error:  # a sink or a listener may raise anything, or exit
                if isinstance(error, ConnectionEnded) or is_interrupt(error):
                    raise
                self._note_pause(error)
                stopping.wait(next(outage))

    def _note_pause(self, error: BaseException) -> None:
        """A wrong set-up is said once, since it lasts until somebody mends it."""
        previous, self.last_error = self.last_error, error
        if not isinstance(error, SetupError):
            log.warning("the relay pauses: %r", describe(error))
        elif not isinstance(previous, SetupError):
            log.error("the relay cannot work: %s", error)

    def _measure_backlog(self, engine: sa.Engine) -> tuple[int, float]:
        database = PrivateConnection(engine)
        try:
            with database.read() as connection:
                return self._outbox.backlog(connection)
        finally:
            database.close()


def _listen(
    engine: sa.Engine, channel: str, sleeper: wakeups.Sleeper, stopping: amqpg.Signal
) -> None:
    """Wake `sleeper` at each NOTIFY from PostgreSQL, until `stopping` is set."""
    database = PrivateConnection(engine)
    statement = f"LISTEN {engine.dialect.identifier_preparer.quote(channel)}"
    while not stopping.is_set():
        try:
            with database.read() as connection:
                raw: Any = connection.connection.driver_connection
            raw.autocommit = True  # notifications arrive only between transactions
            is_new = True
            while not stopping.is_set():
                with deadline(), raw.cursor() as cursor:  # repeated, to notice a silent connection
                    engine.dialect.do_execute_no_params(cursor, statement)
                if is_new:
                    sleeper.wake()  # for what was committed while nobody listened
                is_new, until = False, time.monotonic() + _LISTEN_CHECK
                while not stopping.is_set() and time.monotonic() < until:
                    for _ in raw.notifies(timeout=_LISTEN_SLICE):
                        sleeper.wake()
        except FAILURES as error:
            database.close()
            log.warning("cannot LISTEN, so only polling for now: %r", describe(error))
            stopping.wait(_LISTEN_RETRY)
    database.close()
