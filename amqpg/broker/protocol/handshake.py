"""From the protocol header to an open virtual host."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from typing import Any, TypeVar

from amqpg.broker.access.control import Access, Login
from amqpg.broker.access.permits import Permits
from amqpg.broker.model.events import ConnectionEvent, Kind
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.protocol.client import Client, Interrupted
from amqpg.codec import frames, methods
from amqpg.codec.frames import FrameParser
from amqpg.codec.method import Method, decode_method
from amqpg.codec.replies import Reply
from amqpg.codec.tables import decode_table, encode_table
from amqpg.version import __version__

M = TypeVar("M", bound=Method)

#: The second is how 0-9 clients greet, and the two versions differ in nothing that they use.
_HEADERS = (frames.PROTOCOL_HEADER, b"AMQP\x01\x01\x00\x09")
_CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
)


class WrongProtocol(Exception):
    """The client does not speak AMQP 0-9-1, so a close would mean nothing to it."""


class Handshake:
    def __init__(self, client: Client, parser: FrameParser, by_certificate: bool) -> None:
        self._client = client
        self._parser = parser
        self._context = client.context
        self._settings = client.context.settings
        self._certificate = client.certificate()
        self._mechanisms = ["PLAIN", "AMQPLAIN", "ANONYMOUS"]
        if by_certificate and self._certificate:
            self._mechanisms.append("EXTERNAL")

    def run(self) -> None:
        self._read_header()
        self._log_in()
        self._tune()
        self._open()

    def _read_header(self) -> None:
        data = b""
        while len(data) < 8:
            data += self._client.transport.read()
            if not any(header.startswith(data[:8]) for header in _HEADERS):
                self._client.reply(frames.PROTOCOL_HEADER)
                raise WrongProtocol(f"not an AMQP 0-9-1 header: {data[:8]!r}")
        self._parser.feed(data[8:])

    def _expect(self, wanted: type[M]) -> M:
        parser = self._parser
        while True:
            while not parser.advance():
                parser.feed(self._client.transport.read())
            self._check_still_open()
            if parser.kind == frames.HEARTBEAT:
                continue
            if parser.kind != frames.METHOD or parser.channel:
                raise Refusal(Reply.UNEXPECTED_FRAME, f"expected '{wanted.NAME}' on channel 0")
            method = decode_method(parser.payload, self._settings.max_table_depth)
            if isinstance(method, wanted):
                return method
            if isinstance(method, methods.ConnectionClose):
                self._client.send(0, methods.ConnectionCloseOk())
                self._client.transport.flush()
                raise ConnectionAbortedError("the client gave up the handshake")
            raise Refusal(Reply.COMMAND_INVALID, f"expected '{wanted.NAME}', got '{method.NAME}'")

    def _check_still_open(self) -> None:
        if self._client.closing:
            raise Interrupted

    def _log_in(self) -> None:
        client = self._client
        properties = {
            "product": "amqpg",
            "version": __version__,
            "platform": f"Python {platform.python_version()}",
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
        }
        offered = " ".join(self._mechanisms).encode()
        client.send(0, methods.ConnectionStart(0, 9, properties, offered, b"en_US"))
        answer = self._expect(methods.ConnectionStartOk)
        if answer.mechanism not in self._mechanisms:
            text = f"unknown authentication mechanism '{answer.mechanism}'"
            raise Refusal(Reply.COMMAND_INVALID, text)
        about = answer.client_properties
        client.name, client.product = _text(about, "connection_name"), _text(about, "product")
        if isinstance(capabilities := about.get("capabilities"), dict):
            client.capabilities = frozenset(name for name, on in capabilities.items() if on is True)
        username, password = self._credentials(answer)
        admitted = isinstance(username, str) and self._context.access.admits(
            Login(username, password, client.host, self._certificate)
        )
        self._check_still_open()
        if not admitted:
            self._context.log.warning("refused the login of %.100r from %s", username, client.peer)
            if "authentication_failure_close" not in client.capabilities:
                raise ConnectionAbortedError("the login was refused")  # as the protocol prescribes
            raise Refusal(
                Reply.ACCESS_REFUSED,
                f"Login was refused using authentication mechanism {answer.mechanism}. "
                "For details see the broker logfile.",
                fatal=True,
            )
        client.user, client.mechanism = username, answer.mechanism
        client.properties = encode_table(about)

    def _credentials(self, answer: methods.ConnectionStartOk) -> tuple[str | None, str | None]:
        """The user's name, or None if the response is malformed; and the password."""
        if answer.mechanism == "ANONYMOUS":
            return "guest", "guest"
        if answer.mechanism == "PLAIN":
            parts = answer.response.decode("utf-8", "surrogateescape").split("\0")
            return (parts[1], parts[2]) if len(parts) == 3 else (None, None)
        if answer.mechanism == "AMQPLAIN":  # a field table without its size
            table = decode_table(len(answer.response).to_bytes(4, "big") + answer.response)[0]
            password = _text(table, "PASSWORD")
            return (None, None) if password is None else (_text(table, "LOGIN"), password)
        subject: Any = (self._certificate or {}).get("subject", ())
        return _text(dict(pair for name in subject for pair in name), "commonName"), None

    def _tune(self) -> None:
        client, ours = self._client, self._settings
        client.send(0, methods.ConnectionTune(ours.channel_max, ours.frame_max, ours.heartbeat))
        theirs = self._expect(methods.ConnectionTuneOk)
        _check_range("frame_max", theirs.frame_max, frames.MIN_FRAME_MAX, ours.frame_max)
        _check_range("channel_max", theirs.channel_max, 1, ours.channel_max)
        client.frame_max = self._parser.frame_max = theirs.frame_max
        client.channel_max = theirs.channel_max
        client.heartbeat = theirs.heartbeat
        client.transport.start_heartbeats(theirs.heartbeat)

    def _open(self) -> None:
        client, context = self._client, self._context
        name = self._expect(methods.ConnectionOpen).virtual_host
        user = client.user
        assert user is not None
        access = Access(user, name, "connect", "vhost", name)
        allowed = name in context.vhosts and context.access.allows(access)
        self._check_still_open()
        if name not in context.vhosts:
            raise Refusal(Reply.NOT_ALLOWED, f"vhost {name} not found")
        if not allowed:
            raise Refusal(Reply.NOT_ALLOWED, f"access to vhost '{name}' refused for user '{user}'")
        if context.opened >= self._settings.max_connections:
            text = f"connection limit ({self._settings.max_connections}) is reached"
            raise Refusal(Reply.NOT_ALLOWED, f"connection refused: {text}")
        context.quotas.add_connection(user, name)
        context.opened += 1
        context.services.budget.share_among(context.opened)
        client.vhost = context.vhosts[name]
        client.permits = Permits(context.access, user, name)
        client.opened = True
        client.send(0, methods.ConnectionOpenOk())
        identity = client.id, client.peer, client.user, name, client.name
        context.log.info(
            "connection %d from %s logged in: user %r, vhost %r, name %.100r", *identity
        )
        client.services.events.emit(ConnectionEvent, Kind.CONNECTION_AUTHENTICATED, *identity)


def _text(table: Mapping[str, Any], key: str) -> str | None:
    value = table.get(key)
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return value if isinstance(value, str) else None


def _check_range(name: str, value: int, least: int, most: int) -> None:
    if 0 < value < least:
        complaint = f"{value} is lower than the minimum allowed value ({least})"
    elif not value or value > most:
        complaint = f"{value or '0 (no limit)'} is higher than the maximum allowed value ({most})"
    else:
        return
    raise Refusal(Reply.NOT_ALLOWED, f"negotiated {name} = {complaint}")
