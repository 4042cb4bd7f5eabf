# cython: binding=True
# Users hold these objects, so their methods keep signatures when compiled.
"""The outcome of one publish, and the failures that nobody has looked at. For any thread."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from amqpg.codec.content import read_short_string
from amqpg.errors import Error, NotSent, PublishError, Timeout, Unconfirmed
from amqpg.net.hub import Signal, native_rlock
from amqpg.net.workers import Notifier

if TYPE_CHECKING:
    from amqpg.client.wire.channel import WireChannel

#: About what a message's objects weigh, so that the buffer bounds empty messages too.
_WEIGHT = 512
_MOST_KEPT = 1000


class Confirmation:
    """Ends once: confirmed, or with the error that `publish` would have raised."""

    __slots__ = ("sequence", "done", "_error", "_waiters", "_outcomes", "_seen", "_counted_in")

    def __init__(self, outcomes: Outcomes, seen: bool) -> None:
        #: Counts this Channel's publishes from 1, across reconnects.
        self.sequence = 0
        self.done = False
        self._error: Error | None = None
        self._waiters: list[Callable[[], object]] = []
        self._outcomes = outcomes
        self._seen = seen
        self._counted_in = 0

    @property
    def error(self) -> Error | None:
        """Why the publish failed; None if it was confirmed or is not done."""
        error = self._error
        if error is not None and not self._seen:
            self._outcomes.mark_seen(self)
        return error

    def wait(self, timeout: float | None = None) -> None:
        """Return once confirmed, or raise the error. `Timeout` leaves the publish as it is."""
        if not self._wait(timeout):
            raise Timeout(f"publish {self.sequence} has no outcome after {timeout:g} s")
        error = self.error
        if error is not None:
            raise error

    def add_callback(self, callback: Callable[[Confirmation], object]) -> None:
        """Have a worker call `callback(confirmation)` once done. Callbacks keep arrival order."""
        self._outcomes.mark_seen(self)
        self._enlist(partial(self._outcomes.callbacks.call, callback, self))

    def __repr__(self) -> str:
        state = type(self._error).__name__ if self._error else "confirmed" if self.done else "open"
        return f"<Confirmation {self.sequence}: {state}>"

    def _wait(self, timeout: float | None) -> bool:
        if self.done:
            return True
        signal = Signal()
        self._enlist(signal.set)
        try:
            return signal.wait(timeout)
        finally:
            if not self.done:
                try:
                    self._waiters.remove(signal.set)
                except ValueError:  # it ended just now
                    pass

    def _enlist(self, waiter: Callable[[], object]) -> None:
        self._waiters.append(waiter)
        if self.done:
            self._wake()

    def _wake(self) -> None:
        while self._waiters:
            try:
                waiter = self._waiters.pop(0)
            except IndexError:  # another thread took the last one
                return
            waiter()


class Publish(Confirmation):
    """A confirmation as its publisher sees it, with the message."""

    __slots__ = (
        "is_awaited",
        "exchange",
        "route",
        "header",
        "body",
        "size",
        "deadline",
        "is_wanted",
        "wire",
        "_parked",
    )

    def __init__(
        self,
        outcomes: Outcomes,
        is_awaited: bool,
        exchange: str,
        route: bytes,
        header: bytes,
        body: bytes,
        deadline: float,
        is_wanted: Callable[[], bool] | None,
    ) -> None:
        Confirmation.__init__(self, outcomes, is_awaited)
        self.is_awaited = is_awaited
        self.exchange = exchange
        self.route = route
        self.header = header
        self.body = body
        self.size = len(header) + len(body) + _WEIGHT
        self.deadline = deadline
        #: If given, asked just before the message is written.
        self.is_wanted = is_wanted
        #: The wire that it was last written to. Until there is one, it has certainly not arrived.
        self.wire: WireChannel | None = None
        self._parked: Signal | None = None

    def describe(self) -> str:
        key = read_short_string(self.route, 7 + self.route[6])
        return f"the message for exchange {self.exchange!r} with routing key {key!r}"

    def failure(self, reason: str, cause: Error | None) -> PublishError:
        error = (
            NotSent(f"{self.describe()} was not sent: {reason}")
            if self.wire is None
            else Unconfirmed(
                f"{self.describe()} got no confirm, and may or may not have arrived: {reason}"
            )
        )
        error.__cause__ = cause
        return error

    def fail(self, reason: str, cause: Error | None = None) -> None:
        self.end(None if self.done else self.failure(reason, cause))

    def empty(self) -> int:
        """Let go of the bytes, which a kept confirmation would pin; return the room they took."""
        self.header = self.body = b""
        return self.size

    def end(self, error: Error | None) -> None:
        """On the I/O hub. The first outcome counts; a later call only wakes those left waiting."""
        if error is not None and not self.done:
            self._error = error
            self._outcomes.count_failure(self, error)
        self.done = True
        if self._parked is not None:
            self._parked.set()
        if self._waiters:
            self._wake()

    def settles_within(self, timeout: float) -> bool:
        """Like `wait`, but it does not count as looking at the outcome."""
        return self._wait(timeout)

    def park(self) -> None:
        """Wait on the I/O hub's own thread, where the publisher's timer stands in for ours."""
        self._parked = Signal()
        if not self.done:
            self._parked.park()


class Outcomes:
    """Where one Channel's outcomes go: to callbacks, or, if unseen, to whoever asks next."""

    def __init__(self) -> None:
        self.callbacks = Notifier()
        self._lock = native_rlock()
        self._round = 1
        self._unseen = 0
        self._kept: dict[Confirmation, Error] = {}
        self._latest: Error | None = None
        self._reported: Error | None = None

    def count_failure(self, confirmation: Confirmation, error: Error) -> None:
        with self._lock:
            if not confirmation._seen:
                confirmation._counted_in = self._round
                self._unseen += 1
                self._latest = error
                if len(self._kept) < _MOST_KEPT:
                    self._kept[confirmation] = error

    def mark_seen(self, confirmation: Confirmation) -> None:
        with self._lock:
            if not confirmation._seen and confirmation._counted_in == self._round:
                self._unseen -= 1
                self._kept.pop(confirmation, None)
            confirmation._seen = True

    @property
    def has_unseen(self) -> bool:
        return self._unseen > 0

    def report_unseen(self) -> Error | None:
        """The latest failure that nobody has looked at, only once. It still counts as unseen."""
        latest = self._latest
        is_new = self.has_unseen and latest is not self._reported
        self._reported = latest
        return latest if is_new else None

    def take_unseen(self) -> Error | None:
        """The first failure that nobody has looked at. The others count as seen too."""
        with self._lock:
            count, error = self._unseen, next(iter(self._kept.values()), self._latest)
            self._round += 1
            self._unseen, self._kept, self._latest = 0, {}, None
        if count < 2 or not isinstance(error, PublishError):
            return error if count else None
        summary = type(error)(f"{error} ({count - 1} more failed too)")
        summary.__cause__ = error.__cause__
        return summary

    def abandon(self) -> None:
        self._lock = native_rlock()
        self.callbacks.abandon()
