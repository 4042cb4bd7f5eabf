"""From a request to its endpoint, and from what that returns or raises to an answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from http import HTTPStatus
from io import BytesIO
from typing import IO, Any
from urllib.parse import unquote_to_bytes

from werkzeug import Request, Response
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound, RequestEntityTooLarge
from werkzeug.routing import BaseConverter, Map

from amqpg.broker.http.api import (
    bindings,
    connections,
    console,
    definitions,
    delayed,
    entries,
    health,
    messages,
    overview,
    parked,
    topology,
)
from amqpg.broker.http.api.endpoint import Call, Endpoint, Port
from amqpg.broker.http.api.errors import (
    APIError,
    LoginRequired,
    bad_request,
    from_refusal,
    not_allowed,
    not_found,
)
from amqpg.broker.http.api.listing import json_response, one
from amqpg.broker.http.api.login import check_same_origin, logged_in_user
from amqpg.broker.http.api.rates import Rates
from amqpg.broker.http.history import History
from amqpg.broker.http.server import HEADERS, HTTPServer
from amqpg.broker.http.visitors import CHALLENGE
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.node import Node
from amqpg.broker.tls import BrokerTLS
from amqpg.errors import BrokerError, DecodeError, EncodeError

_MODULES = (
    bindings,
    connections,
    console,
    definitions,
    delayed,
    entries,
    health,
    messages,
    overview,
    parked,
    topology,
)
_WITHOUT_TAG = {
    "management": "Not management user",
    "policymaker": "User not authorised to access object",
    "monitoring": "Not monitor user",
    "administrator": "Not administrator user",
}


class _Name(BaseConverter):
    """Paths are matched as they were sent, so that an escaped slash stays inside its name."""

    def to_python(self, value: str) -> str:
        name = unquote_to_bytes(value.encode("latin-1"))
        if len(name) > 255:
            raise bad_request(f"a name in the path is {len(name)} bytes long; AMQP allows 255")
        return name.decode("utf-8", "surrogateescape")


class _ExchangeName(_Name):
    regex = "[^/]*"
    part_isolating = True

    def to_python(self, value: str) -> str:
        name = super().to_python(value)
        return "" if name == "amq.default" else name


_PATHS = Map(
    [rule for module in _MODULES for rule in module.routes.rules],
    converters={"default": _Name, "exchange": _ExchangeName},
    merge_slashes=False,
).bind("")


class _Request(Request):
    def _get_file_stream(self, *args: Any, **kwargs: Any) -> IO[bytes]:
        """An upload stays in memory, since the hub must not wait for a disk."""
        return BytesIO()


class ManagementServer(HTTPServer):
    """`others` are the broker's AMQP ports, by RabbitMQ's names for their protocols."""

    def __init__(
        self, node: Node, host: str, port: int, tls: BrokerTLS | None, others: dict[str, int | None]
    ) -> None:
        self._certificate_ends = tls.expiry() if tls else None
        super().__init__(host, port, tls)
        self._node = node
        self._ports = [Port(name, node.context.settings.host, n) for name, n in others.items() if n]
        self._ports.append(Port(self.scheme, host, self.port))
        self._rates = Rates(node, self.give_way)
        self._history = History(node)

    def reload_certificate(self, tls: BrokerTLS) -> None:
        ends = tls.expiry()
        super().reload_certificate(tls)
        self._certificate_ends = ends

    def close(self) -> None:
        super().close()
        self._rates.close()
        self._history.close()

    def respond(
        self, environ: dict[str, Any], start_response: Callable[..., Any]
    ) -> Iterable[bytes]:
        request = _Request(environ, populate_request=False)
        try:
            response = self._answer(request)
        except Exception as exception:
            response = self._error_response(request, exception)
        # Werkzeug would write the phrase in capitals, and some clients compare it.
        response.status = f"{response.status_code} {HTTPStatus(response.status_code).phrase}"
        response.headers.extend(HEADERS)
        return response(environ, start_response)

    def _answer(self, request: Request) -> Response:
        if console.wants_page(request):
            return console.page_response()
        check_same_origin(request)
        user = logged_in_user(self._node.context, request)
        operator = self._node.operator(user, self.give_way)
        endpoint: Endpoint
        endpoint, names = _PATHS.match(
            console.requested_path(request) or _path(request), request.method
        )
        for tag in ("management", endpoint.tag):
            if not operator.has_tag(tag):
                raise not_allowed(_WITHOUT_TAG[tag])
        request.max_content_length = endpoint.max_body
        shared = self._node, self._ports, self._certificate_ends, self._rates, self._history
        call = Call(request, user, operator, *shared, self.give_way)
        answer = endpoint.function(call, **names)
        if answer is None:
            return Response(status=204)
        return answer if isinstance(answer, Response) else one(call, answer)

    def _error_response(self, request: Request, exception: Exception) -> Response:
        error = _as_api_error(request, exception)
        if error is None:
            text = "a bug in the broker fails the request %s %.200r"
            self._node.context.log.error(text, request.method, _path(request), exc_info=True)
            error = APIError(500, "internal_server_error", "see the broker's log")
        response = json_response(error.document, error.status)
        # A challenge would make the browser show its own login box over the console's.
        if isinstance(exception, LoginRequired) and request.path != console.PATH:
            response.headers.add(*CHALLENGE)
        if isinstance(exception, MethodNotAllowed):
            response.allow.update(sorted(exception.valid_methods or ()))
        return response


def _path(request: Request) -> str:
    """Slashes at either end do not count."""
    path: str = request.environ["RAW_URI"].partition("?")[0]
    return "/" + path.strip("/")


def _as_api_error(request: Request, exception: Exception) -> APIError | None:
    if isinstance(exception, APIError):
        return exception
    if isinstance(exception, Refusal):
        return from_refusal(exception, request.method)
    if isinstance(exception, (BrokerError, DecodeError, EncodeError)):
        return bad_request(str(exception))
    if isinstance(exception, NotFound):
        return not_found()
    if isinstance(exception, RequestEntityTooLarge):
        reason = f"the body may have at most {request.max_content_length} bytes"
        return APIError(413, "payload_too_large", reason)
    if isinstance(exception, HTTPException):
        error = exception.name.lower().replace(" ", "_")
        return APIError(exception.code or 400, error, str(exception.description))
    return None
