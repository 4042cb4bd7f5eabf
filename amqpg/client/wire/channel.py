"""A wire channel: one channel number on one connection. It closes once."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from gevent.event import AsyncResult
from gevent.lock import Semaphore

from amqpg.client.waiting import Expired
from amqpg.codec import methods
from amqpg.codec.assembly import Assembly
from amqpg.codec.frames import BODY, HEADER, METHOD, FrameParser
from amqpg.codec.method import Method, decode_method
from amqpg.codec.tables import read_long_long
from amqpg.errors import (
    AccessRefused,
    ChannelError,
    Closed,
    Error,
    NotFound,
    PreconditionFailed,
    ProtocolError,
    ResourceLocked,
)
from amqpg.net.hub import Signal, seconds_until

if TYPE_CHECKING:
    from amqpg.client.wire.connection import WireConnection

_DELIVER = methods.BasicDeliver.ID
_RETURN = methods.BasicReturn.ID
_ACK = methods.BasicAck.ID
_WITH_CONTENT = (_DELIVER, methods.BasicGetOk.ID, _RETURN)
_CONFIRMS = (_ACK, methods.BasicNack.ID)
_REFUSALS = {403: AccessRefused, 404: NotFound, 405: ResourceLocked, 406: PreconditionFailed}


def refusal(reply_code: int, reply_text: str) -> ChannelError:
    return _REFUSALS.get(reply_code, ChannelError)(reply_code, reply_text)


class WireCallbacks:
    """Hears what the broker sends unasked. It is called by the reader, so it must not block."""

    __slots__ = ()

    def on_deliver(self, method: bytes, header: bytes, body: bytes) -> None:
        raise ProtocolError("the broker sent a delivery to a channel with no consumer")

    def on_return(self, method: bytes, header: bytes, body: bytes) -> None:
        raise ProtocolError("the broker returned a message to a channel that published none")

    def on_confirm(self, tag: int, multiple: bool, acked: bool) -> None:
        raise ProtocolError("the broker sent a confirm to a channel that published nothing")

    def on_cancel(self) -> None:
        """The broker cancelled the consumer."""

    def on_close(self, error: Error) -> None:
        """The wire can no longer be used, whoever closed it."""


class WireChannel:
    __slots__ = (
        "connection",
        "number",
        "callbacks",
        "error",
        "released",
        "_requests",
        "_method",
        "_header",
        "_body",
    )

    def __init__(self, connection: WireConnection, number: int) -> None:
        self.connection = connection
        self.number = number
        self.callbacks = WireCallbacks()
        #: Why it closed; None while it is open.
        self.error: Error | None = None
        #: Set once the broker has let go of all that the wire held, or the connection has ended.
        self.released = Signal()
        self._requests: deque[tuple[bytes, AsyncResult[Any]]] = deque()
        # The message being assembled.
        self._method = b""
        self._header = b""
        self._body = Assembly()

    def request(self, method: Method) -> Any:
        """Send a method and wait for its reply, or for the wire's end.

        A get-ok comes back as its three payloads: method, header and body.
        """
        return self.send(method).get()

    def send(self, method: Method) -> AsyncResult[Any]:
        reply: AsyncResult[Any] = AsyncResult()
        if self.error is not None:
            reply.set_exception(self.error)
        else:
            self.connection.transport.write(method.frame(self.number))
            self._requests.append((method.ID, reply))
            self.connection.expect(1)
        return reply

    def close(self) -> None:
        """Start to close. The broker requeues what was delivered here and not settled."""
        if self.error is None:
            self.connection.transport.write(methods.ChannelClose(200, "OK").frame(self.number))
            self.connection.expect(1)
            self.end(Closed("the channel was closed"))

    def end(self, error: Error, cause: methods.ConnectionClose | None = None) -> None:
        """Fail all that waits here. `cause` may blame the request in progress."""
        if self.error is not None:
            return
        self.error = error
        self._body.clear()
        self.connection.expect(-len(self._requests))
        if cause is not None and self._requests and self._requests[0][0] == _method_id(cause):
            self._requests.popleft()[1].set_exception(refusal(cause.reply_code, cause.reply_text))
        while self._requests:
            self._requests.popleft()[1].set_exception(error)
        self.callbacks.on_close(error)

    def receive(self, frame: FrameParser) -> None:
        kind, payload = frame.kind, frame.payload
        if self.error is not None:
            self._receive_while_closing(kind, payload)
        elif kind == METHOD and not self._method:
            if payload.startswith(_WITH_CONTENT):
                self._method = payload
            elif payload.startswith(_CONFIRMS):
                tag = read_long_long(payload, 4)
                self.callbacks.on_confirm(tag, bool(payload[12] & 1), payload.startswith(_ACK))
            else:
                self._receive_method(decode_method(payload))
        elif kind == HEADER and self._method and not self._header:
            self._header = payload
            self._body.begin(read_long_long(payload, 4))
            if not self._body.missing:
                self._complete(b"")
        elif kind == BODY and self._header and frame.size <= self._body.missing:
            body = self._body.add(frame)
            if body is not None:
                self._complete(body)
        else:
            raise ProtocolError(f"the broker sent a frame of type {kind} out of order")

    def _complete(self, body: bytes) -> None:
        method, header = self._method, self._header
        self._method = self._header = b""
        if method.startswith(_DELIVER):
            self.callbacks.on_deliver(method, header, body)
        elif method.startswith(_RETURN):
            self.callbacks.on_return(method, header, body)
        else:
            self._answer((method, header, body))

    def _receive_method(self, method: Method) -> None:
        write = self.connection.transport.write
        if isinstance(method, methods.ChannelClose):
            write(methods.ChannelCloseOk().frame(self.number))
            self.connection.release(self)
            self.end(refusal(method.reply_code, method.reply_text))
        elif isinstance(method, methods.BasicCancel):
            self.callbacks.on_cancel()
        elif isinstance(method, methods.ChannelFlow):
            write(methods.ChannelFlowOk(method.active).frame(self.number))
        else:
            self._answer(method)

    def _answer(self, reply: object) -> None:
        if not self._requests:
            raise ProtocolError("the broker answered a request that was not made")
        self.connection.expect(-1)
        self._requests.popleft()[1].set(reply)

    def _receive_while_closing(self, kind: int, payload: bytes) -> None:
        if kind == METHOD and payload.startswith(methods.ChannelClose.ID):  # the closes crossed
            self.connection.transport.write(methods.ChannelCloseOk().frame(self.number))
        elif kind == METHOD and payload.startswith(methods.ChannelCloseOk.ID):
            self.connection.expect(-1)
            self.connection.release(self)


def _method_id(close: methods.ConnectionClose) -> bytes:
    return (close.class_id << 16 | close.method_id).to_bytes(4, "big")


class RequestChannel:
    """Requests that the broker may refuse, one at a time, on a wire that reopens after that.

    A refusal makes the broker discard the requests behind it, so each waits for the one before.
    """

    def __init__(self) -> None:
        self._turn = Semaphore()
        self._wire: WireChannel | None = None
        self.is_closed = False

    def request(self, connection: WireConnection, method: Method, deadline: float) -> Any:
        """Raise `Expired` if it cannot be sent in time. Once sent, wait for the reply."""
        if not self._turn.acquire(timeout=min(seconds_until(deadline), 1e9)):
            raise Expired
        try:
            wire = self._wire
            if not self.is_closed and (
                wire is None or wire.error or wire.connection is not connection
            ):
                wire = self._wire = connection.open_wire()
            if self.is_closed or wire is None:
                self.close()
                raise Closed("the channel was closed")
            if not seconds_until(deadline):
                raise Expired
            return wire.request(method)
        finally:
            if self._wire is not None and self._wire.error is not None:
                self._wire = None  # its error's traceback would keep the caller's Channel open
            self._turn.release()

    def close(self) -> None:
        self.is_closed = True
        if self._wire is not None:
            self._wire.close()
