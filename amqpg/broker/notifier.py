"""Carries events from the broker to its subscribers, without ever making the broker wait."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import gevent

from amqpg.broker.model.emitter import Emitter
from amqpg.broker.model.events import Event, Kind
from amqpg.net.hub import native_lock
from amqpg.net.workers import Workers

log = logging.getLogger("amqpg.broker")


@dataclass(frozen=True, eq=False)
class Subscription:
    handler: Callable[[Event], object]
    kinds: frozenset[Kind]
    _notifier: Notifier = field(repr=False)

    def unsubscribe(self) -> None:
        """No further event reaches the handler. Calling it twice is harmless."""
        self._notifier.remove(self)


class Notifier:
    """A bounded backlog that the broker's hub fills, and one worker that empties it in order."""

    def __init__(self, capacity: int) -> None:
        self.emitter = Emitter(self._post)
        self.emitted = 0
        self.dropped = 0
        self.failed = 0
        self._capacity = capacity
        self._subscriptions: tuple[Subscription, ...] = ()
        self._lock = native_lock()
        self._worker = Workers(self._handle, 1)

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
        if len(self._worker.backlog) < self._capacity:
            self._worker.submit(event)
        else:
            self.dropped += 1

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
        worker, self._worker = self._worker, Workers(self._handle, 1)
        worker.finish(timeout)
        self.dropped += len(worker.clear())

    def abandon(self) -> None:
        """In a forked child: the events and their subscribers are the parent's."""
        self.emitter.want(frozenset())
        self._worker.abandon()
