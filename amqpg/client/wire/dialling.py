"""Which addresses to dial, in what order, and the TCP connection to one of them."""

from __future__ import annotations

import _socket
from collections.abc import Callable, Sequence
from typing import Any

import gevent.socket

from amqpg.client.settings import Settings, read_urls
from amqpg.client.url import Address
from amqpg.errors import ConnectError, Error
from amqpg.net.hub import call_elsewhere, spawn_worker, start_native_thread


def addresses_to_try(settings: Settings, last: Address | None) -> list[Address]:
    """Every address, starting from the one that worked last, so that both sockets meet there."""
    source = settings.source
    addresses = source if isinstance(source, list) else _ask(source, settings)
    endpoints = [str(address) for address in addresses]
    start = endpoints.index(str(last)) if str(last) in endpoints else 0
    return addresses[start:] + addresses[:start]


def _ask(function: Callable[[], str | Sequence[str]], settings: Settings) -> list[Address]:
    """The function is user code, and may block on a secret store, so a worker calls it."""
    try:
        urls = call_elsewhere(spawn_worker, function, settings.connect_timeout)
    except Error:
        raise
    except Exception as error:  # its text may quote a secret, so only the traceback carries it
        name = type(error).__name__
        raise ConnectError(f"the function that gives the URL failed with {name}") from error
    return read_urls(urls, settings.tls)


def dial(address: Address) -> gevent.socket.socket:
    """Connect to the first of the host's addresses that answers. The caller sets the deadline."""

    def look_up() -> list[Any]:
        return list(_socket.getaddrinfo(address.host, address.port, 0, _socket.SOCK_STREAM))

    # Not gevent's resolver: its thread pool may be full of callers who wait for this connection,
    # and it cannot be started once the interpreter has begun to exit.
    *others, last = call_elsewhere(start_native_thread, look_up)
    for family, *_, endpoint in others:
        try:
            return _connect(family, endpoint)
        except OSError:
            continue
    return _connect(last[0], last[-1])


def _connect(family: int, endpoint: Any) -> gevent.socket.socket:
    socket = gevent.socket.socket(family)
    try:
        socket.settimeout(None)
        socket.connect(endpoint)
    except BaseException:
        socket.close()
        raise
    return socket
