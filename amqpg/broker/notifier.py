"""Carries events from the broker to its subscribers, without ever making the broker wait."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import gevent

from amqpg.broker.model.emitter import Emitter
from amqpg.broker.model.events import Event, Kind
from amqpg.net.hub import Signal, let_others_run, native_lock, spawn_worker

log = logging.getLogger("amqpg.broker")

#: Seconds of handling after which the broker, which may share the hub, gets a turn.
_TURN = 0.005


@dataclass(frozen=True, eq=False)
class Subscription:
    handler: Callable[[Event], object]
    kinds: frozenset[Kind]
    _notifier: Notifier = field(repr=False)

    def unsubscribe(self) -> None:
        """No further event reaches the handler. Calling it twice is harmless."""
        self._notifier.remove(self)


class Notifier:
    """A bounded ring that the broker's hub fills, and one worker that empties it in order."""

    def __init__(self, capacity: int) -> None:
        self.emitter = Emitter(self._post)
        self.emitted = 0
        self.dropped = 0
        self.failed = 0
        self._capacity = capacity
        self._ring: deque[Event] = deque()
        self._subscriptions: tuple[Subscription, ...] = ()
        self._lock = native_lock()
        self._worker: _Worker | None = None

    def add(
        self, handler: Callable[[Event], object], kinds: Iterable[Kind | str] | None
    ) -> Subscription:
        if isinstance(kinds, str):
            kinds = [kinds]
        wanted = frozenset(Kind if kinds is None else map(Kind, kinds))
        subscription = Subscription(handler, wanted, self)
        with self._lock:
            self._replace((*self._subscriptions, subscription))
        return subscription

    def remove(self, subscription: Subscription) -> None:
        with self._lock:
            self._replace(tuple(s for s in self._subscriptions if s is not subscription))

    def _replace(self, subscriptions: tuple[Subscription, ...]) -> None:
        self._subscriptions = subscriptions
        self.emitter.want(frozenset(kind for s in subscriptions for kind in s.kinds))

    def _post(self, event: Event) -> None:
        self.emitted += 1
        if len(self._ring) >= self._capacity:
            self.dropped += 1
            return
        self._ring.append(event)
        if self._worker is None or not self._worker.running:
            worker = self._worker = _Worker()
            spawn_worker(lambda: self._work(worker))
        self._worker.more.set()

    def _work(self, worker: _Worker) -> None:
        try:
            while worker.running:
                worker.more = more = Signal()  # before looking, so that no event slips between
                if not self._ring:
                    if worker.finishing:
                        return
                    more.park()
                turn_ends = time.monotonic() + _TURN
                while self._ring and worker.running and time.monotonic() < turn_ends:
                    self._handle(self._ring.popleft())
                let_others_run()
        finally:
            worker.running = False  # after Ctrl-C or a handler's exit, the next event starts one
            worker.done.set()

    def _handle(self, event: Event) -> None:
        for subscription in self._subscriptions:
            if event.kind in subscription.kinds and subscription in self._subscriptions:
                try:
                    subscription.handler(event)
                except (Exception, gevent.Timeout):
                    self.failed += 1
                    log.exception("the event handler %r raised", subscription.handler)

    def finish(self, timeout: float) -> None:
        """Let the worker handle what is waiting, for up to `timeout` seconds, and end."""
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.finishing = True
            worker.more.set()
            worker.done.wait(timeout)
            worker.running = False
            self.dropped += len(self._ring)
            self._ring = deque()


class _Worker:
    def __init__(self) -> None:
        self.more = Signal()
        self.done = Signal()
        self.finishing = False
        self.running = True
