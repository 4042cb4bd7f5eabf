"""A listening socket, with a greenlet for each connection."""

from __future__ import annotations

import _socket
import errno
import resource
from collections.abc import Callable
from contextlib import closing
from typing import Any

from gevent import socket
from gevent.server import StreamServer

from amqpg.broker.bounded_log import BoundedLog
from amqpg.errors import BrokerError
from amqpg.net.timer import LoopTimer

_BACKLOG = 4096
_PAUSE = 0.1
_RESERVE = 64


def listen(host: str, port: int) -> socket.socket:
    try:
        # Resolved directly: gevent's resolver would leave a thread pool behind.
        # And given as bytes, since text loads the IDNA codec with its tables.
        name = host.encode("ascii" if host.isascii() else "idna")
        found = _socket.getaddrinfo(name or None, port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE)
        # For a name with both kinds of address, IPv4 is the one that every client tries.
        family, _, _, _, address = min(found, key=lambda item: item[0] != socket.AF_INET)
        listener = socket.socket(family)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen(_BACKLOG)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        why = error.strerror
        if error.errno == errno.EADDRINUSE:
            why = "the port is in use; stop what holds it, or choose another (0 picks a free one)"
        raise BrokerError(f"cannot listen on {host}:{port}: {why}") from None
    listener.setblocking(False)
    return listener


class Listener(StreamServer):
    """It leaves the process's last descriptors to the store. New clients wait in the backlog."""

    def __init__(
        self, listening: socket.socket, serve: Callable[[Any, Any], None], spawn: Any
    ) -> None:
        super().__init__(listening, serve, spawn=spawn)
        self.port: int = listening.getsockname()[1]
        self._failing = False
        self._pause = LoopTimer(self.start_accepting)
        self._log = BoundedLog()

    @property
    def is_full(self) -> bool:
        return self._pause.is_pending

    def do_read(self) -> Any:
        try:
            _check_reserve()
            accepted = super().do_read()
        except OSError as error:  # most often out of descriptors, which closing clients will mend
            if not self._failing:
                self._log.error("cannot accept connections for now: %s", error)
            self._failing = True
            self.stop_accepting()
            self._pause.start(_PAUSE)
            return None
        self._failing = False
        return accepted

    def close(self) -> None:
        self._pause.cancel()
        super().close()


def _check_reserve() -> None:
    """A new descriptor gets the lowest free number, so a high one shows that few are left."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    with closing(_socket.socket()) as probe:
        if 0 < limit - min(_RESERVE, limit // 4) <= probe.fileno():
            raise OSError(f"nearly all of the {limit} file descriptors are in use (see ulimit -n)")
