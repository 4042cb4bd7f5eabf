"""All that one Connection owns in this process: from first use to its close, a fork or the exit."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from types import FrameType

from amqpg.client.channel_context import ChannelHandle
from amqpg.client.channel_state import ChannelState
from amqpg.client.children import watch_child
from amqpg.client.closing import Phase
from amqpg.client.message import Returned
from amqpg.client.publishing.confirmation import Outcomes
from amqpg.client.recovery.reconnect import Reconnector
from amqpg.client.settings import Settings
from amqpg.client.waiting import FOREVER, STALL_GRACE
from amqpg.errors import Closed, Error
from amqpg.net.hub import after_fork_in_child, native_rlock, seconds_until

log = logging.getLogger("amqpg")

#: Even a close whose time is up gives the last acks this many seconds to reach the broker.
_LEAST_CLOSE_TIME = 0.1
_MOST_LEFT_BEHIND = 100


class ConnectionState:
    def __init__(self, handle: object, settings: Settings) -> None:
        self._reconnector = Reconnector(settings)
        self.services = self._reconnector.services
        self.closing = self.services.closing
        self.channels: set[ChannelState] = set()
        #: The latest collected Channels' failures that nobody looked at, for `close` to raise.
        self._left_behind: deque[Outcomes] = deque(maxlen=_MOST_LEFT_BEHIND)
        self._handle = weakref.ref(handle, lambda _: self._on_collected(None))
        process.add(self)

    # From any thread

    def add_channel(
        self, handle: ChannelHandle, confirm: bool, on_return: Callable[[Returned], object] | None
    ) -> ChannelState:
        reference = weakref.ref(handle, lambda _: self._on_collected(channel))
        channel: ChannelState = ChannelState(self.services, reference, confirm, on_return)
        self.channels.add(channel)
        return channel

    def _on_collected(self, only: ChannelState | None) -> None:
        """The collector may call this anywhere, so it takes no lock and never waits."""
        if max((only or self).closing.phase, self.closing.phase) < Phase.DRAINING:
            self.services.io.call_soon(self.services.io.spawn, self._close_unwanted, only)

    def request_stop(self) -> None:
        """Takes no lock and never waits, so a signal handler may call it."""
        self.closing.advance(Phase.STOPPING)
        for channel in self.channels.copy():
            for subscription in channel.context.subscriptions.copy():
                subscription.ask_to_stop()

    def flush(self) -> None:
        """Wait until the publishes so far have their outcomes, and the acks have left."""
        if self.closing.phase < Phase.FLUSHING:
            for error in self.services.io.run(self._flush):
                log.error("a publish failed before the end of its task: %s", error)

    def drain(self, deadline: float) -> bool:
        self.request_stop()
        channels = self.channels.copy()
        if any(channel.is_in_handler() for channel in channels):
            return False
        return all(channel.await_consumers(deadline) for channel in channels)

    def close(
        self, seconds: float, only: ChannelState | None = None, *, wait_for_handlers: bool = True
    ) -> Error | None:
        """Close the connection, or `only` one channel. Return a failure that nobody looked at."""
        deadline = monotonic() + seconds
        closing, channels = (only or self).closing, self._affected(only)
        closing.advance(Phase.DRAINING)
        outcomes = self._outcomes(only)
        close = partial(self._close, only, deadline, wait_for_handlers)

        def close_and_log() -> None:
            close()
            if error := _take_unseen(outcomes):
                message = "a publish failed before the close: %s"
                self.services.events.log(logging.ERROR, message, error)

        if not closing.done.is_set():
            # A handler does not wait: the close waits for it, so that its own ack counts.
            if any(channel.is_in_handler() for channel in channels):
                self.services.io.spawn(close_and_log)
                return None
            self.services.io.spawn(close)
            closing.done.wait(seconds_until(deadline) + STALL_GRACE)
        for each in outcomes:
            each.callbacks.catch_up(deadline)
        return _take_unseen(outcomes)

    def _affected(self, only: ChannelState | None) -> list[ChannelState]:
        return [only] if only else list(self.channels.copy())

    def _outcomes(self, only: ChannelState | None) -> list[Outcomes]:
        left_behind = () if only else self._left_behind.copy()
        return [*left_behind, *(channel.outcomes for channel in self._affected(only))]

    # On the I/O hub

    def _close(self, only: ChannelState | None, deadline: float, wait_for_handlers: bool) -> None:
        """The one closing sequence. Two may run side by side: no step does harm twice.

        It goes phase by phase across the channels, since a handler may publish on any of them.
        """
        closing, channels = (only or self).closing, self._affected(only)
        if only is None:
            self._reconnector.stop_retrying()
        for channel in channels:
            channel.start_draining()
        if wait_for_handlers:
            for channel in channels:
                channel.await_consumers(deadline)
        with process.lock:  # the handlers may have made more channels; now nobody can
            closing.advance(Phase.FLUSHING)
            channels = self._affected(only)
        for channel in channels:
            channel.start_flushing()
        wires = [wire for channel in channels for wire in channel.flush_and_close(deadline)]
        closing.advance(Phase.CLOSED)
        deadline = max(deadline, monotonic() + _LEAST_CLOSE_TIME)
        for wire in wires:
            if wire.connection.blocked is None:
                wire.released.wait(seconds_until(deadline))
        if only is None:
            self._reconnector.close(max(deadline, monotonic() + _LEAST_CLOSE_TIME))
            process.connections.discard(self)
        else:
            self.channels.discard(only)
        for channel in channels:
            channel.closing.done.set()
        closing.done.set()

    def _close_unwanted(self, only: ChannelState | None) -> None:
        # Nobody is waiting for this close, so each publish may take its own time, outage or not.
        for channel in self._affected(only):
            channel.await_confirms(FOREVER)
        deadline = monotonic() + self.services.settings.timeout
        if only is not None and only.outcomes.has_unseen:
            self._left_behind.append(only.outcomes)
        elif only is None and self.closing.phase < Phase.DRAINING:
            if error := _take_unseen(self._outcomes(None)):
                message = "a publish failed on a connection that was never closed: %s"
                self.services.events.log(logging.ERROR, message, error)
            self.services.events.catch_up(deadline)
        (only or self).closing.advance(Phase.DRAINING)
        self._close(only, deadline, True)

    def _flush(self) -> list[Error]:
        """Return the failures that nobody has looked at, and that no flush has returned before."""
        services = self.services
        for channel in self._affected(None):
            channel.await_confirms(FOREVER)
            channel.publisher.await_returns(monotonic() + services.settings.timeout)
        if services.consuming.connection is not None:
            services.consuming.connection.transport.flush()
        return [error for each in self._outcomes(None) if (error := each.report_unseen())]

    def abandon(self) -> None:
        """In a forked child: drop the parent's sockets and work."""
        error = Closed("this belongs to the parent process")
        self.closing.advance(Phase.DISCARDED)
        self._reconnector.abandon(error)
        for channel in self.channels:
            channel.abandon(error)
        self.closing.done.set()


def _take_unseen(outcomes: list[Outcomes]) -> Error | None:
    errors = [each.take_unseen() for each in outcomes]
    return next(filter(None, errors), None)


class _Process:
    def __init__(self) -> None:
        #: Held while a connection's or channel's state is made, so that racing uses share one.
        self.lock = native_rlock()
        self.connections: set[ConnectionState] = set()
        self._watched_pid = 0

    def add(self, state: ConnectionState) -> None:
        self.connections.add(state)
        if self._watched_pid != os.getpid():
            self._watched_pid = os.getpid()
            watch_child(self.at_exit, self.after_task)

    def before_fork(self) -> None:
        queues = sorted(
            subscription.queue.name
            for state in self.connections.copy()
            for subscription in state.services.subscriptions.copy()
        )
        if queues and not _is_starting_a_program(sys._getframe()):
            warnings.warn(
                f"forking with running consumers (of {queues[:5]}), which stay in the parent; "
                "start consumers after the fork, as amqpg.gunicorn does",
                RuntimeWarning,
                stacklevel=2,
            )

    def after_fork(self) -> None:
        inherited, self.connections, self.lock = self.connections, set(), native_rlock()
        for state in inherited:
            state.abandon()

    def after_task(self) -> None:
        for state in self.connections.copy():
            state.flush()

    def at_exit(self) -> None:
        started = monotonic()
        for state in self.connections.copy():
            seconds = seconds_until(started + state.services.settings.exit_timeout)
            # A close that a handler asked for still waits for that handler's ack.
            was_closing = state.closing.phase >= Phase.DRAINING
            if error := state.close(seconds, wait_for_handlers=was_closing):
                log.error("a publish failed before the program's exit: %s", error)
            state.services.events.catch_up(started + state.services.settings.exit_timeout)
            if not was_closing:  # a later exit hook may publish again
                state.closing.advance(Phase.DISCARDED)


def _is_starting_a_program(frame: FrameType | None) -> bool:
    """gevent's subprocess forks in Python, and the child goes straight on to exec."""
    while frame is not None:
        if frame.f_globals.get("__name__") in ("subprocess", "gevent.subprocess"):
            return True
        frame = frame.f_back
    return False


process = _Process()
# Registered this early, it runs after the program's own exit hooks, which may publish.
atexit.register(process.at_exit)
after_fork_in_child(process.after_fork)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=process.before_fork)
