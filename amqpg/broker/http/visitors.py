"""Who is asking an HTTP port, and which virtual hosts the status port shows them."""

from __future__ import annotations

import base64
import ipaddress
import re
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any

from amqpg.broker.access.control import Access, Login, is_loopback
from amqpg.broker.protocol.context import Context

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\s:\[\]]+))(?::[0-9]*)?")
_PROXY_HEADERS = ("HTTP_FORWARDED", "HTTP_X_FORWARDED_FOR", "HTTP_X_REAL_IP")

CHALLENGE = ("WWW-Authenticate", 'Basic realm="amqpg", charset="UTF-8"')

Request = Mapping[str, Any]


class HTTPError(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class RequestGuard:
    def __init__(self, context: Context, host: str, names: Iterable[str], exposed: bool) -> None:
        self._context = context
        self._names = {name.lower() for name in ("localhost", host, *names)}
        self._exposed = exposed

    def check_host(self, request: Request) -> None:
        """Another site can point its own name at this port, and so read it from a browser.

        It cannot do that with a bare address.
        """
        host = _host(request)
        if not host or not (host in self._names or _is_address(host)):
            reason = "unknown Host; to allow a name, give --status-name or status_names="
            raise HTTPError(HTTPStatus.MISDIRECTED_REQUEST, reason)

    def visible_vhosts(self, request: Request) -> set[str]:
        access, vhosts = self._context.access, list(self._context.vhosts)
        if _is_local(request) and not self._exposed:
            return set(vhosts)
        login = basic_login(request)
        if login is None or not admit(self._context, login, request, "status"):
            raise HTTPError(HTTPStatus.UNAUTHORIZED, "log in as one of the broker's users")
        user = login.username
        visible = {v for v in vhosts if access.allows(Access(user, v, "connect", "vhost", v))}
        if not visible:
            raise HTTPError(HTTPStatus.FORBIDDEN, "this user may enter no virtual host")
        return visible


def admit(context: Context, login: Login, request: Request, port: str) -> bool:
    # Behind a proxy on this machine, a remote guest would pass for a local one. So would a page of
    # another site that has pointed its own name at this machine.
    may_try = login.username != "guest" or context.access.allows_remote_guest or _is_local(request)
    if may_try and context.access.admits(login):
        return True
    context.log.warning(f"refused the {port} login of %.100r from %s", login.username, login.host)
    return False


def _host(request: Request) -> str:
    match = _HOST.fullmatch(request.get("HTTP_HOST", "").lower())
    return (match[1] or match[2]) if match else ""


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _is_local(request: Request) -> bool:
    host = _host(request)
    return (
        is_loopback(request["REMOTE_ADDR"])
        and (host == "localhost" or (_is_address(host) and is_loopback(host)))
        and not any(header in request for header in _PROXY_HEADERS)
    )


def basic_login(request: Request) -> Login | None:
    scheme, _, token = request.get("HTTP_AUTHORIZATION", "").partition(" ")
    try:
        pair = base64.b64decode(token, validate=True).decode("utf-8", "surrogateescape")
    except ValueError:
        return None
    username, colon, password = pair.partition(":")
    if scheme.lower() != "basic" or not colon:
        return None
    return Login(username, password, request["REMOTE_ADDR"])
