"""Takes a subscriber's messages from the broker, in one process at a time, and files them.

The reader is whoever owns the exclusive queue `<queue>.reader`. It owns that, and holds its
deliveries, on a connection of its own that never reconnects and has a short heartbeat. So when
it dies or freezes, the broker first puts its deliveries back in their places, and only then can
the next reader begin. Any trouble ends a term in the same way.

The broker is also the backup for a failover that loses the latest transactions. Deliveries are
acked some time after they were filed, and only if the database still has them then. So it is the
ack that waits for PostgreSQL's disk, and not the handler.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import sqlalchemy as sa

import amqpg
from amqpg.errors import describe
from amqpg_outbox.background import OUTAGE, is_interrupt
from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.statements import ROWS_PER_STATEMENT
from amqpg_outbox.errors import SetupError
from amqpg_outbox.subscriber.filing import Filing
from amqpg_outbox.subscriber.queues import Topology
from amqpg_outbox.subscriber.store import Store
from amqpg_outbox.wakeups import Sleeper

log = logging.getLogger("amqpg_outbox.subscriber")

PREFETCH = 4000
MAX_WAITING_BYTES = 512 * 2**20

_BATCH = ROWS_PER_STATEMENT
_ELECTION_MS = 1000
_TICK = 0.25
_SHORT_TICK = 0.02
_CLOGGED_SECONDS = 2.0
# An ack waits this long, or until this many later deliveries or bytes are filed,
_HOLD_SECONDS, _HOLD_DELIVERIES, _HOLD_BYTES = 10.0, 1000, 32 * 2**20
# and then for a standby, unless that stands still for this long.
_STANDBY_PATIENCE = 30.0
_STANDBY_PATIENCE_AT_STOP = 1.0


@contextlib.contextmanager
def reading_right(
    connection: amqpg.Connection, topology: Topology, lease: float
) -> Iterator[amqpg.Channel | None]:
    """The reader's channel, or None if another process is the reader."""
    # RabbitMQ gives a silent connection up after two or three heartbeats.
    own = connection.clone(heartbeat=max(1, min(int(lease / 3.5), 600)))
    try:
        channel = own.channel()
        try:
            channel.declare_queue(topology.reader_queue, exclusive=True)
            is_ours = True
        except amqpg.ResourceLocked:
            is_ours = False
        except amqpg.AccessRefused:
            is_ours = True
        # A user who may make no queues has only the exclusive consumer of this one for a lock.
        released = channel.declare_queue(topology.released_queue, passive=True)
        yield channel if is_ours and not released.consumer_count else None
    finally:
        with contextlib.suppress(amqpg.Error):
            own.close(timeout=5)


class Reader:
    """Waits for its turn to read, and reads for as long as it can."""

    def __init__(
        self,
        store: Store,
        channel: amqpg.Channel,
        topology: Topology,
        *,
        lease: float,
        max_waiting: int,
        on_filed: Callable[[float, bool], None],
    ) -> None:
        self.term: Term | None = None
        self.sleeper = Sleeper()
        self._store = store
        self._channel = channel
        self._topology = topology
        self._lease = lease
        self._max_waiting = max_waiting
        self._on_filed = on_filed
        self._trouble: str | None = None

    def troubles(self) -> Iterator[str]:
        if trouble := self._trouble:
            yield f"{self._store.name!r} is not reading its queue: {trouble}"
        elif (term := self.term) is not None and term.is_full:
            yield f"{self._store.name!r} is not reading its queue, since its inbox is full"

    def read_until(self, stopping: amqpg.Signal, *, must_declare: bool) -> None:
        pauses, connection = OUTAGE.pauses(), self._channel.connection
        while not stopping.is_set():
            began = time.monotonic()
            try:
                is_vacant = self._is_vacant()
                if must_declare:  # the broker is new to us, or a queue may have been deleted
                    self._topology.declare(self._channel)
                if is_vacant and self._may_stand():
                    with reading_right(connection, self._topology, self._lease) as channel:
                        if channel is not None:
                            self._read(channel, stopping)
                            self._store.write(lambda c: c.execute(self._electing(0)))
                self._trouble, pauses, must_declare = None, OUTAGE.pauses(), False
                stopping.wait(min(0.5, self._lease / 8))
            except BaseException as error:  # an engine's listener may raise anything
                if is_interrupt(error):
                    raise
                if stopping.is_set():
                    return
                is_new = (trouble := describe(error)) != self._trouble
                if is_new and not isinstance(error, SetupError):  # which the dispatcher reports
                    log.warning("%r pauses its reading: %r", self._store.name, trouble)
                self._trouble, must_declare = trouble, True
                if time.monotonic() - began > self._lease:
                    pauses = OUTAGE.pauses()
                stopping.wait(next(pauses))

    def _is_vacant(self) -> bool:
        """A hint, which spares the broker a connection and a refusal at every look."""
        try:
            queue = self._topology.released_queue
            return not self._channel.declare_queue(queue, passive=True, timeout=2).consumer_count
        except amqpg.NotFound:
            return True

    def _may_stand(self) -> bool:
        """Another hint: of the processes that find the place vacant together, one tries."""
        store = self._store
        is_open = store.tables.subscribers.c.election_ms < Now() - _ELECTION_MS

        def stand(connection: sa.Connection) -> bool:
            store.register(connection)
            return bool(connection.execute(self._electing(Now()).where(is_open)).rowcount)

        store.check_tables()
        return store.write(stand)

    def _electing(self, at: Now | int) -> sa.Update:
        subscribers = self._store.tables.subscribers
        electing = subscribers.update().where(subscribers.c.scope == self._store.scope)
        return electing.values(election_ms=at)

    def _read(self, channel: amqpg.Channel, stopping: amqpg.Signal) -> None:
        store = self._store
        term = Term(store, channel, self._topology, self.sleeper, self._max_waiting)
        self.term, self._trouble = term, None
        try:
            while True:
                self.sleeper.arm()
                if stopping.is_set():
                    break
                began = time.monotonic()
                if count := term.file_next():
                    self._on_filed(began, count == _BATCH)
                    term.ack()
                else:
                    self.sleeper.sleep(_TICK if term.ack() else _SHORT_TICK)
                self._trouble = term.obstacle
            giving_up = time.monotonic() + _STANDBY_PATIENCE_AT_STOP
            while not term.ack(everything=True) and time.monotonic() < giving_up:
                time.sleep(_SHORT_TICK)
        finally:
            self.term = None
            term.close()


@dataclass(slots=True)
class _Filed:
    source: amqpg.Batches
    count: int
    size: int
    at: float
    log_position: int | None = None


class Term:
    """One reader's time, from its election to the end of its connection."""

    def __init__(
        self,
        store: Store,
        channel: amqpg.Channel,
        topology: Topology,
        sleeper: Sleeper,
        max_waiting: int,
    ) -> None:
        #: How many deliveries it has filed so far, and how many of those it is done with.
        self.filed = self.settled = 0
        self.is_idle = self.is_full = False
        #: Why it cannot consume yet.
        self.obstacle: str | None = None
        self._store = store
        self._channel = channel
        self._topology = topology
        self._sleeper = sleeper
        self._max_waiting = max_waiting
        self._filing = Filing(store)
        # At most this many events and bytes wait. They are counted only when that matters.
        self._waiting, self._waiting_bytes = store.read(store.events.totals)
        self._next_look = self._full_since = 0.0
        self._unacked: deque[_Filed] = deque()
        self._unacked_bytes = 0
        retention = store.inbox.retention or float("inf")
        self._hold = 0 if store.engine.name == "sqlite" else min(_HOLD_SECONDS, retention / 2)
        self._standby_position, self._standby_moved_at = 0, time.monotonic()
        self._work: amqpg.Batches | None = None
        self._released = self._consume(topology.released_queue)

    @property
    def has_left_queue(self) -> bool:
        """Until then, a replay may be on its way behind deliveries that have no room."""
        return self.is_full and self._work is None

    def file_next(self) -> int:
        """Return how many it filed. What operators release passes a full inbox's backlog."""
        source, deliveries = self._released, self._released.take(_BATCH)
        if not deliveries and (room := self._room()) and (work := self._work or self._begin()):
            source, deliveries = work, work.take(min(room, _BATCH))
            self.is_idle = not deliveries
        if not deliveries:
            return 0
        self._filing.file(deliveries, durable=self._store.engine.name != "postgresql")
        size = sum(len(delivery.body) for delivery in deliveries)
        self._unacked.append(_Filed(source, len(deliveries), size, time.monotonic()))
        self.filed += len(deliveries)
        self._unacked_bytes += size
        self._waiting += len(deliveries)
        self._waiting_bytes += size
        return len(deliveries)

    def ack(self, *, everything: bool = False) -> bool:
        """Ack what has waited long enough. False if some of that waits for a standby."""
        if not self._has_ripe(everything):
            return True
        replication = self._filing.confirm() if self._hold else None
        if replication is not None:
            for filed in reversed(self._unacked):
                if filed.log_position is not None:
                    break
                filed.log_position = replication.primary
        while self._has_ripe(everything):
            filed = self._unacked[0]
            if replication is not None and self._awaits_standby(filed, replication.standby):
                return False
            self._unacked.popleft().source.ack(filed.count)
            self.settled += filed.count
            self._unacked_bytes -= filed.size
        return True

    def close(self) -> None:
        for source in (self._work, self._released):
            if source is not None:
                source.end()

    def _has_ripe(self, everything: bool) -> bool:
        return bool(self._unacked) and (
            everything
            or time.monotonic() - self._unacked[0].at >= self._hold
            or self.filed - self.settled - self._unacked[0].count >= _HOLD_DELIVERIES
            or self._unacked_bytes > _HOLD_BYTES
        )

    def _awaits_standby(self, filed: _Filed, position: int) -> bool:
        now = time.monotonic()
        if position != self._standby_position:
            self._standby_position, self._standby_moved_at = position, now
        is_behind = position < (filed.log_position or 0)
        return is_behind and now - self._standby_moved_at < _STANDBY_PATIENCE

    def _consume(self, queue: str) -> amqpg.Batches:
        return self._channel.batches(
            queue,
            prefetch=PREFETCH,
            exclusive=True,
            on_arrival=self._sleeper.wake,
            may_be_limited=queue not in self._topology.unlimited,
        )

    def _begin(self) -> amqpg.Batches | None:
        """Quorum queues ignore `exclusive`, so look for other consumers first."""
        queue = self._topology.queue
        if others := self._channel.declare_queue(queue, passive=True).consumer_count:
            obstacle = f"it waits for {others} other consumers of {queue!r} to leave"
            if obstacle != self.obstacle:
                log.warning("%r cannot keep order beside others, so %s", self._store.name, obstacle)
            self.obstacle = obstacle
        else:
            self.obstacle, self._work = None, self._consume(queue)
        return self._work

    def _room(self) -> int:
        """How many more events may be filed."""
        if self.is_full or not self._is_within(1.0):
            now = time.monotonic()
            if now >= self._next_look:
                self._waiting, self._waiting_bytes = self._store.read(self._store.events.totals)
                self._note_fullness(not self._is_within(0.9 if self.is_full else 0.99), now)
        return 0 if self.is_full else max(0, self._max_waiting - self._waiting)

    def _is_within(self, share: float) -> bool:
        return (
            self._waiting < share * self._max_waiting
            and self._waiting_bytes < share * MAX_WAITING_BYTES
        )

    def _note_fullness(self, is_full: bool, now: float) -> None:
        if is_full and not self.is_full:
            self._full_since = now
        self.is_full = is_full
        if not is_full:
            return
        self.is_idle, self._next_look = False, now + _TICK
        # It raises if the queue has been deleted, of which only a consumer is told.
        # So it does if the answer is stuck behind large deliveries, as a replay would be.
        self._channel.declare_queue(self._topology.queue, passive=True, timeout=_CLOGGED_SECONDS)
        if self._work is not None and now - self._full_since > _HOLD_SECONDS and not self._unacked:
            self._work.end()  # a broker does not let a consumer sit on its deliveries for ever
            self._work = None
            log.warning(
                "%r leaves further events in its queue, since %d wait in its inbox; "
                "`amqpg-outbox status` shows the keys that are held",
                self._store.name,
                self._waiting,
            )
