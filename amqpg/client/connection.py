"""The Connection: a stable handle above sockets that come and go."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from amqpg.client.channel import Channel
from amqpg.client.closing import Closing, Phase
from amqpg.client.connection_state import ConnectionState, process
from amqpg.client.consuming.consumer import Consumer
from amqpg.client.message import Returned
from amqpg.client.settings import Backoff, Settings, URLs, check_count, check_seconds, read_urls
from amqpg.client.tls import TLS
from amqpg.codec.tables import encode_text
from amqpg.errors import Closed, Error

if TYPE_CHECKING:
    from ssl import SSLContext

_RESET_TIMEOUT = 1.0
_CALLBACKS = [field.name for field in fields(Settings) if field.name.startswith("on_")]


class Connection:
    """A connection to one broker, for any number of greenlets and threads, that mends itself.

    Making one does no I/O, so it is safe at module level, before patching and before a fork.

    url: one URL, a list to try in turn, or a function that returns either for each attempt.
    tls: options, or a context of your own, for `amqps://`.
    name: shown to the broker's operators.
    heartbeat: whole seconds, 0 for none; by default, what the broker proposes.
    timeout: each call's deadline, which covers connecting, buffering and the broker's answer.
    connect_timeout: each attempt's deadline.
    exit_timeout: how long the program's exit waits for publishes and acks to go out.
    reconnect: True retries for ever; False or a `Backoff` with `attempts` gives up for good.
    republish_unconfirmed: after a drop, send again what may have arrived. Expect duplicates.
    max_buffer: the bytes of unconfirmed publishes at which a Channel's publishers wait.
    io_thread: do the I/O on a private thread even in a monkey-patched process.

    The `on_` callbacks run in a worker, one at a time and in order. `on_consumer_error` gets the
    Consumer, or None for a `deliveries` loop.
    """

    def __init__(
        self,
        url: URLs = "amqp://localhost/",
        *,
        tls: TLS | SSLContext | None = None,
        name: str | None = None,
        heartbeat: int | None = None,
        timeout: float = 30.0,
        connect_timeout: float = 10.0,
        exit_timeout: float = 5.0,
        reconnect: bool | Backoff = True,
        republish_unconfirmed: bool = False,
        max_buffer: int = 16 * 2**20,
        io_thread: bool = False,
        on_disconnect: Callable[[Error], object] | None = None,
        on_reconnect: Callable[[], object] | None = None,
        on_attempt_failed: Callable[[Error], object] | None = None,
        on_give_up: Callable[[Error], object] | None = None,
        on_blocked: Callable[[str], object] | None = None,
        on_unblocked: Callable[[], object] | None = None,
        on_consumer_error: Callable[[Consumer | None, Error], object] | None = None,
    ) -> None:
        if name is not None:
            encode_text(name, "name")
        if heartbeat is not None:
            check_count(heartbeat, "heartbeat", 65535, least=0)
        if not isinstance(reconnect, bool | Backoff):
            raise TypeError(f"reconnect must be True, False or a Backoff, not {reconnect!r}")
        self._settings = Settings(
            source=_source(url, tls),
            tls=tls,
            name=name,
            heartbeat=heartbeat,
            timeout=check_seconds(timeout, "timeout"),
            connect_timeout=check_seconds(connect_timeout, "connect_timeout"),
            exit_timeout=check_seconds(exit_timeout, "exit_timeout", zero=True),
            reconnect=reconnect is not False,
            backoff=reconnect if isinstance(reconnect, Backoff) else Backoff(),
            republish_unconfirmed=republish_unconfirmed,
            max_buffer=check_count(max_buffer, "max_buffer", 2**62),
            io_thread=io_thread,
            on_disconnect=on_disconnect,
            on_reconnect=on_reconnect,
            on_attempt_failed=on_attempt_failed,
            on_give_up=on_give_up,
            on_blocked=on_blocked,
            on_unblocked=on_unblocked,
            on_consumer_error=on_consumer_error,
        )
        self._state: ConnectionState | None = None
        #: What the program asked for. Unlike the state, it outlasts a fork.
        self._closing = Closing()

    def channel(
        self, *, confirm: bool = True, on_return: Callable[[Returned], object] | None = None
    ) -> Channel:
        """A new Channel; no I/O. Without `confirm`, a publish is done once it is written."""
        return Channel(self, confirm, on_return)

    def open(self, timeout: float | None = None) -> Connection:
        """Connect now, and not at first use."""
        services = self._live().services
        services.run("connecting", timeout, partial(services.acquire, services.consuming))
        return self

    def clone(self, *, heartbeat: int | None = None) -> Connection:
        """Another Connection to the same broker, which has no callbacks and never reconnects."""
        callbacks: Any = dict.fromkeys(_CALLBACKS)
        clone = Connection()
        clone._settings = replace(self._settings, reconnect=False, **callbacks)
        if heartbeat is not None:
            seconds = check_count(heartbeat, "heartbeat", 65535, least=0)
            clone._settings = replace(clone._settings, heartbeat=seconds)
        return clone

    # Health

    @property
    def is_ready(self) -> bool:
        """Whether it is connected, with all that it declared restored. False before first use."""
        state = self._current()
        return state is not None and state.services.is_ready and not self.is_closed

    @property
    def is_blocked(self) -> bool:
        """Whether the broker, short of memory or disk, has paused our publishes."""
        state = self._current()
        return state is not None and state.services.blocked is not None

    @property
    def is_closed(self) -> bool:
        return self._closing.phase >= Phase.DRAINING

    @property
    def last_error(self) -> Error | None:
        """The latest drop, failed attempt or refusal in recovery, even if mended since."""
        state = self._current()
        return state.services.last_error if state else None

    # Stopping

    def request_stop(self) -> None:
        """Make every consumer, present or future, take no more work. Legal in a signal handler.

        Each `Consumer.wait` returns once its handlers have. Publishing goes on.
        """
        self._closing.advance(Phase.STOPPING)
        if state := self._current():
            state.request_stop()

    def drain(self, timeout: float | None = None) -> bool:
        """`request_stop`, then wait for running handlers. Returns whether they finished."""
        deadline = monotonic() + self._settings.seconds(timeout)
        self.request_stop()
        state = self._current()
        return state is None or state.drain(deadline)

    def close(self, timeout: float | None = None) -> None:
        """Close every Channel, as `Channel.close` does, and then the sockets."""
        seconds = self._settings.seconds(timeout)
        with process.lock:
            self._closing.advance(Phase.DRAINING)
            state = self._current()
        if state is not None and (error := state.close(seconds)):
            raise error

    def reset(self, url: URLs | None = None) -> None:
        """Drop sockets, consumers and the record of topology, and start afresh at the next use.

        The Connection and its Channels are then usable even if they were closed. Meant for tests.
        """
        source = self._settings.source if url is None else _source(url, self._settings.tls)
        state = self._current()
        if state is not None:
            state.close(_RESET_TIMEOUT)
        with process.lock:
            self._settings = replace(self._settings, source=source)
            self._closing = Closing()
            if state is not None:
                state.closing.advance(Phase.DISCARDED)

    def __enter__(self) -> Connection:
        return self.open()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        source = self._settings.source
        where = ", ".join(map(str, source)) if isinstance(source, list) else "a URL from a function"
        state = "closed" if self.is_closed else "ready" if self.is_ready else "not connected"
        return f"<Connection to {where}: {state}>"

    def _current(self) -> ConnectionState | None:
        state = self._state
        return None if state is None or state.closing.phase is Phase.DISCARDED else state

    def _live(self) -> ConnectionState:
        with process.lock:
            state = self._current()
            # While a close waits for handlers, they may still start on a new channel.
            if self.is_closed if state is None else state.closing.phase >= Phase.FLUSHING:
                raise Closed("the connection was closed")
            if state is None:
                state = self._state = ConnectionState(self, self._settings_for_state())
                if self._closing.phase >= Phase.STOPPING:
                    state.request_stop()
            return state

    def _settings_for_state(self) -> Settings:
        """A callback may refer to us, as an owner's method does. That must not keep us open."""
        names = [name for name in _CALLBACKS if getattr(self._settings, name) is not None]
        callbacks: Any = {name: partial(_call_back, weakref.ref(self), name) for name in names}
        return replace(self._settings, **callbacks)


def _call_back(reference: Callable[[], Connection | None], name: str, *args: object) -> None:
    if (connection := reference()) is not None:
        getattr(connection._settings, name)(*args)


def _source(url: URLs, tls: TLS | SSLContext | None) -> Any:
    return url if callable(url) else read_urls(url, tls)
