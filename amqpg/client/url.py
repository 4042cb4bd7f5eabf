"""Broker URLs, by RabbitMQ's URI rules, except that a lone trailing `/` is the default vhost.

No error here quotes the URL. When a URL is malformed, any piece of it may be the password,
which is also why `urllib.parse.urlsplit` is not used: its errors quote what they dislike.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import unquote

from amqpg.errors import URLError

_PORTS = {"amqp": 5672, "amqps": 5671}
_MECHANISMS = ("PLAIN", "AMQPLAIN", "EXTERNAL")

_PARTS = re.compile(r"(?P<authority>[^/?]*)/?(?P<vhost>[^?]*)\??(?P<query>.*)")
_ENDPOINT = re.compile(r"(?:\[(?P<ipv6>[^\]]*)\]|(?P<name>[^\[\]:]*))(?::(?P<port>[^:]*))?")
_HOST_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?")
_DIGITS = re.compile(r"[0-9]{1,10}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")

_ESCAPES = "percent-encode each part with urllib.parse.quote(part, safe='')"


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
    """In seconds; the URL has it in milliseconds."""
    channel_max: int | None = None
    frame_max: int | None = None
    tls: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    """The URL's TLS parameters, under the names of `TLS`'s fields."""

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}"


def parse_url(url: str) -> Address:
    """Read `amqp[s]://user:password@host:port/vhost?query`, or raise `URLError`."""
    if not isinstance(url, str):
        raise URLError(f"a broker URL is a str, not {type(url).__name__}")
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in _PORTS:
        raise URLError("a broker URL starts with amqp:// or amqps://")

    parts = _PARTS.fullmatch(rest)
    if parts is None or _CONTROL.search(rest):
        raise URLError(f"the URL has a line break or another control character; {_ESCAPES}")
    # Read naively, amqp://app:12/ab@host dials "app" and names the vhost "ab@host" in errors.
    if "#" in rest or "@" in rest[parts.end("authority") :]:
        raise URLError(
            "the URL has a '#', or a '/' or '?' before an '@'. In a password these need "
            "percent-encoding (# is %23, / is %2F, ? is %3F), as does @ in a vhost or a "
            f"parameter (%40); {_ESCAPES}"
        )

    credentials, at, endpoint = parts["authority"].rpartition("@")
    username, colon, password = credentials.partition(":")
    host, port = _read_endpoint(endpoint)
    secure = scheme == "amqps"
    return Address(
        host=host,
        port=port or _PORTS[scheme],
        secure=secure,
        vhost=_read_vhost(parts["vhost"]),
        username=_decode(username, "user name") if at else "guest",
        password=_decode(password, "password") if colon else "guest",
        **_read_query(parts["query"], secure),
    )


def _decode(text: str, what: str) -> str:
    if _STRAY_PERCENT.search(text):
        raise URLError(f"the URL's {what} has a '%' that starts no escape; write it as %25")
    decoded = unquote(text, errors="surrogateescape")
    # SASL PLAIN separates its fields with NUL, so one inside a field would shift the others.
    if _NOT_TEXT.search(decoded):
        raise URLError(f"the URL's {what} has a NUL or is not UTF-8; {_ESCAPES}")
    return decoded


def _read_endpoint(text: str) -> tuple[str, int | None]:
    endpoint = _ENDPOINT.fullmatch(text)
    if endpoint is None:
        raise URLError(
            "the URL needs one host, or host:port. An IPv6 address goes in brackets, as in "
            "amqp://[::1]:5672; for several brokers, pass a list of URLs"
        )
    port = _integer(1, 65535)(endpoint["port"], "port") if endpoint["port"] else None
    if endpoint["ipv6"] is not None:
        host = _decode(endpoint["ipv6"], "host")
        if not _is_ipv6(host):
            raise URLError("the URL's brackets hold no IPv6 address; a host name takes none")
        return host, port
    host = _decode(endpoint["name"], "host").lower() or "localhost"
    if not _HOST_NAME.fullmatch(host):
        raise URLError("the URL's host is no host name; for several brokers, pass a list of URLs")
    return host, port


def _is_ipv6(host: str) -> bool:
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return True


def _read_vhost(text: str) -> str:
    if "/" in text:
        raise URLError("the URL's vhost has a '/'; write it as %2F, as in amqp://host/%2F")
    vhost = _decode(text, "vhost") or "/"
    if len(vhost.encode()) > 255:
        raise URLError("the URL's vhost is longer than the 255 bytes that AMQP allows")
    return vhost


_Reader = Callable[[str, str], Any]
"""Turns a parameter's text, and its name for errors, into its value."""


def _integer(low: int, high: int, *, or_zero: bool = False) -> Callable[[str, str], int]:
    def read(text: str, name: str) -> int:
        number = int(text) if _DIGITS.fullmatch(text) else -1
        if not (low <= number <= high or (or_zero and number == 0)):
            zero = "0 or " if or_zero else ""
            raise URLError(f"the URL's {name} must be {zero}a whole number from {low} to {high}")
        return number

    return read


def _one_of(**choices: object) -> _Reader:
    def read(text: str, name: str) -> object:
        if text.lower() not in choices:
            raise URLError(f"the URL's {name} must be {' or '.join(choices)}")
        return choices[text.lower()]

    return read


def _milliseconds(text: str, name: str) -> float:
    return _integer(1, 2**32 - 1)(text, f"{name}, in milliseconds,") / 1000


def _text(text: str, name: str) -> str:
    if not text:
        raise URLError(f"the URL's {name} is empty; give it a value or remove it")
    return text


def _server_name(text: str, name: str) -> str | Literal[False]:
    return False if text == "disable" else _text(text, name)


def _depth(text: str, name: str) -> None:
    raise URLError("the URL's depth cannot be honoured: Python's ssl has no such limit; remove it")


_mechanism = _one_of(**{name.lower(): name for name in _MECHANISMS})

# Each parameter, with the field that it sets and its reader.
_PARAMETERS: dict[str, tuple[str, _Reader]] = {
    "heartbeat": ("heartbeat", _integer(0, 65535)),
    "connection_timeout": ("connect_timeout", _milliseconds),
    "channel_max": ("channel_max", _integer(0, 65535)),
    "frame_max": ("frame_max", _integer(4096, 2**32 - 1, or_zero=True)),
}
_TLS_PARAMETERS: dict[str, tuple[str | None, _Reader]] = {
    "cacertfile": ("ca", _text),
    "certfile": ("certificate", _text),
    "keyfile": ("key", _text),
    "password": ("key_password", _text),
    "verify": ("verify", _one_of(verify_peer=True, verify_none=False)),
    "server_name_indication": ("server_name", _server_name),
    "depth": (None, _depth),
    # These two ask for what always holds: a server shows a certificate, matched as in HTTPS.
    "fail_if_no_peer_cert": (None, _one_of(true=None, false=None)),
    "customize_hostname_check": (None, _one_of(https=None)),
}


def _read_query(query: str, secure: bool) -> dict[str, Any]:
    """Return the fields of `Address` that the query sets."""
    tls: dict[str, Any] = {}
    fields: dict[str, Any] = {"tls": tls}
    mechanisms: list[str] = []
    seen: set[str] = set()
    for pair in filter(None, query.split("&")):
        name, _, text = pair.partition("=")
        if name == "auth_mechanism":
            mechanisms.append(_mechanism(_decode(text, name), name))
        elif name in seen:
            raise URLError(f"the URL gives {name} twice; keep one")
        elif name in _PARAMETERS:
            setting, read = _PARAMETERS[name]
            fields[setting] = read(_decode(text, name), name)
        elif name not in _TLS_PARAMETERS:
            raise _unknown_parameter(name, after_password="password" in seen)
        elif not secure:
            raise URLError(f"the URL's {name} is for TLS, and amqp:// is plain; use amqps://")
        else:
            option, read = _TLS_PARAMETERS[name]
            value = read(_decode(text, name), name)
            if option is not None:
                tls[option] = value
        seen.add(name)
    if mechanisms:
        fields["mechanisms"] = tuple(dict.fromkeys(mechanisms))
    return fields


def _unknown_parameter(name: str, after_password: bool) -> URLError:
    if after_password:  # The name may be the tail of that password.
        return URLError(
            "the URL has an unknown parameter after its password; write an '&' in it as %26"
        )
    known = ", ".join([*_PARAMETERS, "auth_mechanism", *_TLS_PARAMETERS])
    return URLError(f"the URL has an unknown parameter {name[:40]!r}; the known ones are {known}")
