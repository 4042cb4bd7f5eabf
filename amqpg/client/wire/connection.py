"""One TCP connection that is logged in, with its reader and its wire channels. It ends once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from amqpg.client.wire.channel import WireChannel
from amqpg.client.wire.handshake import Handshake
from amqpg.codec import methods
from amqpg.codec.frames import HEARTBEAT
from amqpg.codec.method import decode_method
from amqpg.codec.replies import Reply
from amqpg.errors import ChannelError, Closed, ConnectionLost, Error, ProtocolError
from amqpg.net.hub import Signal

#: The reader pauses while this many bytes of no-ack deliveries wait for handlers. A reply can
#: only come from behind more of them, so while one is due it reads on, up to the second bound.
BACKLOG_LIMIT = 2**20
BACKLOG_LIMIT_FOR_REPLY = 64 * 2**20


class WireConnection:
    __slots__ = (
        "address",
        "endpoint",
        "heartbeat",
        "transport",
        "frame_max",
        "error",
        "ended",
        "blocked",
        "exchanges",
        "_parser",
        "_channel_max",
        "_wires",
        "_free_numbers",
        "_on_change",
        "_drain_callbacks",
        "_backlog",
        "_replies_due",
        "_resume",
    )

    def __init__(self, handshake: Handshake, on_change: Callable[[WireConnection], None]) -> None:
        """`on_change` is called when `blocked` or `error` changes."""
        self.address = handshake.address
        self.endpoint = handshake.endpoint
        self.heartbeat = handshake.tuning.heartbeat
        self.transport = handshake.transport
        self.frame_max = handshake.tuning.frame_max
        #: Why it ended; None while it lives.
        self.error: Error | None = None
        self.ended = Signal()
        #: The broker's reason, while it reads nothing from this socket.
        self.blocked: str | None = None
        #: Exchanges that were seen to exist.
        self.exchanges = {""}
        self._parser = handshake.parser
        self._channel_max = handshake.tuning.channel_max
        self._wires: dict[int, WireChannel] = {}
        self._free_numbers: deque[int] = deque()
        self._on_change = on_change
        self._drain_callbacks: dict[Callable[[], None], None] = {}
        self._backlog = 0
        self._replies_due = 0
        self._resume: Signal | None = None
        self.transport.on_drain = self._drained

    # Wire channels

    def open_wire(self) -> WireChannel:
        while not self._free_numbers and len(self._wires) >= self._channel_max:
            closing = next((wire for wire in self._wires.values() if wire.error), None)
            if closing is None:
                raise ChannelError(
                    Reply.RESOURCE_ERROR.value,
                    f"all {self._channel_max} wire channels of this connection are in use; "
                    "share one Channel between callers, and close those that you are done with",
                )
            closing.released.park()
        if self.error is not None:
            raise self.error
        number = self._free_numbers.popleft() if self._free_numbers else len(self._wires) + 1
        wire = self._wires[number] = WireChannel(self, number)
        wire.request(methods.ChannelOpen())
        if wire.error is not None:  # it closed after the reply, before this greenlet ran
            raise wire.error
        return wire

    def release(self, wire: WireChannel) -> None:
        del self._wires[wire.number]
        self._free_numbers.append(wire.number)
        wire.released.set()

    # Flow control

    def when_drained(self, callback: Callable[[], None]) -> None:
        """Call back once, when the write buffer is empty."""
        self._drain_callbacks[callback] = None

    def _drained(self) -> None:
        if self._drain_callbacks:
            callbacks, self._drain_callbacks = self._drain_callbacks, {}
            for callback in callbacks:
                callback()

    def count_backlog(self, size: int) -> None:
        """Count the bytes of a no-ack delivery in, or with a negative size out."""
        self._backlog += size
        if self._resume is not None and self._backlog <= BACKLOG_LIMIT // 2:
            self._resume.set()

    def expect(self, replies: int) -> None:
        """Count replies that are due, or with a negative number no longer due."""
        self._replies_due += replies
        if self._resume is not None:
            self._resume.set()

    def _must_pause(self) -> bool:
        limit = BACKLOG_LIMIT_FOR_REPLY if self._replies_due else BACKLOG_LIMIT
        return self._backlog > limit and self.error is None

    # Reading

    def read(self) -> None:
        """The reader greenlet."""
        try:
            while self.error is None:
                self._dispatch()
                while self._must_pause():
                    self._resume = Signal()
                    self._resume.park()
                    self._resume = None
                self._parser.feed(self.transport.read(self._parser.size))
        except (OSError, ProtocolError) as error:
            self.drop(str(error), error)
        except BaseException as error:  # Ctrl-C, say; a frame may be half handled
            self.drop(f"its reader was stopped by {type(error).__name__}", error)
            raise

    def _dispatch(self) -> None:
        parser, wires = self._parser, self._wires
        while parser.advance():
            wire = wires.get(parser.channel)
            if wire is not None:
                wire.receive(parser)
            elif self.error is not None:
                return
            elif not parser.channel and parser.kind != HEARTBEAT:
                self._receive(parser.payload)

    def _receive(self, payload: bytes) -> None:
        method = decode_method(payload)
        if isinstance(method, methods.ConnectionClose):
            self.transport.write(methods.ConnectionCloseOk().frame(0))
            self.transport.flush()
            reason = f"{method.reply_code} {method.reply_text!r}"
            self.end(ConnectionLost(f"{self.address} closed the connection: {reason}"), method)
        elif isinstance(method, methods.ConnectionCloseOk):
            self.end(Closed("the connection was closed"))
        elif isinstance(method, methods.ConnectionBlocked):
            self.blocked = method.reason
            self._on_change(self)
        elif isinstance(method, methods.ConnectionUnblocked):
            self.blocked = None
            self._on_change(self)
        else:
            raise ProtocolError(f"the broker sent {method.NAME} on channel 0")

    # Ending

    def start_close(self) -> None:
        """Ask to close. The answer ends the connection, and proves that all before it was read."""
        self.transport.write(methods.ConnectionClose(200, "OK").frame(0))
        self.expect(1)

    def drop(self, reason: str, cause: BaseException | None = None) -> None:
        error = ConnectionLost(f"lost the connection to {self.address}: {reason}")
        error.__cause__ = cause
        self.end(error)

    def end(self, error: Error, cause: methods.ConnectionClose | None = None) -> None:
        """Close the socket now, and tell everyone."""
        if self.error is not None:
            return
        self.error = error
        self.blocked = None
        self.transport.close()
        self._drain_callbacks.clear()
        self.expect(0)
        self._on_change(self)
        wires = list(self._wires.values())
        self._wires.clear()
        for wire in wires:
            wire.end(error, cause)
            wire.released.set()
        self.ended.set()

    def abandon(self, error: Error) -> None:
        """In a forked child: end without a byte sent or a callback called."""
        self.error = error
        self.transport.close()
        for wire in self._wires.values():
            wire.error = error
        self._wires.clear()
