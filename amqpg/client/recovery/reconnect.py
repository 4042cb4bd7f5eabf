"""The reconnect loop: keeps a Connection's two sockets open, each from its first need.

One greenlet dials for both. That gives one outage one backoff, keeps both on the same broker, and
lets nothing be published after a drop until the topology is back.
"""

from __future__ import annotations

import errno
import logging
from collections import deque
from contextlib import suppress
from time import monotonic

import gevent

from amqpg.client.closing import Phase
from amqpg.client.recovery.replay import Replay
from amqpg.client.recovery.services import ConnectionServices, SocketSlot
from amqpg.client.settings import Settings, read_urls
from amqpg.client.url import Address
from amqpg.client.wire.connection import WireConnection
from amqpg.client.wire.handshake import Endpoint, Handshake, is_hopeless, resolve
from amqpg.errors import ChannelError, Closed, ConnectError, ConnectionLost, Error
from amqpg.net.hub import INTERRUPTS, call_elsewhere, seconds_until, spawn_worker
from amqpg.net.transport import Transport

#: A socket that drops within this many seconds does not reset the backoff.
_STEADY = 1.0
_NOBODY_THERE = (errno.ECONNREFUSED, errno.ENETUNREACH, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
_LONGEST_HEARTBEAT = 65535


class Reconnector:
    def __init__(self, settings: Settings) -> None:
        self.services = ConnectionServices(settings, self._start_dialling)
        self._slots = self.services.consuming, self.services.publishing
        self._dialler: gevent.Greenlet[..., None] | None = None
        self._is_dialling = False
        self._newest_transport: Transport | None = None
        self._replay: Replay | None = None
        self._failed_endpoints: deque[Endpoint] = deque(maxlen=256)
        self._least_heartbeat = 0
        self._connected_at = 0.0
        self._pauses = 0

    def _review(self) -> None:
        """After any change of a socket: work out `blocked` and `is_ready`, and tell everyone."""
        services = self.services
        live = [slot.connection for slot in self._slots if slot.connection is not None]
        blocked = next((each.blocked for each in live if each.blocked is not None), None)
        if blocked is not None and services.blocked is None:
            services.events.log(logging.WARNING, "the broker has blocked publishers: %r", blocked)
            services.events.call(services.settings.on_blocked, blocked)
        elif blocked is None and services.blocked is not None:
            services.events.call(services.settings.on_unblocked)
        services.blocked = blocked

        opened = [slot for slot in self._slots if slot.was_ready]
        services.is_ready = (
            bool(opened)
            and all(slot.is_ready for slot in opened)
            and not (services.failure or (self._replay and self._replay.is_locked_out))
        )
        if services.is_ready and services.outage is not None:
            services.outage = None
            services.events.log(logging.INFO, "reconnected to %s", services.address)
            services.events.call(services.settings.on_reconnect)
        services.changed.notify()
        for observer in list(services.observers):
            observer()

    # Dialling

    def _start_dialling(self) -> None:
        if not self._is_dialling:
            self._is_dialling = True
            self.services.failed_attempt, self.services.failed_rounds = None, 0
            self.services.io.spawn(self._dial_until_done)

    def _dial_until_done(self) -> None:
        services = self.services
        self._dialler = gevent.getcurrent()  # type: ignore[assignment]
        try:
            while services.failure is None and any(slot.is_missing for slot in self._slots):
                if services.failed_rounds or services.outage is not None:
                    gevent.sleep(services.settings.backoff.pause(self._pauses))
                    self._pauses += 1
                errors = self._try_each_address()
                services.failed_rounds = services.failed_rounds + 1 if errors else 0
                self._review()
                if errors and self._stops_after(errors, services.failed_rounds):
                    break
        except INTERRUPTS:
            services.io.call_soon(self._start_dialling)
            raise
        finally:
            self._dialler, self._is_dialling = None, False
            if services.failure is None and services.outage is None:
                self._pauses = 0

    def _try_each_address(self) -> list[Error]:
        """One round. Return the errors, or none once an address has worked."""
        settings = self.services.settings
        # The round goes on if its callers give up, or short calls would never get past a dead host.
        wanted = [slot for slot in self._slots if slot.is_missing]
        errors = []
        try:
            addresses = _addresses_to_try(settings, self.services.address)
        except Error as error:
            return [self._attempt_failed(error)]
        for address in addresses:
            try:
                endpoints = self._endpoints_to_try(address)
            except Error as error:
                endpoints = []
                errors.append(self._attempt_failed(error))
            for endpoint in endpoints:
                try:
                    for slot in self._slots * 2:  # twice, since opening one may drop the other
                        is_due = slot.is_missing or (slot in wanted and not slot.is_ready)
                        if is_due and self.services.failure is None:
                            self._open(slot, address, endpoint)
                    return []
                except Exception as error:
                    self._failed_endpoints.append(endpoint)
                    # That `localhost` has no listener on ::1, say, is not worth a warning.
                    is_unserved = getattr(error.__cause__, "errno", None) in _NOBODY_THERE
                    if endpoint is endpoints[-1] or not is_unserved:
                        errors.append(self._attempt_failed(error))
        return errors

    def _endpoints_to_try(self, address: Address) -> list[Endpoint]:
        """First that of the open socket, so that both meet there; last, the latest to fail."""
        endpoints = resolve(address, self.services.settings)
        failed_at = {endpoint: at for at, endpoint in enumerate(self._failed_endpoints)}
        endpoints.sort(key=lambda endpoint: failed_at.get(endpoint, -1))
        live = [slot.connection for slot in self._slots if slot.connection is not None]
        in_use = [each.endpoint for each in live if str(each.address) == str(address)]
        return list(dict.fromkeys([*in_use, *endpoints]))

    def _open(self, slot: SocketSlot, address: Address, endpoint: Endpoint) -> None:
        services = self.services
        if slot.connection is not None:
            slot.connection.drop("opening it was interrupted")
        handshake = Handshake(
            address, endpoint, services.settings, slot.role, self._least_heartbeat
        )
        handshake.run(self._note_transport)
        connection = slot.connection = WireConnection(handshake, self._on_change)
        services.io.spawn(connection.read)
        services.address = address
        services.events.log(logging.DEBUG, "opened the %s socket to %s", slot.role, address)
        other = services.consuming if slot is services.publishing else services.publishing
        if other.connection is not None and other.connection.endpoint != endpoint:
            other.connection.drop(f"it takes no new connection, so both sockets move to {address}")
        if slot is services.publishing and other.was_ready and other.connection is None:
            connection.drop("the topology must be restored first")
            return
        try:
            if slot.was_ready:
                self._restore(slot, connection)
        except BaseException as error:
            connection.drop(f"recovery was stopped by {error!r}")
            raise
        if connection.error is not None:
            raise connection.error
        slot.is_ready = slot.was_ready = True
        self._connected_at, services.failed_attempt = monotonic(), None
        self._review()

    def _restore(self, slot: SocketSlot, connection: WireConnection) -> None:
        services = self.services
        if slot is services.consuming:
            self._replay = Replay(services, connection)
            self._replay.run(self._review)
        elif (other := services.consuming.connection) is not None:
            # The other socket may be dead without knowing it, and the topology gone with it.
            with services.watchdog(other), suppress(ChannelError):
                other.open_wire().close()

    def _note_transport(self, transport: Transport) -> None:
        self._newest_transport = transport

    def _attempt_failed(self, cause: Exception) -> Error:
        services = self.services
        error = cause if isinstance(cause, Error) else ConnectError(f"cannot connect: {cause!r}")
        if error is not cause:
            error.__cause__ = cause
        services.last_error = services.failed_attempt = error
        services.events.log(logging.WARNING, "a connection attempt failed: %s", error)
        services.events.call(services.settings.on_attempt_failed, error)
        self._review()
        return error

    def _stops_after(self, errors: list[Error], failures: int) -> bool:
        services = self.services
        settings = services.settings
        is_first_use = not any(slot.was_ready for slot in self._slots)
        hopeless = [error for error in errors if is_first_use and is_hopeless(error)]
        exhausted = failures == settings.backoff.attempts
        if services.closing.phase >= Phase.DRAINING:
            self.stop_retrying()
        elif exhausted and services.outage is not None:
            self._give_up(f"gave up after {failures} attempts: {services.trouble()}")
        elif hopeless or exhausted or not settings.reconnect:
            # Nothing was lost, so this fails those who wait now; the next call tries again.
            services.refusal = (hopeless or errors)[-1]
            for slot in self._slots:
                slot.wanted_until = 0
            if exhausted:
                services.events.call(settings.on_give_up, services.refusal)
            self._review()
        else:
            return False
        return True

    # Ending

    def _on_change(self, connection: WireConnection) -> None:
        for slot in self._slots:
            if slot.connection is connection and connection.error is not None:
                was_in_use = slot.is_ready
                slot.connection, slot.is_ready = None, False
                if connection.transport.was_starved() and self.services.failure is None:
                    self._lengthen_heartbeat(connection.heartbeat)
                if was_in_use and self.services.failure is None:
                    self._dropped(connection.error)
        self._review()

    def _lengthen_heartbeat(self, seconds: int) -> None:
        """Or a handler that held the hub would get its message again, and so on for ever."""
        longer = min(4 * seconds, _LONGEST_HEARTBEAT)
        if longer > self._least_heartbeat:
            self._least_heartbeat = longer
            message = (
                "code that does not yield kept the heartbeats from going out, so their period goes "
                "from %d s to %d s; in a patched process, io_thread=True keeps them going"
            )
            self.services.events.log(logging.WARNING, message, seconds, longer)

    def _dropped(self, error: Error) -> None:
        services = self.services
        services.last_error = error
        if services.outage is None:
            services.outage = error
            if monotonic() - self._connected_at > _STEADY:
                self._pauses = 0
            services.events.log(logging.WARNING, "%s", error)
            services.events.call(services.settings.on_disconnect, error)
        if services.closing.phase >= Phase.DRAINING:
            self.stop_retrying()
        elif services.settings.reconnect:
            self._start_dialling()
        else:
            self._give_up(str(error))

    def _give_up(self, reason: str) -> None:
        services = self.services
        error = services.last_error = ConnectionLost(reason)
        error.__cause__ = services.cause()
        services.events.log(logging.ERROR, "not reconnecting: %s", error)
        services.events.call(services.settings.on_give_up, error)
        self._fail(error)

    def _fail(self, error: Error) -> None:
        self._stop(error)
        for slot in self._slots:
            if slot.connection is not None:
                slot.connection.end(error)

    def _stop(self, error: Error) -> None:
        if self.services.failure is None:
            self.services.failure = error
            if self._dialler is not None and self._dialler is not gevent.getcurrent():
                self._dialler.kill(block=False)
            self._review()

    def stop_retrying(self) -> None:
        """The start of a close: an outage, now or later, is the end."""
        for slot in self._slots:
            if slot.connection is not None:  # Ctrl-C may have cancelled a flush that was due
                slot.connection.transport.flush()
        if any(self.services.is_down(slot) for slot in self._slots):
            trouble = self.services.trouble()
            self._stop(Closed(f"the connection was closed during an outage: {trouble}"))

    def close(self, deadline: float) -> None:
        self._stop(Closed("the connection was closed"))
        for slot in self._slots:
            if slot.is_ready and slot.connection is not None:
                slot.is_ready = False
                slot.connection.start_close()
        for slot in self._slots:
            if slot.connection is not None:
                slot.connection.ended.wait(seconds_until(deadline))
        self._fail(Closed("the connection was closed"))
        self.services.events.release()

    def abandon(self, error: Error) -> None:
        """In a forked child: let go of the parent's sockets, and tell nobody."""
        services = self.services
        services.failure, services.is_ready = error, False
        services.events.abandon()
        services.observers.clear()
        if self._newest_transport is not None:  # it may be in mid-handshake
            self._newest_transport.close()
        for slot in self._slots:
            slot.is_ready = False
            if slot.connection is not None:
                slot.connection.abandon(error)


def _addresses_to_try(settings: Settings, last: Address | None) -> list[Address]:
    """Every address, starting from the one that worked last, so that both sockets meet there."""
    addresses = settings.source
    if not isinstance(addresses, list):
        try:  # user code, which may block on a secret store
            urls = call_elsewhere(spawn_worker, addresses, settings.connect_timeout)
        except Error:
            raise
        except Exception as error:  # its text may quote a secret, so only the traceback carries it
            name = type(error).__name__
            raise ConnectError(f"the function that gives the URL failed with {name}") from error
        addresses = read_urls(urls, settings.tls)
    endpoints = [str(address) for address in addresses]
    start = endpoints.index(str(last)) if str(last) in endpoints else 0
    return addresses[start:] + addresses[:start]
