"""One stream of publishes: a bounded queue, a wire channel, and the confirms.

A caller on any thread appends a whole encoded message to the queue, in one step, and may then wait.
All the rest happens on the I/O hub, which alone decides outcomes, deadlines included:

    queued ──written──> unconfirmed ──> confirmed, Nacked or Unroutable
      └─> NotSent          └─> Unconfirmed, or with `republish` back to the head of the queue
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import monotonic
from typing import Any

from amqpg.client.message import Returned
from amqpg.client.publishing.buffer import SendQueue
from amqpg.client.publishing.confirmation import Outcomes, Publish
from amqpg.client.publishing.confirms import Confirms
from amqpg.client.publishing.encoding import encode_header
from amqpg.client.publishing.preparation import Preparation
from amqpg.client.recovery.reconnect import Sockets
from amqpg.client.telemetry import instruments
from amqpg.client.waiting import FOREVER, STALL_GRACE
from amqpg.client.wire.channel import Listener, Wire
from amqpg.codec import methods
from amqpg.codec.content import encode_route, frame_publish
from amqpg.codec.frames import OVERHEAD
from amqpg.errors import ChannelError, ConnectionLost, EncodeError, Error, Unconfirmed
from amqpg.net.hub import let_others_run, seconds_until

#: Beyond this much unsent on the socket, messages stay queued, where they are safely `NotSent`.
_HIGH_WATER = 2**18
_MOST_WAITING_CALLBACKS = 50_000


class Publisher(Listener):
    __slots__ = (
        "sockets",
        "outcomes",
        "queue",
        "wire",
        "_confirm",
        "_republish",
        "_on_return",
        "_preparation",
        "_confirms",
        "_is_pump_due",
        "_is_held",
        "_is_finishing",
        "_timer",
        "_timer_deadline",
    )

    def __init__(
        self,
        sockets: Sockets,
        outcomes: Outcomes,
        confirm: bool,
        republish: bool = False,
        on_return: Callable[[Returned], object] | None = None,
    ) -> None:
        self.sockets = sockets
        self.outcomes = outcomes
        self.queue = SendQueue(sockets.settings.max_buffer, self._pump_soon)
        self.wire: Wire | None = None
        self._confirm = confirm
        self._republish = republish
        self._on_return = on_return
        self._preparation = Preparation(self)
        self._confirms = Confirms()
        self._is_pump_due = False
        self._is_held = False
        self._is_finishing = False
        self._timer: Any = None
        self._timer_deadline = FOREVER

    # For callers, on any thread

    def publish(
        self,
        exchange: str,
        key: str,
        body: bytes,
        properties: Any,
        mandatory: bool,
        timeout: float | None,
        wait: bool,
        is_wanted: Callable[[], bool] | None = None,
    ) -> Publish:
        route = encode_route(exchange, key, mandatory)
        telemetry = instruments()
        if telemetry is None:
            message = self._submit(exchange, route, body, properties, timeout, wait, is_wanted)
            return self._await(message) if message.is_awaited else message
        ids = properties.get("message_id"), properties.get("correlation_id")
        with telemetry.publish(self.sockets.peer, exchange, key, len(body), *ids) as span:
            properties["headers"] = span.inject(properties.get("headers"))
            message = self._submit(exchange, route, body, properties, timeout, wait, is_wanted)
            span.sent(message.sequence)
            return self._await(message) if message.is_awaited else message

    def _submit(
        self,
        exchange: str,
        route: bytes,
        body: bytes,
        properties: Any,
        timeout: float | None,
        wait: bool,
        is_wanted: Callable[[], bool] | None,
    ) -> Publish:
        header = encode_header(len(body), properties)
        if wait and not self._confirm:
            wait = not self._goes_straight_out(exchange, len(header))
        deadline = monotonic() + self.sockets.settings.seconds(timeout)
        message = Publish(self.outcomes, wait, exchange, route, header, body, deadline, is_wanted)
        if self.queue.sequence & 63 == 63:
            self._keep_pace(message)
        if not self.queue.add(message):
            sockets = self.sockets
            raise message.failure(f"the buffer stayed full: {sockets.trouble()}", sockets.cause())
        return message

    def _pump_soon(self) -> None:
        if not self._is_pump_due:
            self._is_pump_due = True
            self.sockets.io.call_soon(self.pump)

    def _goes_straight_out(self, exchange: str, header_size: int) -> bool:
        """Whether a message that gets no confirm is as good as written, so none need wait."""
        wire = self.wire
        if wire is None or self._is_held:
            return False
        session = wire.session
        return (
            session.blocked is None
            and exchange in session.exchanges
            and header_size + OVERHEAD <= session.frame_max
        )

    def _keep_pace(self, message: Publish) -> None:
        """A loop of publishes must neither hog the hub nor outrun its callbacks without bound."""
        if not message.is_awaited:
            let_others_run()
        if len(self.outcomes.callbacks.backlog) > _MOST_WAITING_CALLBACKS:
            self.outcomes.callbacks.catch_up(message.deadline)

    def _await(self, message: Publish) -> Publish:
        io = self.sockets.io
        try:
            if io.is_current():
                message.park()
            elif not message.settles_within(seconds_until(message.deadline) + STALL_GRACE):
                raise Unconfirmed(f"{message.describe()} has no outcome: the I/O hub is stalled")
        except BaseException:
            if io.is_current():
                message.fail("its caller stopped waiting")
            else:
                io.call_soon(message.fail, "its caller stopped waiting")
            raise
        if message.error is not None:
            raise message.error
        return message

    # Writing

    def pump(self) -> None:
        """Write what is queued, as far as the wire, the broker and the socket allow."""
        self._is_pump_due = False
        try:
            self._is_held = not self._write_queued()
        except BaseException:  # a signal handler may raise between a write and the count of it
            if self.wire is not None:
                self.wire.session.drop("a write was interrupted")
            raise
        if self.queue.first_deadline < self._timer_deadline:
            self._set_timer(self.queue.first_deadline)

    def _write_queued(self) -> bool:
        """Return whether the queue was emptied. If not, something will pump again."""
        messages = self.queue.messages
        freed = 0
        while messages:
            message = messages[0]
            if not message.done:
                wire = self._clear_way(message)
                if wire is None:
                    break
                self._write(wire, message)
            messages.popleft()
            if message.done:
                freed += message.empty()
        is_empty = not messages
        self.queue.free(freed)
        return is_empty

    def _clear_way(self, message: Publish) -> Wire | None:
        session = None if self.wire is None else self.wire.session
        if session is None or message.exchange not in session.exchanges:
            self._preparation.start()
        elif session.transport.pending > _HIGH_WATER:
            session.when_drained(self.pump)
        elif session.blocked is None:
            return self.wire
        return None

    def _write(self, wire: Wire, message: Publish) -> None:
        session = wire.session
        frame_max = session.frame_max
        if len(message.header) + OVERHEAD > frame_max:
            size, most = len(message.header), frame_max - OVERHEAD
            message.end(
                EncodeError(f"headers and properties take {size} bytes; {most} fit a frame")
            )
        elif message.is_wanted is not None and not message.is_wanted():
            message.fail("it is no longer wanted")
        else:
            message.wire = wire
            session.transport.write_all(
                frame_publish(wire.number, message.route, message.header, message.body, frame_max)
            )
            if self._confirm:
                self._confirms.add(message)
            else:
                message.end(None)

    def set_up(self, wire: Wire) -> None:
        """Make a new wire ready for this publisher. May block."""
        if self._confirm:
            wire.request(methods.ConfirmSelect())

    # What the broker says

    def on_confirm(self, tag: int, multiple: bool, acked: bool) -> None:
        self.queue.free(self._confirms.settle(tag, multiple, acked))

    def on_return(self, method: bytes, header: bytes, body: bytes) -> None:
        returned = Returned(method, header, body)
        if self._confirm:
            self._confirms.add_return(returned.exchange, returned.routing_key, header, body)
        elif self._on_return is None:
            self.sockets.events.log(logging.WARNING, "no queue took a message: %r", returned)
        self.outcomes.callbacks.call(self._on_return, returned)

    def on_close(self, error: Error) -> None:
        written = list(self._confirms.messages.values())
        wire, self.wire, self._confirms = self.wire, None, Confirms()
        if isinstance(error, ChannelError) and wire is not None:
            wire.session.exchanges.intersection_update([""])  # one of them may be what has gone
            self.sockets.events.log(logging.WARNING, "a publish was refused: %s", error)
        # Sending again what made the broker close the wire would only close the next one.
        is_resent = self._republish and isinstance(error, ConnectionLost)
        for message in written:
            if message.done or not is_resent:
                message.fail(str(error), error)
        self.queue.put_back(written)
        self.review()

    def review(self) -> None:
        """Called whenever the sockets change."""
        sockets = self.sockets
        if self._is_finishing and sockets.is_down(sockets.publishing):
            self.fail_queued(f"the channel was closed: {sockets.trouble()}", sockets.cause())
        self.pump()

    # Deadlines

    def expire(self, message: Publish) -> None:
        message.fail(f"its time ran out: {self.sockets.trouble()}", self.sockets.cause())

    def _set_timer(self, deadline: float) -> None:
        if self._timer is not None:
            self._timer.stop()
            self._timer.close()
        self._timer, self._timer_deadline = None, deadline
        if deadline != FOREVER:
            self._timer = self.sockets.io.hub.loop.timer(seconds_until(deadline))
            self._timer.start(self._sweep, update=True)

    def _sweep(self) -> None:
        """One timer serves every deadline: it is set for the first, and then looks at all."""
        now, first = monotonic(), FOREVER
        self.queue.forget_deadlines()
        for message in self._pending():
            if message.deadline <= now:
                self.expire(message)
            else:
                first = min(first, message.deadline)
        self.queue.drop_finished()
        # Resting a multiple of the time just spent keeps the cost of looking at all in bounds.
        self.queue.note_deadline(max(first, now + 5 * (monotonic() - now)))
        self._set_timer(self.queue.first_deadline)

    # Closing

    def _pending(self) -> list[Publish]:
        messages = [*self._confirms.messages.values(), *self.queue.messages.copy()]
        return [message for message in messages if not message.done]

    def fail_queued(self, reason: str, cause: Error | None = None) -> None:
        for message in self.queue.messages.copy():
            message.fail(reason, cause)

    def flush(self, deadline: float) -> bool:
        """Wait until all that was published so far has its outcome."""
        self.pump()
        return all(each.settles_within(seconds_until(deadline)) for each in self._pending())

    def await_returns(self, deadline: float) -> None:
        """Without confirms, only the answer to a later request shows that no return is due."""
        wire = self.wire
        if not self._confirm and wire is not None and wire.session.blocked is None:
            wire.send(methods.BasicQos()).wait(seconds_until(deadline))

    def stop_waiting(self) -> None:
        """The start of a close: from now on, wait out no outage."""
        self._is_finishing = True
        self.review()

    def stop_taking(self) -> None:
        self.queue.close("the channel was closed")

    def close(self) -> None:
        self.stop_taking()
        for message in self._pending():
            message.fail(f"the channel was closed: {self.sockets.trouble()}", self.sockets.cause())
        self._sweep()
        self.sockets.observers.discard(self.review)
        self._preparation.close()
        if self.wire is not None:
            self.wire.close()

    def disown(self, error: Error) -> None:
        """In a forked child: the outcomes are the parent's to learn."""
        for message in self._pending():
            message.end(Unconfirmed(f"{message.describe()} is left to the parent process"))
        self.queue.disown(str(error))
        self._sweep()
