"""Deliveries that the caller asks for: one by `get`, or a stream by `deliveries`."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from gevent.lock import Semaphore

from amqpg.client.consuming.delivery import Delivery, Intake
from amqpg.client.consuming.subscription import Subscription
from amqpg.client.recovery.reconnect import Sockets
from amqpg.client.recovery.topology import Queue, name_of
from amqpg.client.telemetry import instruments
from amqpg.client.waiting import FOREVER, Changes, Expired
from amqpg.client.wire.connection import Session
from amqpg.codec import methods
from amqpg.errors import AccessRefused, ConnectionLost, Timeout
from amqpg.net.hub import seconds_until

if TYPE_CHECKING:
    from amqpg.client.channel_state import Wiring


class Getter:
    """One Channel's gets, on a wire that holds their deliveries until they are settled."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._turn = Semaphore()
        self._intake: Intake | None = None

    def get(self, queue: Queue | str, timeout: float | None) -> Delivery | None:
        """From any thread."""
        name = name_of(queue)
        methods.BasicGet(queue=name).encode()
        telemetry = instruments()
        if telemetry is None:
            return self._ask(queue, timeout)
        with telemetry.receive(self._wiring.sockets.peer, name) as span:
            delivery = self._ask(queue, timeout)
            span.received(delivery)
            return delivery

    def _ask(self, queue: Queue | str, timeout: float | None) -> Delivery | None:
        def work(deadline: float) -> Delivery | None:
            if not self._turn.acquire(timeout=seconds_until(deadline)):
                raise Expired
            try:
                persist = self._wiring.sockets.persist
                return persist(lambda session: self._get(session, queue, deadline), deadline)
            finally:
                if self._intake is not None and self._intake.wire.error is not None:
                    self._intake = None  # its error's traceback would keep the Channel open
                self._turn.release()

        return self._wiring.run(f"a get from {name_of(queue)!r}", timeout, work, _put_back)

    def _get(self, session: Session, queue: Queue | str, deadline: float) -> Delivery | None:
        wiring, intake, name = self._wiring, self._intake, name_of(queue)
        if intake is None or intake.wire.error is not None:
            intake = self._intake = Intake(wiring, session.open_wire())
            intake.listen()
            wiring.check_open(intake.wire)
        elif intake.is_holding:  # a 404 here would redeliver what other callers hold
            look = methods.QueueDeclare(queue=name, passive=True)
            with suppress(AccessRefused):  # a user may be allowed to read what it may not look at
                wiring.line.request(session, look, deadline)
        if not seconds_until(deadline):
            raise Expired
        reply = intake.wire.request(methods.BasicGet(queue=name))
        wiring.sockets.topology.use_queue(name)
        if isinstance(reply, methods.BasicGetEmpty):
            return None
        if intake.wire.error is not None:
            raise intake.wire.error
        method, header, body = reply
        delivery = Delivery(intake, name, method, 4, header, body)
        delivery._channel = wiring.channel()
        intake.owe(delivery)
        return delivery


def _put_back(delivery: Delivery | None) -> None:
    if delivery is not None:
        delivery.nack()


class _Tray:
    """Holds a stream's deliveries, at most `prefetch` of them, until the loop takes them."""

    def __init__(self) -> None:
        self.deliveries: deque[Delivery] = deque()
        self.changes = Changes()

    def submit(self, delivery: Delivery) -> None:
        self.deliveries.append(delivery)
        self.changes.notify()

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

    def disown(self) -> None:
        self.deliveries.clear()


def stream(
    wiring: Wiring,
    queue: Queue | str,
    idle_timeout: float,
    timeout: float | None,
    options: dict[str, Any],
) -> Generator[Delivery, None, None]:
    """Subscribes at the first step."""
    tray = _Tray()
    subscription = Subscription(wiring, queue, tray, no_ack=False, **options)
    tray.changes = subscription.changes
    return _iterate(wiring.sockets, subscription, tray, idle_timeout, timeout)


def _iterate(
    sockets: Sockets,
    subscription: Subscription,
    tray: _Tray,
    idle_timeout: float,
    timeout: float | None,
) -> Generator[Delivery, None, None]:
    subscription.start(timeout)
    seconds = sockets.settings.seconds(timeout)
    was_left_early = True
    try:
        while True:
            telemetry = instruments()
            if telemetry is None:
                delivery = _next(sockets, subscription, tray, idle_timeout, seconds)
            else:
                with telemetry.receive(sockets.peer, subscription.node.name) as span:
                    delivery = _next(sockets, subscription, tray, idle_timeout, seconds)
                    span.received(delivery)
            if delivery is None:
                was_left_early = False
                return
            yield delivery
    finally:
        # This may run in the garbage collector, so it must not wait.
        subscription.ask_to_stop(requeue_all=was_left_early)


def _next(
    sockets: Sockets, subscription: Subscription, tray: _Tray, idle_timeout: float, timeout: float
) -> Delivery | None:
    wait = subscription.changes.wait
    while not subscription.is_stopping:
        delivery = tray.take()
        if delivery is not None:
            if delivery.is_pending:
                return delivery
        elif subscription.is_active:
            if not wait(
                lambda: tray.deliveries or not subscription.is_active, monotonic() + idle_timeout
            ):
                return None
        # An outage is not an idle queue, and must not be mistaken for one.
        elif not wait(
            lambda: subscription.is_active or subscription.is_stopping,
            FOREVER if idle_timeout == FOREVER else monotonic() + timeout,
        ):
            reason = subscription.last_error if sockets.is_ready else sockets.trouble()
            raise Timeout(
                f"not consuming from {subscription.node.name!r} for {timeout:g} s: {reason}"
            )
    if subscription.failure is not None:
        raise ConnectionLost(*subscription.failure.args) from subscription.failure.__cause__
    return None
