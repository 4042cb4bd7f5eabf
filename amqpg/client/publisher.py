"""One stream of publishes: a bounded buffer, a wire channel, and the confirms.

A caller on any thread appends a whole encoded message to the queue, in one step, and may then wait.
All the rest happens on the I/O hub, which alone decides outcomes, deadlines included:

    queued ──written──> unconfirmed ──> confirmed, Nacked or Unroutable
      └─> NotSent          └─> Unconfirmed, or with `republish` back to the head of the queue
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from amqpg.client.confirmation import Outcomes, Publish
from amqpg.client.message import Returned
from amqpg.client.outgoing import encode_header
from amqpg.client.preparation import Preparation
from amqpg.client.returns import Returns
from amqpg.client.sockets import Sockets
from amqpg.client.telemetry import instruments
from amqpg.client.waiting import FOREVER, Changes
from amqpg.client.wire import Listener, Wire
from amqpg.codec import methods
from amqpg.codec.content import encode_route, frame_publish, read_short_string
from amqpg.codec.frames import OVERHEAD
from amqpg.errors import (
    ChannelError,
    Closed,
    ConnectionLost,
    EncodeError,
    Error,
    Nacked,
    NotSent,
    Unconfirmed,
    Unroutable,
)
from amqpg.net.hub import let_others_run, native_rlock, seconds_until

#: About what a message's objects weigh, so that the buffer bounds empty messages too.
_WEIGHT = 512
#: Beyond this much unsent on the socket, messages stay queued, where they are safely `NotSent`.
_HIGH_WATER = 2**18
_MOST_WAITING_CALLBACKS = 50_000
#: How much longer than its deadline another thread waits for the I/O hub, which may be stalled.
_GRACE = 0.5


class Publisher(Listener):
    __slots__ = (
        "sockets",
        "outcomes",
        "wire",
        "queue",
        "sequence",
        "_confirm",
        "_republish",
        "_on_return",
        "_preparation",
        "_lock",
        "_room",
        "_buffered",
        "_max_buffer",
        "_is_pump_due",
        "_is_flowing",
        "_unconfirmed",
        "_next_tag",
        "_oldest_tag",
        "_returns",
        "_first_deadline",
        "_timer",
        "_timer_deadline",
        "_is_finishing",
        "_closed",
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
        self.wire: Wire | None = None
        self.queue: deque[Publish] = deque()
        self.sequence = 0
        self._confirm = confirm
        self._republish = republish
        self._on_return = on_return
        self._preparation = Preparation(self)
        # Callers change `sequence`, `_buffered`, `_first_deadline` and the queue's tail under this.
        self._lock = native_rlock()
        self._room = Changes()
        self._buffered = 0
        self._max_buffer = sockets.settings.max_buffer
        self._is_pump_due = False
        self._is_flowing = False
        self._unconfirmed: dict[int, Publish] = {}
        self._next_tag = self._oldest_tag = 1
        self._returns = Returns()
        self._first_deadline = self._timer_deadline = FOREVER
        self._timer: Any = None
        self._is_finishing = False
        self._closed: str | None = None

    # For callers, on any thread

    def publish(
        self,
        exchange: str,
        routing_key: str,
        body: bytes,
        properties: Any,
        mandatory: bool,
        timeout: float | None,
        wait: bool,
        is_wanted: Callable[[], bool] | None = None,
    ) -> Publish:
        telemetry = instruments()
        if telemetry is None:
            message = self._compose(exchange, routing_key, body, properties, mandatory, wait)
            self._submit(message, timeout, is_wanted)
            if message._seen:
                self._await(message)
            return message
        ids = properties.get("message_id"), properties.get("correlation_id")
        with telemetry.publish(self.sockets.peer, exchange, routing_key, len(body), *ids) as span:
            properties["headers"] = span.inject(properties.get("headers"))
            message = self._compose(exchange, routing_key, body, properties, mandatory, wait)
            self._submit(message, timeout, is_wanted)
            span.sent(message.sequence)
            if message._seen:
                self._await(message)
            return message

    def _compose(
        self, exchange: str, key: str, body: bytes, properties: Any, mandatory: bool, wait: bool
    ) -> Publish:
        route = encode_route(exchange, key, mandatory)
        header = encode_header(len(body), properties)
        if wait and not self._confirm:
            wait = not self._goes_straight_out(exchange, len(header))
        message = Publish(self.outcomes, wait)
        message.exchange = exchange
        message.route = route
        message.header = header
        message.body = body
        message.size = len(header) + len(body) + _WEIGHT
        message.wire = None
        return message

    def _goes_straight_out(self, exchange: str, header_size: int) -> bool:
        """Whether a message that gets no confirm is as good as written, so none need wait."""
        wire = self.wire
        return (
            wire is not None
            and self._is_flowing
            and exchange in wire.session.exchanges
            and header_size + OVERHEAD <= wire.session.frame_max
        )

    def _submit(
        self, message: Publish, timeout: float | None, is_wanted: Callable[[], bool] | None
    ) -> None:
        message.deadline = deadline = monotonic() + self.sockets.settings.seconds(timeout)
        message.is_wanted = is_wanted
        if self.sequence & 255 == 255 and not message._seen:  # a loop of these must not hog the hub
            let_others_run()
            if len(self.outcomes.callbacks.backlog) > _MOST_WAITING_CALLBACKS:
                self.outcomes.callbacks.catch_up(deadline)
        while not self._admit(message):
            if not self._room.wait(self._has_room, deadline):
                raise self._not_sent(message, f"the buffer stayed full: {self.sockets.trouble()}")
        if not self._is_pump_due:
            self._is_pump_due = True
            self.sockets.io.call_soon(self.pump)

    def _admit(self, message: Publish) -> bool:
        with self._lock:
            if self._closed is not None:
                raise Closed(self._closed)
            if self._buffered >= self._max_buffer:
                return False
            self._buffered += message.size
            self.sequence = message.sequence = self.sequence + 1
            if message.deadline < self._first_deadline:
                self._first_deadline = message.deadline
            self.queue.append(message)
        return True

    def _has_room(self) -> bool:
        return self._buffered < self._max_buffer or self._closed is not None

    def _await(self, message: Publish) -> None:
        io = self.sockets.io
        try:
            if io.is_current():
                message.park()
            elif not message.settles_within(seconds_until(message.deadline) + _GRACE):
                raise Unconfirmed(f"{_describe(message)} has no outcome: the I/O hub is stalled")
        except BaseException:
            if io.is_current():
                self.fail(message, "its caller stopped waiting")
            else:
                io.call_soon(self.fail, message, "its caller stopped waiting")
            raise
        if message._error is not None:
            raise message._error

    # Writing

    def pump(self) -> None:
        """Write what is queued, as far as the wire, the broker and the socket allow."""
        self._is_pump_due = False
        queue = self.queue
        freed = 0
        is_held = False
        while queue and not is_held:
            message = queue[0]
            wire = self.wire
            if not message.done:
                if wire is None or message.exchange not in wire.session.exchanges:
                    self._preparation.start()
                    is_held = True
                elif wire.session.blocked is not None:
                    is_held = True
                elif wire.session.transport.pending > _HIGH_WATER:
                    wire.session.when_drained(self.pump)
                    is_held = True
                elif self._write(wire, message):
                    queue.popleft()
                    continue
            if not is_held:
                freed += _empty(queue.popleft())
        self._is_flowing = not is_held
        self._free(freed)
        if self._first_deadline < self._timer_deadline:
            self._set_timer(self._first_deadline)

    def _write(self, wire: Wire, message: Publish) -> bool:
        """Return whether the message now waits for a confirm. If not, it is done."""
        session = wire.session
        if len(message.header) + OVERHEAD > session.frame_max:
            most = session.frame_max - OVERHEAD
            reason = f"headers and properties take {len(message.header)} bytes; {most} fit a frame"
            message.end(EncodeError(reason))
            return False
        if message.is_wanted is not None and not message.is_wanted():
            self.fail(message, "it is no longer wanted")
            return False
        session.transport.write(
            frame_publish(
                wire.number, message.route, message.header, message.body, session.frame_max
            )
        )
        message.wire = wire
        if not self._confirm:
            message.end(None)
            return False
        self._unconfirmed[self._next_tag] = message
        self._next_tag += 1
        return True

    def _free(self, size: int) -> None:
        if size:
            with self._lock:
                self._buffered -= size
            if self._buffered < self._max_buffer:
                self._room.notify()

    def set_up(self, wire: Wire) -> None:
        """Make a new wire ready for this publisher. May block."""
        if self._confirm:
            wire.request(methods.ConfirmSelect())

    # What the broker says

    def on_confirm(self, tag: int, multiple: bool, acked: bool) -> None:
        freed = 0
        if multiple:
            last = min(tag or self._next_tag, self._next_tag - 1)
            while self._oldest_tag <= last:
                freed += self._settle(self._oldest_tag, acked)
                self._oldest_tag += 1
        else:
            freed = self._settle(tag, acked)
            if not self._unconfirmed:
                self._oldest_tag = self._next_tag
        self._free(freed)

    def _settle(self, tag: int, acked: bool) -> int:
        message = self._unconfirmed.pop(tag, None)
        if message is None:
            return 0
        returns = self._returns
        if not acked:
            message.end(Nacked(f"the broker refused {_describe(message)}; a queue may be full"))
        elif returns.waiting and returns.claim(message.route, message.header, message.body):
            mend = "bind a queue for it, or pass mandatory=False"
            message.end(Unroutable(f"no queue took {_describe(message)}; {mend}"))
        else:
            message.end(None)
        return _empty(message)

    def on_return(self, method: bytes, header: bytes, body: bytes) -> None:
        returned = Returned(method, header, body)
        if self._confirm:
            self._returns.add(returned.exchange, returned.routing_key, header, body)
        elif self._on_return is None:
            self.sockets.events.log(logging.WARNING, "no queue took a message: %r", returned)
        self.outcomes.callbacks.call(self._on_return, returned)

    def on_close(self, error: Error) -> None:
        wire, self.wire = self.wire, None
        written = list(self._unconfirmed.values())
        self._unconfirmed.clear()
        self._next_tag = self._oldest_tag = 1
        self._returns.waiting.clear()
        if isinstance(error, ChannelError) and wire is not None:
            wire.session.exchanges.intersection_update([""])  # one of them may be what has gone
            self.sockets.events.log(logging.WARNING, "a publish was refused: %r", str(error))
        # Sending again what made the broker close the wire would only close the next one.
        if self._republish and isinstance(error, ConnectionLost):
            with self._lock:
                self.queue.extendleft(reversed(written))
        else:
            for message in written:
                self.fail(message, str(error), error)
            self._free(sum(map(_empty, written)))
        self.review()

    def review(self) -> None:
        """Called whenever the sockets change."""
        sockets = self.sockets
        if self._is_finishing and sockets.is_down(sockets.publishing):
            self.fail_queued(f"the channel was closed: {sockets.trouble()}", sockets.cause())
        self.pump()

    # Failing

    def fail(self, message: Publish, reason: str, cause: Error | None = None) -> None:
        if message.done:
            return
        if message.wire is None:
            message.end(self._not_sent(message, reason, cause))
        else:
            error = Unconfirmed(f"{_describe(message)} may or may not have arrived: {reason}")
            error.__cause__ = cause
            message.end(error)

    def fail_queued(self, reason: str, cause: Error | None = None) -> None:
        for message in self.queue.copy():
            self.fail(message, reason, cause)

    def _not_sent(self, message: Publish, reason: str, cause: Error | None = None) -> NotSent:
        error = NotSent(f"{_describe(message)} was not sent: {reason}")
        error.__cause__ = cause
        return error

    def expire(self, message: Publish) -> None:
        self.fail(message, f"its time ran out: {self.sockets.trouble()}", self.sockets.cause())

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
        with self._lock:
            self._first_deadline = FOREVER
        for message in self.pending():
            if message.deadline <= now:
                self.expire(message)
            else:
                first = min(first, message.deadline)
        # Resting a multiple of the time just spent keeps the cost of looking at all in bounds.
        first = max(first, now + 10 * (monotonic() - now))
        with self._lock:
            queued = self.queue.copy()
            self.queue.clear()
            self.queue.extend([message for message in queued if not message.done])
            self._first_deadline = min(self._first_deadline, first)
        self._free(sum([_empty(message) for message in queued if message.done]))
        self._set_timer(self._first_deadline)

    # Closing

    def pending(self) -> list[Publish]:
        messages = [*self._unconfirmed.values(), *self.queue.copy()]
        return [message for message in messages if not message.done]

    def flush(self, deadline: float) -> bool:
        """Wait until all that was published so far has its outcome."""
        self.pump()
        return all(each.settles_within(seconds_until(deadline)) for each in self.pending())

    def stop_taking(self, reason: str = "the channel was closed") -> None:
        """The start of a close: refuse new publishes, and wait out no outage for the old ones."""
        with self._lock:
            self._closed = self._closed or reason
        self._is_finishing = True
        self._room.notify()
        self.review()

    def close(self) -> None:
        self.stop_taking()
        for message in self.pending():
            self.fail(message, f"the channel was closed: {self.sockets.trouble()}")
        self.pump()
        self._first_deadline = FOREVER
        self._set_timer(FOREVER)
        self.sockets.observers.discard(self.review)
        self._preparation.close()
        if self.wire is not None:
            self.wire.close()

    def disown(self, error: Error) -> None:
        """In a forked child: the outcomes are the parent's to learn."""
        self._lock = native_rlock()
        self._closed = str(error)
        self._room.notify()
        for message in self.pending():
            message.end(Unconfirmed(f"{_describe(message)} is left to the parent process"))
        self.queue.clear()
        self._first_deadline = FOREVER
        self._set_timer(FOREVER)


def _empty(message: Publish) -> int:
    """Let go of a finished message's bytes, which its confirmation would keep; return its size."""
    message.header = message.body = b""
    return message.size


def _describe(message: Publish) -> str:
    key = read_short_string(message.route, 7 + message.route[6])
    return f"the message for exchange {message.exchange!r} with routing key {key!r}"
