"""The subscriber as the application sees it: its options, and when it runs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import sqlalchemy as sa

import amqpg
from amqpg.service import LONG_RUN
from amqpg_outbox import telemetry
from amqpg_outbox.background import Background
from amqpg_outbox.db import dialects
from amqpg_outbox.db.clock import check_seconds
from amqpg_outbox.errors import SetupError
from amqpg_outbox.event import DeadEvent, Identifier, check_field
from amqpg_outbox.inbox import Inbox
from amqpg_outbox.router import Handler, Router
from amqpg_outbox.subscriber.attempt import Attempts
from amqpg_outbox.subscriber.batches import Batches, Gathering
from amqpg_outbox.subscriber.claims import Claims, Turn
from amqpg_outbox.subscriber.decoding import Decoding
from amqpg_outbox.subscriber.dispatcher import Dispatcher
from amqpg_outbox.subscriber.filing import Filing
from amqpg_outbox.subscriber.housekeeping import Housekeeping
from amqpg_outbox.subscriber.queues import Topology
from amqpg_outbox.subscriber.reader import Reader, reading_right
from amqpg_outbox.subscriber.sessions import SessionFactory, Sessions
from amqpg_outbox.subscriber.store import Store
from amqpg_outbox.subscriber.turn import Turns

log = logging.getLogger("amqpg_outbox.subscriber")

_WATCH_INTERVAL = 1.0


class Subscriber(Background):
    """Runs `handler(session, event)` so that each event's writes commit once, in its key's order.

    A handler that raises is tried again after each of `retry_delays`, and then its event is
    parked. Duplicates are told apart per `name`, which is the queue's unless given.
    `context()` is entered around each attempt, and `session_factory()` is called inside it.
    `engine` may be a function that returns it, which is called inside `context()` too.

    A `Router` in the handler's place supplies the bindings. For messages from other publishers,
    `message_id(message)` derives a missing id, and `decode(message)` makes the payload.
    """

    def __init__(
        self,
        inbox: Inbox,
        engine: dialects.EngineSource,
        connection: amqpg.Connection,
        handler: Handler | Router,
        *,
        queue: str,
        exchange: str | None = None,
        bindings: Sequence[str] = (),
        retry_delays: Sequence[float] = (1, 10, 60),
        on_parked: Literal["hold", "continue"] = "hold",
        name: str | None = None,
        concurrency: int = 10,
        prefetch: int | None = None,
        handler_timeout: float | None = None,
        lease: float = 15.0,
        max_waiting: int = 50_000,
        quorum: bool = False,
        max_crashes: int = 5,
        context: dialects.Context = contextlib.nullcontext,
        session_factory: SessionFactory | None = None,
        on_dead: Callable[[DeadEvent], object] | None = None,
        message_id: Callable[[amqpg.Message], Identifier] | None = None,
        decode: Callable[[amqpg.Message], object] | None = None,
    ) -> None:
        super().__init__("subscriber")
        prefetch = 4 * concurrency if prefetch is None else prefetch
        counts = {"concurrency": concurrency, "prefetch": prefetch, "max_waiting": max_waiting}
        for option, count in counts.items():
            if count < 1:
                raise ValueError(f"{option} must be 1 or more, not {count}")
        if max_crashes < 3:
            raise ValueError("max_crashes must be 3 or more: fewer cannot show whose fault it is")
        if on_parked not in ("hold", "continue"):
            raise ValueError(f'on_parked must be "hold" or "continue", not {on_parked!r}')
        check_seconds("lease", [lease])
        check_seconds("handler_timeout", [] if handler_timeout is None else [handler_timeout])
        for option, hook in {
            "on_dead": on_dead,
            "message_id": message_id,
            "decode": decode,
        }.items():
            if hook is not None and (not callable(hook) or inspect.iscoroutinefunction(hook)):
                raise TypeError(f"{option} must be a plain function of one argument")
        if isinstance(handler, Router):
            router = handler
        else:
            router = Router()
            router.add(["#"], handler)
        # Handlers may be registered until the subscriber is used.
        patterns = (lambda: router.patterns) if router is handler and not bindings else bindings
        self._topology = Topology(queue, exchange, patterns, retry_delays, quorum)
        self._decoding = Decoding(router, message_id, decode)
        self._on_dead = on_dead
        self.name = check_field("name", queue if name is None else name)
        self._attempts = Attempts(inbox, self.name, context, session_factory, handler_timeout)
        self._inbox = inbox
        self._engine = engine
        self._connection = connection
        self._holds_parked = on_parked == "hold"
        self._concurrency = concurrency
        self._prefetch = prefetch
        self._lease = lease
        self._max_waiting = max_waiting
        self._max_crashes = max_crashes
        self._context = context
        self._parts: Sequence[Reader | Dispatcher | Turns] = ()

    def declare(self) -> None:
        """Declare the exchange, the queues and the bindings. It needs no database."""
        with self._connection.channel() as channel:
            self._topology.declare(channel)

    def drain(
        self,
        *,
        raise_errors: bool = False,
        skip_delays: bool = False,
        connection: sa.Connection | None = None,
    ) -> int:
        """Declare, then handle what is in the queue now, in the caller, one attempt at a time.

        Returns the number of events, duplicates included. It does not wait for retries, and an
        outage raises. While a running subscriber reads the queue, it only helps with the inbox.

        For tests: `raise_errors` raises, at the end, what first failed an attempt. `skip_delays`
        runs retries at once. With `connection`, it works inside that one's transaction.
        """
        Sessions.install_for_callers()
        store = self._store(dialects.prepare_in_caller(connection or self._engine, self._context))
        claims = Claims(store, self._lease, 1, Gathering(self._decoding))
        with contextlib.ExitStack() as stack:
            stack.callback(store.close)
            if isinstance(store.bind, sa.Connection):
                # Inside a savepoint, a session from the application's factory makes its own.
                stack.enter_context(store.bind.begin_nested())
            channel = stack.enter_context(self._connection.channel())
            self._topology.declare(channel)
            turns = self._turns(store, claims, channel, None)
            claims.renew(())
            stack.callback(claims.leave)
            if skip_delays:
                turns.skips_delays = True
                store.write(store.events.hasten_retries)
            count, width = 0, self._decoding.router.largest_batch
            own = stack.enter_context(reading_right(self._connection, self._topology, self._lease))
            if own is not None:
                filing, queue = Filing(store), self._topology.queue
                for name in (self._topology.released_queue, queue):
                    get = functools.partial(own.get, name)
                    while deliveries := list(itertools.islice(iter(get, None), width)):
                        filing.file(deliveries)
                        count += max(
                            _take_all_turns(claims, turns), len(deliveries) * (name == queue)
                        )
                        for delivery in deliveries:
                            delivery.ack()
            count += _take_all_turns(claims, turns)
        if raise_errors and turns.first_failure is not None:
            raise turns.first_failure
        return count

    def _begin(self, stopping: amqpg.Signal) -> None:
        engine = dialects.prepare(self._engine, self._context, background=True)
        store, channel = self._store(engine), self._connection.channel()
        # SQLite has one writer, and a handler in a transaction is that from its dedup row on.
        is_serial = store.engine.name == "sqlite" and self._decoding.router.has_transactions
        concurrency = 1 if is_serial else self._concurrency
        claims = Claims(store, self._lease, concurrency, Gathering(self._decoding))
        try:
            _join(store, claims)
            if is_declared := _is_reachable(self._connection, stopping):
                self._topology.declare(channel)
        except BaseException:
            with contextlib.suppress(Exception):
                claims.leave()
            store.close()
            raise
        turns = self._turns(store, claims, channel, stopping)
        dispatcher = Dispatcher(
            self.name, claims, Batches(turns), concurrency=concurrency, prefetch=self._prefetch
        )
        reader = Reader(
            store,
            channel,
            self._topology,
            lease=self._lease,
            max_waiting=self._max_waiting,
            on_filed=dispatcher.on_filed,
        )
        housekeeping = Housekeeping(
            store, reader, channel, self._topology, stopping, holds_parked=self._holds_parked
        )
        self._parts = reader, dispatcher, turns
        tie = channel.tie(stopping.set, self._attempts.is_inside)
        telemetry.inboxes[self] = (self.name, store.figures)
        ended = [
            self._spawn(lambda: reader.read_until(stopping, must_declare=not is_declared)),
            self._spawn(lambda: dispatcher.work_until(stopping)),
            self._spawn(housekeeping.run),
        ]

        def watch() -> None:
            while not stopping.wait(_WATCH_INTERVAL):
                self._attempts.report_long_runs()
                self._attempts.cut_silent_connections(store, self._lease)
            reader.sleeper.wake()
            dispatcher.sleeper.wake()
            for signal in ended:
                signal.wait()
            del telemetry.inboxes[self]
            store.close()
            tie.end()
            if tie.failure is not None:
                raise amqpg.ConnectionLost(*tie.failure.args) from tie.failure.__cause__

        self._spawn(watch)

    def _troubles(self) -> Iterator[str]:
        for part in self._parts:
            yield from part.troubles()
        for run in self._attempts.running():
            if (seconds := run.seconds) >= LONG_RUN:
                yield f"the handler of event {run.event.id!r} has run for {seconds:.0f} s"

    def _store(self, bind: dialects.Bind) -> Store:
        queue = self._topology.queue
        return Store(self._inbox, self.name, queue, bind, self._lease, self._decoding)

    def _tell_of_parking(self, event: DeadEvent) -> None:
        if self._on_dead is not None:
            with self._context():
                self._on_dead(event)

    def _turns(
        self, store: Store, claims: Claims, channel: amqpg.Channel, stopping: amqpg.Signal | None
    ) -> Turns:
        return Turns(
            store,
            claims,
            self._attempts,
            channel,
            self._topology.parking,
            self._holds_parked,
            self._max_crashes,
            self._tell_of_parking,
            stopping,
        )


def _take_all_turns(claims: Claims, turns: Turns) -> int:
    """Work in the caller until nothing is due, and count the events."""
    before = turns.results
    finished: list[Turn] = []
    while True:
        if claims.is_renewal_due():
            claims.renew(finished)
        finished = claims.exchange(finished, keys=1)
        for turn in finished:
            Batches(turns).take(turn)
        if not finished:
            return turns.results - before


def _join(store: Store, claims: Claims) -> None:
    """Take the lease, so that the other processes know of this one before it binds new types.

    That refuses old or foreign tables. A database that is down or still empty is waited for.
    """
    processed = store.tables.processed

    def exists(connection: sa.Connection) -> bool:
        schema = connection.schema_for_object(processed)
        return sa.inspect(connection).has_table(processed.name, schema)

    try:
        if store.read(exists):
            claims.renew(())
    except SetupError:
        raise
    except Exception:
        pass  # the workers will meet it again, and say so


def _is_reachable(connection: amqpg.Connection, stopping: amqpg.Signal) -> bool:
    """Wait for the first attempt to connect, and no longer. A refused login raises."""
    while not stopping.is_set():
        try:
            connection.open(timeout=0.2)
            return True
        except amqpg.Timeout:
            if connection.last_error is not None:
                break
    return False
