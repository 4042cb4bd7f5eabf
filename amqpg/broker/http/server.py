"""The status port's socket. It shares the broker's hub, so each visit is bounded."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

import gevent
import gevent.ssl
from gevent.pool import Pool
from gevent.pywsgi import WSGIHandler, WSGIServer

from amqpg.broker.access.control import is_loopback
from amqpg.broker.http.history import History
from amqpg.broker.http.site import Site
from amqpg.broker.http.visitors import RequestGuard
from amqpg.broker.listener import Listener, listen
from amqpg.broker.node import Node
from amqpg.broker.notifier import Notifier
from amqpg.broker.tls import BrokerTLS

log = logging.getLogger("amqpg.broker")

_MOST_VISITS = 256
_VISIT_SECONDS = 15


class _Handler(WSGIHandler):
    def log_request(self) -> None:
        """Polls would fill the log."""

    def handle_error(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, (gevent.Timeout, gevent.GreenletExit)):  # in the middle of an answer
            self.close_connection = True
        else:
            super().handle_error(kind, error, traceback)

    def log_error(self, msg: str, *args: Any) -> None:
        log.debug("status port: bad request: %r", args)


class _Server(WSGIServer):
    """It is never started: a `Listener` accepts the sockets, and hands them over."""

    handler_class = _Handler

    def update_environ(self) -> None:
        """gevent would look up this machine's name, which nothing here needs."""


class StatusServer:
    """Make it, and close it, on the broker's hub."""

    def __init__(
        self,
        node: Node,
        notifier: Notifier,
        host: str,
        port: int,
        names: Iterable[str],
        tls: BrokerTLS | None,
    ) -> None:
        listener = listen(host, port)
        address, self.port = listener.getsockname()[:2]
        exposed = not is_loopback(address)
        # Logins cross the network here, and must be no worse off than on the broker's own port.
        self._tls = tls.context(gevent.ssl.SSLContext) if tls and exposed else None
        self.scheme = "https" if self._tls else "http"
        self._history = History(node)
        guard = RequestGuard(node.context, host, names, exposed)
        self._visits = Pool(_MOST_VISITS)
        site = Site(node, notifier, guard, self._history)
        self._server = _Server(listener, site, log=None)
        self._listener = Listener(listener, self._serve, self._visits)
        self._listener.start()

    def _serve(self, socket: Any, peer: Any) -> None:
        try:
            with gevent.Timeout(_VISIT_SECONDS, False):
                if self._tls is not None:
                    socket = self._tls.wrap_socket(socket, server_side=True)
                self._server.handle(socket, peer)
        except OSError as error:
            log.debug("status port: dropped %s: %s", peer[0], error)
        finally:
            socket.close()

    def close(self) -> None:
        """It does not yield or write, so a forked child may call it."""
        self._listener.close()
        self._history.close()
        self._visits.kill(block=False)

    def join(self) -> None:
        self._visits.join()
