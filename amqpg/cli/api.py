"""A client of RabbitMQ's management API, which amqpg's broker serves too."""

from __future__ import annotations

import base64
import functools
import http.client
import json
import ssl
from collections.abc import Callable
from contextlib import closing
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import click

from amqpg.cli.connecting import timeout_option, url_option
from amqpg.cli.terminal import UNREACHABLE, Failure
from amqpg.client.url import Address, parse_urls

#: The API's port beside each of AMQP's standard ones.
_USUAL_PORTS = {5672: 15672, 5671: 15671}


class Refused(Failure):
    def __init__(self, message: str, status: int, reason: str) -> None:
        is_login = status == 401 and reason.lower() in ("login failed", "not_authorized", "")
        super().__init__(f"{message}: {reason or status}", UNREACHABLE if is_login else 1)
        self.status = status
        self.reason = reason


def path(*names: str) -> str:
    return "/".join(quote(name, "", errors="surrogateescape") for name in names)


class API:
    """What `url` leaves out comes from the broker's AMQP address: the login, and whom to trust."""

    def __init__(self, url: str | None, broker: Address, timeout: float, flag: str) -> None:
        try:
            parts = urlsplit(url or _usual_url(broker, flag))
            self._host, self._port = parts.hostname or "", parts.port
            if parts.scheme not in ("http", "https") or not self._host or "@" in parts.path:
                raise ValueError
            if parts.query or parts.fragment:
                raise ValueError
        except ValueError:  # whose text may quote the password
            example = "http://USER:PASSWORD@HOST:15672/, with any / ? # or @ of the login escaped"
            raise click.UsageError(f"{flag} is like {example}") from None
        login = broker.username, broker.password
        if parts.username is not None:
            login = unquote(parts.username), unquote(parts.password or "")
        self.user = login[0]
        self.vhost = broker.vhost
        self._login = base64.b64encode(":".join(login).encode(errors="surrogateescape")).decode()
        self._root = parts.path.rstrip("/").removesuffix("/api") + "/api/"
        self._tls = _tls_context(broker) if parts.scheme == "https" else None
        self._timeout = timeout
        self._shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"

    def __str__(self) -> str:
        return self._shown

    def get(self, target: str) -> Any:
        return self.request("GET", target)

    def request(self, method: str, target: str, body: object = None, **headers: str) -> Any:
        headers |= {"Authorization": f"Basic {self._login}", "Content-Type": "application/json"}
        try:
            with closing(self._connection()) as connection:
                data = None if body is None else json.dumps(body).encode()
                connection.request(method, self._root + target, data, headers)
                response = connection.getresponse()
                status, data = response.status, response.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Failure(f"no management API answers at {self}: {error}", UNREACHABLE) from None
        try:
            answer = json.loads(data) if data else None
        except ValueError:
            raise Failure(
                f"{self} is no management API: it answers {status}, and not in JSON;"
                " amqpg's broker needs --management-port"
            ) from None
        if status >= 300:
            reason = answer.get("reason") if isinstance(answer, dict) else None
            what = f"{self} refused {method} {unquote(target.partition('?')[0])}"
            raise Refused(what, status, str(reason or "").strip())
        return answer

    def _connection(self) -> http.client.HTTPConnection:
        if self._tls is None:
            return http.client.HTTPConnection(self._host, self._port or 80, self._timeout)
        return http.client.HTTPSConnection(
            self._host, self._port or 443, timeout=self._timeout, context=self._tls
        )


def _usual_url(broker: Address, flag: str) -> str:
    # Beside a broker on another port, the usual one may belong to a different broker.
    if broker.port not in _USUAL_PORTS:
        raise click.UsageError(f"give {flag}, since the broker at {broker} is on an unusual port")
    host = str(broker).rpartition(":")[0]
    return f"http{'s' if broker.secure else ''}://{host}:{_USUAL_PORTS[broker.port]}/"


def _tls_context(broker: Address) -> ssl.SSLContext:
    files = broker.tls
    context = ssl.create_default_context(cafile=files.get("ca"), capath=files.get("ca_directory"))
    if "certificate" in files:
        password = files.get("key_password") or ""
        context.load_cert_chain(files["certificate"], files.get("key"), password)
    return context


api_url_option = click.option(
    "--api-url",
    envvar="AMQP_API_URL",
    show_envvar=True,
    metavar="URL",
    help="The management API, if it is not on port 15672 of the broker's host.",
)


def with_api(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags that name an API, and give the command that API as its first argument."""

    @click.option("--vhost", metavar="NAME", help="The virtual host, if not that of --url.")
    @api_url_option
    @url_option
    @timeout_option
    @functools.wraps(command)
    def run(vhost: str | None, api_url: str | None, url: str, timeout: float, **rest: Any) -> None:
        api = API(api_url, parse_urls(url)[0], timeout, "--api-url")
        api.vhost = api.vhost if vhost is None else vhost
        command(api, **rest)

    return run
