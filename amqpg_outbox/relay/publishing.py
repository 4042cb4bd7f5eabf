"""Carries events from the table to the sink, in the order of their keys.

The work goes in rounds: read some lanes, publish them in waves, write down what happened. A wave
holds the next event of each lane, and the next wave starts when all of it is answered. No
transaction is open meanwhile.

That alone keeps the order. A lane is read from its oldest event, a row is deleted only after its
confirm, and an event is sent only after the one before it was confirmed. So whatever a second
relay sends, or one that thaws and works on from memory, follows the first copy of every earlier
event of its key.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import amqpg
from amqpg.errors import describe
from amqpg_outbox import telemetry
from amqpg_outbox.db import upgrades
from amqpg_outbox.db.clock import Now, to_ms
from amqpg_outbox.db.connections import PrivateConnection, connection_for
from amqpg_outbox.db.dialects import Bind
from amqpg_outbox.db.leases import Leases
from amqpg_outbox.db.statements import (
    Identified,
    bury,
    chunks,
    delete_events,
    is_one_of,
)
from amqpg_outbox.db.tables import OutboxTables
from amqpg_outbox.db.text import storable
from amqpg_outbox.errors import Refused, Undeliverable
from amqpg_outbox.event import Envelope
from amqpg_outbox.outbox import Outbox
from amqpg_outbox.relay.destination import Destination
from amqpg_outbox.relay.pages import Row
from amqpg_outbox.relay.polling import MAX_PAGE, MIN_PAGE, ByteBudget, Lane, Poller
from amqpg_outbox.relay.probing import Probe
from amqpg_outbox.relay.releasing import Releaser
from amqpg_outbox.relay.sinks import AmqpSink, Sink
from amqpg_outbox.telemetry import Progress, quietly
from amqpg_outbox.wakeups import Sleeper

log = logging.getLogger("amqpg_outbox.relay")

_ROUND_SECONDS = 0.25  # what a round aims at, and so how long a long lane delays the others


@dataclass(frozen=True, slots=True)
class Settings:
    batch_size: int
    lease: float
    poll_interval: float
    retry_delays: tuple[float, ...]
    drop_undeliverable: bool

    @property
    def tick(self) -> float:
        """The longest that the leases may be left alone."""
        return min(self.poll_interval, self.lease / 4)

    @property
    def probe_interval(self) -> float:
        return max(0.012 * self.poll_interval, 0.005)


class Publisher:
    def __init__(
        self, outbox: Outbox, bind: Bind, sink: Sink, settings: Settings, *, greedy: bool
    ) -> None:
        self.delivered = 0
        self.progress: Progress = quietly
        self._sink = sink
        self._settings = settings
        self._labels = {"outbox": outbox.name}
        self._database = database = connection_for(bind, max_freeze=min(settings.lease / 3, 4))
        self._leases = Leases(outbox.tables, database, settings.lease, greedy=greedy)
        self._poller = Poller(outbox.tables.events, database, bind.dialect.name)
        self.releaser = Releaser(outbox.schedule, database, self._poller, self._leases.id)
        self._probe = Probe(
            outbox.tables.events, database, bind.dialect.name, settings.probe_interval
        )
        self._is_notified = outbox.notify and bind.dialect.name == "postgresql"
        self._greedy = greedy
        self._outcomes = Outcomes(outbox.tables, database, settings.retry_delays)
        self._destination = Destination(outbox.tables, database, sink, settings.lease)
        self._budget = ByteBudget(too_long=max(1.0, settings.lease / 4))
        self._unchecked = list(outbox.tables)
        self._sink_works = False
        self._balance_due = 0.0
        self._depth = MIN_PAGE

    def poll(self, stopping: amqpg.Signal) -> bool:
        """Give each lane a turn, and say if any had work. An outage raises."""
        self._outcomes.write()
        if not (self._sink_works or self._open_sink(stopping)):
            return False
        if self._unchecked:
            with self._database.read() as connection:
                upgrades.check(connection, self._unchecked)
            self._unchecked.clear()
        self._balance()
        self._poller.restart()
        self._outcomes.forget_retries_due()
        found = False
        if self._greedy or self._poller.is_finished:  # otherwise, events that wait now come first
            found = self.releaser.release(at_once=self._greedy)
        while not (self._poller.is_finished or stopping.is_set()):
            if lanes := self._poller.read(
                self._settings.batch_size, self._depth, self.releaser.look
            ):
                lanes, has_moved = self.releaser.make_way(lanes)
                found |= has_moved
            if lanes:
                found = True
                self._probe.note_activity()
                try:
                    self._publish_round(lanes, stopping)
                except Exception:
                    self._outcomes.write()
                    self._leave()  # so that a relay that can deliver takes over during the pause
                    raise
                self._outcomes.write()
            self._balance()
            found |= self.releaser.release()
        return found

    def rest(self, sleeper: Sleeper) -> None:
        """Return when there may be work for a poll."""
        if (newest := self._poller.take_newest_id()) is not None:
            self._probe.note_newest(newest)
        until = min(self._balance_due, self.releaser.next_due, self._outcomes.next_retry)
        self._probe.rest(sleeper, until, self._poller.shards, notified=self._is_notified)

    def close(self) -> None:
        try:
            self._outcomes.write()
            self._leave()
            if self._destination.leave() and self._sink_works:
                self._destination.remove_mark()
        finally:
            self._database.close()
            self._sink.close()

    def _open_sink(self, stopping: amqpg.Signal) -> bool:
        """False if a stop came first."""
        self._leave()
        self._destination.renew()
        if isinstance(self._sink, AmqpSink):
            for _ in self._sink.connecting():
                if stopping.is_set():
                    return False
                self._destination.renew()
        self._sink.open()
        self._sink_works = True
        return True

    def _balance(self) -> None:
        if (now := time.monotonic()) >= self._balance_due:
            try:
                self._destination.require()
            except amqpg.Error:
                self._sink_works = False  # so it gives up its shards
                raise
            self._poller.cover(self._leases.balance())
            self._balance_due = now + self._settings.tick

    def _leave(self) -> None:
        self._balance_due = 0.0
        self._leases.leave()

    def _publish_round(self, lanes: list[Lane], stopping: amqpg.Signal) -> None:
        """What is left when time is up stays in the table for the next poll."""
        started = time.monotonic()
        allowed = min(4 * _ROUND_SECONDS, self._settings.lease / 4)
        waves = 0
        while True:
            sizes = itertools.accumulate(
                [lane[0].size for lane in lanes[: self._settings.batch_size]]
            )
            width = max(1, bisect_right(list(sizes), self._budget.bytes))
            lanes = lanes[width:] + self._publish_wave(lanes[:width])
            waves += 1
            elapsed = time.monotonic() - started
            if not lanes or elapsed >= allowed or stopping.is_set():
                break
        affordable = int(waves * _ROUND_SECONDS / max(elapsed, 1e-6))
        self._depth = max(MIN_PAGE, min(affordable, 2 * waves, MAX_PAGE))

    def _publish_wave(self, lanes: list[Lane]) -> list[Lane]:
        """Return the lanes that go on."""
        rows = [lane.popleft() for lane in lanes]
        self._sink_works = False
        started = time.monotonic()
        verdicts = self._ask_sink([row.envelope() for row in rows])
        self._budget.note(sum([row.size for row in rows]), time.monotonic() - started)
        outage = None
        delivered = 0
        for lane, row, verdict in zip(lanes, rows, verdicts, strict=True):
            if verdict is None:
                self._outcomes.finish(row)
                delivered += 1
            elif isinstance(verdict, Undeliverable):
                self._give_up(row, verdict)
            elif isinstance(verdict, Refused):
                self._outcomes.refuse(row, verdict)
                telemetry.failed.add(1, self._labels | {"reason": "refused"})
                lane.clear()
            else:
                outage = verdict
        self.delivered += delivered
        self.progress(delivered)
        telemetry.delivered.add(delivered, self._labels)
        if outage is not None:
            self._budget.note_failure()
            raise outage
        self._sink_works = True
        return [lane for lane in lanes if lane]

    def _give_up(self, row: Row, verdict: Undeliverable) -> None:
        if self._settings.drop_undeliverable:
            self._outcomes.finish(row)
        else:
            self._outcomes.bury(row, verdict)
        telemetry.failed.add(1, self._labels | {"reason": "undeliverable"})

    def _ask_sink(self, envelopes: list[Envelope]) -> list[Exception | None]:
        spans = {}
        for index, envelope in enumerate(envelopes):
            if envelope.headers:
                envelopes[index], spans[index] = telemetry.start_relay_span(envelope)
        try:
            verdicts = _checked(self._sink.publish(envelopes), len(envelopes))
        except (Refused, Undeliverable) as verdict:
            # It names no event, and must not condemn those that the sink never got to.
            advice = f"a sink's publish() must return {type(verdict).__name__}, not raise it"
            verdicts = [TypeError(f"{advice}: {verdict}")] * len(envelopes)
        except Exception as error:
            verdicts = [error] * len(envelopes)
        for index, span in spans.items():
            telemetry.end_relay_span(span, verdicts[index])
        return verdicts


class Outcomes:
    """What became of published events, held until the database knows it too.

    Every write can be repeated, so after an error `write` is simply called again.
    """

    def __init__(
        self, tables: OutboxTables, database: PrivateConnection, retry_delays: tuple[float, ...]
    ) -> None:
        self._tables = tables
        self._database = database
        self._retry_delays = retry_delays
        self._finished: list[Identified] = []
        self._dead: defaultdict[str, list[Identified]] = defaultdict(list)
        self._refused: defaultdict[tuple[int, str], list[Identified]] = defaultdict(list)
        self._retries: list[float] = []  # a heap

    @property
    def next_retry(self) -> float:
        """When, by the monotonic clock, an event that was refused here is due again."""
        return self._retries[0] if self._retries else math.inf

    def forget_retries_due(self) -> None:
        while self.next_retry <= time.monotonic():
            heapq.heappop(self._retries)

    def finish(self, row: Row) -> None:
        self._finished.append(row.identity())

    def bury(self, row: Row, error: Exception) -> None:
        self._dead[describe(error)].append(row.identity())

    def refuse(self, row: Row, error: Exception) -> None:
        self._refused[row.attempts + 1, describe(error)].append(row.identity())

    def write(self) -> None:
        if not (self._finished or self._dead or self._refused):
            return
        events = self._tables.events
        with self._database.use() as connection:
            for error, dead in self._dead.items():
                for some in chunks(dead):
                    bury(connection, self._tables, some, storable(connection, error))
            for some in chunks(sorted(self._finished)):
                delete_events(connection, events, some)
            for (attempts, error), refused in self._refused.items():
                retry_ms = Now() + to_ms(self._delay_after(attempts))
                backoff = events.update().values(
                    attempts=attempts, last_error=storable(connection, error), retry_ms=retry_ms
                )
                for some in chunks(refused):
                    connection.execute(backoff.where(is_one_of(connection, events, some)))
        for error, dead in self._dead.items():
            log.warning("moved %d event(s) to the dead table: %r", len(dead), error)
        for (attempts, error), refused in self._refused.items():
            delay = self._delay_after(attempts)
            heapq.heappush(self._retries, time.monotonic() + delay)
            log.warning("%d event(s) will be tried again in %g s: %r", len(refused), delay, error)
        self._finished.clear()
        self._dead.clear()
        self._refused.clear()

    def _delay_after(self, attempts: int) -> float:
        return self._retry_delays[min(attempts, len(self._retry_delays)) - 1]


def _checked(verdicts: object, count: int) -> list[Exception | None]:
    """A sink that forgets to answer must not be taken to have confirmed."""
    if (
        isinstance(verdicts, Sequence)
        and len(verdicts) == count
        and all(isinstance(verdict, Exception) for verdict in verdicts if verdict is not None)
    ):
        return list(verdicts)
    raise TypeError(
        "a sink's publish() must return a list with None or an exception for each event"
    )
