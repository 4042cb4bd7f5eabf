"""A channel's consuming side: its consumers, prefetch, and the deliveries not yet settled."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from amqpg.broker.model.consumers import Consumer
from amqpg.broker.model.events import ConsumerEvent, Kind
from amqpg.broker.model.message import NO_TTL, Entry, Message
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.scheduler import Task
from amqpg.broker.model.timers import Timer
from amqpg.broker.model.traffic import ChannelTraffic
from amqpg.broker.protocol.client import Client
from amqpg.broker.protocol.delivery_frames import DeliveryFrames
from amqpg.broker.protocol.timeouts import Timeouts
from amqpg.codec import methods
from amqpg.codec.frames import content_parts
from amqpg.codec.properties import Properties, decode_header, encode_header
from amqpg.codec.replies import Reply
from amqpg.codec.tables import int64

if TYPE_CHECKING:
    from amqpg.broker.protocol.direct_reply import DirectReply
    from amqpg.broker.protocol.transaction import Transaction

_queue_of = attrgetter("consumer.queue")
#: What a connection of this name gives back is not marked or counted: it has only looked.
_PEEKER = "amqpg peek"

#: Deliveries by tag, how they are settled, and whether they are requeued.
Batch = tuple[dict[int, Entry], Kind | None, bool]
_BATCH_SIZE = 256
#: The limit of a consumer that asked for none, while unacked messages fill their share of memory.
PREFETCH_UNDER_PRESSURE = 1000
_RETRY_MILLISECONDS = 500


class WireConsumer(Consumer):
    """A consumer on a channel. One that is never registered stands for a `basic.get`."""

    __slots__ = (
        "arguments",
        "deliveries",
        "frames",
        "held",
        "no_ack",
        "oversized",
        "prefetch",
        "queue",
    )

    def __init__(
        self, deliveries: Deliveries, queue: Queue, tag: str, no_ack: bool, exclusive: bool = False
    ) -> None:
        Consumer.__init__(self, tag, exclusive)
        self.queue = queue
        self.deliveries = deliveries
        self.no_ack = no_ack
        self.arguments: dict[str, Any] | None = None
        #: How many unsettled deliveries it may hold (0 for any number), and holds.
        self.prefetch = 0 if no_ack else deliveries.prefetch
        self.held = 0
        #: Whether its last message filled the write buffer by itself.
        self.oversized = False
        self.frames = DeliveryFrames(deliveries.number, tag, deliveries.client.frame_max)

    def has_room(self) -> bool:
        deliveries = self.deliveries
        client = deliveries.client
        if client.closing or 0 < self.prefetch <= self.held:
            return False
        if client.transport.error is not None:  # a dead socket drops writes, so it never looks full
            return False
        if 0 < deliveries.shared_prefetch <= deliveries.held and not self.no_ack:
            deliveries.over_prefetch[self] = None
            return False
        is_full = client.transport.pending >= client.services.budget.delivery_buffer
        # A blocked client's acks are not read, so whatever it is given now only piles up.
        if is_full or (client.blocked and not self.no_ack):
            client.stalled[self] = None
            return False
        if self.oversized and self.held and not deliveries.may_send_ahead():
            return False
        if self.held >= PREFETCH_UNDER_PRESSURE and not self.prefetch:
            return deliveries.may_hold_more()
        return True

    def deliver(self, entry: Entry) -> None:
        deliveries = self.deliveries
        message = entry.message
        assert message is not None
        header = _counted_header(message, entry.returns) if entry.returns else message.header
        deliveries.write(self.frames, message, header, entry.redelivered)
        self.oversized = entry.size > deliveries.client.services.budget.delivery_buffer
        if self.oversized:
            deliveries.client.count_oversized(entry.size)
        if not self.no_ack:
            self.held += 1
            deliveries.held += 1
        deliveries.track(self, entry)

    def wake(self) -> None:
        self.queue.wake(self)

    def on_queue_deleted(self) -> None:
        deliveries = self.deliveries
        deliveries.forget(self)
        client = deliveries.client
        is_open = not client.closing and not deliveries.released
        if is_open and "consumer_cancel_notify" in client.capabilities:
            client.send(deliveries.number, methods.BasicCancel(self.tag, no_wait=True))


def in_batches(entries: dict[int, Entry], tags: Iterable[int]) -> Iterator[dict[int, Entry]]:
    """Remove the entries with these tags, a step's worth at a time."""
    tags = iter(tags)
    while some := list(islice(tags, _BATCH_SIZE)):
        yield {tag: entries.pop(tag) for tag in some if tag in entries}


def _counted_header(message: Message, returns: int) -> bytes:
    size, properties = decode_header(message.header, exact=True)
    properties.headers = (properties.headers or {}) | {"x-delivery-count": int64(returns)}
    return encode_header(size, properties)


class Deliveries:
    def __init__(
        self, client: Client, number: int, traffic: ChannelTraffic, close: Callable[[Refusal], None]
    ) -> None:
        self.client = client
        self.number = number
        self.consumers: dict[str, WireConsumer] = {}
        #: The limit that each new consumer gets; and the one that all share, with their total.
        self.prefetch = 0
        self.shared_prefetch = 0
        self.held = 0
        #: Consumers that wait for room under the shared limit, longest waiting first.
        self.over_prefetch: OrderedDict[WireConsumer, None] = OrderedDict()
        self.transaction: Transaction | None = None
        self.direct_reply: DirectReply | None = None
        self.released = False

        self._traffic = traffic
        self._last_tag = 0
        self._unsettled: dict[int, Entry] = {}
        #: No unsettled tag is lower. It keeps a `multiple` ack from searching.
        self._lowest_tag = 1
        self._timeout = int((client.context.settings.consumer_timeout or 0) * 1000)
        self.timeouts = Timeouts(client.services, number, self._unsettled, _timeout_of, close)
        self._retry = Timer(client.services.timers, self.wake_all)

    # Consumers

    def add(self, consumer: WireConsumer) -> None:
        consumer.queue.add_consumer(consumer)
        self.consumers[consumer.tag] = consumer
        self._report_consumer(Kind.CONSUMER_REGISTERED, consumer)

    def cancel(self, consumer: WireConsumer) -> None:
        self.forget(consumer)
        removal = consumer.queue.remove_consumer(consumer)
        consumer.queue.advance()
        self.client.complete(removal)

    def forget(self, consumer: WireConsumer) -> None:
        del self.consumers[consumer.tag]
        self.over_prefetch.pop(consumer, None)
        self.client.stalled.pop(consumer, None)
        self._report_consumer(Kind.CONSUMER_CANCELLED, consumer)

    def wake_all(self) -> None:
        self.over_prefetch.clear()
        self.client.start(_waking(list(self.consumers.values())))

    def may_hold_more(self) -> bool:
        """Even a delivery whose body is on disk takes some memory until it is settled."""
        services = self.client.services
        if self.shared_prefetch or services.budget.taken <= services.budget.taken_limit:
            return True
        self._retry.set_by(services.timers.clock() + _RETRY_MILLISECONDS)
        return False

    def may_send_ahead(self) -> bool:
        """A worker that is busy with one large message may not read the next for long."""
        services = self.client.services
        if services.budget.oversized <= services.budget.oversized_limit:
            return True
        self._retry.set_by(services.timers.clock() + _RETRY_MILLISECONDS)
        return False

    def release(self) -> None:
        self.released = True
        self.timeouts.cancel()
        self._retry.close()
        self.transaction = None
        if self.direct_reply is not None:
            self.direct_reply.cancel()
        if not self.client.context.stopping:
            self.client.start(self._leaving())

    def _leaving(self) -> Task:
        # All leave before anything moves, or one of them would be handed another's messages.
        consumers = list(self.consumers.values())
        for consumer in consumers:
            consumer.queue.paused += 1
        yield None
        for consumer in consumers:
            if consumer.registered:
                self.forget(consumer)
                yield from consumer.queue.remove_consumer(consumer)
                self.client.services.scheduler.spend(4)
                yield None
        yield from self._requeueing_all()
        for consumer in consumers:
            consumer.queue.paused -= 1
            consumer.wake()
            yield None

    # Delivering

    def write(
        self, frames: DeliveryFrames, message: Message, header: bytes, redelivered: bool
    ) -> None:
        """Write a basic.deliver under the next tag."""
        self._last_tag += 1
        transport = self.client.transport
        if frames.is_small(message):
            transport.write(frames.joined(self._last_tag, redelivered, message, header))
        else:
            transport.write_all(frames.in_pieces(self._last_tag, redelivered, message, header))

    def answer_get(self, queue: Queue, entry: Entry, no_ack: bool) -> None:
        self._last_tag += 1
        client, message = self.client, entry.message
        assert message is not None
        header = _counted_header(message, entry.returns) if queue.options.quorum else message.header
        get_ok = methods.BasicGetOk(
            self._last_tag, entry.redelivered, message.exchange, message.routing_key, queue.count
        )
        client.send(self.number, get_ok)
        client.reply(b"".join(content_parts(self.number, header, message.body, client.frame_max)))
        self.track(WireConsumer(self, queue, "", no_ack), entry)

    def track(self, consumer: WireConsumer, entry: Entry) -> None:
        """Note that the entry went out under the last tag."""
        services = self.client.services
        services.delivered += 1
        queue, is_get = consumer.queue, not consumer.registered
        self._traffic.count_delivery(queue.traffic, is_get, consumer.no_ack, entry.redelivered)
        if services.events.active and entry.message is not None:
            entry.heading = entry.message.without_body()
            self._report(Kind.MESSAGE_DELIVERED, queue, entry, False)
        if consumer.no_ack:
            queue.ack(entry, True)
            return
        entry.consumer = consumer
        self._unsettled[self._last_tag] = entry
        if entry.stored and services.budget.taken > services.budget.cache_limit:
            entry.subqueue.evict(entry)
        timeout = queue.consumer_timeout or self._timeout
        entry.delivered_at = services.timers.clock() if timeout else 0
        if timeout:
            self.timeouts.timer.set_by(entry.delivered_at + timeout)

    # Settling

    def unsettled_count(self) -> int:
        return len(self._unsettled)

    def unsettled_by_queue(self) -> dict[Queue, int]:
        """With what gets and cancelled consumers hold. Only those take a look at each delivery."""
        counts: dict[Queue, int] = {}
        for consumer in self.consumers.values():
            if consumer.held:
                counts[consumer.queue] = counts.get(consumer.queue, 0) + consumer.held
        if sum(counts.values()) == len(self._unsettled):
            return counts
        return Counter(map(_queue_of, self._unsettled.values()))

    def ack(self, tag: int, multiple: bool) -> None:
        if multiple or self.transaction is not None or self.client.services.events.active:
            self.settle(tag, multiple, Kind.MESSAGE_ACKED, False)
            return
        # What `settle` would do, without its collections.
        entry = self._unsettled.pop(tag, None)
        if entry is None:
            raise _unknown(tag)
        consumer = self._free(entry)
        queue = consumer.queue
        queue.ack(entry, not self.client.has_unsafe_publishes())
        self.client.services.acked += 1
        self._traffic.count_ack(queue.traffic)
        if not consumer.in_line:
            queue.wake(consumer)
        if self.over_prefetch:
            self._share_room()

    def settle(self, tag: int, multiple: bool, kind: Kind, requeue: bool) -> None:
        unsettled = self._unsettled
        if tag not in unsettled and (tag or not multiple):
            raise _unknown(tag)
        first, stop = tag, (tag or self._last_tag) + 1
        if multiple:
            first, self._lowest_tag = self._lowest_tag, stop
        if self.transaction is None and stop - first <= _BATCH_SIZE:
            # What the task would do, in the one step that most take.
            entries = {t: unsettled.pop(t) for t in range(first, stop) if t in unsettled}
            consumers: dict[WireConsumer, None] = {}
            self._apply(entries, kind, requeue, consumers)
            self.client.services.scheduler.spend(len(entries))
            self._share_room()
            for consumer in consumers:
                consumer.wake()
            return
        batches = in_batches(unsettled, range(first, stop))
        if self.transaction is None:
            self.client.complete(self.settling(_alike(batches, kind, requeue)))
        else:
            for entries in batches:
                self.transaction.settle(entries, kind, requeue)
                self.client.give_way()
                if self.released:
                    break

    def unsettle(self, entries: dict[int, Entry]) -> None:
        """A transaction rolled back: its settlements are outstanding again."""
        if entries:
            self._unsettled.update(entries)
            self._lowest_tag = min(self._lowest_tag, min(entries))

    def requeue_all(self) -> None:
        self.client.complete(self._requeueing_all())

    def _requeueing_all(self) -> Task:
        batches = in_batches(self._unsettled, list(self._unsettled))
        return self.settling(_alike(batches, None, True))

    def settling(self, batches: Iterable[Batch]) -> Task:
        """Ack, reject or requeue them all, and only then let deliveries go on."""
        consumers: dict[WireConsumer, None] = {}
        paused: set[Queue] = set()
        for entries, kind, requeue in batches:
            settled: dict[WireConsumer, None] = {}
            self._apply(entries, kind, requeue, settled)
            consumers.update(settled)
            for consumer in settled if requeue else ():
                if consumer.queue not in paused:
                    paused.add(consumer.queue)
                    consumer.queue.paused += 1
            self.client.services.scheduler.spend(len(entries))
            yield None
        for queue in paused:
            queue.paused -= 1
        self._share_room()
        yield from _waking(consumers)

    def _apply(
        self,
        entries: dict[int, Entry],
        kind: Kind | None,
        requeue: bool,
        consumers: dict[WireConsumer, None],
    ) -> None:
        services = self.client.services
        for entry in entries.values():
            consumer = self._free(entry)
            consumers[consumer] = None
            queue = consumer.queue
            if kind is not None and services.events.active:
                self._report(kind, queue, entry, requeue)
            if requeue and self.client.name == _PEEKER:
                queue.take_back(entry)
            elif requeue:
                queue.requeue(entry)
            elif kind is Kind.MESSAGE_ACKED:
                services.acked += 1
                self._traffic.count_ack(queue.traffic)
                queue.ack(entry, not self.client.has_unsafe_publishes())
            else:
                queue.reject(entry)

    def _free(self, entry: Entry) -> WireConsumer:
        consumer = entry.consumer
        assert isinstance(consumer, WireConsumer)
        entry.consumer = None
        if consumer.held:  # a get is not counted
            consumer.held -= 1
            self.held -= 1
        return consumer

    def _share_room(self) -> None:
        while self.over_prefetch and self.held < self.shared_prefetch:
            self.over_prefetch.popitem(last=False)[0].wake()

    # Events

    def _report(self, kind: Kind, queue: Queue, entry: Entry, requeue: bool) -> None:
        self.client.services.report(
            kind,
            queue.spec.vhost,
            entry.message or entry.heading or _nameless(entry),
            queue=queue.spec.name,
            connection=self.client.id,
            channel=self.number,
            requeue=requeue,
        )

    def _report_consumer(self, kind: Kind, consumer: WireConsumer) -> None:
        spec = consumer.queue.spec
        identity = self.client.id, self.number, spec.vhost, spec.name, consumer.tag
        self.client.services.events.emit(ConsumerEvent, kind, *identity)


def _timeout_of(entry: Entry) -> int:
    consumer = entry.consumer
    assert isinstance(consumer, WireConsumer)
    return consumer.queue.consumer_timeout or consumer.deliveries._timeout


def _alike(
    batches: Iterable[dict[int, Entry]], kind: Kind | None, requeue: bool
) -> Iterator[Batch]:
    return ((entries, kind, requeue) for entries in batches)


def _waking(consumers: Iterable[WireConsumer]) -> Task:
    for consumer in consumers:
        consumer.wake()
        yield None


def _nameless(entry: Entry) -> Message:
    """For the event of one that was delivered and paged out before anyone subscribed."""
    return Message(b"\0\0", encode_header(entry.size, Properties()), b"", False, 0, NO_TTL, 0)


def _unknown(tag: int) -> Refusal:
    return Refusal(Reply.PRECONDITION_FAILED, f"unknown delivery tag {tag}")
