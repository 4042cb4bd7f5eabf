"""All that the model asks of a store. These classes keep nothing; `store` subclasses them.

The rules:

- Every call comes from the broker's hub, and none yields or waits for the disk, but `close` and
  `Subqueue.browse`.
- All that is recorded between two yields of the hub goes into one commit, which survives a crash
  whole or not at all. So does all that is recorded between `hold` and `release`. That alone makes
  a dead-letter move and a transaction atomic.
- Callbacks run on the broker's hub, never inside the call that registered them, and never yield.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from amqpg.broker.model.delays import Schedule
from amqpg.broker.model.registry import Definition
from amqpg.broker.model.subqueue import Subqueue
from amqpg.broker.model.timers import Timers

#: With an exchange's name after it, the name of the queue in which its delayed messages wait.
DELAY_QUEUE = "amq.delayed."


@dataclass(frozen=True, slots=True)
class ExchangeSpec:
    vhost: str
    name: str
    type: str
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class QueueSpec:
    vhost: str
    name: str
    durable: bool = True
    exclusive: bool = False
    auto_delete: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def survives_restart(self) -> bool:
        return self.durable and not self.exclusive

    @property
    def keeps_transient(self) -> bool:
        """Whether it keeps every message across a restart, whatever its delivery mode."""
        return bool(self.arguments.get("x-queue-type") == "quorum" or self.delays_for)

    @property
    def delays_for(self) -> str:
        """The exchange whose delayed messages it holds, if any."""
        return self.name.removeprefix(DELAY_QUEUE) if self.name.startswith(DELAY_QUEUE) else ""


@dataclass(frozen=True, slots=True)
class BindingSpec:
    vhost: str
    source: str
    destination: str
    to_exchange: bool = False
    routing_key: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Remainder:
    """A deleted queue that has yet to dead-letter some messages. Its name is free again."""

    id: int
    vhost: str
    name: str


class Cause(NamedTuple):
    """Why a message was discarded, and where its queue sent dead letters at that time."""

    reason: str
    exchange: str | None
    key: str | None


class Discards(NamedTuple):
    """All that is left between two positions of a subqueue waits to be dead-lettered."""

    subqueue: Subqueue
    start: int
    stop: int
    cause: Cause
    #: About that of their bodies.
    size: int


@dataclass(frozen=True, slots=True)
class Topology:
    exchanges: list[ExchangeSpec] = field(default_factory=list)
    queues: list[QueueSpec] = field(default_factory=list)
    bindings: list[BindingSpec] = field(default_factory=list)
    #: The stored vhosts, users, policies and so on.
    definitions: list[Definition] = field(default_factory=list)
    remainders: list[Remainder] = field(default_factory=list)


class Backlog:
    """One queue's subqueues."""

    def __init__(self) -> None:
        #: By priority. A recovered backlog starts with the subqueues that hold messages.
        self.subqueues: dict[int, Subqueue] = {}
        #: The queue has a TTL or a length limit, so it should be able to drop messages unread.
        self.limited = False

    def add_subqueue(self, priority: int) -> Subqueue:
        subqueue = self.subqueues[priority] = Subqueue()
        return subqueue

    def remove_subqueue(self, priority: int) -> bool:
        """Drop one that has no entry, ready or taken. False means that it is too early."""
        del self.subqueues[priority]
        return True

    def leave_remainder(self, spec: QueueSpec, waiting: Callable[[], Iterator[Discards]]) -> None:
        """The queue is gone, but for the messages that `waiting` lists. `delete` ends those too.

        It is called at once or never. What it returns is read later, in slices.
        """

    def delete(self) -> None:
        """The queue is gone. It has been purged, and its taken entries are yet to be forgotten."""
        if isinstance(schedule := self.subqueues.get(0), Schedule):
            schedule.timer.close()


class Store:
    """The store of a broker without a data directory."""

    def __init__(self) -> None:
        #: Why persistent publishes to durable queues are refused now; None while they are not.
        self.refusal: str | None = None
        #: Why nothing can be made durable any more; None while the store works.
        self.failure: str | None = None
        #: The disk is behind. A publisher then waits for `when_relieved` before it is read again.
        self.congested = False
        #: Milliseconds by which the clock of the stored messages is ahead of the time of day.
        self.clock_lead = 0

    def topology(self) -> Topology:
        """What recovery found. The model then opens each of these queues, and re-adds nothing."""
        return Topology()

    def open_queue(self, spec: QueueSpec, on_loaded: Callable[[], None]) -> Backlog:
        """Return a recovered queue's backlog, or record a new queue. Transient ones come too."""
        return Backlog()

    def open_schedule(self, spec: QueueSpec, timers: Timers, on_due: Callable[[], None]) -> Backlog:
        """The same for a queue of delayed messages. Its one subqueue is a `Schedule`."""
        backlog = Backlog()
        backlog.subqueues[0] = Schedule(timers, on_due)
        return backlog

    def open_remainder(self, remainder: Remainder) -> tuple[Backlog, Iterator[Discards]]:
        """A recovered one's backlog, and its messages in order. They are all taken and shelved."""
        return Backlog(), iter(())

    def replace_definition(self, old: Definition | None, new: Definition | None) -> None:
        """Forget one and record the other. They have the same section and key."""

    def add_exchange(self, spec: ExchangeSpec) -> None:
        """Record a durable exchange. The predeclared ones never come here."""

    def remove_exchange(self, spec: ExchangeSpec) -> None:
        """Forget a durable exchange. Its bindings, like a queue's, may go in later commits."""

    def add_binding(self, spec: BindingSpec) -> None:
        """Record a binding both of whose ends survive a restart."""

    def remove_binding(self, spec: BindingSpec) -> None:
        """Forget a binding. `spec` is the one that was added or recovered."""

    def hold(self) -> bool:
        """Begin no commit until `release`. False means not now: try again later."""
        return True

    def release(self) -> None:
        """End a `hold`."""

    def has_room_for(self, size: int) -> bool:
        """Whether the broker's own work may go on, if it adds about `size` bytes to the log."""
        return True

    def look_around(self, low_on_memory: bool) -> None:
        """Called a few times a second, to notice a corrected clock and to give up caches."""

    def has_unsynced(self) -> bool:
        """Whether anything recorded so far is not known to be on the disk."""
        return False

    def when_synced(self, callback: Callable[[bool], None]) -> None:
        """Call back with True once all recorded so far is on the disk, or False if that failed.

        Callbacks run in the order given. Call it only when `has_unsynced()`.
        """
        raise NotImplementedError

    def when_safe(self, callback: Callable[[bool], None]) -> None:
        """The same for confirms: each message recorded so far is on the disk, or has been acked.

        These run in order too, and before any `when_synced` that was given later.
        """
        self.when_synced(callback)

    def when_relieved(self, callback: Callable[[bool], None]) -> None:
        """The same for congestion: all that waits to be written now has been, or need not be."""
        self.when_synced(callback)

    def stats(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        """Sync what is left and release the directory. It may yield."""

    def abandon(self) -> None:
        """In a forked child: close the descriptors, and never write or call back."""
