"""Broker URLs, by RabbitMQ's URI rules, and as Celery, pika and aio-pika write them.

No error here quotes the URL. When a URL is malformed, any piece of it may be the password,
which is also why `urllib.parse.urlsplit` is not used: its errors quote what they dislike.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from amqpg.client.url_query import ESCAPES, decode, integer, read_query
from amqpg.errors import URLError

_SCHEMES = ("amqp", "amqps", "pyamqp")

# A password or a vhost may hold a raw ';' or ',', but never a raw '://'.
_BEFORE_NEXT_URL = re.compile(r"[;,]\s*(?=[A-Za-z+]+://)")
_PARTS = re.compile(r"(?P<authority>[^/?]*)/?(?P<vhost>[^?]*)\??(?P<query>.*)")
_ENDPOINT = re.compile(r"(?:\[(?P<ipv6>[^\]]*)\]|(?P<name>[^\[\]:]*))(?::(?P<port>[^:]*))?")
_HOST_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True, kw_only=True)
class Address:
    """Where a broker is and how to log in. A setting that the URL leaves out is None."""

    host: str
    port: int
    secure: bool
    vhost: str
    username: str
    password: str = field(repr=False)
    mechanisms: tuple[str, ...] = ("PLAIN", "AMQPLAIN")
    """SASL mechanisms, the preferred one first."""
    heartbeat: int | None = None
    connect_timeout: float | None = None
    """In seconds."""
    channel_max: int | None = None
    frame_max: int | None = None
    name: str | None = None
    """What the broker shows as the connection's name."""
    tls: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    """The URL's TLS parameters, under the names of `TLS`'s fields."""

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}"


def parse_urls(text: str) -> list[Address]:
    """Read one URL, or several joined by `;` or `,`, or raise `URLError`."""
    if not isinstance(text, str):
        raise URLError(f"a broker URL is a str, not {type(text).__name__}")
    urls = _BEFORE_NEXT_URL.split(text)
    if len(urls) == 1:
        return _parse_url(text)
    addresses: list[Address] = []
    is_tls_by_query = False
    for number, url in enumerate(urls, 1):
        try:
            addresses += _parse_url(url.rstrip().rstrip(";,"))
        except URLError as error:
            raise URLError(f"URL {number} of {len(urls)}: {error}") from None
        is_tls_by_query |= addresses[-1].secure and not url.strip().lower().startswith("amqps:")
    # Celery applies one URL's ssl=true to the others too, so they must not turn plain here.
    if is_tls_by_query and not all(address.secure for address in addresses):
        raise URLError(
            "a parameter turns TLS on for only some of the joined URLs; write amqps:// in each "
            "one that is to use it"
        )
    return addresses


def with_vhost(text: str, vhost: str) -> str:
    """The same URLs, which must be valid, for another virtual host."""
    urls = []
    for url in _BEFORE_NEXT_URL.split(text):
        scheme, _, rest = url.strip().partition("://")
        address, mark, query = rest.partition("?")
        authority = address.partition("/")[0].rstrip(";,")
        urls.append(f"{scheme}://{authority}/{quote(vhost, '')}{mark}{query}")
    return ";".join(urls)


def _parse_url(url: str) -> list[Address]:
    """Read `amqp[s]://user:password@host:port,host:port/vhost?query`."""
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in _SCHEMES:
        raise URLError("a broker URL starts with amqp:// or amqps://")

    parts = _PARTS.fullmatch(rest)
    if parts is None or _CONTROL.search(rest):
        raise URLError(f"the URL has a line break or another control character; {ESCAPES}")
    # Read naively, amqp://app:12/ab@host dials "app" and names the vhost "ab@host" in errors.
    if "#" in rest or "@" in rest[parts.end("authority") :]:
        raise URLError(
            "the URL has a '#', or a '/' or '?' before an '@'. In a password these need "
            "percent-encoding (# is %23, / is %2F, ? is %3F), as does @ in a vhost or a "
            f"parameter (%40); {ESCAPES}"
        )

    credentials, at, hosts = parts["authority"].rpartition("@")
    username, colon, password = credentials.partition(":")
    endpoints = _read_endpoints(hosts)
    shared = {
        "vhost": _read_vhost(parts["vhost"]),
        "username": decode(username, "user name") if at else "guest",
        "password": decode(password, "password") if colon else "guest",
        **read_query(parts["query"], secure=scheme == "amqps"),
    }
    usual_port = 5671 if shared["secure"] else 5672
    return [Address(host=host, port=port or usual_port, **shared) for host, port in endpoints]


def _read_endpoints(text: str) -> list[tuple[str, int | None]]:
    endpoints = [each.strip() for each in re.split("[;,]", text)]
    # An empty host means localhost, which a stray comma must not add to a list of brokers.
    if len(endpoints) > 1 and not all(endpoints):
        raise URLError("the URL's list of hosts has an empty entry; remove the spare ',' or ';'")
    return [_read_endpoint(each) for each in endpoints]


def _read_endpoint(text: str) -> tuple[str, int | None]:
    endpoint = _ENDPOINT.fullmatch(text)
    if endpoint is None:
        raise URLError(
            "the URL needs a host, or host:port. An IPv6 address goes in brackets, as in "
            "amqp://[::1]:5672"
        )
    port = integer(1, 65535)(endpoint["port"], "port") if endpoint["port"] else None
    if endpoint["ipv6"] is not None:
        host = decode(endpoint["ipv6"], "host")
        if not _is_ipv6(host):
            raise URLError("the URL's brackets hold no IPv6 address; a host name takes none")
        return host, port
    host = decode(endpoint["name"], "host").lower() or "localhost"
    if not _HOST_NAME.fullmatch(host):
        raise URLError("the URL's host is no host name; join several brokers with ',' or ';'")
    return host, port


def _is_ipv6(host: str) -> bool:
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return True


def _read_vhost(text: str) -> str:
    # Celery's amqp://host// is the vhost "/". On a later slash, its reading and pika's differ.
    if "/" in text[1:]:
        raise URLError("the URL's vhost has a '/'; write it as %2F, as in amqp://host/a%2Fb")
    vhost = decode(text, "vhost") or "/"
    if len(vhost.encode()) > 255:
        raise URLError("the URL's vhost is longer than the 255 bytes that AMQP allows")
    return vhost
