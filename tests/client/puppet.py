"""A broker that says only what a test tells it to, for orders of events that real ones hide."""

import gevent
from gevent.queue import Queue
from gevent.server import StreamServer

from amqpg.codec import frames, methods
from amqpg.codec.method import decode_method

_ANSWERS = {
    methods.ConnectionStartOk: methods.ConnectionTune(2047, 131072, 0),
    methods.ConnectionOpen: methods.ConnectionOpenOk(),
    methods.ConnectionClose: methods.ConnectionCloseOk(),
    methods.ChannelOpen: methods.ChannelOpenOk(),
    methods.ChannelClose: methods.ChannelCloseOk(),
    methods.ConfirmSelect: methods.ConfirmSelectOk(),
}


class Puppet:
    """Opens connections and channels by itself. Publishes are left for the test to answer."""

    def __enter__(self):
        self._server = StreamServer(("127.0.0.1", 0), self._serve)
        self._server.start()
        self.url = f"amqp://127.0.0.1:{self._server.server_port}/"
        self._publishes = Queue()
        return self

    def __exit__(self, *exc_info):
        self._server.stop(timeout=0)

    def await_publishes(self, count):
        with gevent.Timeout(30):
            for _ in range(count):
                self._socket, self._channel = self._publishes.get()

    def say(self, *said):
        """Send methods, or raw bytes, to where the last publish came from."""
        parts = (each if isinstance(each, bytes) else each.frame(self._channel) for each in said)
        self._socket.sendall(b"".join(parts))

    def _serve(self, socket, address):
        socket.recv(8)
        socket.sendall(methods.ConnectionStart(0, 9, {}, b"PLAIN", b"en_US").frame(0))
        parser = frames.FrameParser(131072)
        while data := socket.recv(65536):
            parser.feed(data)
            while parser.advance():
                if parser.kind == frames.METHOD:
                    method = decode_method(parser.payload)
                    if isinstance(method, methods.BasicPublish):
                        self._publishes.put((socket, parser.channel))
                    elif answer := _ANSWERS.get(type(method)):
                        socket.sendall(answer.frame(parser.channel))
