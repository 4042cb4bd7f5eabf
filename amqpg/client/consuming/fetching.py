"""Deliveries that the caller asks for: one by `get`, or a stream by `deliveries`."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from gevent.lock import Semaphore

from amqpg.client.channel_context import ChannelContext
from amqpg.client.closing import Phase
from amqpg.client.consuming.delivery import Delivery
from amqpg.client.consuming.receiver import Receiver
from amqpg.client.consuming.subscription import Subscription
from amqpg.client.recovery.topology import Queue, name_of
from amqpg.client.telemetry import instruments
from amqpg.client.waiting import FOREVER, Condition, Expired
from amqpg.client.wire.connection import WireConnection
from amqpg.codec import methods
from amqpg.errors import AccessRefused, ConnectionLost, Timeout
from amqpg.net.hub import seconds_until


class Getter:
    """One Channel's gets, on a wire that holds their deliveries until they are settled."""

    def __init__(self, context: ChannelContext) -> None:
        self._context = context
        self._turn = Semaphore()
        self._receiver: Receiver | None = None

    def get(self, queue: Queue | str, timeout: float | None) -> Delivery | None:
        """From any thread."""
        name = name_of(queue)
        methods.BasicGet(queue=name).encode()
        telemetry = instruments()
        if telemetry is None:
            return self._ask(queue, timeout)
        with telemetry.receive(self._context.services.peer, name) as span:
            delivery = self._ask(queue, timeout)
            span.received(delivery)
            return delivery

    def _ask(self, queue: Queue | str, timeout: float | None) -> Delivery | None:
        work = partial(self._context.services.repeat, partial(self._get_in_turn, queue))
        return self._context.run(f"a get from {name_of(queue)!r}", timeout, work, _put_back)

    def _get_in_turn(
        self, queue: Queue | str, connection: WireConnection, deadline: float
    ) -> Delivery | None:
        if not self._turn.acquire(timeout=seconds_until(deadline)):
            raise Expired
        try:
            return self._get(connection, queue, deadline)
        finally:
            if self._receiver is not None and self._receiver.wire.error is not None:
                self._receiver = None  # its error's traceback would keep the Channel open
            self._turn.release()

    def _get(
        self, connection: WireConnection, queue: Queue | str, deadline: float
    ) -> Delivery | None:
        context, receiver, name = self._context, self._receiver, name_of(queue)
        if receiver is None or receiver.wire.error is not None:
            receiver = self._receiver = Receiver(context, connection.open_wire())
            receiver.listen()
            if context.closing.phase >= Phase.CLOSED:  # while the wire opened
                receiver.wire.close()
        elif receiver.is_holding:  # a 404 here would redeliver what other callers hold
            look = methods.QueueDeclare(queue=name, passive=True)
            with suppress(AccessRefused):  # a user may be allowed to read what it may not look at
                context.requests.request(connection, look, deadline)
        if not seconds_until(deadline):
            raise Expired
        reply = receiver.wire.request(methods.BasicGet(queue=name))
        context.services.topology.use_queue(name)
        if isinstance(reply, methods.BasicGetEmpty):
            return None
        if receiver.wire.error is not None:
            raise receiver.wire.error
        method, header, body = reply
        delivery = Delivery(receiver, name, method, 4, header, body)
        delivery._channel = context.handle()
        receiver.expect_settlement(delivery.tag)
        return delivery


def _put_back(delivery: Delivery | None) -> None:
    if delivery is not None:
        delivery.nack()


class _StreamBuffer:
    """Holds a stream's deliveries, at most `prefetch` of them, until the loop takes them."""

    def __init__(self) -> None:
        self.deliveries: deque[Delivery] = deque()
        self.changed = Condition()

    def submit(self, delivery: Delivery) -> None:
        self.deliveries.append(delivery)
        self.changed.notify()

    def take(self) -> Delivery | None:
        try:
            return self.deliveries.popleft()
        except IndexError:
            return None

    def clear(self) -> list[Delivery]:
        return list(iter(self.take, None))

    def is_inside(self) -> bool:
        return False

    def finish(self) -> None:
        """The loop is the caller's own code, so there is no one to wait for."""

    def abandon(self) -> None:
        self.deliveries.clear()


class Stream:
    """The loop of `Channel.deliveries`. It subscribes at its first step."""

    def __init__(
        self, context: ChannelContext, queue: Queue | str, idle_timeout: float, **options: Any
    ) -> None:
        self._services = context.services
        self._idle_timeout = idle_timeout
        self._buffer = _StreamBuffer()
        self._subscription = Subscription(
            context, queue, self._buffer, no_ack=False, in_order=True, least_prefetch=1, **options
        )
        self._buffer.changed = self._subscription.changed

    def iterate(self, timeout: float | None) -> Generator[Delivery, None, None]:
        services, subscription = self._services, self._subscription
        subscription.start(timeout)
        seconds = services.settings.seconds(timeout)
        was_left_early = True
        try:
            while True:
                telemetry = instruments()
                if telemetry is None:
                    delivery = self._next(seconds)
                else:
                    with telemetry.receive(services.peer, subscription.queue.name) as span:
                        delivery = self._next(seconds)
                        span.received(delivery)
                if delivery is None:
                    was_left_early = False
                    if not subscription.is_stopping:  # it is idle, so there is nothing to overtake
                        subscription.in_order = False
                    return
                yield delivery
        finally:
            # This may run in the garbage collector, so it must not wait.
            subscription.ask_to_stop(requeue_all=was_left_early)

    def _next(self, timeout: float) -> Delivery | None:
        services, subscription, buffer = self._services, self._subscription, self._buffer
        wait, idle = subscription.changed.wait, self._idle_timeout
        while not subscription.is_stopping:
            delivery = buffer.take()
            if delivery is not None:
                if delivery.is_pending:
                    return delivery
            elif subscription.is_active:
                if not wait(
                    lambda: buffer.deliveries or not subscription.is_active, monotonic() + idle
                ):
                    return None
            # An outage is not an idle queue, and must not be mistaken for one.
            elif not wait(
                lambda: subscription.is_active or subscription.is_stopping,
                FOREVER if idle == FOREVER else monotonic() + timeout,
            ):
                reason = subscription.last_error if services.is_ready else services.trouble()
                raise Timeout(
                    f"not consuming from {subscription.queue.name!r} for {timeout:g} s: {reason}"
                )
        if subscription.failure is not None:
            raise ConnectionLost(*subscription.failure.args) from subscription.failure.__cause__
        return None
