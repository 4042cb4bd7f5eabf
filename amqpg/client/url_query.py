"""A broker URL's query: RabbitMQ's parameters, and those of pika, aio-pika and kombu.

A parameter that bears on TLS is obeyed or refused, never ignored. No error here quotes a value.
"""

from __future__ import annotations

import ast
import base64
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal
from urllib.parse import unquote

from amqpg.errors import URLError

ESCAPES = "percent-encode each part with urllib.parse.quote(part, safe='')"

_DIGITS = re.compile(r"[0-9]{1,10}")
_DECIMAL = re.compile(r"[0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+")
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")
_LONGEST_DICT = 32_000

_Reader = Callable[[str, str], Any]
"""Turns a parameter's text, and its name for errors, into its value."""


def decode(text: str, what: str) -> str:
    if _STRAY_PERCENT.search(text):
        raise URLError(f"the URL's {what} has a '%' that starts no escape; write it as %25")
    decoded = unquote(text, errors="surrogateescape")
    # SASL PLAIN separates its fields with NUL, so one inside a field would shift the others.
    if _NOT_TEXT.search(decoded):
        raise URLError(f"the URL's {what} has a NUL or is not UTF-8; {ESCAPES}")
    return decoded


def integer(low: int, high: int, *, or_zero: bool = False) -> Callable[[str, str], int]:
    def read(text: str, name: str) -> int:
        number = int(text) if _DIGITS.fullmatch(text) else -1
        if not (low <= number <= high or (or_zero and number == 0)):
            zero = "0 or " if or_zero else ""
            raise URLError(f"the URL's {name} must be {zero}a whole number from {low} to {high}")
        return number

    return read


def _one_of(choices: dict[str, object]) -> _Reader:
    def read(text: str, name: str) -> object:
        if text.lower() not in choices:
            raise URLError(f"the URL's {name} must be {' or '.join(choices)}")
        return choices[text.lower()]

    return read


_boolean = _one_of({"true": True, "false": False, "1": True, "0": False})
_mechanism = _one_of({name.lower(): name for name in ("PLAIN", "AMQPLAIN", "EXTERNAL")})


def _milliseconds(text: str, name: str) -> float:
    return integer(1, 2**32 - 1)(text, f"{name}, in milliseconds,") / 1000


def _seconds(text: str, name: str) -> float:
    if not _DECIMAL.fullmatch(text) or not float(text):
        raise URLError(f"the URL's {name} must be a number of seconds above 0")
    return float(text)


def _text(text: str, name: str) -> str:
    if not text:
        raise URLError(f"the URL's {name} is empty; give it a value or remove it")
    return text


def _base64(text: str, name: str) -> bytes:
    try:
        return base64.b64decode(_text("".join(text.split()), name), validate=True)
    except URLError:
        raise
    except ValueError:
        raise URLError(f"the URL's {name} must be base64") from None


def _server_name(text: str, name: str) -> str | Literal[False]:
    return False if text == "disable" else _text(text, name)


def _depth(text: str, name: str) -> None:
    raise URLError("the URL's depth cannot be honoured: Python's ssl has no such limit; remove it")


def _dict(text: str, name: str) -> dict[Any, Any]:
    """pika writes a dict as Python does."""
    if len(text) > _LONGEST_DICT:
        raise URLError(f"the URL's {name} is longer than {_LONGEST_DICT} characters")
    try:
        value = ast.literal_eval(text)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        value = None  # Raised from here, our error would carry one that quotes the text.
    if not isinstance(value, dict):
        raise URLError(f"the URL's {name} must be a Python dict; {ESCAPES}")
    return value


def _connection_name(text: str, name: str) -> str | None:
    found = _dict(text, name).get("connection_name")
    return found if isinstance(found, str) and not _NOT_TEXT.search(found) else None


# Each parameter, with the field of `Address` that it sets and its reader.
_PARAMETERS: dict[str, tuple[str, _Reader]] = {
    "heartbeat": ("heartbeat", integer(0, 65535)),
    "connection_timeout": ("connect_timeout", _milliseconds),
    "channel_max": ("channel_max", integer(0, 65535)),
    "frame_max": ("frame_max", integer(4096, 2**32 - 1, or_zero=True)),
    # pika
    "heartbeat_interval": ("heartbeat", integer(0, 65535)),
    "stack_timeout": ("connect_timeout", _seconds),
    "client_properties": ("name", _connection_name),
    # aio-pika
    "name": ("name", _text),
    # kombu
    "connect_timeout": ("connect_timeout", _seconds),
    "ssl": ("secure", _boolean),
}
# The same for the fields of `TLS`.
_TLS_PARAMETERS: dict[str, tuple[str | None, _Reader]] = {
    "cacertfile": ("ca", _text),
    "certfile": ("certificate", _text),
    "keyfile": ("key", _text),
    "password": ("key_password", _text),
    "verify": ("verify", _one_of({"verify_peer": True, "verify_none": False})),
    "server_name_indication": ("server_name", _server_name),
    "depth": (None, _depth),
    # These two ask for what always holds: a server shows a certificate, matched as in HTTPS.
    "fail_if_no_peer_cert": (None, _one_of({"true": None, "false": None})),
    "customize_hostname_check": (None, _one_of({"https": None})),
    # aio-pika
    "cafile": ("ca", _text),
    "capath": ("ca_directory", _text),
    "cadata": ("ca_data", _base64),
    "no_verify_ssl": ("verify", lambda text, name: not _boolean(text, name)),
}
# The keys of pika's ssl_options, and the fields of `TLS` that they set.
_SSL_OPTIONS = {
    "ca_certs": "ca",
    "cafile": "ca",
    "ca_path": "ca_directory",
    "capath": "ca_directory",
    "ca_data": "ca_data",
    "cadata": "ca_data",
    "certfile": "certificate",
    "keyfile": "key",
    "password": "key_password",
    "server_hostname": "server_name",
}
_MECHANISM_PARAMETERS = ("auth_mechanism", "auth", "login_method")
# These tune another client's retries, sockets or buffers.
_IGNORED = frozenset(
    {
        # pika
        "blocked_connection_timeout",
        "connection_attempts",
        "locale",
        "max_inbound_message_body_size",
        "retry_delay",
        "socket_timeout",
        "tcp_options",
        # aio-pika
        "fail_fast",
        "happy_eyeballs_delay",
        "interleave",
        "reconnect_interval",
        "timeout",
    }
)
# Their clients read a '+' as a space. RabbitMQ's rules keep it.
_FORM_ENCODED = ("client_properties", "name", "ssl_options")


def read_query(query: str, secure: bool) -> dict[str, Any]:
    """Return the fields of `Address` that the query sets, and `secure`, which it may turn on."""
    fields = _Fields()
    tls = _Fields()
    mechanisms: list[str] = []
    needs_tls: list[str] = []
    if secure:
        fields.set("secure", True, "amqps://")
    for name, text in _pairs(query):
        if name in _MECHANISM_PARAMETERS:
            mechanisms.append(_mechanism(text, name))
        elif name in _PARAMETERS:
            setting, read = _PARAMETERS[name]
            fields.set(setting, read(text, name), name)
        elif name in _TLS_PARAMETERS:
            needs_tls.append(name)
            option, read = _TLS_PARAMETERS[name]
            value = read(text, name)
            if option is not None:
                tls.set(option, value, name)
        elif name == "ssl_options":
            fields.set("secure", text != "None", name)
            if text != "None":
                _read_ssl_options(_dict(text, name), tls)
    if needs_tls and not fields.values.get("secure"):
        raise URLError(f"the URL's {needs_tls[0]} is for TLS, and amqp:// is plain; use amqps://")
    if mechanisms:
        fields.values["mechanisms"] = tuple(dict.fromkeys(mechanisms))
    return {"secure": False, "tls": tls.values, **fields.values}


class _Fields:
    """Settings that several parameters can give, as long as those agree."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._given_by: dict[str, str] = {}

    def set(self, field: str, value: object, parameter: str) -> None:
        earlier = self._given_by.setdefault(field, parameter)
        if self.values.setdefault(field, value) != value:
            raise URLError(f"the URL's {earlier} and {parameter} disagree; keep one")


def _pairs(query: str) -> Iterator[tuple[str, str]]:
    known = [*_PARAMETERS, *_MECHANISM_PARAMETERS, *_TLS_PARAMETERS, "ssl_options"]
    seen: set[str] = set()
    for pair in filter(None, query.split("&")):
        name, _, text = pair.partition("=")
        if name in _IGNORED:
            continue
        if name not in known and "password" in seen:  # The name may be the tail of that password.
            raise URLError(
                "the URL has an unknown parameter after its password; write an '&' in it as %26"
            )
        if name not in known:
            raise URLError(
                f"the URL has an unknown parameter {name[:40]!r}; "
                f"the known ones are {', '.join(known)}"
            )
        if name in seen and name != "auth_mechanism":
            raise URLError(f"the URL gives {name} twice; keep one")
        seen.add(name)
        yield name, decode(text.replace("+", " ") if name in _FORM_ENCODED else text, name)


def _read_ssl_options(options: dict[Any, Any], tls: _Fields) -> None:
    for key, value in options.items():
        # pika checks the broker's certificate whatever cert_reqs says, and so do we.
        if value is None or key == "cert_reqs":
            continue
        if key not in _SSL_OPTIONS:
            raise URLError(
                f"the URL's ssl_options can hold only {', '.join(_SSL_OPTIONS)}; "
                "for more, such as ciphers, pass tls= an ssl.SSLContext"
            )
        if not isinstance(value, str) or not value or _NOT_TEXT.search(value):
            raise URLError(f"{key} in the URL's ssl_options must be text, and not empty")
        tls.set(_SSL_OPTIONS[key], value, f"ssl_options {key}")
