"""A consumer as the broker sees it, kept alive across drops, cancels and missing queues.

Each subscription has a wire of its own, so its prefetch and its troubles are its own too.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from amqpg.client.consuming.delivery import Delivery, Intake
from amqpg.client.recovery.replay import Replay
from amqpg.client.recovery.topology import Node, Queue, name_of
from amqpg.client.waiting import Changes
from amqpg.client.wire.channel import Wire
from amqpg.client.wire.connection import Session
from amqpg.codec import methods
from amqpg.errors import ChannelError, Closed, ConnectionLost, Error, NotFound
from amqpg.net.hub import Signal

if TYPE_CHECKING:
    from amqpg.client.channel_state import Wiring
    from amqpg.client.consuming.consumer import Consumer

_TAG = "amqpg"
#: What a waiting no-ack delivery weighs beyond its bytes.
_WEIGHT = 512


class Buffer(Protocol):
    """Where deliveries wait until user code starts on them. Any thread may take from it."""

    def submit(self, item: Delivery, /) -> None: ...
    def clear(self) -> list[Delivery]: ...
    def is_inside(self) -> bool: ...
    def finish(self) -> None: ...
    def disown(self) -> None: ...


class Subscription:
    def __init__(
        self,
        wiring: Wiring,
        queue: Queue | str,
        buffer: Buffer,
        *,
        prefetch: int,
        no_ack: bool,
        exclusive: bool,
        arguments: dict[str, Any],
        consumer: Consumer | None = None,
    ) -> None:
        #: Until `start`, only a stand-in that holds the name.
        self.node = Node(name_of(queue), True)
        self.buffer = buffer
        self.no_ack = no_ack
        #: Any thread may set this; `stop` does the rest.
        self.is_stopping = False
        self.is_active = False
        self.last_error: Error | None = None
        #: Why it ended, if the program did not ask for that.
        self.failure: Error | None = None
        self.finished = Signal()
        self.changes = Changes()
        self._wiring = wiring
        self._channel = wiring.channel()  # keeps it open
        self._sockets = wiring.sockets
        self._queue = queue
        self._prefetch = prefetch
        self._exclusive = exclusive
        self._arguments = arguments
        self._consumer = consumer
        self._feed: Feed | None = None
        self._busy_on: Session | None = None
        self._is_recorded = False
        self._was_subscribed = False
        self._is_stopped = False

    # Subscribing

    def start(self, timeout: float | None) -> None:
        """From any thread. If this raises, for whatever reason, nothing is left subscribed."""
        try:
            self._wiring.run(f"consuming from {self.node.name!r}", timeout, self._start)
        except BaseException:
            self.ask_to_stop()
            raise

    def _start(self, deadline: float) -> None:
        self._wiring.enrol(self)
        if not self.is_stopping:
            self._sockets.persist(self._subscribe_first, deadline)

    def _subscribe_first(self, session: Session) -> None:
        if not self._is_recorded and not self.is_stopping:
            self.node = self._sockets.topology.add_consumer(name_of(self._queue))
            self._is_recorded = True
        self._subscribe(session)
        if not self.is_stopping:
            self._sockets.subscriptions[self] = None
            self._sockets.observers.add(self._review)

    def _subscribe(self, session: Session) -> None:
        wire = session.open_wire()
        if self.is_stopping:
            wire.close()
            return
        feed = self._feed = Feed(self, self._wiring, wire)
        feed.listen()
        if not self.no_ack:
            wire.send(methods.BasicQos(prefetch_count=self._prefetch))
        consume = methods.BasicConsume(
            queue=self.node.name,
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
        if self._feed is not feed:  # lost between the reply and our turn to run
            if not self.is_stopping:
                raise wire.error or _cancelled(self.node)
            return
        self.is_active = not self.is_stopping
        self.changes.notify()

    def resume(self, session: Session) -> ChannelError | None:
        """Subscribe again if need be. A refusal is reported, returned and tried again later."""
        if self.is_active or self.is_stopping or self._busy_on is session:
            return None
        self._busy_on = session
        try:
            self._subscribe(session)
        except ChannelError as error:
            self._report(error)
            self._sockets.io.spawn(self._keep_trying, session)
            return error
        finally:
            if self._busy_on is session and (self.is_active or session.error or self.is_stopping):
                self._busy_on = None
        return None

    def _keep_trying(self, session: Session, took_queue: bool = False) -> None:
        """`took_queue` says that the queue is auto-delete, and may have gone with our wire."""
        failures = 0
        try:
            while not self.is_active:
                deadline = monotonic() + self._sockets.settings.backoff.pause(failures)
                if self.changes.wait(lambda: self.is_stopping or session.error, deadline):
                    return
                try:
                    self._subscribe(session)
                except ChannelError as error:
                    self._report(error)
                    failures += 1
                    if took_queue and isinstance(error, NotFound):
                        took_queue = False
                        Replay(self._sockets, session).bring_back(self.node)
        except Error:  # the session ended; recovery resumes us on the next one
            pass
        finally:
            if self._busy_on is session:
                self._busy_on = None

    def _report(self, error: Error) -> None:
        sockets = self._sockets
        self.last_error = sockets.last_error = error
        message = "not consuming from %r, will try again: %s"
        sockets.events.log(logging.WARNING, message, self.node.name, error)
        sockets.events.call(sockets.settings.on_consumer_error, self._consumer, error)

    # Losing the feed

    def lose(self, feed: Feed, error: Error) -> None:
        if self._feed is not feed:
            return
        was_active, self.is_active, self._feed = self.is_active, False, None
        if feed.wire.error is not None:
            self._give_back()
        if was_active and not self.is_stopping:
            self.last_error = error
            if isinstance(error, ChannelError):
                self._report(error)
                self._busy_on = feed.wire.session
                took_queue = self.node.is_auto_delete and feed.wire.error is not None
                self._sockets.io.spawn(self._keep_trying, feed.wire.session, took_queue)

    def _review(self) -> None:
        failure = self._sockets.failure
        if isinstance(failure, ConnectionLost) and not self.is_stopping:
            self.failure = self.last_error = failure
            self.stop()
        self.changes.notify()

    def _give_back(self) -> None:
        """No-ack deliveries stay: the broker has forgotten them, so we must not."""
        if not self.no_ack:
            for delivery in self.buffer.clear():
                delivery.nack()

    # Stopping

    def ask_to_stop(self, requeue_all: bool = False) -> None:
        """From any thread, without waiting."""
        self.is_stopping = True
        if requeue_all or not self.finished.is_set():
            self._sockets.io.call_soon(self.stop, requeue_all)

    def stop(self, requeue_all: bool = False) -> None:
        """Take no more. What user code holds can still be settled, unless `requeue_all`."""
        feed = self._feed
        if requeue_all and feed is not None:
            feed.wire.close()
        if self._is_stopped:
            return
        self._is_stopped = self.is_stopping = True
        self.is_active = False
        sockets = self._sockets
        sockets.subscriptions.pop(self, None)
        sockets.observers.discard(self._review)
        if self._is_recorded:
            sockets.topology.remove_consumer(self.node, subscribed=self._was_subscribed)
        cancelled = feed.wire.send(methods.BasicCancel(_TAG)) if feed is not None else None
        self._give_back()
        self.changes.notify()
        let_go = self._wiring.hold_requests()
        sockets.io.spawn(self._finish, feed, cancelled, let_go)

    def _finish(self, feed: Feed | None, cancelled: Any, let_go: Callable[[], None]) -> None:
        timeout = self._sockets.settings.timeout
        if self.no_ack:  # the answer may be stuck behind deliveries whose handlers make requests
            let_go()
        if feed is not None:
            # No-ack deliveries keep coming until the cancel is answered, and each must be handled.
            cancelled.wait(None if self.no_ack else timeout)
            feed.retire()
            feed.await_release(timeout)
        let_go()
        self.buffer.finish()
        if feed is not None:
            feed.await_release(timeout)
        self._wiring.subscriptions.discard(self)
        self.finished.set()

    def disown(self) -> None:
        self._is_stopped = self.is_stopping = True
        self.is_active = False
        self.buffer.disown()
        self.finished.set()
        self.changes.notify()


class Feed(Intake):
    """One wire's worth of a subscription."""

    __slots__ = ("_subscription", "_queue", "_no_ack", "_submit")

    def __init__(self, subscription: Subscription, wiring: Wiring, wire: Wire) -> None:
        Intake.__init__(self, wiring, wire)
        self._subscription = subscription
        self._queue = subscription.node.name
        self._no_ack = subscription.no_ack
        self._submit = subscription.buffer.submit

    def on_deliver(self, method: bytes, header: bytes, body: bytes) -> None:
        delivery = Delivery(self, self._queue, method, 5 + method[4], header, body)
        if self._no_ack:
            self.wire.session.hold(len(header) + len(body) + _WEIGHT)
        else:
            self.owe(delivery)
            if self._subscription.is_stopping:
                delivery.nack()
                return
        self._submit(delivery)

    def note_started(self, delivery: Delivery) -> None:
        """A no-ack delivery has left the buffer. From any thread."""
        size = len(delivery._header) + len(delivery.body) + _WEIGHT
        if self._io.is_current():
            self.wire.session.hold(-size)
        else:
            self._io.call_soon(self.wire.session.hold, -size)

    def await_release(self, timeout: float) -> None:
        """If the wire is closing, wait until the broker has taken back what it held."""
        if self.wire.error is not None:
            self.wire.released.wait(timeout)

    def on_cancel(self) -> None:
        self._subscription.lose(self, _cancelled(self._subscription.node))
        self.retire()

    def on_close(self, error: Error) -> None:
        Intake.on_close(self, error)
        self._subscription.lose(self, error)


def _cancelled(node: Node) -> NotFound:
    reason = "it was deleted, or its node is down"
    return NotFound(404, f"the broker cancelled the consumer of queue {node.name!r}: {reason}")
