"""What every part of one broker's model shares."""

from __future__ import annotations

from typing import Any

from amqpg.broker.model.arguments import UNLIMITED
from amqpg.broker.model.budget import Budget
from amqpg.broker.model.emitter import Emitter
from amqpg.broker.model.events import Kind, MessageEvent
from amqpg.broker.model.message import Message
from amqpg.broker.model.scheduler import BLOCKED, Scheduler, Task
from amqpg.broker.model.storage import Store
from amqpg.broker.model.timers import Timers
from amqpg.codec.properties import decode_header


class Services:
    __slots__ = (
        "_atomic",
        "acked",
        "budget",
        "delivered",
        "events",
        "max_queue_length",
        "published",
        "scheduler",
        "store",
        "timers",
    )

    def __init__(
        self,
        store: Store,
        timers: Timers,
        events: Emitter,
        max_queue_length: int | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.store = store
        self.timers = timers
        self.scheduler = Scheduler(timers)
        self.budget = budget or Budget()
        self.events = events
        self.max_queue_length = UNLIMITED if max_queue_length is None else max_queue_length
        #: Totals since the broker started, which deleting a queue does not lower.
        self.published = 0
        self.delivered = 0
        self.acked = 0
        self._atomic: Task = iter(())

    def atomically(self, task: Task) -> Task:
        """Wrap a task that is never blocked, so that all that it changes goes into one commit."""
        while not self.store.hold():
            yield BLOCKED
        self._atomic = task
        try:
            yield from task
        finally:
            self.store.release()
            self.scheduler.retry_soon()

    def close(self) -> None:
        """Close the store. Unfinished tasks are dropped, but for one that must not be split."""
        for _ in self._atomic:
            pass
        self.store.close()

    def report(self, kind: Kind, vhost: str, message: Message, **fields: Any) -> None:
        """Emit a message event, if anyone wants it."""
        if kind in self.events.wanted:
            size, properties = decode_header(message.header, exact=True)
            identity = vhost, message.exchange, message.routing_key, properties.message_id
            self.events.emit(MessageEvent, kind, *identity, size, **fields)
