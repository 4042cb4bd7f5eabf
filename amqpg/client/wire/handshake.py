"""From an address to a connection that is logged in and tuned."""

from __future__ import annotations

import _socket
import platform
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import gevent.socket

from amqpg.client.settings import Settings
from amqpg.client.tls import prepare_tls
from amqpg.client.url import Address
from amqpg.codec import frames, methods
from amqpg.codec.method import Method, decode_method
from amqpg.codec.replies import Reply
from amqpg.codec.tables import encode_table
from amqpg.errors import AuthenticationError, ConnectError, DecodeError, TLSError
from amqpg.net.hub import call_elsewhere, start_native_thread
from amqpg.net.transport import Transport
from amqpg.version import __version__

M = TypeVar("M", bound=Method)

_FRAME_MAX = 131072
_LARGEST_FRAME_READ = 128 * 2**20
_CHANNEL_MAX = 65535
_HEARTBEAT = 60
_CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "exchange_exchange_bindings",
    "publisher_confirms",
)


class Endpoint(NamedTuple):
    """One of the IP addresses that a broker's host name stands for, with the port."""

    family: int
    socket_address: tuple[Any, ...]


class Handshake:
    """One attempt. After `run`, a `WireConnection` takes `transport`, `parser` and `tuning`."""

    transport: Transport
    tuning: methods.ConnectionTuneOk

    def __init__(
        self,
        address: Address,
        endpoint: Endpoint,
        settings: Settings,
        role: str,
        least_heartbeat: int,
    ) -> None:
        self.address = address
        self.endpoint = endpoint
        self.parser = frames.FrameParser(_FRAME_MAX)
        self._settings = settings
        self._role = role
        self._least_heartbeat = least_heartbeat

    def run(self, on_socket: Callable[[Transport], object]) -> None:
        """Connect or raise `ConnectError`. `on_socket` hears of the socket before it is used."""
        address = self.address
        tls = prepare_tls(address, self._settings.tls)
        seconds = address.connect_timeout or self._settings.connect_timeout
        try:
            with gevent.Timeout(seconds, TimeoutError(f"no answer within {seconds:g} s")):
                self.transport = Transport(dial(self.endpoint))
                try:
                    on_socket(self.transport)
                    if tls is not None:
                        self.transport.start_tls(tls[0], server_side=False, server_name=tls[1])
                    self._negotiate()
                except BaseException:
                    self.transport.close()
                    raise
        except DecodeError as error:
            raise ConnectError(
                f"{address} does not speak AMQP 0-9-1 ({error}); check the port and the scheme"
            ) from error
        except (OSError, ValueError) as error:
            if _is_tls_refusal(error):
                raise TLSError(f"TLS with {address} failed: {error}") from error
            ip = self.endpoint.socket_address[0]
            where = "" if ip == address.host else f" (at {ip})"
            raise ConnectError(f"cannot connect to {address}: {error}{where}") from error

    def _negotiate(self) -> None:
        self.transport.write(frames.PROTOCOL_HEADER)
        self._send(self._log_in(self._expect(methods.ConnectionStart)))
        self.tuning = self._tune(self._expect(methods.ConnectionTune))
        # A header frame cannot be split, so brokers pass on one that is over our frame-max.
        self.parser.frame_max = max(self.tuning.frame_max, _LARGEST_FRAME_READ)
        self._send(self.tuning)
        self._send(methods.ConnectionOpen(self.address.vhost))
        self._expect(methods.ConnectionOpenOk)
        self.transport.start_heartbeats(self.tuning.heartbeat)

    def _log_in(self, start: methods.ConnectionStart) -> methods.ConnectionStartOk:
        address = self.address
        offered = start.mechanisms.decode(errors="replace").split()
        mechanism = next((each for each in address.mechanisms if each in offered), None)
        if mechanism is None:
            raise AuthenticationError(
                f"{address} offers the login mechanisms {offered}, not "
                f"{' or '.join(address.mechanisms)}; set auth_mechanism in the URL"
            )
        response = {
            "PLAIN": f"\0{address.username}\0{address.password}".encode(),
            "AMQPLAIN": encode_table({"LOGIN": address.username, "PASSWORD": address.password})[4:],
            "EXTERNAL": b"",
        }[mechanism]
        properties = {
            "product": "amqpg",
            "version": __version__,
            "platform": f"Python {platform.python_version()}",
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
            "role": self._role,
        }
        if name := self._settings.name or address.name:
            properties["connection_name"] = name
        return methods.ConnectionStartOk(properties, mechanism, response, "en_US")

    def _tune(self, offer: methods.ConnectionTune) -> methods.ConnectionTuneOk:
        address = self.address
        if 0 < offer.frame_max < frames.MIN_FRAME_MAX:
            raise DecodeError(f"it offers frames of only {offer.frame_max} bytes")
        heartbeats = (address.heartbeat, self._settings.heartbeat, offer.heartbeat or _HEARTBEAT)
        heartbeat = next(seconds for seconds in heartbeats if seconds is not None)
        return methods.ConnectionTuneOk(
            min(filter(None, (address.channel_max, offer.channel_max)), default=_CHANNEL_MAX),
            min(filter(None, (address.frame_max, offer.frame_max)), default=_FRAME_MAX),
            heartbeat and max(heartbeat, self._least_heartbeat),
        )

    def _send(self, method: Method) -> None:
        self.transport.write(method.frame(0))

    def _expect(self, expected: type[M]) -> M:
        parser = self.parser
        while True:
            if not parser.advance():
                parser.feed(self.transport.read())
            elif parser.kind != frames.HEARTBEAT:
                break
        method = decode_method(parser.payload)
        if isinstance(method, methods.ConnectionClose):
            self._send(methods.ConnectionCloseOk())
            self.transport.flush()
            raise self._refusal(method)
        if not isinstance(method, expected):
            raise DecodeError(f"it sent {method.NAME} in place of {expected.NAME}")
        return method

    def _refusal(self, close: methods.ConnectionClose) -> ConnectError:
        address, reason = self.address, f"{close.reply_code} {close.reply_text!r}"
        if close.reply_code == Reply.ACCESS_REFUSED:
            return AuthenticationError(
                f"{address} refused the login of {address.username!r} ({reason}); "
                "check the user name and password"
            )
        if close.reply_code in (Reply.NOT_ALLOWED, Reply.INVALID_PATH):
            return AuthenticationError(
                f"{address} refused {address.username!r} the vhost {address.vhost!r} ({reason}); "
                "check that it exists and that the user has permissions on it"
            )
        return ConnectError(f"{address} refused the connection: {reason}")


def resolve(address: Address, settings: Settings) -> list[Endpoint]:
    """The IP addresses of the broker's host, in the resolver's order. Raises `ConnectError`."""
    seconds = address.connect_timeout or settings.connect_timeout
    look_up = partial(_socket.getaddrinfo, address.host, address.port, 0, _socket.SOCK_STREAM)
    try:
        # Not gevent's resolver: its thread pool may be full of callers who wait for this
        # connection, and it cannot be started once the interpreter has begun to exit.
        found = call_elsewhere(start_native_thread, look_up, seconds)
    except (OSError, ValueError) as error:
        reason = str(error) or f"its name was not resolved within {seconds:g} s"
        raise ConnectError(f"cannot connect to {address}: {reason}") from error
    return list(dict.fromkeys(Endpoint(family, where) for family, *_, where in found))


def dial(endpoint: Endpoint) -> gevent.socket.socket:
    """The caller sets the deadline."""
    socket = gevent.socket.socket(endpoint.family)
    try:
        socket.settimeout(None)
        socket.connect(endpoint.socket_address)
    except BaseException:
        socket.close()
        raise
    return socket


def _is_tls_refusal(error: Exception) -> bool:
    # By name, since `ssl` may not be loaded. Its other errors only say that the peer hung up.
    kind = type(error)
    return kind.__module__ == "ssl" and kind.__name__ in ("SSLError", "SSLCertVerificationError")


def is_hopeless(error: Exception) -> bool:
    """Whether waiting is unlikely to mend what made an attempt fail."""
    return type(error) is not ConnectError or isinstance(error.__cause__, DecodeError)
