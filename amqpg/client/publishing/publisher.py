"""One stream of publishes: a bounded buffer, a wire channel, and the confirms.

A caller on any thread appends a whole encoded message to the buffer, in one step, and may wait.
All the rest happens on the I/O hub, which alone decides outcomes, deadlines included:

    queued ──written──> unconfirmed ──> confirmed, Nacked or Unroutable
      └─> NotSent          └─> Unconfirmed, or with `republish` back to the head of the buffer
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import monotonic
from typing import Any

from amqpg.client.closing import Closing, Phase
from amqpg.client.message import Returned
from amqpg.client.publishing.buffer import PublishBuffer
from amqpg.client.publishing.confirmation import Outcomes, Publish
from amqpg.client.publishing.confirms import Confirms
from amqpg.client.publishing.encoding import encode_header
from amqpg.client.recovery.services import ConnectionServices
from amqpg.client.telemetry import instruments
from amqpg.client.waiting import FOREVER, STALL_GRACE, Expired
from amqpg.client.wire.channel import RequestChannel, WireCallbacks, WireChannel
from amqpg.client.wire.connection import WireConnection
from amqpg.codec import methods
from amqpg.codec.content import encode_route, frame_publish
from amqpg.codec.frames import OVERHEAD
from amqpg.errors import (
    AccessRefused,
    ChannelError,
    ConnectionLost,
    EncodeError,
    Error,
    NotFound,
    Unconfirmed,
)
from amqpg.net.hub import let_others_run, seconds_until
from amqpg.net.timer import LoopTimer

#: Beyond this much unsent on the socket, messages stay queued, where they are safely `NotSent`.
_HIGH_WATER = 2**18
_MOST_WAITING_CALLBACKS = 50_000
_MOST_KNOWN_EXCHANGES = 10_000


class Publisher(WireCallbacks):
    __slots__ = (
        "services",
        "outcomes",
        "buffer",
        "wire",
        "_confirm",
        "_republish",
        "_on_return",
        "_closing",
        "_requests",
        "_confirms",
        "_is_pump_due",
        "_is_held",
        "_is_preparing",
        "_timer",
        "_timer_deadline",
    )

    def __init__(
        self,
        services: ConnectionServices,
        closing: Closing,
        outcomes: Outcomes,
        confirm: bool,
        republish: bool = False,
        on_return: Callable[[Returned], object] | None = None,
    ) -> None:
        self.services = services
        self.outcomes = outcomes
        self.buffer = PublishBuffer(services.settings.max_buffer, self._pump_soon)
        self.wire: WireChannel | None = None
        self._confirm = confirm
        self._republish = republish
        self._on_return = on_return
        self._closing = closing
        self._requests = RequestChannel()
        self._confirms = Confirms()
        self._is_pump_due = False
        self._is_held = False
        self._is_preparing = False
        self._timer = LoopTimer(self._expire_due)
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
        with telemetry.publish(self.services.peer, exchange, key, len(body), properties) as span:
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
        deadline = monotonic() + self.services.settings.seconds(timeout)
        message = Publish(self.outcomes, wait, exchange, route, header, body, deadline, is_wanted)
        if self.buffer.sequence & 63 == 63:
            self._keep_pace(message)
        if not self.buffer.add(message):
            services = self.services
            raise message.failure(f"the buffer stayed full: {services.trouble()}", services.cause())
        return message

    def _pump_soon(self) -> None:
        if not self._is_pump_due:
            self._is_pump_due = True
            self.services.io.call_soon(self.pump)

    def _goes_straight_out(self, exchange: str, header_size: int) -> bool:
        """Whether a message that gets no confirm is as good as written, so none need wait."""
        wire = self.wire
        if wire is None or self._is_held:
            return False
        connection = wire.connection
        return (
            connection.blocked is None
            and exchange in connection.exchanges
            and header_size + OVERHEAD <= connection.frame_max
        )

    def _keep_pace(self, message: Publish) -> None:
        """A loop of publishes must neither hog the hub nor outrun its callbacks without bound."""
        if not message.is_awaited:
            let_others_run()
        if len(self.outcomes.callbacks.backlog) > _MOST_WAITING_CALLBACKS:
            self.outcomes.callbacks.catch_up(message.deadline)

    def _await(self, message: Publish) -> Publish:
        io = self.services.io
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
                self.wire.connection.drop("a write was interrupted")
            raise
        if self.buffer.first_deadline < self._timer_deadline:
            self._set_timer(self.buffer.first_deadline)

    def _write_queued(self) -> bool:
        """Return whether the buffer was emptied. If not, something will pump again."""
        messages = self.buffer.messages
        freed = 0
        while messages:
            message = messages[0]
            if not message.done:
                wire = self._wire_for(message)
                if wire is None:
                    break
                self._write(wire, message)
            messages.popleft()
            if message.done:
                freed += message.empty()
        is_empty = not messages
        self.buffer.free(freed)
        return is_empty

    def _wire_for(self, message: Publish) -> WireChannel | None:
        """The wire, if the message can be written now."""
        connection = None if self.wire is None else self.wire.connection
        if connection is None or message.exchange not in connection.exchanges:
            if not self._is_preparing:
                self._is_preparing = True
                self.services.observers.add(self.review)
                self.services.io.spawn(self._prepare)
        elif connection.transport.pending > _HIGH_WATER:
            connection.when_drained(self.pump)
        elif connection.blocked is None:
            return self.wire
        return None

    def _write(self, wire: WireChannel, message: Publish) -> None:
        connection = wire.connection
        frame_max = connection.frame_max
        if len(message.header) + OVERHEAD > frame_max:
            size, most = len(message.header), frame_max - OVERHEAD
            message.end(
                EncodeError(f"headers and properties take {size} bytes; {most} fit a frame")
            )
        elif message.is_wanted is not None and not message.is_wanted():
            message.fail("it is no longer wanted")
        else:
            message.wire = wire
            connection.transport.write_all(
                frame_publish(wire.number, message.route, message.header, message.body, frame_max)
            )
            if self._confirm:
                self._confirms.add(message)
            else:
                message.end(None)

    # Getting ready to write

    def _prepare(self) -> None:
        """Get a socket, a wire and the exchange for the first message, or fail it; then pump."""
        services, messages = self.services, self.buffer.messages
        try:
            if messages and not (head := messages[0]).done:
                connection = services.acquire(services.publishing, head.deadline)
                if self.wire is None:
                    self._open_wire(connection)
                if head.exchange not in connection.exchanges:
                    self._check_exchange(connection, head)
        except Expired:
            self._expire(head)
        except Error as error:
            if not isinstance(error, ConnectionLost) or services.failure is not None:
                self.fail_queued(str(error), error)
        finally:
            self._is_preparing = False
            services.io.call_soon(self.pump)

    def _open_wire(self, connection: WireConnection) -> None:
        wire = connection.open_wire()
        try:
            self.set_up(wire)
        except Error:
            wire.close()
            raise
        if self._requests.is_closed:  # `close` ran meanwhile
            wire.close()
        elif wire.error is None:
            wire.callbacks, self.wire = self, wire

    def _check_exchange(self, connection: WireConnection, head: Publish) -> None:
        """Ask on another wire: a 404 on ours would take every pending confirm with it."""
        messages, last = self.buffer.messages, self.buffer.sequence
        try:
            check = methods.ExchangeDeclare(exchange=head.exchange, passive=True)
            self._requests.request(connection, check, head.deadline)
        except AccessRefused:  # a user may be allowed to publish to what it may not look at
            pass
        except NotFound as error:  # it holds for the messages that waited when we asked
            while messages and (first := messages[0]).sequence <= last:
                if first.exchange != head.exchange:
                    break
                if first.wire is None:
                    first.end(NotFound(error.reply_code, error.reply_text))
                else:
                    first.fail(str(error), error)
                self.buffer.free(messages.popleft().empty())
            return
        if len(connection.exchanges) >= _MOST_KNOWN_EXCHANGES:
            connection.exchanges.intersection_update([""])
        connection.exchanges.add(head.exchange)

    def set_up(self, wire: WireChannel) -> None:
        """Make a new wire ready for this publisher. May block."""
        if self._confirm:
            wire.request(methods.ConfirmSelect())

    # What the broker says

    def on_confirm(self, tag: int, multiple: bool, acked: bool) -> None:
        self.buffer.free(self._confirms.settle(tag, multiple, acked))

    def on_return(self, method: bytes, header: bytes, body: bytes) -> None:
        returned = Returned(method, header, body)
        if self._confirm:
            self._confirms.add_return(returned.exchange, returned.routing_key, header, body)
        elif self._on_return is None:
            self.services.events.log(logging.WARNING, "no queue took a message: %r", returned)
        self.outcomes.callbacks.call(self._on_return, returned)

    def on_close(self, error: Error) -> None:
        written = list(self._confirms.messages.values())
        wire, self.wire, self._confirms = self.wire, None, Confirms()
        if isinstance(error, ChannelError) and wire is not None:
            wire.connection.exchanges.intersection_update([""])  # one of them may be what has gone
            self.services.events.log(logging.WARNING, "a publish was refused: %s", error)
        # Sending again what made the broker close the wire would only close the next one.
        is_resent = self._republish and isinstance(error, ConnectionLost)
        for message in written:
            if message.done or not is_resent:
                message.fail(str(error), error)
        self.buffer.put_back(written)
        self.review()

    def review(self) -> None:
        """Called whenever the sockets change, and when the channel starts to close."""
        services = self.services
        if self._closing.phase >= Phase.DRAINING and services.is_down(services.publishing):
            self.fail_queued(f"the channel was closed: {services.trouble()}", services.cause())
        self.pump()

    # Deadlines

    def _expire(self, message: Publish) -> None:
        message.fail(f"its time ran out: {self.services.trouble()}", self.services.cause())

    def _set_timer(self, deadline: float) -> None:
        self._timer_deadline = deadline
        if deadline == FOREVER:
            self._timer.cancel()
        else:
            self._timer.start(seconds_until(deadline))

    def _expire_due(self) -> None:
        """One timer serves every deadline: it is set for the first, and then looks at all."""
        now, first = monotonic(), FOREVER
        self.buffer.forget_deadlines()
        for message in self._pending():
            if message.deadline <= now:
                self._expire(message)
            else:
                first = min(first, message.deadline)
        self.buffer.drop_finished()
        # Resting five times as long as this took bounds its share of the hub.
        self.buffer.note_deadline(max(first, now + 5 * (monotonic() - now)))
        self._set_timer(self.buffer.first_deadline)

    # Closing

    def _pending(self) -> list[Publish]:
        messages = [*self._confirms.messages.values(), *self.buffer.messages.copy()]
        return [message for message in messages if not message.done]

    def fail_queued(self, reason: str, cause: Error | None = None) -> None:
        for message in self.buffer.messages.copy():
            message.fail(reason, cause)

    def flush(self, deadline: float) -> bool:
        """Wait until all that was published so far has its outcome."""
        self.pump()
        return all(each.settles_within(seconds_until(deadline)) for each in self._pending())

    def await_returns(self, deadline: float) -> None:
        """Without confirms, only the answer to a later request shows that no return is due."""
        wire = self.wire
        if not self._confirm and wire is not None and wire.connection.blocked is None:
            wire.send(methods.BasicQos()).wait(seconds_until(deadline))

    def stop_taking(self) -> None:
        self.buffer.close("the channel was closed")

    def close(self) -> None:
        self.stop_taking()
        for message in self._pending():
            message.fail(
                f"the channel was closed: {self.services.trouble()}", self.services.cause()
            )
        self._expire_due()
        self.services.observers.discard(self.review)
        self._requests.close()
        if self.wire is not None:
            self.wire.close()

    def abandon(self, error: Error) -> None:
        """In a forked child: the outcomes are the parent's to learn."""
        for message in self._pending():
            message.end(Unconfirmed(f"{message.describe()} is left to the parent process"))
        self.buffer.abandon(str(error))
        self._expire_due()
