"""The loopback proxy through which every network fault is injected.

It runs on the test's own hub. A direction is "up" (client to broker), "down" or "both". A fault
applies to the open connections and to later ones, until `restore()`; to harm just one
connection, call the same method on one of `proxy.links`.
"""

import contextlib
import struct
import time
from urllib.parse import urlsplit

import gevent
from gevent import socket
from gevent.event import Event
from gevent.pool import Group
from gevent.queue import Queue

_CHUNK = 65536


class Proxy:
    """Stands before the broker at `target`, a loopback URL. Clients dial `url`."""

    def __init__(self, target):
        self.target = target
        self.links = []  # every connection let through, oldest first
        self.refused = 0
        self._refusing = False
        self._faults = []
        self._greenlets = Group()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self._greenlets.spawn(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    @property
    def url(self):
        parts = urlsplit(self.target)
        login, at, _ = parts.netloc.rpartition("@")
        return parts._replace(netloc=f"{login}{at}127.0.0.1:{self.port}").geturl()

    @property
    def connections(self):
        """How many connections were ever let through."""
        return len(self.links)

    @property
    def open_connections(self):
        return sum(link.is_open for link in self.links)

    @property
    def sent(self):
        """All that clients wrote, connection after connection, whether or not it arrived."""
        return b"".join(link.sent for link in self.links)

    @property
    def received(self):
        """All that the broker wrote, likewise."""
        return b"".join(link.received for link in self.links)

    def delay(self, seconds, direction="both"):
        """Add latency."""
        self._inject(lambda link: link.delay(seconds, direction))

    def throttle(self, bytes_per_second, direction="both"):
        """Limit each connection's speed."""
        self._inject(lambda link: link.throttle(bytes_per_second, direction))

    def hold(self, direction="both"):
        """Stop passing bytes, and soon stop reading. `restore()` passes them all on."""
        self._inject(lambda link: link.hold(direction))

    def black_hole(self, direction="both"):
        """Swallow bytes and closes. `restore()` mends only later connections."""
        self._inject(lambda link: link.black_hole(direction))

    def cut_at(self, marker, direction="up"):
        """Reset a connection instead of passing on the read that completes `marker`."""
        self._inject(lambda link: link.cut_at(marker, direction))

    def cut(self):
        """Reset the open connections. Later ones work."""
        for link in list(self.links):
            link.cut()

    def refuse(self):
        """Reset later connections as they arrive, and count them in `refused`."""
        self._refusing = True

    def restore(self):
        self._refusing = False
        self._faults.clear()
        for link in self.links:
            link.restore()

    def close(self):
        self._greenlets.kill()
        self._listener.close()
        self.cut()

    def _inject(self, fault):
        self._faults.append(fault)
        for link in self.links:
            fault(link)

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._refusing:
                self.refused += 1
                _reset(client)
                continue
            link = Link(client)
            for fault in self._faults:
                fault(link)
            self.links.append(link)
            self._greenlets.spawn(link.run, urlsplit(self.target).port)


class Link:
    """One client's connection to the broker."""

    def __init__(self, client):
        self._client, self._broker = client, socket.socket()
        self._up = _Stream(client, self._broker, self.cut)
        self._down = _Stream(self._broker, client, self.cut)
        self._pumps = Group()
        self._was_cut = False

    @property
    def is_open(self):
        """Whether the client still holds its end."""
        return not (self._was_cut or self._up.ended)

    @property
    def sent(self):
        return bytes(self._up.record)

    @property
    def received(self):
        return bytes(self._down.record)

    def delay(self, seconds, direction="both"):
        for stream in self._streams(direction):
            stream.latency = seconds

    def throttle(self, bytes_per_second, direction="both"):
        for stream in self._streams(direction):
            stream.speed = bytes_per_second

    def hold(self, direction="both"):
        for stream in self._streams(direction):
            stream.flowing.clear()

    def black_hole(self, direction="both"):
        for stream in self._streams(direction):
            stream.swallowing = True

    def cut_at(self, marker, direction="up"):
        for stream in self._streams(direction):
            stream.marker = marker

    def cut(self):
        if not self._was_cut:
            self._was_cut = True
            _reset(self._client)
            _reset(self._broker)
            self._pumps.kill(block=False)

    def restore(self):
        for stream in self._streams("both"):
            stream.latency, stream.speed, stream.marker = 0.0, None, None
            stream.flowing.set()

    def run(self, port):
        try:
            self._broker.connect(("127.0.0.1", port))
            for end in (self._client, self._broker):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError:
            self.cut()
            return
        for stream in self._streams("both"):
            self._pumps.spawn(stream.read)
            self._pumps.spawn(stream.write)
        self._pumps.join()
        self._client.close()
        self._broker.close()

    def _streams(self, direction):
        return {"up": [self._up], "down": [self._down], "both": [self._up, self._down]}[direction]


class _Stream:
    """One direction of a link. The queue is short, so a slow end pushes back on the other."""

    def __init__(self, source, sink, cut):
        self._source, self._sink, self._cut = source, sink, cut
        self._chunks = Queue(16)
        self.record = bytearray()
        self.ended = False
        self.latency = 0.0
        self.speed = None
        self.marker = None
        self.swallowing = False
        self.flowing = Event()
        self.flowing.set()

    def read(self):
        while not self.ended:
            try:
                chunk = self._source.recv(_CHUNK)
            except OSError:
                chunk = b""
            self.ended = not chunk
            self.record += chunk
            if self.marker and self.marker in self.record[-(len(chunk) + len(self.marker) - 1) :]:
                self._cut()
                return
            self._chunks.put((time.monotonic() + self.latency, chunk))
        self._chunks.put(StopIteration)

    def write(self):
        for due, chunk in self._chunks:
            if (wait := due - time.monotonic()) > 0:
                gevent.sleep(wait)
            if self.speed:
                gevent.sleep(len(chunk) / self.speed)
            self.flowing.wait()
            if self.swallowing:
                continue
            # A sink that has gone shows as the end of the opposite stream.
            with contextlib.suppress(OSError):
                if chunk:
                    self._sink.sendall(chunk)
                else:
                    self._sink.shutdown(socket.SHUT_WR)


def _reset(sock):
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
