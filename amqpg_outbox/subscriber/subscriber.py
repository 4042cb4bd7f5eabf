"""The subscriber as the application sees it: its options, and when it runs."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

import amqpg
from amqpg.errors import describe
from amqpg_outbox import message
from amqpg_outbox.background import Background
from amqpg_outbox.db import dialects, sqlite
from amqpg_outbox.db.connections import PrivateConnection
from amqpg_outbox.event import check_field
from amqpg_outbox.inbox import Inbox
from amqpg_outbox.subscriber.attempt import Attempts, Handler, SessionFactory
from amqpg_outbox.subscriber.queues import Topology
from amqpg_outbox.subscriber.retries import Dispatch, Pause

log = logging.getLogger("amqpg_outbox.subscriber")

_PURGE_INTERVAL = 60.0


class Subscriber(Background):
    """Runs `handler(session, event)` so that each event's writes commit once.

    A handler that raises is tried again after each of `retry_delays`, and then its event is
    parked. Duplicates are told apart per `name`, which is the queue's unless given.
    `context()` is entered around each attempt, and `session_factory()` is called inside it.
    `engine` may be a function that returns it, which is called inside `context()` too.
    """

    def __init__(
        self,
        inbox: Inbox,
        engine: dialects.EngineSource,
        connection: amqpg.Connection,
        handler: Handler,
        *,
        queue: str,
        exchange: str | None = None,
        bindings: Sequence[str] = (),
        retry_delays: Sequence[float] = (1, 10, 60),
        name: str | None = None,
        concurrency: int = 10,
        prefetch: int | None = None,
        quorum: bool = False,
        max_crashes: int = 5,
        context: dialects.Context = contextlib.nullcontext,
        session_factory: SessionFactory | None = None,
    ) -> None:
        super().__init__("subscriber")
        if concurrency < 1:
            raise ValueError(f"concurrency must be 1 or more, not {concurrency}")
        if max_crashes < 3:
            raise ValueError("max_crashes must be 3 or more: fewer cannot show whose fault it is")
        self._topology = Topology(queue, exchange, bindings, retry_delays, quorum)
        self.name = check_field("name", queue if name is None else name)
        self._attempts = Attempts(inbox, self.name, handler, context, session_factory)
        self._inbox = inbox
        self._engine = engine
        self._connection = connection
        self._concurrency = concurrency
        self._prefetch = 4 * concurrency if prefetch is None else prefetch
        self._max_crashes = max_crashes
        self._context = context
        self._consumer: amqpg.Consumer | None = None

    def declare(self) -> None:
        """Declare the exchange, the queues and the bindings. It needs no database."""
        with self._declared_channel() as channel:
            channel.close()

    def _begin(self, stopping: amqpg.Signal) -> None:
        engine = dialects.prepare(self._engine, self._context, background=True)
        consumer: amqpg.Consumer | None = None

        def pause(error: BaseException, seconds: float) -> bool:
            log.warning("%r pauses: %r", self.name, describe(error))
            return not stopping.wait(seconds) and (consumer is None or consumer.is_active)

        def receive(delivery: amqpg.Delivery) -> None:
            if not stopping.is_set():  # otherwise it goes back when the channel closes
                dispatch.settle(delivery)

        with self._declared_channel() as channel:
            dispatch = self._dispatch(engine, channel, pause)
            consumer = self._consumer = channel.consume(
                self._topology.queue,
                receive,
                ack="manual",
                key=message.key_of,
                # SQLite has one writer, and each handler is that from its first statement on.
                concurrency=1 if engine.name == "sqlite" else self._concurrency,
                prefetch=self._prefetch,
            )
        self._spawn(consumer.wait)  # it also ends with its connection
        self._spawn(lambda: self._close_when(stopping, consumer, channel))
        self._spawn(lambda: self._purge_until(stopping, engine))

    def _troubles(self) -> Iterator[str]:
        if self._consumer is not None and not self._consumer.is_active:
            yield f"{self.name!r} is not consuming: {self._consumer.last_error}"

    def drain(self) -> int:
        """Declare, then handle what is in the queue now, in the caller, one event at a time.

        Returns the number of deliveries. It does not wait for retries, and an outage raises.
        """
        engine = dialects.prepare(self._engine, self._context, background=False)

        def fail(error: BaseException, seconds: float) -> bool:
            raise error

        count = 0
        with self._declared_channel() as channel:
            dispatch = self._dispatch(engine, channel, fail)
            while (delivery := channel.get(self._topology.queue)) is not None:
                with delivery.traced():
                    dispatch.settle(delivery)
                count += 1
            channel.close()
        return count

    @contextlib.contextmanager
    def _declared_channel(self) -> Iterator[amqpg.Channel]:
        """It is closed only if the block fails."""
        channel = self._connection.channel()
        try:
            self._topology.declare(channel)
            yield channel
        except BaseException:
            channel.close()
            raise

    def _dispatch(self, engine: sa.Engine, channel: amqpg.Channel, pause: Pause) -> Dispatch:
        return Dispatch(
            inbox=self._inbox,
            name=self.name,
            attempts=self._attempts,
            topology=self._topology,
            max_crashes=self._max_crashes,
            engine=engine,
            channel=channel,
            pause=pause,
        )

    def _close_when(
        self, stopping: amqpg.Signal, consumer: amqpg.Consumer, channel: amqpg.Channel
    ) -> None:
        stopping.wait()
        with contextlib.suppress(amqpg.Error):
            consumer.cancel()
            consumer.wait()
        channel.close()

    def _purge_until(self, stopping: amqpg.Signal, engine: sa.Engine) -> None:
        retention = self._inbox.retention
        if retention is None:
            stopping.wait()
            return
        database = PrivateConnection(engine)
        while not stopping.is_set():
            try:
                for _ in self._inbox.purge(database, self.name, retention):
                    sqlite.let_waiters_pass()
                    if stopping.is_set():
                        break
            except sa.exc.SQLAlchemyError as error:
                log.warning("%r cannot purge old dedup rows: %r", self.name, describe(error))
            database.close()
            stopping.wait(min(retention, _PURGE_INTERVAL))
