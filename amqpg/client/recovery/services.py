"""What all the parts of one Connection share, and how they wait for its sockets.

One socket publishes; the other declares and consumes. A broker in alarm stops reading a publisher's
socket, so with only one, the acks that could end the alarm would never arrive.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Protocol, TypeVar

from amqpg.client.closing import Closing
from amqpg.client.recovery.topology import Entity, Topology
from amqpg.client.settings import Settings
from amqpg.client.url import Address
from amqpg.client.waiting import Condition, Expired, call_on_hub
from amqpg.client.wire.connection import WireConnection
from amqpg.errors import ChannelError, ConnectionLost, Error, Timeout
from amqpg.net.hub import io_hub
from amqpg.net.timer import LoopTimer
from amqpg.net.workers import Notifier

T = TypeVar("T")

_WATCHDOG_TICKS = 8


class Resumable(Protocol):
    """A subscription, as recovery sees it."""

    queue: Entity

    def resume(self, connection: WireConnection) -> ChannelError | None: ...


class SocketSlot:
    """The place of one of the two sockets, which one wire connection after another fills."""

    def __init__(self, role: str) -> None:
        self.role = role
        #: Callers get it only once `is_ready`.
        self.connection: WireConnection | None = None
        self.is_ready = False
        #: Once opened, it is kept open. Until then, it is dialled only while someone waits.
        self.was_ready = False
        self.wanted_until = 0.0

    @property
    def is_missing(self) -> bool:
        return not self.is_ready and (self.was_ready or monotonic() < self.wanted_until)


class ConnectionServices:
    """The `Reconnector` keeps the state of the sockets here; all the others only read it."""

    def __init__(self, settings: Settings, start_dialling: Callable[[], None]) -> None:
        self.settings = settings
        self.io = io_hub(settings.io_thread)
        self.events = Notifier()
        self.closing = Closing()
        self.topology = Topology(self._forget_exchange)
        self.subscriptions: dict[Resumable, None] = {}
        self.consuming, self.publishing = SocketSlot("consuming"), SocketSlot("publishing")
        #: Each is called whenever a socket opens, ends, is blocked or is unblocked.
        self.observers: set[Callable[[], None]] = set()
        self.changed = Condition()
        self.is_ready = False
        self.blocked: str | None = None
        self.address: Address | None = None
        self.last_error: Error | None = None
        #: What began the present outage, and the latest failed attempt in it.
        self.outage: Error | None = None
        self.failed_attempt: Error | None = None
        #: How often in a row every address has failed.
        self.failed_rounds = 0
        #: Each new value fails the calls that wait at that moment. Later calls dial again.
        self.refusal: Error | None = None
        #: Why there will never be another socket.
        self.failure: Error | None = None
        self._start_dialling = start_dialling

    # For callers, on any thread

    def run(
        self,
        what: str,
        timeout: float | None,
        work: Callable[[float], T],
        undo: Callable[[T], object] | None = None,
    ) -> T:
        """Have the I/O hub do `work(deadline)`. `undo` gets a result that came too late."""
        seconds = self.settings.seconds(timeout)
        deadline = monotonic() + seconds
        try:
            return call_on_hub(self.io, partial(work, deadline), deadline, undo)
        except Expired:
            message = f"{what} timed out after {seconds:g} s: {self.trouble()}"
            raise Timeout(message) from self.cause()

    def trouble(self) -> str:
        """Why calls are waiting."""
        reasons = [str(self.outage)] if self.outage else []
        if self.failed_attempt is not None:
            reasons.append(f"the last attempt failed: {self.failed_attempt}")
        if self.blocked is not None:
            reasons.append(f"the broker has blocked publishers: {self.blocked!r}")
        return "; ".join(reasons) or "the broker did not answer"

    def cause(self) -> Error | None:
        return self.failed_attempt or self.outage

    def peer(self) -> Address | None:
        return self.address

    # For work on the I/O hub

    def is_down(self, slot: SocketSlot) -> bool:
        """Whether `slot` is in an outage, as opposed to open or in its first round of attempts."""
        return slot.is_missing and bool(self.failure or slot.was_ready or self.failed_rounds)

    def acquire(self, slot: SocketSlot, deadline: float) -> WireConnection:
        """Wait for the slot's connection. Raises `Expired`, or the reason why there is none."""
        refusal = self.refusal
        if not slot.is_ready and self.failure is None:
            slot.wanted_until = max(slot.wanted_until, deadline)
            self._start_dialling()
            self.changed.wait(
                lambda: slot.is_ready or self.failure or self.refusal is not refusal, deadline
            )
        if slot.is_ready and slot.connection is not None:
            return slot.connection
        error = self.failure or (self.refusal if self.refusal is not refusal else None)
        if error is None:
            raise Expired
        raise type(error)(*error.args) from error.__cause__  # a traceback of its own for each

    def repeat(self, work: Callable[[WireConnection, float], T], deadline: float) -> T:
        """Do repeatable work on the consuming socket, again if a drop interrupts it."""
        while True:
            connection = self.acquire(self.consuming, deadline)
            try:
                return work(connection, deadline)
            except ConnectionLost:
                continue

    @contextmanager
    def watchdog(self, connection: WireConnection) -> Iterator[None]:
        """Drop the socket if a request of our own, which no caller times, gets no answer."""
        seconds = max(self.settings.timeout, self.settings.connect_timeout)
        ticks = itertools.count(1)

        def tick() -> None:  # counting ticks does not blame the broker for a stalled hub
            if next(ticks) == _WATCHDOG_TICKS:
                connection.drop(f"no answer within {seconds:g} s")

        timer = LoopTimer(tick)
        timer.start(seconds / _WATCHDOG_TICKS, repeat=True)
        try:
            yield
        finally:
            timer.cancel()

    def _forget_exchange(self, name: str) -> None:
        if name and self.publishing.connection is not None:
            self.publishing.connection.exchanges.discard(name)
