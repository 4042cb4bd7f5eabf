"""An HTTP port. It shares the broker's hub, so each visit is bounded, and takes turns."""

from __future__ import annotations

import errno
import io
import logging
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

import gevent
import gevent.ssl
from gevent.pool import Pool
from gevent.pywsgi import WSGIHandler, WSGIServer

from amqpg.broker.access.control import is_loopback
from amqpg.broker.http.streaming import Turns
from amqpg.broker.listener import Listener, listen
from amqpg.broker.model.pausing import Pause
from amqpg.broker.tls import BrokerTLS

log = logging.getLogger("amqpg.broker")

#: Those of every answer.
HEADERS = [
    ("Cache-Control", "no-store"),
    ("Connection", "close"),  # a visit's limits cover one request
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
]

_MOST_VISITS = 256
#: How long a visitor may keep us waiting. Each `_SLOWEST_RATE` bytes that pass win a second back.
_VISIT_SECONDS = 15
_SLOWEST_RATE = 16 * 1024
#: The most bytes that are read of the request line with the headers; and of what follows.
_MAX_HEAD = 64 * 1024
_MAX_REST = 64 << 20


class _Visit(io.RawIOBase):
    """A socket as gevent's handler uses it. The broker's own time is not held against it."""

    def __init__(self, socket: Any, give_way: Pause) -> None:
        self._socket = socket
        self._give_way = give_way
        self._patience: float = _VISIT_SECONDS
        self.bytes_left = _MAX_HEAD

    def makefile(self, *_: object) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.bytes_left <= 0:
            raise ConnectionResetError(errno.ECONNRESET, "the request is too long")
        size: int = self._wait_for(self._socket.recv_into, buffer)
        self.bytes_left -= size
        return size

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._wait_for(self._socket.send, rest) :]

    def _wait_for(self, transfer: Callable[[Any], int], data: Any) -> int:
        self._give_way()
        began, patience = monotonic(), self._patience
        if patience <= 0:
            raise _too_slow()
        self._patience = 0  # which stands if this transfer fails
        with gevent.Timeout(patience, _too_slow()):
            size = transfer(data)
        change = size / _SLOWEST_RATE - (monotonic() - began)
        self._patience = min(patience + change, _VISIT_SECONDS)
        return size


def _too_slow() -> OSError:
    """Kept in a variable, it would be a cycle with the frame that raises it."""
    return ConnectionResetError(errno.ECONNRESET, "the visitor is too slow")


class _Handler(WSGIHandler):
    socket: Any

    def read_request(self, raw_requestline: str) -> Any:
        try:
            return super().read_request(raw_requestline)
        except OSError:  # gevent would print it
            return False

    def get_environ(self) -> Any:
        self.socket.bytes_left = _MAX_REST
        environ = super().get_environ()
        environ["RAW_URI"] = self.path  # in PATH_INFO, %2F has become a slash
        return environ

    def log_request(self) -> None:
        """Polls would fill the log."""

    def handle_error(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, (OSError, gevent.GreenletExit)):  # in the middle of an answer
            self.close_connection = True
        else:
            super().handle_error(kind, error, traceback)

    def log_error(self, msg: str, *args: Any) -> None:
        """What is wrong with a request is left out, since that may quote a password."""
        log.debug("a malformed HTTP request from %s", self.client_address)


class _Server(WSGIServer):
    """It is never started: a `Listener` accepts the sockets, and hands them over."""

    handler_class = _Handler

    def update_environ(self) -> None:
        """gevent would look up this machine's name, which nothing here needs."""


class HTTPServer:
    """Make it, and close it, on the broker's hub. A subclass supplies the WSGI application."""

    def __init__(self, host: str, port: int, tls: BrokerTLS | None) -> None:
        context = tls.context(gevent.ssl.SSLContext) if tls else None
        listener = listen(host, port)
        address, self.port = listener.getsockname()[:2]
        self.host = host
        self.is_exposed = not is_loopback(address)
        # Logins cross the network here, and must be no worse off than on the broker's own port.
        self._tls = context if self.is_exposed else None
        self.scheme = "https" if self._tls else "http"
        self.give_way = Turns().give_way
        self._visits = Pool(_MOST_VISITS)
        self._server = _Server(listener, self.respond, log=None)
        self._listener = Listener(listener, self._serve, self._visits)
        self._listener.start()

    def respond(
        self, environ: dict[str, Any], start_response: Callable[..., Any]
    ) -> Iterable[bytes]:
        raise NotImplementedError

    def reload_certificate(self, tls: BrokerTLS) -> None:
        if self._tls is not None:
            self._tls = tls.context(gevent.ssl.SSLContext)

    def _serve(self, socket: Any, peer: Any) -> None:
        try:
            if self._tls is not None:
                self.give_way()
                with gevent.Timeout(_VISIT_SECONDS, TimeoutError("no TLS handshake")):
                    socket = self._tls.wrap_socket(socket, server_side=True)
            visit: Any = _Visit(socket, self.give_way)
            self._server.handle(visit, peer)
        except OSError as error:
            log.debug("port %d: dropped %s: %s", self.port, peer[0], error)
        finally:
            socket.close()

    def close(self) -> None:
        """It does not yield or write, so a forked child may call it."""
        self._listener.close()
        self._visits.kill(block=False)

    def join(self) -> None:
        self._visits.join()
