"""A queue: ready messages in subqueues by priority, handed to consumers in turn.

As in RabbitMQ, everything happens at the front: delivery, expiry and drop-head. `advance` does all
three, and every change ends by calling it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from amqpg.broker.model.arguments import QueueOptions
from amqpg.broker.model.consumers import Consumer, Consumers
from amqpg.broker.model.events import Kind
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.refusal import Refusal, describe
from amqpg.broker.model.services import Services
from amqpg.broker.model.storage import QueueSpec
from amqpg.broker.model.subqueue import Subqueue
from amqpg.broker.model.timers import Timer
from amqpg.codec.replies import Reply

if TYPE_CHECKING:
    from amqpg.broker.model.exchange import Binding

# The outcomes of `offer`. They are bits, so that `|` sums up those of several queues.
ACCEPTED = 0
UNSYNCED = 1
REFUSED = 2

#: How many messages expire or overflow before the hub gets a turn.
_DISCARDS_AT_ONCE = 500


class QueueHost(Protocol):
    """What a queue asks of its virtual host."""

    def dead_letter(self, queue: Queue, message: Message, reason: str) -> None: ...

    def remove_queue(self, queue: Queue) -> None: ...


class Queue:
    def __init__(
        self,
        vhost: QueueHost,
        services: Services,
        spec: QueueSpec,
        options: QueueOptions,
        owner: object,
    ) -> None:
        self.spec = spec
        self.options = options
        #: The connection to which it is exclusive, or None.
        self.owner = owner
        self.deleted = False
        self.consumers = Consumers(options.single_active_consumer)
        #: The bindings that lead to it.
        self.incoming: set[Binding] = set()

        self._vhost = vhost
        self._services = services
        # Copied out of `options`, because every message reads them.
        self._ttl = options.message_ttl
        self._max_length = min(options.max_length, services.max_queue_length)
        self._max_bytes = options.max_bytes
        self._max_priority = options.max_priority
        self._drops_head = options.overflow == "drop-head"
        self.survives_restart = spec.survives_restart

        self._backlog = services.store.open_queue(spec, self.advance)
        self._subqueues: list[Subqueue] = []
        self._sort_subqueues()
        #: Ready messages, their body bytes, and delivered messages not yet settled.
        self.count: int = sum([subqueue.count for subqueue in self._subqueues])
        self.size: int = sum([subqueue.size for subqueue in self._subqueues])
        self.unacked = 0
        #: Totals since the broker started.
        self.published = 0
        self.delivered = 0
        self.acked = 0

        self._front_timer = Timer(services.timers, self.advance)
        self._idle_timer = Timer(services.timers, self._expire_if_idle)
        self._used_at = 0
        self._waiting: list[Callable[[], None]] = []
        self.renew()

    def __str__(self) -> str:
        return describe("queue", self.spec.name, self.spec.vhost)

    # Messages in

    def offer(self, message: Message) -> int:
        size = len(message.body)
        if not self._drops_head and self.would_overflow(1, size):
            if self.options.overflow == "reject-publish-dlx":
                self._vhost.dead_letter(self, message, "maxlen")
            self._report(Kind.MESSAGE_REFUSED, message, "maxlen")
            return REFUSED
        if self._max_priority or not self._subqueues:
            subqueue = self._subqueue(min(message.priority, self._max_priority))
        else:
            subqueue = self._subqueues[0]
        outcome = UNSYNCED if subqueue.append(message) else ACCEPTED
        self.count += 1
        self.size += size
        self.published += 1
        if self._services.events.active:
            self._report(Kind.MESSAGE_ENQUEUED, message, None)
        # A message that finds a consumer waiting goes out whatever its TTL and the limits are.
        if self.count != 1 or subqueue.peek() is None or not self._deliver_from(subqueue):
            self.advance()
        return outcome

    def would_overflow(self, count: int, size: int) -> bool:
        return self.count + count > self._max_length or self.size + size > self._max_bytes

    def _subqueue(self, priority: int) -> Subqueue:
        if priority not in self._backlog.subqueues:
            self._backlog.add_subqueue(priority)
            self._sort_subqueues()
        return self._backlog.subqueues[priority]

    def _sort_subqueues(self) -> None:
        subqueues = self._backlog.subqueues
        self._subqueues = [subqueues[priority] for priority in sorted(subqueues, reverse=True)]

    # Messages out

    def advance(self) -> None:
        """Drop, expire and deliver from the front for as long as there is reason to."""
        discards = 0
        while self.count:
            subqueue = self._front_subqueue()
            entry = subqueue.peek()
            if entry is None:  # the store is reading it, and calls again
                return
            reason = self._reason_to_discard(entry.message)
            if reason is None:
                if not self._deliver_from(subqueue):
                    break
            elif discards < _DISCARDS_AT_ONCE:
                discards += 1
                self._discard(self._take(subqueue), reason)
            else:
                self._front_timer.set_by(self._services.timers.clock() + 1)
                return
        while self._waiting:
            self._waiting.pop()()

    def _front_subqueue(self) -> Subqueue:
        for subqueue in self._subqueues:
            if subqueue.count:
                return subqueue
        raise AssertionError("the queue counts messages that its subqueues lack")

    def _reason_to_discard(self, front: Message) -> str | None:
        """Why the front message must go now. If it must go later, this sets the timer."""
        if self._drops_head and self.would_overflow(0, 0):
            return "maxlen"
        ttl = self._ttl
        if ttl < 0 or 0 <= front.ttl < ttl:
            ttl = front.ttl
        if ttl >= 0:
            # `arrived` is rounded down, and no message may expire early.
            deadline = front.arrived + ttl + 1 if ttl else 0
            if deadline <= self._services.timers.clock():
                return "expired"
            self._front_timer.set_by(deadline)
        return None

    def _take(self, subqueue: Subqueue) -> Entry:
        entry = subqueue.take()
        assert entry is not None
        self.count -= 1
        self.size -= len(entry.message.body)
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
        return self._take(subqueue)

    def is_busy(self) -> bool:
        """Whether the front is still being read or discarded, so that `get` must wait."""
        self.advance()
        if not self.count:
            return False
        entry = self._front_subqueue().peek()
        return entry is None or self._reason_to_discard(entry.message) is not None

    def when_not_busy(self, callback: Callable[[], None]) -> None:
        self._waiting.append(callback)

    def get(self) -> Entry | None:
        """Hand out the front message of a queue that is not busy. Call `advance` afterwards."""
        self.renew()
        return self._hand_out(self._front_subqueue()) if self.count else None

    def browse(self) -> list[Entry]:
        self.advance()
        return [entry for subqueue in self._subqueues for entry in subqueue.browse()]

    def purge(self) -> int:
        count = self.count
        for subqueue in self._subqueues:
            subqueue.purge()
        self.count = self.size = 0
        self.advance()
        return count

    # Settling

    def ack(self, entry: Entry) -> None:
        self.unacked -= 1
        self.acked += 1
        if not self.deleted:
            subqueue = entry.subqueue  # a typed local, so that the compiled call is direct
            subqueue.forget(entry)

    def reject(self, entry: Entry) -> None:
        self.unacked -= 1
        if not self.deleted:
            self._discard(entry, "rejected")

    def requeue(self, entry: Entry) -> None:
        """Put it back. Call `advance` after the last of a batch, so that they keep their order."""
        self.unacked -= 1
        if self.deleted:
            return
        entry.redelivered = True
        if self.options.quorum:
            entry.returns += 1
            if entry.returns > self.options.delivery_limit:
                self._discard(entry, "delivery_limit")
                return
        entry.subqueue.put_back(entry)
        self.count += 1
        self.size += len(entry.message.body)

    def _discard(self, entry: Entry, reason: str) -> None:
        entry.subqueue.forget(entry)
        if reason == "expired":
            self._report(Kind.MESSAGE_EXPIRED, entry.message, None)
        self._vhost.dead_letter(self, entry.message, reason)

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

    def remove_consumer(self, consumer: Consumer) -> None:
        """Call `advance` afterwards: a single active consumer may have a successor."""
        self.consumers.remove(consumer)
        if self.spec.auto_delete and not self.consumers.all:
            self._vhost.remove_queue(self)
        else:
            self.renew()

    def wake(self, consumer: Consumer) -> None:
        """The consumer may have room again."""
        self.consumers.line_up(consumer)
        if self.count:
            self.advance()

    def renew(self) -> None:
        """Count `x-expires` from now."""
        if self.options.expires:
            self._used_at = self._services.timers.clock()
            self._idle_timer.set_by(self._used_at + self.options.expires)

    def _expire_if_idle(self) -> None:
        if self.consumers.all:
            return
        deadline = self._used_at + self.options.expires
        if deadline <= self._services.timers.clock():
            self._vhost.remove_queue(self)
        else:
            self._idle_timer.set_by(deadline)

    def destroy(self) -> None:
        """The virtual host has removed it."""
        self.deleted = True
        self._backlog.delete()
        self._backlog.subqueues.clear()
        self._subqueues = []
        self.count = self.size = 0
        self._front_timer.cancel()
        self._idle_timer.cancel()
        for consumer in list(self.consumers.all):
            self.consumers.remove(consumer)
            consumer.on_queue_deleted()
        self.advance()
