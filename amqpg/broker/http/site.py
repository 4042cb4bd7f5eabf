"""What each path of the status port answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any

from amqpg.broker import definitions
from amqpg.broker.http import metrics, page
from amqpg.broker.http.history import History
from amqpg.broker.http.server import HEADERS, HTTPServer
from amqpg.broker.http.streaming import json_chunks
from amqpg.broker.http.visitors import CHALLENGE, HTTPError, Request, RequestGuard
from amqpg.broker.node import Node
from amqpg.broker.notifier import Notifier
from amqpg.broker.stats import Stats
from amqpg.broker.tls import BrokerTLS
from amqpg.errors import BrokerError

_PAGE = page.html("status")
_TEXT = "text/plain; charset=utf-8"
_HEADERS = [*HEADERS, ("Content-Security-Policy", page.POLICY)]
_HEADER_OF = {
    HTTPStatus.UNAUTHORIZED: CHALLENGE,
    HTTPStatus.METHOD_NOT_ALLOWED: ("Allow", "GET, HEAD"),
}

#: The content type and the body.
_Content = tuple[str, Iterable[bytes]]


class StatusServer(HTTPServer):
    def __init__(
        self,
        node: Node,
        notifier: Notifier,
        host: str,
        port: int,
        names: Iterable[str],
        tls: BrokerTLS | None,
    ) -> None:
        super().__init__(host, port, tls)
        self._node = node
        self._notifier = notifier
        self._guard = RequestGuard(node.context, host, names, self.is_exposed)
        self._history = history = History(node)
        self._paths: dict[str, Callable[[set[str]], _Content]] = {
            "/": lambda _: ("text/html; charset=utf-8", [_PAGE]),
            "/stats.json": self._stats_json,
            "/history.json": lambda vhosts: _json(history.series(vhosts)),
            "/metrics": self._metrics,
            "/definitions.json": self._definitions,
        }

    def close(self) -> None:
        super().close()
        self._history.close()

    def respond(self, request: Request, start_response: Callable[..., Any]) -> Iterable[bytes]:
        try:
            status, (kind, body) = HTTPStatus.OK, self._answer(request)
        except HTTPError as refusal:
            status, kind = refusal.status, _TEXT
            body = [f"{refusal}\n".encode(errors="backslashreplace")]
        headers = [("Content-Type", kind), *_HEADERS]
        if isinstance(body, list):
            headers.append(("Content-Length", str(len(body[0]))))
        if status in _HEADER_OF:
            headers.append(_HEADER_OF[status])
        start_response(f"{status.value} {status.phrase}", headers)
        return [] if request["REQUEST_METHOD"] == "HEAD" else body

    def _answer(self, request: Request) -> _Content:
        if request["PATH_INFO"] != "/healthz":  # a load balancer's probe may give any name
            self._guard.check_host(request)
        if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            raise HTTPError(HTTPStatus.METHOD_NOT_ALLOWED, "the status port is read-only")
        if request["PATH_INFO"] == "/healthz":  # probes have no login, and learn one bit
            if self._node.services.store.failure is not None:
                raise HTTPError(HTTPStatus.SERVICE_UNAVAILABLE, "failing")
            return _TEXT, [b"ok\n"]
        if request["PATH_INFO"] not in self._paths:
            raise HTTPError(HTTPStatus.NOT_FOUND, f"try /healthz, {', '.join(self._paths)}")
        self.give_way()
        return self._paths[request["PATH_INFO"]](self._guard.visible_vhosts(request))

    def _stats(self, vhosts: set[str]) -> Stats:
        return Stats(self._node, self._notifier, vhosts, self.give_way)

    def _stats_json(self, vhosts: set[str]) -> _Content:
        stats = self._stats(vhosts)
        return _json(stats.summary() | stats.listings())

    def _metrics(self, vhosts: set[str]) -> _Content:
        return metrics.CONTENT_TYPE, metrics.render(self._stats(vhosts))

    def _definitions(self, vhosts: set[str]) -> _Content:
        visible = [host for name, host in self._node.context.vhosts.items() if name in vhosts]
        registry = self._node.context.access.registry
        # No user is among them, so no password's hash leaves by this port.
        sections = ("vhosts", "policies", "operator_policies", "vhost_limits")
        inside = [
            d for each in sections for host in visible for d in registry.find(each, host.name)
        ]
        try:
            return _json(definitions.export(visible, inside, self.give_way))
        except BrokerError as error:
            raise HTTPError(HTTPStatus.CONFLICT, str(error)) from None


def _json(data: dict[str, Any]) -> _Content:
    return "application/json", json_chunks(data)
