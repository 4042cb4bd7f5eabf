"""One Connection's life in one process: from first use to its close, a fork, or the exit."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic
from types import FrameType

from amqpg.client.channel_state import Wiring
from amqpg.client.publishing.confirmation import Outcomes
from amqpg.client.recovery.reconnect import Sockets
from amqpg.client.settings import Settings
from amqpg.client.waiting import STALL_GRACE
from amqpg.errors import Closed, Error
from amqpg.net.hub import Signal, after_fork_in_child, native_rlock, seconds_until

log = logging.getLogger("amqpg")

#: Even a close whose time is up gives the last acks this long to reach the broker.
_LAST_WORDS = 0.1
_MOST_LEFT_BEHIND = 100


class Lifetime:
    def __init__(self, settings: Settings) -> None:
        self.sockets = Sockets(settings)
        self.wirings: set[Wiring] = set()
        #: The latest collected Channels' failures that nobody looked at, for `close` to raise.
        self.left_behind: deque[Outcomes] = deque(maxlen=_MOST_LEFT_BEHIND)
        self.is_stop_requested = False
        self.is_closing = False
        self.is_shut = False
        #: The Connection and its Channels must start anew at their next use.
        self.is_discarded = False
        self.closed = Signal()
        process.add(self)

    # From any thread

    def request_stop(self) -> None:
        """Takes no lock and never waits, so a signal handler may call it."""
        self.is_stop_requested = True
        for wiring in self.wirings.copy():
            for subscription in wiring.subscriptions.copy():
                subscription.ask_to_stop()

    def drain(self, deadline: float) -> bool:
        self.request_stop()
        wirings = self.wirings.copy()
        if any(wiring.is_in_handler() for wiring in wirings):
            return False
        return all(wiring.await_consumers(deadline) for wiring in wirings)

    def close(self, seconds: float, *, wait_for_handlers: bool = True) -> Error | None:
        """Return a publish failure that nobody has looked at."""
        self.is_closing = True
        deadline = monotonic() + seconds
        return close_and_wait(
            self.sockets,
            lambda: self._close(deadline, wait_for_handlers),
            self.closed,
            list(self.wirings.copy()),
            deadline,
            self.left_behind.copy(),
        )

    # On the I/O hub

    def _close(self, deadline: float, wait_for_handlers: bool) -> None:
        wirings = list(self.wirings.copy())
        self.sockets.stop_retrying()
        # Phase by phase across all channels, since a handler may publish on any of them.
        for wiring in wirings:
            wiring.begin_close()
        if wait_for_handlers:
            for wiring in wirings:
                wiring.await_consumers(deadline)
        with process.lock:
            self.is_shut = True
            wirings = list(self.wirings)
        for wiring in wirings:
            wiring.stop_publishers()
        for wiring in wirings:
            wiring.shut(deadline)
        self.sockets.close(max(deadline, monotonic() + _LAST_WORDS))
        for wiring in wirings:
            wiring.closed.set()
        process.lifetimes.discard(self)
        self.closed.set()

    def disown(self) -> None:
        error = Closed("this belongs to the parent process")
        self.is_discarded = True
        self.sockets.disown(error)
        for wiring in self.wirings:
            wiring.disown(error)
        self.closed.set()


def close_and_wait(
    sockets: Sockets,
    close: Callable[[], None],
    closed: Signal,
    wirings: list[Wiring],
    deadline: float,
    left_behind: Iterable[Outcomes] = (),
) -> Error | None:
    """Have the I/O hub `close`, and return a publish failure that nobody has looked at.

    A handler does not wait: the close waits for it, so that its own ack counts.
    """
    outcomes = [*left_behind, *(wiring.outcomes for wiring in wirings)]

    def close_and_log() -> None:
        close()
        if error := _take_unseen(outcomes):
            sockets.events.log(logging.ERROR, "a publish failed before the close: %s", error)

    if not closed.is_set():
        if any(wiring.is_in_handler() for wiring in wirings):
            sockets.io.spawn(close_and_log)
            return None
        sockets.io.spawn(close)
        closed.wait(seconds_until(deadline) + STALL_GRACE)
    for each in outcomes:
        each.callbacks.catch_up(deadline)
    return _take_unseen(outcomes)


def _take_unseen(outcomes: list[Outcomes]) -> Error | None:
    errors = [each.take_unseen() for each in outcomes]
    return next(filter(None, errors), None)


class _Process:
    def __init__(self) -> None:
        #: Held while a lifetime or a wiring is made, so that racing first uses share one.
        self.lock = native_rlock()
        self.lifetimes: set[Lifetime] = set()
        self._finalizer_pid = 0

    def add(self, lifetime: Lifetime) -> None:
        self.lifetimes.add(lifetime)
        # A multiprocessing child leaves by os._exit, which runs its finalizers but no exit hook.
        util = sys.modules.get("multiprocessing.util")
        if util and self._finalizer_pid != os.getpid() and util.process.parent_process():
            self._finalizer_pid = os.getpid()
            util.Finalize(None, self.at_exit, exitpriority=0)

    def before_fork(self) -> None:
        queues = sorted(
            subscription.node.name
            for lifetime in self.lifetimes.copy()
            for subscription in lifetime.sockets.subscriptions.copy()
        )
        if queues and not _is_starting_a_program(sys._getframe()):
            warnings.warn(
                f"forking with running consumers (of {queues[:5]}), which stay in the parent; "
                "start consumers after the fork, as amqpg.gunicorn does",
                RuntimeWarning,
                stacklevel=2,
            )

    def after_fork(self) -> None:
        inherited, self.lifetimes, self.lock = self.lifetimes, set(), native_rlock()
        for lifetime in inherited:
            lifetime.disown()

    def at_exit(self) -> None:
        started = monotonic()
        for lifetime in self.lifetimes.copy():
            seconds = seconds_until(started + lifetime.sockets.settings.exit_timeout)
            # A close that a handler asked for still waits for that handler's ack.
            was_closing = lifetime.is_closing
            if error := lifetime.close(seconds, wait_for_handlers=was_closing):
                log.error("a publish failed before the program's exit: %s", error)
            lifetime.is_discarded = not was_closing  # a later exit hook may publish again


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
