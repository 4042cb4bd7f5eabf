"""A client that sends exactly the frames it is told to, and shows every frame that comes back.

It encodes with pika, so a mistake that both of amqpg's ends share cannot hide. It has no
greenlet: it reads only while a test waits on it.
"""

import collections
import itertools
import socket
import struct
from typing import NamedTuple
from urllib.parse import urlsplit

from pika import frame as frames
from pika.spec import Basic, BasicProperties, Channel, Confirm, Connection, Exchange, Queue

PROTOCOL_HEADER = b"AMQP\x00\x00\x09\x01"
TIMEOUT = 30.0
CAPABILITIES = {
    "authentication_failure_close": True,
    "basic.nack": True,
    "connection.blocked": True,
    "consumer_cancel_notify": True,
    "publisher_confirms": True,
}

_WITH_CONTENT = (Basic.Deliver, Basic.GetOk, Basic.Return)
_UNASKED = (Basic.Deliver, Basic.Return, Basic.Ack, Basic.Nack, Basic.Cancel)


class Closed(Exception):
    def __init__(self, close):
        super().__init__(close.reply_code, close.reply_text)
        self.code, self.text = close.reply_code, close.reply_text
        self.cause = (close.class_id, close.method_id)


class ChannelClosed(Closed):
    """The broker closed the channel."""


class ConnectionClosed(Closed):
    """The broker closed the connection, and said why."""


class HungUp(Exception):
    """The broker closed the socket."""


class Message(NamedTuple):
    method: object
    properties: BasicProperties
    body: bytes

    @property
    def tag(self):
        return self.method.delivery_tag

    @property
    def text(self):
        return self.body.decode()

    @property
    def headers(self):
        return self.properties.headers or {}


def texts(messages):
    return [message.text for message in messages]


def frame(kind, channel, payload, end=b"\xce"):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + end


def method_frame(channel, method):
    return frames.Method(channel, method).marshal()


def header_frame(channel, size, **properties):
    return frames.Header(channel, size, BasicProperties(**properties)).marshal()


class Peer:
    """One socket. `open()` does the whole handshake; `greet()` and `log_in()` do its parts."""

    def __init__(self, url, tls=None):
        self.socket = socket.create_connection(("127.0.0.1", urlsplit(url).port), TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.frame_max = 131072
        self.largest_frame = 0
        self._reader = self.socket.makefile("rb")
        self._channels = {}
        self._numbers = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.drop()

    def greet(self):
        self.write(PROTOCOL_HEADER)
        return self.read_method()

    def log_in(self, mechanism="PLAIN", response=b"\0guest\0guest", **properties):
        self.greet()
        properties.setdefault("capabilities", CAPABILITIES)
        return self.call(Connection.StartOk(properties, mechanism, response, "en_US"))

    def open(self, vhost="/", *, channel_max=2047, frame_max=131072, heartbeat=0, **login):
        self.log_in(**login)
        self.frame_max = frame_max
        self.send(Connection.TuneOk(channel_max, frame_max, heartbeat))
        assert isinstance(self.call(Connection.Open(vhost)), Connection.OpenOk)
        return self

    def channel(self, number=None, *, confirm=False):
        number = number or next(self._numbers)
        channel = self._channels[number] = PeerChannel(self, number)
        channel.call(Channel.Open())
        if confirm:
            channel.call(Confirm.Select())
            channel.confirming = True
        return channel

    def close(self):
        self.send(Connection.Close(200, "bye", 0, 0))
        while not isinstance(self.pump(), Connection.CloseOk):
            pass
        self.drop()

    def drop(self):
        self._reader.close()
        self.socket.close()

    def write(self, data):
        self.socket.sendall(data)

    def send(self, method):
        self.write(method_frame(0, method))

    def call(self, method):
        self.send(method)
        return self.read_method()

    def read_method(self):
        """Return the next method on channel 0."""
        while (method := self.pump()) is None:
            pass
        return method

    def read_bytes(self, size):
        try:
            data = self._reader.read(size)
        except ConnectionError:
            data = b""
        if len(data) < size:
            raise HungUp
        return data

    def read_frame(self):
        kind, number, size = struct.unpack(">BHI", self.read_bytes(7))
        payload = self.read_bytes(size + 1)
        assert payload[-1] == 0xCE
        self.largest_frame = max(self.largest_frame, size + 8)
        return kind, number, payload[:-1]

    def pump(self):
        """Read one method with its content. Return it if it is on channel 0, else file it."""
        kind, number, payload = self.read_frame()
        if kind == 8:
            return None
        assert kind == 1, f"a frame of type {kind} where a method should be"
        method = frames.decode_frame(frame(kind, number, payload))[1].method
        if isinstance(method, Connection.Close):
            raise ConnectionClosed(method)
        if number == 0:
            return method
        if isinstance(method, _WITH_CONTENT):
            self._channels[number].accept(method, Message(method, *self._read_content(number)))
        else:
            self._channels[number].accept(method, method)
        return None

    def _read_content(self, number):
        kind, channel, payload = self.read_frame()
        assert (kind, channel) == (2, number)
        header = frames.decode_frame(frame(kind, channel, payload))[1]
        body = bytearray()
        while len(body) < header.body_size:
            kind, channel, payload = self.read_frame()
            assert (kind, channel) == (3, number)
            body += payload
        assert len(body) == header.body_size
        return header.properties, bytes(body)


class PeerChannel:
    """What the broker sends unasked waits in `inbox`, in order."""

    def __init__(self, peer, number):
        self.peer, self.number = peer, number
        self.inbox = collections.deque()
        self.confirming = False
        self._replies = collections.deque()
        self._closed = None

    def accept(self, method, received):
        if isinstance(method, Channel.Close):
            self._closed = ChannelClosed(method)
            self.send(Channel.CloseOk())
        else:
            (self.inbox if isinstance(method, _UNASKED) else self._replies).append(received)

    def send(self, method):
        self.peer.write(method_frame(self.number, method))

    def call(self, method):
        self.send(method)
        return self.reply()

    def reply(self):
        while not self._replies:
            self._pump()
        return self._replies.popleft()

    def sync(self):
        """Make a round trip, which raises whatever error an earlier frame caused."""
        self.call(Exchange.Declare(exchange="amq.direct", passive=True))

    def close(self):
        self.call(Channel.Close(200, "bye", 0, 0))

    def receive(self, *kinds):
        """Take the oldest arrival of these kinds, by default a delivery."""
        checked = 0
        while True:
            while checked == len(self.inbox):
                self._pump()
            item = self.inbox[checked]
            if isinstance(getattr(item, "method", item), kinds or Basic.Deliver):
                del self.inbox[checked]
                return item
            checked += 1

    def take(self, count):
        return [self.receive() for _ in range(count)]

    def declare(self, queue="", arguments=None, **flags):
        return self.call(Queue.Declare(queue=queue, arguments=arguments, **flags)).queue

    def declare_exchange(self, exchange, kind="direct", arguments=None, **flags):
        self.call(Exchange.Declare(exchange=exchange, type=kind, arguments=arguments, **flags))
        return exchange

    def bind(self, queue, exchange, key="", arguments=None):
        self.call(Queue.Bind(queue=queue, exchange=exchange, routing_key=key, arguments=arguments))

    def unbind(self, queue, exchange, key="", arguments=None):
        self.call(Queue.Unbind(0, queue, exchange, key, arguments))

    def bind_exchange(self, destination, source, key="", arguments=None):
        self.call(Exchange.Bind(0, destination, source, key, arguments=arguments))

    def depth(self, queue):
        return self.call(Queue.Declare(queue=queue, passive=True)).message_count

    def purge(self, queue):
        return self.call(Queue.Purge(queue=queue)).message_count

    def delete(self, queue, **flags):
        return self.call(Queue.Delete(queue=queue, **flags)).message_count

    def qos(self, count, *, shared=False):
        self.call(Basic.Qos(prefetch_count=count, global_qos=shared))

    def consume(self, queue, arguments=None, **flags):
        return self.call(Basic.Consume(queue=queue, arguments=arguments, **flags)).consumer_tag

    def cancel(self, consumer_tag):
        self.call(Basic.Cancel(consumer_tag))

    def get(self, queue, *, no_ack=False):
        reply = self.call(Basic.Get(queue=queue, no_ack=no_ack))
        return None if isinstance(reply, Basic.GetEmpty) else reply

    def drain(self, queue):
        return list(iter(lambda: self.get(queue, no_ack=True), None))

    def bodies(self, queue):
        """Empty the queue, and return the bodies as text."""
        return texts(self.drain(queue))

    def ack(self, tag, *, multiple=False):
        self.send(Basic.Ack(tag, multiple))

    def nack(self, tag, *, requeue, multiple=False):
        self.send(Basic.Nack(tag, multiple, requeue))

    def reject(self, tag, *, requeue):
        self.send(Basic.Reject(tag, requeue))

    def encode(self, exchange, key, body="", *, mandatory=False, **properties):
        properties.setdefault("delivery_mode", 2)
        body = body.encode() if isinstance(body, str) else body
        step = self.peer.frame_max - 8
        parts = [
            method_frame(self.number, Basic.Publish(0, exchange, key, mandatory)),
            header_frame(self.number, len(body), **properties),
            *(frame(3, self.number, body[at : at + step]) for at in range(0, len(body), step)),
        ]
        return b"".join(parts)

    def publish(self, exchange, key, body="", **options):
        """In confirm mode, wait for the outcome, and return whether it was an ack."""
        self.peer.write(self.encode(exchange, key, body, **options))
        if self.confirming:
            return isinstance(self.receive(Basic.Ack, Basic.Nack), Basic.Ack)
        return None

    def fill(self, queue, bodies, **options):
        return [self.publish("", queue, body, **options) for body in bodies]

    def _pump(self):
        if self._closed:
            raise self._closed
        self.peer.pump()
