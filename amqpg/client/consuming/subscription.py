"""A consumer as the broker sees it, kept alive across drops, cancels and missing queues.

Each subscription has a wire of its own, so its prefetch and its troubles are its own too.
"""

from __future__ import annotations

import logging
from time import monotonic
from typing import Any, Protocol

from amqpg.client.channel_context import ChannelContext
from amqpg.client.closing import Closing, Phase
from amqpg.client.consuming.delivery import Delivery, Receiver
from amqpg.client.recovery.replay import Replay
from amqpg.client.recovery.topology import Entity, Queue, name_of
from amqpg.client.waiting import Condition
from amqpg.client.wire.channel import WireChannel
from amqpg.client.wire.connection import WireConnection
from amqpg.codec import methods
from amqpg.errors import ChannelError, Closed, ConnectionLost, Error, NotFound
from amqpg.net.hub import Signal

_TAG = "amqpg"
#: The memory that a waiting no-ack delivery takes beyond its bytes.
_WEIGHT = 512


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
    ) -> None:
        #: The topology's record of the queue. Until `start`, it holds only the name.
        self.queue = Entity(name_of(queue), True)
        self.buffer = buffer
        self.no_ack = no_ack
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
            consumer_tag=_TAG,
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
                raise wire.error or _cancelled(self.queue)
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

    def lose(self, receiver: SubscribedReceiver, error: Error) -> None:
        if self._receiver is not receiver:
            return
        was_active, self.is_active, self._receiver = self.is_active, False, None
        if receiver.wire.error is not None:
            self._requeue_unstarted()
        if was_active and not self.is_stopping:
            self.last_error = error
            if isinstance(error, ChannelError):
                self._report(error)
                self._resuming_on = receiver.wire.connection
                # The broker deletes an auto-delete queue when its last consumer's wire closes.
                redeclare = self.queue.is_auto_delete and receiver.wire.error is not None
                self._services.io.spawn(self._keep_trying, receiver.wire.connection, redeclare)

    def _review(self) -> None:
        failure = self._services.failure
        if isinstance(failure, ConnectionLost) and not self.is_stopping:
            self.failure = self.last_error = failure
            self.stop()
        self.changed.notify()

    def _requeue_unstarted(self) -> None:
        """No-ack deliveries stay: the broker has forgotten them, so we must not."""
        if not self.no_ack:
            for delivery in self.buffer.clear():
                delivery.nack()

    # Stopping

    def ask_to_stop(self, requeue_all: bool = False) -> None:
        """From any thread, without waiting."""
        self.closing.advance(Phase.STOPPING)
        if requeue_all or not self.closing.done.is_set():
            self._services.io.call_soon(self.stop, requeue_all)

    def stop(self, requeue_all: bool = False) -> None:
        """Take no more. What user code holds can still be settled, unless `requeue_all`."""
        receiver = self._receiver
        if requeue_all and receiver is not None:
            receiver.wire.close()
        if self.closing.phase >= Phase.DRAINING:
            return
        self.closing.advance(Phase.DRAINING)
        self.is_active = False
        services = self._services
        services.subscriptions.pop(self, None)
        services.observers.discard(self._review)
        if self._is_recorded:
            services.topology.remove_consumer(self.queue, subscribed=self._was_subscribed)
        cancelled = receiver.wire.send(methods.BasicCancel(_TAG)) if receiver is not None else None
        self._requeue_unstarted()
        self.changed.notify()
        pending = Signal()
        self._context.pending_cancels.add(pending)
        services.io.spawn(self._finish, receiver, cancelled, pending)

    def _finish(self, receiver: SubscribedReceiver | None, cancelled: Any, pending: Signal) -> None:
        timeout = self._services.settings.timeout
        if self.no_ack:  # the answer may be stuck behind deliveries whose handlers make requests
            pending.set()
        if receiver is not None:
            # No-ack deliveries keep coming until the cancel is answered, and each must be handled.
            cancelled.wait(None if self.no_ack else timeout)
            receiver.close_when_settled()
            receiver.await_release(timeout)
        pending.set()
        self._context.pending_cancels.discard(pending)
        self.buffer.finish()
        if receiver is not None:
            receiver.await_release(timeout)
        self._context.subscriptions.discard(self)
        self.closing.done.set()

    def abandon(self) -> None:
        self.closing.advance(Phase.DISCARDED)
        self.is_active = False
        self.buffer.abandon()
        self.closing.done.set()
        self.changed.notify()


class SubscribedReceiver(Receiver):
    """A subscription's present wire. After a drop or a cancel by the broker, it gets another."""

    __slots__ = ("_subscription", "_queue", "_no_ack", "_submit")

    def __init__(
        self, subscription: Subscription, context: ChannelContext, wire: WireChannel
    ) -> None:
        Receiver.__init__(self, context, wire)
        self._subscription = subscription
        self._queue = subscription.queue.name
        self._no_ack = subscription.no_ack
        self._submit = subscription.buffer.submit

    def on_deliver(self, method: bytes, header: bytes, body: bytes) -> None:
        delivery = Delivery(self, self._queue, method, 5 + method[4], header, body)
        if self._no_ack:
            self.wire.connection.count_backlog(len(header) + len(body) + _WEIGHT)
        else:
            self.expect_settlement(delivery)
            if self._subscription.closing.phase:  # not OPEN
                delivery.nack()
                return
        self._submit(delivery)

    def note_started(self, delivery: Delivery) -> None:
        """A no-ack delivery has left the buffer. From any thread."""
        size = len(delivery._header) + len(delivery.body) + _WEIGHT
        if self._io.is_current():
            self.wire.connection.count_backlog(-size)
        else:
            self._io.call_soon(self.wire.connection.count_backlog, -size)

    def await_release(self, timeout: float) -> None:
        """If the wire is closing, wait until the broker has taken back what it held."""
        if self.wire.error is not None:
            self.wire.released.wait(timeout)

    def on_cancel(self) -> None:
        self._subscription.lose(self, _cancelled(self._subscription.queue))
        self.close_when_settled()

    def on_close(self, error: Error) -> None:
        Receiver.on_close(self, error)
        self._subscription.lose(self, error)


def _cancelled(queue: Entity) -> NotFound:
    reason = "it was deleted, or its node is down"
    return NotFound(404, f"the broker cancelled the consumer of queue {queue.name!r}: {reason}")
