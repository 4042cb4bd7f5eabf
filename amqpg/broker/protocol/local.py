"""A channel for a caller inside the broker, such as the management API.

It speaks frames to a real `Channel`, so its publishes and gets meet every rule that a client's
meet. The channel runs in the caller's greenlet, and its answers come back over a socket pair.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from gevent import socket

from amqpg.broker.access.permits import Permits
from amqpg.broker.model.pausing import Pause
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.protocol.channel import Channel
from amqpg.broker.protocol.client import Client
from amqpg.broker.protocol.context import Context
from amqpg.codec import methods
from amqpg.codec.frames import BODY, HEADER, OVERHEAD, FrameParser, encode_frame
from amqpg.codec.method import Method, decode_method
from amqpg.codec.properties import Properties, decode_header, encode_header
from amqpg.codec.replies import Reply
from amqpg.net.transport import Transport

_NUMBER = 1
_FRAME_MAX = 128 * 1024
#: A stored header may be as large as any client's frame was.
_ANY_SIZE = 2**31


class Published(Enum):
    ROUTED = auto()
    UNROUTED = auto()
    REFUSED = auto()


@dataclass(frozen=True)
class Fetched:
    exchange: str
    routing_key: str
    redelivered: bool
    #: How many messages are left in the queue.
    remaining: int
    properties: Properties
    #: Of the whole body.
    size: int
    #: In pieces, and only as much as was asked for.
    body: list[bytes]


class LocalChannel:
    """The user has logged in, and may enter the virtual host. What is refused raises `Refusal`."""

    def __init__(
        self,
        context: Context,
        user: str,
        vhost: VirtualHost,
        address: tuple[str, int],
        pause: Pause,
    ) -> None:
        self._socket, theirs = socket.socketpair()
        self._client = client = Client(context, Transport(theirs), address)
        client.user, client.frame_max = user, _FRAME_MAX
        client.vhost, client.permits = vhost, Permits(context.access, user, vhost.name)
        client.alarmed = False  # nothing would tell it of the alarm's end, so the caller must look
        client.begin_slice()
        self._channel = Channel(client, _NUMBER)
        self._requests, self._answers = FrameParser(_ANY_SIZE), FrameParser(_ANY_SIZE)
        self._pause = pause

    def close(self) -> None:
        """What is not settled goes back to its queue."""
        self._client.abort("closed")
        self._socket.close()
        self._channel.release()

    def publish(
        self, exchange: str, routing_key: str, properties: Properties, body: list[bytes]
    ) -> Published:
        """Return once it is confirmed."""
        header = encode_header(sum(map(len, body)), properties)
        self._send(methods.ConfirmSelect(no_wait=True).frame(_NUMBER))
        self._send(methods.BasicPublish(exchange, routing_key, mandatory=True).frame(_NUMBER))
        self._send(encode_frame(HEADER, _NUMBER, header))
        for piece in filter(None, body):
            self._send(encode_frame(BODY, _NUMBER, piece))
        answer, outcome = self._read_method(), Published.ROUTED
        if isinstance(answer, methods.BasicReturn):
            self._read_content(keep=0)
            answer, outcome = self._read_method(), Published.UNROUTED
        return outcome if isinstance(answer, methods.BasicAck) else Published.REFUSED

    def get(self, queue: str, keep: int | None) -> Fetched | None:
        """The front message, with at most `keep` bytes of its body."""
        self._send(methods.BasicGet(queue).frame(_NUMBER))
        got = self._read_method()
        if not isinstance(got, methods.BasicGetOk):
            return None
        about = got.exchange, got.routing_key, got.redelivered, got.message_count
        return Fetched(*about, *self._read_content(keep))

    def settle(self, ack: bool, requeue: bool) -> None:
        """Settle all that `get` has given. Return once that is on the disk."""
        method: Method = methods.BasicNack(0, multiple=True, requeue=requeue)
        if ack and not requeue:
            method = methods.BasicAck(0, multiple=True)
        self._send(method.frame(_NUMBER))
        self._client.wait_for_store(self._client.wait)

    def _send(self, frame: bytes) -> None:
        self._pause()
        self._client.begin_slice()
        self._requests.feed(frame)
        while self._requests.advance():
            self._channel.on_frame(self._requests)
        self._client.end_batch()

    def _read_frame(self) -> bytes:
        while not self._answers.advance():
            self._pause()
            self._answers.feed(self._socket.recv(_FRAME_MAX + OVERHEAD))
        return self._answers.payload or b"".join(self._answers.views or ())

    def _read_method(self) -> Method:
        method = decode_method(self._read_frame(), self._client.context.settings.max_table_depth)
        if isinstance(method, methods.ChannelClose):
            raise Refusal(Reply(method.reply_code), method.reply_text.partition(" - ")[2])
        return method

    def _read_content(self, keep: int | None) -> tuple[Properties, int, list[bytes]]:
        size, properties = decode_header(self._read_frame())
        body, at = [], 0
        while at < size:
            piece = self._read_frame()
            if keep is None or at < keep:
                body.append(piece if keep is None else piece[: keep - at])
            at += len(piece)
        return properties, size, body
