"""Recovery: keeps a Connection's two sockets open, each from its first need.

One socket publishes; the other declares and consumes. A broker in alarm stops reading a publisher's
socket, so with only one, the acks that could end the alarm would never arrive.

One greenlet dials for both. That gives one outage one backoff, keeps both on the same broker, and
lets nothing be published after a drop until the topology is back.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

import gevent

from amqpg.client.recovery.replay import Replay
from amqpg.client.recovery.topology import Topology
from amqpg.client.settings import Settings
from amqpg.client.url import Address
from amqpg.client.waiting import Changes, Errand, Expired
from amqpg.client.wire.connection import Session
from amqpg.client.wire.dialling import addresses_to_try
from amqpg.client.wire.handshake import Handshake, is_hopeless
from amqpg.client.workers import Notifier
from amqpg.errors import ChannelError, Closed, ConnectError, ConnectionLost, Error, Timeout
from amqpg.net.hub import INTERRUPTS, io_hub, seconds_until
from amqpg.net.transport import Transport

if TYPE_CHECKING:
    from amqpg.client.consuming.subscription import Subscription

T = TypeVar("T")

#: A session that drops sooner than this does not reset the backoff.
_STEADY = 1.0


class Link:
    """The place of one socket."""

    def __init__(self, role: str) -> None:
        self.role = role
        #: The live session. Callers get it only once `is_ready`.
        self.session: Session | None = None
        self.is_ready = False
        #: Once opened, it is kept open. Until then, it is dialled only while someone waits.
        self.was_ready = False
        self.wanted_until = 0.0

    @property
    def is_missing(self) -> bool:
        return not self.is_ready and (self.was_ready or monotonic() < self.wanted_until)


class Sockets:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.io = io_hub(settings.io_thread)
        self.events = Notifier()
        self.consuming, self.publishing = self._links = Link("consuming"), Link("publishing")
        self.topology = Topology(self._forget_exchange)
        self.subscriptions: dict[Subscription, None] = {}
        #: Each is called whenever a socket opens, ends, is blocked or is unblocked.
        self.observers: set[Callable[[], None]] = set()
        #: Why there will never be another session.
        self.failure: Error | None = None
        self.last_error: Error | None = None
        self.is_ready = False
        self.blocked: str | None = None
        self._address: Address | None = None
        self._changes = Changes()
        self._dialler: gevent.Greenlet[..., None] | None = None
        self._is_dialling = False
        self._newest_transport: Transport | None = None
        self._replay: Replay | None = None
        self._is_closing = False
        self._connected_at = 0.0
        self._pauses = 0
        # The present outage, if there is one; and the last attempt that failed those who waited.
        self._drop: Error | None = None
        self._failed_attempt: Error | None = None
        self._refusal: Error | None = None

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
            return Errand(self.io, lambda: work(deadline), undo).run(deadline)
        except Expired:
            message = f"{what} timed out after {seconds:g} s: {self.trouble()}"
            raise Timeout(message) from self.cause()

    def trouble(self) -> str:
        """Why calls are waiting."""
        reasons = [str(self._drop)] if self._drop else []
        if self._failed_attempt is not None:
            reasons.append(f"the last attempt failed: {self._failed_attempt}")
        if self.blocked is not None:
            reasons.append(f"the broker has blocked publishers: {self.blocked!r}")
        return "; ".join(reasons) or "the broker did not answer"

    def cause(self) -> Error | None:
        return self._failed_attempt or self._drop

    def peer(self) -> Address | None:
        return self._address

    # For work on the I/O hub

    def is_down(self, link: Link) -> bool:
        """Whether `link` is in an outage, as opposed to open or on its first attempt."""
        return link.is_missing and bool(self.failure or link.was_ready or self._failed_attempt)

    def acquire(self, link: Link, deadline: float) -> Session:
        """Wait for the link's session. Raises `Expired`, or the reason why there is none."""
        refusal = self._refusal
        if not link.is_ready and self.failure is None:
            link.wanted_until = max(link.wanted_until, deadline)
            self._start_dialling()
            self._changes.wait(
                lambda: link.is_ready or self.failure or self._refusal is not refusal, deadline
            )
        if link.is_ready and link.session is not None:
            return link.session
        error = self.failure or (self._refusal if self._refusal is not refusal else None)
        if error is None:
            raise Expired
        raise type(error)(*error.args) from error.__cause__  # a traceback of its own for each

    def persist(self, work: Callable[[Session], T], deadline: float) -> T:
        """Do repeatable work on the consuming socket, again if a drop interrupts it."""
        while True:
            session = self.acquire(self.consuming, deadline)
            try:
                return work(session)
            except ConnectionLost:
                continue

    @contextmanager
    def watchdog(self, session: Session) -> Iterator[None]:
        """Drop the session if a request of our own, which no caller times, gets no answer."""
        seconds = max(self.settings.timeout, self.settings.connect_timeout)
        timer = self.io.hub.loop.timer(seconds)
        timer.start(session.drop, f"no answer within {seconds:g} s", update=True)
        try:
            yield
        finally:
            timer.stop()
            timer.close()

    def review(self) -> None:
        """Draw the consequences of a change, and tell those who care."""
        live = [link.session for link in self._links if link.session is not None]
        blocked = next((each.blocked for each in live if each.blocked is not None), None)
        if blocked is not None and self.blocked is None:
            self.events.log(logging.WARNING, "the broker has blocked publishers: %r", blocked)
            self.events.call(self.settings.on_blocked, blocked)
        elif blocked is None and self.blocked is not None:
            self.events.call(self.settings.on_unblocked)
        self.blocked = blocked

        opened = [link for link in self._links if link.was_ready]
        self.is_ready = (
            bool(opened)
            and all(link.is_ready for link in opened)
            and not (self.failure or (self._replay and self._replay.is_locked_out))
        )
        if self.is_ready and self._drop is not None:
            self._drop = None
            self.events.log(logging.INFO, "reconnected to %s", self._address)
            self.events.call(self.settings.on_reconnect)
        self._changes.notify()
        for observer in list(self.observers):
            observer()

    def _forget_exchange(self, name: str) -> None:
        if name and self.publishing.session is not None:
            self.publishing.session.exchanges.discard(name)

    # Dialling

    def _start_dialling(self) -> None:
        if not self._is_dialling:
            self._is_dialling, self._failed_attempt = True, None
            self.io.spawn(self._dial_until_done)

    def _dial_until_done(self) -> None:
        self._dialler = gevent.getcurrent()  # type: ignore[assignment]
        failures = 0
        try:
            while self.failure is None and any(link.is_missing for link in self._links):
                if failures or self._drop is not None:
                    gevent.sleep(self.settings.backoff.pause(self._pauses))
                    self._pauses += 1
                errors = self._try_each_address()
                failures = failures + 1 if errors else 0
                if errors and self._stops_after(errors, failures):
                    break
        except INTERRUPTS:
            self.io.call_soon(self._start_dialling)
            raise
        finally:
            self._dialler, self._is_dialling = None, False
            if self.failure is None and self._drop is None:
                self._pauses = 0

    def _try_each_address(self) -> list[Error]:
        """Return the errors, or none once an address has worked."""
        errors = []
        try:
            addresses = addresses_to_try(self.settings, self._address)
        except Error as error:
            addresses = []
            errors.append(self._attempt_failed(error))
        for address in addresses:
            try:
                for link in self._links * 2:  # opening one may move the other
                    if link.is_missing and self.failure is None:
                        self._open(link, address)
            except Exception as error:
                errors.append(self._attempt_failed(error))
            else:
                return []
        return errors

    def _open(self, link: Link, address: Address) -> None:
        if link.session is not None:
            link.session.drop("opening it was interrupted")
        handshake = Handshake(address, self.settings, link.role)
        handshake.run(self._note_transport)
        session = link.session = Session(handshake, self._on_session_change)
        self.io.spawn(session.read)
        self._address = address
        self.events.log(logging.DEBUG, "opened the %s socket to %s", link.role, address)
        other = self.consuming if link is self.publishing else self.publishing
        if other.session is not None and str(other.session.address) != str(address):
            other.session.drop(f"it takes no new connection, so both sockets move to {address}")
        if link is self.publishing and other.was_ready and other.session is None:
            session.drop("the topology must be restored first")
            return
        try:
            if link.was_ready:
                self._restore(link, session)
        except BaseException as error:
            session.drop(f"recovery was stopped by {error!r}")
            raise
        if session.error is not None:
            raise session.error
        link.is_ready = link.was_ready = True
        self._connected_at, self._failed_attempt = monotonic(), None
        self.review()

    def _restore(self, link: Link, session: Session) -> None:
        if link is self.consuming:
            self._replay = Replay(self, session)
            self._replay.run()
        elif (other := self.consuming.session) is not None:
            # The other socket may be dead without knowing it, and the topology gone with it.
            with self.watchdog(other), suppress(ChannelError):
                other.open_wire().close()

    def _note_transport(self, transport: Transport) -> None:
        self._newest_transport = transport

    def _attempt_failed(self, cause: Exception) -> Error:
        error = cause if isinstance(cause, Error) else ConnectError(f"cannot connect: {cause!r}")
        if error is not cause:
            error.__cause__ = cause
        self.last_error = self._failed_attempt = error
        self.events.log(logging.WARNING, "a connection attempt failed: %s", error)
        self.events.call(self.settings.on_attempt_failed, error)
        self.review()
        return error

    def _stops_after(self, errors: list[Error], failures: int) -> bool:
        settings = self.settings
        is_first_use = not any(link.was_ready for link in self._links)
        hopeless = [error for error in errors if is_first_use and is_hopeless(error)]
        exhausted = failures == settings.backoff.attempts
        if self._is_closing:
            self.stop_retrying()
        elif exhausted and self._drop is not None:
            self._give_up(f"gave up after {failures} attempts: {self.trouble()}")
        elif hopeless or exhausted or not settings.reconnect:
            # Nothing was lost, so this fails those who wait now; the next call tries again.
            self._refusal = (hopeless or errors)[-1]
            for link in self._links:
                link.wanted_until = 0
            if exhausted:
                self.events.call(settings.on_give_up, self._refusal)
            self.review()
        else:
            return False
        return True

    # Ending

    def _on_session_change(self, session: Session) -> None:
        for link in self._links:
            if link.session is session and session.error is not None:
                was_in_use = link.is_ready
                link.session, link.is_ready = None, False
                if was_in_use and self.failure is None:
                    self._dropped(session.error)
        self.review()

    def _dropped(self, error: Error) -> None:
        self.last_error = error
        if self._drop is None:
            self._drop = error
            if monotonic() - self._connected_at > _STEADY:
                self._pauses = 0
            self.events.log(logging.WARNING, "%s", error)
            self.events.call(self.settings.on_disconnect, error)
        if self._is_closing:
            self.stop_retrying()
        elif self.settings.reconnect:
            self._start_dialling()
        else:
            self._give_up(str(error))

    def _give_up(self, reason: str) -> None:
        error = self.last_error = ConnectionLost(reason)
        error.__cause__ = self.cause()
        self.events.log(logging.ERROR, "not reconnecting: %s", error)
        self.events.call(self.settings.on_give_up, error)
        self._fail(error)

    def _fail(self, error: Error) -> None:
        self._stop(error)
        for link in self._links:
            if link.session is not None:
                link.session.end(error)

    def _stop(self, error: Error) -> None:
        if self.failure is None:
            self.failure = error
            if self._dialler is not None and self._dialler is not gevent.getcurrent():
                self._dialler.kill(block=False)
            self.review()

    def stop_retrying(self) -> None:
        """The start of a close: an outage, now or later, is the end."""
        self._is_closing = True
        for link in self._links:
            if link.session is not None:  # Ctrl-C may have cancelled a flush that was due
                link.session.transport.flush()
        if any(self.is_down(link) for link in self._links):
            self._stop(Closed(f"the connection was closed during an outage: {self.trouble()}"))

    def close(self, deadline: float) -> None:
        self._stop(Closed("the connection was closed"))
        for link in self._links:
            if link.is_ready and link.session is not None:
                link.is_ready = False
                link.session.say_goodbye()
        for link in self._links:
            if link.session is not None:
                link.session.ended.wait(seconds_until(deadline))
        self._fail(Closed("the connection was closed"))
        self.events.release()

    def disown(self, error: Error) -> None:
        """In a forked child: let go of the parent's sockets, and tell nobody."""
        self.failure, self.is_ready = error, False
        self.events.disown()
        self.observers.clear()
        if self._newest_transport is not None:  # it may be in mid-handshake
            self._newest_transport.close()
        for link in self._links:
            link.is_ready = False
            if link.session is not None:
                link.session.disown(error)
