"""A consumer as the broker sees it, kept alive across drops, cancels and missing queues.

Each subscription has a wire of its own, so its prefetch and its troubles are its own too.
"""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol

from amqpg.client.channel_context import ChannelContext
from amqpg.client.closing import Closing, Phase
from amqpg.client.consuming.delivery import Delivery
from amqpg.client.consuming.subscribed_receiver import CONSUMER_TAG, SubscribedReceiver, cancelled
from amqpg.client.recovery.replay import Replay
from amqpg.client.recovery.topology import Entity, Queue, name_of
from amqpg.client.waiting import FOREVER, Condition
from amqpg.client.wire.connection import WireConnection
from amqpg.codec import methods
from amqpg.errors import (
    AccessRefused,
    ChannelError,
    Closed,
    ConnectionLost,
    Error,
    NotFound,
    PreconditionFailed,
)
from amqpg.net.hub import Signal

_PROBE_TAG = f"{CONSUMER_TAG}-probe"


class DeliveryBuffer(Protocol):
    """Where deliveries wait until user code starts on them. Any thread may take from it."""

    def submit(self, item: Delivery, /) -> None: ...
    def clear(self) -> list[Delivery]: ...
    def is_inside(self) -> bool: ...
    def finish(self) -> None: ...
    def abandon(self) -> None: ...


class Subscription:
    def __init__(
        self,
        context: ChannelContext,
        queue: Queue | str,
        buffer: DeliveryBuffer,
        *,
        prefetch: int,
        no_ack: bool,
        exclusive: bool,
        arguments: dict[str, Any],
        consumer: object = None,
        in_order: bool = False,
        least_prefetch: int | None = None,
    ) -> None:
        """With `in_order`, a stop lets no other consumer overtake what this one has started.

        While deliveries time out in the buffer, the prefetch is halved, down to `least_prefetch`.
        """
        #: The topology's record of the queue. Until `start`, it holds only the name.
        self.queue = Entity(name_of(queue), True)
        self.buffer = buffer
        self.no_ack = no_ack
        self.in_order = in_order
        #: Any thread may advance it to STOPPING; `stop` does the rest.
        self.closing = Closing()
        self.is_active = False
        self.last_error: Error | None = None
        #: Why it ended, if the program did not ask for that.
        self.failure: Error | None = None
        self.changed = Condition()
        self._context = context
        self._channel = context.handle()  # keeps it open
        self._services = context.services
        self._given = queue
        self._prefetch = prefetch
        self._least_prefetch = least_prefetch or prefetch
        self._exclusive = exclusive
        self._arguments = arguments
        self._consumer = consumer
        self._receiver: SubscribedReceiver | None = None
        self._resuming_on: WireConnection | None = None
        self._is_recorded = False
        self._was_subscribed = False

    @property
    def is_stopping(self) -> bool:
        return self.closing.phase >= Phase.STOPPING

    def is_in_handler(self) -> bool:
        return self.buffer.is_inside()

    # Subscribing

    def start(self, timeout: float | None) -> None:
        """From any thread. If this raises, for whatever reason, nothing is left subscribed."""
        try:
            self._context.run(f"consuming from {self.queue.name!r}", timeout, self._start)
        except BaseException:
            self.ask_to_stop()
            raise

    def _start(self, deadline: float) -> None:
        context, services = self._context, self._services
        if max(context.closing.phase, services.closing.phase) >= Phase.DRAINING:
            raise Closed("the channel was closed")
        if not self.is_stopping:
            context.subscriptions.add(self)
        if services.closing.phase >= Phase.STOPPING:  # after the add, or a signal could miss us
            self.stop()
        if not self.is_stopping:
            services.repeat(self._subscribe_first, deadline)

    def _subscribe_first(self, connection: WireConnection, deadline: float) -> None:
        if not self._is_recorded and not self.is_stopping:
            self.queue = self._services.topology.add_consumer(name_of(self._given))
            self._is_recorded = True
        self._subscribe(connection)
        if not self.is_stopping:
            self._services.subscriptions[self] = None
            self._services.observers.add(self._review)

    def _subscribe(self, connection: WireConnection) -> None:
        wire = connection.open_wire()
        if self.is_stopping:
            wire.close()
            return
        receiver = self._receiver = SubscribedReceiver(self, self._context, wire)
        receiver.listen()
        if not self.no_ack:
            wire.send(methods.BasicQos(prefetch_count=self._prefetch))
        consume = methods.BasicConsume(
            queue=self.queue.name,
            consumer_tag=CONSUMER_TAG,
            no_ack=self.no_ack,
            exclusive=self._exclusive,
            arguments=self._arguments,
        )
        try:
            wire.request(consume)
        except Closed:
            if self.is_stopping:
                return
            raise
        self._was_subscribed = True
        if self._receiver is not receiver:  # it was lost after the reply, before this greenlet ran
            if not self.is_stopping:
                raise wire.error or cancelled(self.queue.name)
            return
        self.is_active = not self.is_stopping
        self.changed.notify()

    def resume(self, connection: WireConnection) -> ChannelError | None:
        """Subscribe again if need be. A refusal is reported, returned and tried again later."""
        if self.is_active or self.is_stopping or self._resuming_on is connection:
            return None
        self._resuming_on = connection
        try:
            self._subscribe(connection)
        except ChannelError as error:
            self._report(error)
            self._services.io.spawn(self._keep_trying, connection)
            return error
        finally:
            if self._resuming_on is connection and (
                self.is_active or connection.error or self.is_stopping
            ):
                self._resuming_on = None
        return None

    def _keep_trying(self, connection: WireConnection, redeclare: bool = False) -> None:
        """Subscribe again and again. With `redeclare`, declare the queue anew if it is missing."""
        failures = 0
        try:
            while not self.is_active:
                deadline = monotonic() + self._services.settings.backoff.pause(failures)
                if self.changed.wait(lambda: self.is_stopping or connection.error, deadline):
                    return
                try:
                    self._subscribe(connection)
                except ChannelError as error:
                    self._report(error)
                    failures += 1
                    if redeclare and isinstance(error, NotFound):
                        redeclare = False
                        Replay(self._services, connection).bring_back(self.queue)
        except Error:  # the socket ended; recovery resumes us on the next one
            pass
        finally:
            if self._resuming_on is connection:
                self._resuming_on = None

    def _report(self, error: Error) -> None:
        services = self._services
        self.last_error = services.last_error = error
        message = "not consuming from %r, will try again: %s"
        services.events.log(logging.WARNING, message, self.queue.name, error)
        services.events.call(services.settings.on_consumer_error, self._consumer, error)

    # Losing the wire

    def lose(self, receiver: SubscribedReceiver, error: Error | None) -> None:
        """Its wire closed with `error`; or with None, the broker cancelled the consumer."""
        if self._receiver is not receiver:
            return
        was_active, self.is_active, self._receiver = self.is_active, False, None
        if was_active and error is not None:
            self._drop_stale(error)
        if self.is_stopping:
            receiver.close()
        elif was_active:
            self.last_error = error = error or cancelled(self.queue.name)
            if isinstance(error, ChannelError):
                self._resuming_on = receiver.wire.connection
                self._services.io.spawn(self._recover, receiver, error)

    def _recover(self, receiver: SubscribedReceiver, error: ChannelError) -> None:
        wire = receiver.wire
        # The broker deletes an auto-delete queue when its last consumer's wire closes.
        redeclare = self.queue.is_auto_delete and wire.error is error
        # A cancel gives no reason. If the queue is still there, a delivery has timed out. If it is
        # gone, ours are the last copies of its messages, so the handlers go on with them.
        could_time_out = wire.error is None and receiver.is_holding
        if could_time_out and self._count_consumers(wire.connection) is not None:
            error = _timed_out(self.queue)
            receiver.close()
            self._drop_stale(error)
            receiver.await_release(self._services.settings.timeout)
        self._report(error)
        self._keep_trying(wire.connection, redeclare)

    def _drop_stale(self, error: Error) -> None:
        if self._requeue_unstarted() and isinstance(error, PreconditionFailed):
            self._prefetch = max(self._least_prefetch, self._prefetch // 2)

    def _count_consumers(self, connection: WireConnection) -> float | None:
        """The queue's consumers: None if it is gone, and infinity if the broker does not say."""
        check = methods.QueueDeclare(queue=self.queue.name, passive=True)
        try:
            with self._services.watchdog(connection):
                return int(
                    self._context.requests.request(connection, check, FOREVER).consumer_count
                )
        except AccessRefused:
            return math.inf
        except Error:
            return None

    def _review(self) -> None:
        failure = self._services.failure
        if isinstance(failure, ConnectionLost) and not self.is_stopping:
            self.failure = self.last_error = failure
            self.stop()
        self.changed.notify()

    def _requeue_unstarted(self) -> bool:
        """Whether there were any. No-ack deliveries stay: the broker has forgotten them."""
        deliveries = [] if self.no_ack else self.buffer.clear()
        for delivery in deliveries:
            delivery.nack()
        return bool(deliveries)

    # Stopping

    def ask_to_stop(self, requeue_all: bool = False) -> None:
        """From any thread, without waiting."""
        self.closing.advance(Phase.STOPPING)
        if requeue_all or not self.closing.done.is_set():
            self._services.io.call_soon(self.stop, requeue_all)

    def stop(self, requeue_all: bool = False) -> None:
        """Take no more. What user code holds can still be settled, unless `requeue_all`."""
        receiver = self._receiver
        if self.closing.phase >= Phase.DRAINING:
            if requeue_all and receiver is not None:
                receiver.close()
            return
        self.closing.advance(Phase.DRAINING)
        # Only our own declaration can show that the queue has no single active consumer.
        is_single = bool(self.queue.argument("x-single-active-consumer"))
        may_be_single = (is_single or self.queue.declaration is None) and not self._exclusive
        keeps_order = self.is_active and self.in_order and may_be_single and not self.no_ack
        self.is_active = False
        services = self._services
        services.subscriptions.pop(self, None)
        services.observers.discard(self._review)
        if self._is_recorded:
            services.topology.remove_consumer(self.queue, subscribed=self._was_subscribed)
        if receiver is not None and keeps_order:
            receiver.hands_over = is_single
        elif receiver is not None:
            receiver.cancel()
        self._requeue_unstarted()
        self.changed.notify()
        pending = Signal()
        # Requests do not wait for a cancel that may itself wait for the handlers that make them.
        if requeue_all or not (keeps_order or self.no_ack):
            self._context.pending_cancels.add(pending)
        services.io.spawn(self._finish, receiver, keeps_order, requeue_all, pending)

    def _finish(
        self,
        receiver: SubscribedReceiver | None,
        keeps_order: bool,
        requeue_all: bool,
        pending: Signal,
    ) -> None:
        timeout = self._services.settings.timeout
        if receiver is not None:
            if keeps_order and not requeue_all:
                self.buffer.finish()  # still subscribed, so that no standby starts meanwhile
            if keeps_order and not receiver.hands_over:
                receiver.hands_over = self._may_have_standby(receiver)
            if not receiver.hands_over:
                # No-ack deliveries keep coming until the answer, and each must be handled.
                receiver.cancel().wait(None if self.no_ack else timeout)
            if requeue_all:
                receiver.close()
            else:
                receiver.close_when_settled()
                receiver.requeue_withheld()
            receiver.await_release(timeout)
        pending.set()
        self._context.pending_cancels.discard(pending)
        self.buffer.finish()
        if receiver is not None:
            receiver.await_release(timeout)
        self._context.subscriptions.discard(self)
        self.closing.done.set()

    def _may_have_standby(self, receiver: SubscribedReceiver) -> bool:
        wire = receiver.wire
        count = None if wire.error else self._count_consumers(wire.connection)
        # A quorum queue does not count standbys, so any others that it counts are competitors.
        if count != 1:
            return bool(count) and (count == math.inf or not receiver.counts_closes)
        # So add a consumer, and see whether that counts.
        # Each step waits for its answer: RabbitMQ fails on a cancel that overtakes its consume.
        with self._services.watchdog(wire.connection), suppress(Error):
            wire.send(methods.BasicQos(prefetch_count=1))
            wire.request(methods.BasicConsume(queue=self.queue.name, consumer_tag=_PROBE_TAG))
            count = self._count_consumers(wire.connection)
            wire.request(methods.BasicCancel(_PROBE_TAG))
        return count != 2

    def abandon(self) -> None:
        self.closing.advance(Phase.DISCARDED)
        self.is_active = False
        self.buffer.abandon()
        self.closing.done.set()
        self.changed.notify()


def _timed_out(queue: Entity) -> PreconditionFailed:
    return PreconditionFailed(
        406,
        f"the broker cancelled the consumer of queue {queue.name!r} and took its deliveries back, "
        "as it does when one stays unsettled past the consumer timeout; settle sooner, lower the "
        "prefetch, or raise x-consumer-timeout",
    )
