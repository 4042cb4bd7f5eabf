"""A queue: ready messages in subqueues by priority, handed to consumers in turn.

As in RabbitMQ, everything happens at the front: delivery, expiry and drop-head. `advance` does all
three, and every change ends by calling it. Only a delivery needs the message itself. What expires
or overflows leaves the queue at once, and if it has a dead-letter exchange to go to, waits for that
elsewhere. So neither a limit nor a consumer waits for dead-lettering, though a publisher may.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Protocol

from amqpg.broker.model.arguments import UNLIMITED, QueueOptions
from amqpg.broker.model.burials import Burials
from amqpg.broker.model.consumers import Consumer, Consumers
from amqpg.broker.model.events import Kind
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.policies import NO_POLICY
from amqpg.broker.model.priorities import Priorities
from amqpg.broker.model.refusal import Refusal, describe
from amqpg.broker.model.scheduler import BLOCKED, Task
from amqpg.broker.model.services import Services
from amqpg.broker.model.storage import Backlog, Discards, QueueSpec
from amqpg.broker.model.subqueue import Subqueue
from amqpg.broker.model.timers import Timer
from amqpg.broker.model.traffic import Traffic
from amqpg.codec.replies import Reply

if TYPE_CHECKING:
    from amqpg.broker.model.exchange import Binding

# The outcomes of `offer`. They are bits, so that `|` sums up those of several queues.
ACCEPTED = 0
UNSYNCED = 1
REFUSED = 2
#: The publisher should wait while the queue `is_behind`.
BEHIND = 4

#: How many queues are offered a message in one step.
OFFERS_AT_ONCE = 128
_RETRY_MILLISECONDS = 100


class QueueHost(Protocol):
    """What a queue asks of its virtual host."""

    traffic: Traffic

    def dead_letter(self, queue: Queue, entry: Entry, reason: str) -> None:
        """Forget the taken entry and republish it, now or later, and then call `on_buried`."""

    def remove_queue(self, queue: Queue) -> None: ...

    def end_remainder(self, queue: Queue) -> None:
        """A deleted queue has dead-lettered its last message."""


class Queue:
    def __init__(
        self,
        vhost: QueueHost,
        services: Services,
        spec: QueueSpec,
        options: QueueOptions,
        owner: object,
        remainder: Backlog | None = None,
    ) -> None:
        """`remainder` is the backlog of a deleted queue that was recovered. `destroy` follows."""
        self.spec = spec
        #: The connection to which it is exclusive, or None.
        self.owner = owner
        self.deleted = False
        #: Its last consumer or its owner has left, and it goes once it has discarded the overdue.
        self.abandoned = False
        self.consumers = Consumers(options.single_active_consumer)
        #: The bindings that lead to it.
        self.incoming: set[Binding] = set()
        self.survives_restart = spec.survives_restart
        self.keeps_transient = spec.keeps_transient
        #: What its options follow, beside its arguments.
        self.policy = NO_POLICY
        self._vhost = vhost
        self._services = services

        if remainder is not None:
            self._backlog = remainder
        elif spec.delays_for:
            self._backlog = services.store.open_schedule(spec, services.timers, self.advance)
        else:
            self._backlog = services.store.open_queue(spec, self.advance)
        self._priorities = Priorities(self._backlog, services.timers)
        self._subqueues = self._priorities.subqueues
        self.set_options(options)
        #: Ready messages, their body bytes, and delivered messages not yet settled.
        self.count: int = sum([subqueue.count for subqueue in self._subqueues])
        self.size: int = sum([subqueue.size for subqueue in self._subqueues])
        self.unacked = 0
        #: None until it first has a message to dead-letter.
        self._burials: Burials | None = None
        if remainder is not None:
            self._burials = Burials()
            self._burials.waiting = sum([subqueue.taken for subqueue in self._subqueues])
        #: Totals since the broker started.
        self.published = 0
        self.delivered = 0
        self.acked = 0
        self.traffic = Traffic()

        #: How many `basic.get` requests are under way.
        self.getters = 0
        #: How many requeues are under way. Nothing leaves meanwhile, so that they keep their order.
        self.paused = 0
        #: When the front's message began to be read for someone who waits for it, or 0.
        self._asked_at = 0
        self._watchers: dict[Callable[[], object], None] = {}

        self._front_timer = Timer(services.timers, self.advance)
        self._idle_timer = Timer(services.timers, self._expire_if_idle)
        self._used_at = 0
        self.renew()

    def __str__(self) -> str:
        return describe("queue", self.spec.name, self.spec.vhost)

    @property
    def dying(self) -> int:
        """Discarded messages that are yet to be dead-lettered."""
        return 0 if self._burials is None else self._burials.waiting

    @property
    def buried(self) -> int:
        """How many have ceased to be `dying`."""
        return 0 if self._burials is None else self._burials.done

    def set_options(self, options: QueueOptions) -> None:
        """New limits hold from the next `advance` on, for the messages that wait too."""
        self.options = options
        # Copied out, because every message reads them.
        self._ttl = options.message_ttl
        self.consumer_timeout = options.consumer_timeout
        most = UNLIMITED if self.spec.delays_for else self._services.max_queue_length
        self._max_length = min(options.max_length, most)
        self._max_bytes = options.max_bytes
        self._max_priority = options.max_priority
        self._drops_head = options.overflow == "drop-head"
        capped = self._drops_head and min(self._max_length, self._max_bytes) < UNLIMITED
        self._backlog.limited = capped or self._ttl >= 0

    # Messages in

    def offer(self, message: Message) -> int:
        if self.deleted:  # since it was routed
            return ACCEPTED
        size = len(message.body)
        if not self._drops_head and self.would_overflow(1, size):
            outcome = REFUSED
            self._refuse(message)
        else:
            if self._max_priority or not self._subqueues:
                subqueue = self._priorities.subqueue(min(message.priority, self._max_priority))
            else:
                subqueue = self._subqueues[0]
            outcome = UNSYNCED if subqueue.append(message) else ACCEPTED
            self.count += 1
            self.size += size
            self.published += 1
            if self._services.events.active:
                self._report(Kind.MESSAGE_ENQUEUED, message, None)
            # A message that finds a consumer waiting goes out whatever its TTL and the limits are.
            if self.count == 1 and not self.paused and self._deliver_from(subqueue):
                return outcome
            self.advance()
        if self._burials is not None:
            self._burials.count_publish()
        return outcome | BEHIND if self.is_behind() else outcome

    def _refuse(self, message: Message) -> None:
        self.traffic.refused += 1
        self._vhost.traffic.refused += 1
        if self.options.overflow == "reject-publish-dlx":
            self._discard(Entry(message, Subqueue(), 0), "maxlen")
        self._report(Kind.MESSAGE_REFUSED, message, "maxlen")

    def would_overflow(self, count: int, size: int) -> bool:
        return self.count + count > self._max_length or self.size + size > self._max_bytes

    def is_behind(self) -> bool:
        """Whether it has not kept up with what it must drop or dead-letter."""
        if self._burials is not None and self._burials.hold_up_publishers():
            return True
        return self._drops_head and self.would_overflow(0, 0)

    def is_far_behind(self) -> bool:
        return self._burials is not None and self._burials.are_far_behind(self.count)

    # Messages out

    def advance(self) -> None:
        """Drop, expire and deliver from the front for as long as there is reason to.

        A message that is being read for a consumer is judged as of when it was asked for.
        Otherwise a short TTL or a fast publisher could remove every message before it is in memory.
        """
        delivered = False
        while self.count and not self.paused:
            subqueue = self._front_subqueue()
            entry = subqueue.front()
            reason = None if entry is None else self._reason_to_discard(entry)
            in_memory = entry is not None and entry.message is not None
            if entry is not None and reason is not None:
                if reason == "expired" and not entry.stored and self._may_put_off_expiry():
                    break  # here it can be paged out
                self._discard(self._take(subqueue, False), reason)
            elif in_memory and self._deliver_from(subqueue):
                delivered = True
            elif self._asked_at and (delivered or not self._is_wanted()):
                self._asked_at, delivered = 0, False
                continue
            elif in_memory:
                subqueue.awaited = self.getters > 0
                break
            else:
                self._read_front(subqueue, entry is not None)
                break
            if self.count and self._services.scheduler.spend(1):
                self._services.scheduler.defer(self.advance)
                break
        if delivered or not self.count:
            self._asked_at = 0
        if self._watchers:
            self._tell_watchers()

    def _front_subqueue(self) -> Subqueue:
        for subqueue in self._subqueues:
            if subqueue.count:
                return subqueue
        raise AssertionError("the queue counts messages that its subqueues lack")

    def _reason_to_discard(self, front: Entry) -> str | None:
        """Why the front message must go now. If it must go later, this sets the timer."""
        if self._drops_head and not self._asked_at and self.would_overflow(0, 0):
            return "maxlen"
        ttl = self._ttl
        if ttl < 0 or 0 <= front.ttl < ttl:
            ttl = front.ttl
        if ttl >= 0:
            # `arrived` is rounded down, and no message may expire early.
            deadline = front.arrived + ttl + 1 if ttl else 0
            if deadline <= (self._asked_at or self._services.timers.clock()):
                return "expired"
            if not self._asked_at:
                self._front_timer.set_by(deadline)
        return None

    def _is_wanted(self) -> bool:
        return self.getters > 0 or self.consumers.any_has_room()

    def _may_put_off_expiry(self) -> bool:
        return self._burials is not None and self._burials.are_many() and not self._is_wanted()

    def _read_front(self, subqueue: Subqueue, is_known: bool) -> None:
        """Read the front if someone waits for it, or to learn its size and its deadline."""
        excess = not self._asked_at and self._drops_head and self.would_overflow(0, 0)
        if not excess and self._is_wanted():
            self._asked_at = self._asked_at or self._services.timers.clock()
        elif is_known or (not excess and self._may_put_off_expiry()):
            subqueue.awaited = False
            return
        subqueue.load()

    def _take(self, subqueue: Subqueue, to_deliver: bool) -> Entry:
        entry = subqueue.take(to_deliver)
        self.count -= 1
        self.size -= entry.size
        if self._max_priority and not subqueue.count:
            self._priorities.tidy_soon()
        return entry

    def _deliver_from(self, subqueue: Subqueue) -> bool:
        consumer = self.consumers.take_turn()
        if consumer is None:
            return False
        consumer.deliver(self._hand_out(subqueue))
        return True

    def _hand_out(self, subqueue: Subqueue) -> Entry:
        self.unacked += 1
        self.delivered += 1
        return self._take(subqueue, True)

    def watch(self, callback: Callable[[], object]) -> None:
        """Call back once, when `is_busy` or `is_behind` may have changed."""
        self._watchers[callback] = None

    def _tell_watchers(self) -> None:
        watchers, self._watchers = self._watchers, {}
        for callback in watchers:
            callback()

    def is_busy(self) -> bool:
        """Whether `get` must wait. Count the request in `getters` and call `advance` first."""
        if self.paused or not self.count:
            return self.paused > 0
        entry = self._front_subqueue().front()
        return entry is None or entry.message is None or self._reason_to_discard(entry) is not None

    def get(self) -> Entry | None:
        """Hand out the front message of a queue that is not busy. Call `advance` afterwards."""
        self.renew()
        self._asked_at = 0
        return self._hand_out(self._front_subqueue()) if self.count else None

    def lend(self) -> Entry | None:
        """As `get`, but it is no delivery. It ends in `take_back` or `write_off`."""
        self._asked_at = 0
        if not self.count:
            return None
        self.unacked += 1
        return self._take(self._front_subqueue(), True)

    def take_back(self, entry: Entry) -> None:
        """Put an unsettled entry back in its place, as it is."""
        self.unacked -= 1
        if self.deleted:
            entry.subqueue.forget(entry)
        else:
            entry.subqueue.put_back(entry)
            self.count += 1
            self.size += entry.size

    def write_off(self, entry: Entry) -> None:
        self.unacked -= 1
        entry.subqueue.forget(entry)

    def count_withdrawn(self, entry: Entry) -> None:
        """A subqueue has given up a ready entry from its middle."""
        self.count -= 1
        self.size -= entry.size

    def subqueues(self) -> list[Subqueue]:
        """Highest priority first."""
        return list(self._subqueues)

    def oldest_arrival(self) -> int | None:
        """Of the ready messages. None while there is none, or a front is yet to be read."""
        arrivals, known = [], True
        for subqueue in self._subqueues:
            if front := subqueue.front():
                arrivals.append(front.arrived)
            elif subqueue.count:
                known, awaited = False, subqueue.awaited
                subqueue.load()
                subqueue.awaited = awaited
        return min(arrivals) if arrivals and known else None

    def browse(self) -> list[Entry]:
        self.advance()
        return [entry for subqueue in self._subqueues for entry in subqueue.browse()]

    def purge(self) -> Task:
        """Make it empty at once. The task does what takes time, and must be run."""
        entries = [subqueue.purge() for subqueue in self._subqueues]
        self.count = self.size = 0
        self._priorities.tidy_soon()
        self.advance()
        return _forget_all(chain(*entries))

    # Settling

    def ack(self, entry: Entry, is_final: bool) -> None:
        """An ack is final unless it may stand for new messages that a crash could still lose."""
        self.unacked -= 1
        self.acked += 1
        subqueue = entry.subqueue
        if is_final:
            subqueue.ack(entry)
        else:
            subqueue.forget(entry)

    def reject(self, entry: Entry) -> None:
        self.unacked -= 1
        if self.deleted:
            entry.subqueue.forget(entry)
        else:
            self._discard(entry, "rejected")

    def requeue(self, entry: Entry) -> None:
        """Put it back. Call `advance` after the last of a batch, so that they keep their order."""
        self.unacked -= 1
        subqueue = entry.subqueue
        if self.deleted:
            subqueue.forget(entry)
            return
        entry.redelivered = True
        if self.options.quorum:
            entry.returns += 1
            if entry.returns > self.options.delivery_limit:
                self._discard(entry, "delivery_limit")
                return
        subqueue.put_back(entry)
        self.count += 1
        self.size += entry.size

    def _discard(self, entry: Entry, reason: str) -> None:
        events = self._services.events
        if reason == "expired" and not self.spec.delays_for:
            self.traffic.expired += 1
            self._vhost.traffic.expired += 1
        if self.options.dead_letter_exchange is not None or (
            events.active and not events.wanted.isdisjoint(_DISCARD_EVENTS)
        ):
            if self._burials is None:
                self._burials = Burials()
            self._burials.waiting += 1
            self._vhost.dead_letter(self, entry, reason)
        else:
            subqueue = entry.subqueue
            subqueue.forget(entry)
            self.count_discard(False)

    def count_discard(self, dead_lettered: bool) -> None:
        """A discarded message has reached another queue, or else is lost."""
        if self.spec.delays_for:  # its message was due, and has been routed
            self._vhost.traffic.drop_unroutable += not dead_lettered
        elif dead_lettered:
            self.traffic.dead_lettered += 1
            self._vhost.traffic.dead_lettered += 1
        else:
            self.traffic.dropped += 1
            self._vhost.traffic.dropped += 1

    def on_buried(self) -> None:
        """One of its discarded messages has been dead-lettered."""
        assert self._burials is not None
        if self._burials.count_one() and self.count:  # expiry may have been put off
            self._services.scheduler.defer(self.advance)
        if self._watchers:
            self._tell_watchers()
        if self.deleted and not self._burials.waiting:
            self._vhost.end_remainder(self)

    def discard_overdue(self) -> Task:
        """Catch up with expiry, even if `paused`, so that no deletion or purge drops a letter."""
        if self.options.dead_letter_exchange is None:
            return
        left = self.count
        while left and self._is_expiring() and self._services.store.failure is None:
            subqueue = self._front_subqueue()
            entry = subqueue.front()
            if entry is None:
                subqueue.load()
            elif reason := self._reason_to_discard(entry):
                self._discard(self._take(subqueue, False), reason)
                left -= 1
            yield BLOCKED if entry is None else None
        self.advance()

    def _report(self, kind: Kind, message: Message, reason: str | None) -> None:
        self._services.report(kind, self.spec.vhost, message, queue=self.spec.name, reason=reason)

    # Consumers and lifetime

    def add_consumer(self, consumer: Consumer) -> None:
        """Deliveries begin with the next `advance`, so that consume-ok can go first."""
        oldest = self.consumers.oldest()
        if oldest is not None and (consumer.exclusive or oldest.exclusive):
            raise Refusal(Reply.ACCESS_REFUSED, f"{self} in exclusive use")
        if consumer.exclusive and self.options.single_active_consumer:
            raise Refusal(Reply.ACCESS_REFUSED, f"{self} in exclusive use")
        self.consumers.add(consumer)
        self.abandoned = False

    def remove_consumer(self, consumer: Consumer) -> Task:
        """Run the task, and call `advance`: a single active consumer may have a successor."""
        self.consumers.remove(consumer)
        self.renew()
        if self.spec.auto_delete and not self.consumers.all:
            return self.abandon()
        # It may be about to go too, and what the consumer gives back would hide the overdue.
        return self.discard_overdue() if self.spec.exclusive else iter(())

    def abandon(self) -> Task:
        """Delete it, unless it is declared or consumed again before it has caught up."""
        self.abandoned = True
        yield from self.discard_overdue()
        if self.abandoned and not self.deleted:
            self._vhost.remove_queue(self)

    def wake(self, consumer: Consumer) -> None:
        """The consumer may have room again."""
        self.consumers.line_up(consumer)
        if self.count or self._watchers:
            self.advance()

    def renew(self) -> None:
        """Count `x-expires` from now."""
        if self.options.expires:
            self._used_at = self._services.timers.clock()
            self._idle_timer.set_by(self._used_at + self.options.expires)

    def _expire_if_idle(self) -> None:
        if self.consumers.all or not self.options.expires:
            return
        now, deadline = self._services.timers.clock(), self._used_at + self.options.expires
        if deadline > now:
            self._idle_timer.set_by(deadline)
        elif self._is_expiring():  # or the deletion would take what is to be dead-lettered
            self._idle_timer.set_by(now + _RETRY_MILLISECONDS)
        else:
            self._vhost.remove_queue(self)

    def _is_expiring(self) -> bool:
        if not self.count:
            return False
        front = self._front_subqueue().front()
        return front is None or self._reason_to_discard(front) is not None

    def destroy(self) -> None:
        """The virtual host has removed it. What it has discarded stays stored until `release`."""
        self.deleted = True
        purging = self.purge()
        self._front_timer.close()
        self._idle_timer.close()
        for consumer in self.consumers.remove_all():
            consumer.on_queue_deleted()
        self._services.scheduler.start(purging)

    def leave_remainder(self, waiting: Callable[[], Iterator[Discards]]) -> None:
        self._backlog.leave_remainder(self.spec, waiting)

    def release(self) -> None:
        """It has been destroyed, and the store need keep nothing of it."""
        self._backlog.delete()
        self._priorities.clear()


#: These name the message, so a paged one must be read for them, as for a dead letter.
_DISCARD_EVENTS = (Kind.MESSAGE_EXPIRED, Kind.MESSAGE_DROPPED)


def _forget_all(entries: Iterator[Entry]) -> Task:
    for entry in entries:
        entry.subqueue.forget(entry)
        yield None
