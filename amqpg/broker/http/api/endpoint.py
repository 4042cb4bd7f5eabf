"""What an endpoint is given, and how it says which requests are its own."""

from __future__ import annotations

import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from werkzeug import Request, Response
from werkzeug.routing import Rule

from amqpg.broker.http.api.body import MAX_BODY, Body, read_body
from amqpg.broker.http.api.errors import lacking, not_allowed, not_found
from amqpg.broker.http.api.rates import Rates
from amqpg.broker.http.history import History
from amqpg.broker.model.pausing import Pause, paced
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.node import Node
from amqpg.broker.operations.operator import Operator

#: What stands where RabbitMQ names one of its cluster's nodes.
NODE_NAME = f"amqpg@{socket.gethostname().partition('.')[0]}"

Row = dict[str, Any]
#: An object to send as JSON, or None for 204.
Answer = Response | Row | None
F = TypeVar("F", bound=Callable[..., Answer])


@dataclass(frozen=True)
class Endpoint:
    function: Callable[..., Answer]
    #: The least tag that its callers need.
    tag: str
    max_body: int


class Routes:
    """A module's endpoints. Each takes the `Call`, and then the names in its path."""

    def __init__(self) -> None:
        self.rules: list[Rule] = []

    def add(
        self, method: str, *paths: str, tag: str = "management", max_body: int = MAX_BODY
    ) -> Callable[[F], F]:
        def register(function: F) -> F:
            endpoint = Endpoint(function, tag, max_body)
            self.rules += [Rule(f"/api/{p}", methods=[method], endpoint=endpoint) for p in paths]
            return function

        return register


@dataclass(frozen=True)
class Port:
    """One on which the broker listens."""

    protocol: str
    address: str
    number: int


@dataclass(frozen=True)
class Call:
    """One request of a user who has logged in."""

    request: Request
    user: str
    operator: Operator
    node: Node
    ports: list[Port]
    #: When the broker's TLS certificate ends, in seconds since the epoch.
    certificate_ends: float | None
    rates: Rates
    history: History
    pause: Pause

    def body(self) -> Body:
        """Read it before looking into the model, which may change while the client sends."""
        return read_body(self.request.stream, self.pause)

    def is_set(self, parameter: str) -> bool:
        return self.request.args.get(parameter, "").lower() == "true"

    def may_see(self, vhost: str) -> bool:
        """Whether the user may see the queues, exchanges and bindings there."""
        return self.operator.has_tag("administrator") or self.operator.may_enter(vhost)

    def vhost(self, name: str) -> VirtualHost:
        allowed = name not in self.node.context.vhosts or self.may_see(name)
        vhost = self.node.context.vhosts.get(name)
        if vhost is None:
            is_change = self.request.method in ("PUT", "POST")
            raise lacking("vhost_not_found") if is_change else not_found()
        if not allowed:
            raise not_allowed("User not authorised to access virtual host")
        return vhost

    def vhosts(self, name: str | None) -> list[VirtualHost]:
        """The one that the path names, or else all that the user may see, in order."""
        if name is not None:
            return [self.vhost(name)]
        everything = paced(sorted(self.node.context.vhosts.items()), self.pause)
        return [vhost for name, vhost in everything if self.may_see(name)]

    def monitored_vhosts(self) -> list[VirtualHost]:
        """Those whose totals the user may see."""
        if self.operator.has_tag("monitoring"):
            return [vhost for _, vhost in sorted(self.node.context.vhosts.items())]
        return self.vhosts(None)


def put_answer(created: bool) -> Answer:
    return Response(status=201) if created else None
