"""A channel's consuming side: its consumers, prefetch, and the deliveries not yet settled."""

from __future__ import annotations

import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from amqpg.broker.model.consumers import Consumer
from amqpg.broker.model.events import ConsumerEvent, Kind
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.timers import Timer
from amqpg.broker.protocol.client import DELIVERY_BUFFER, Client
from amqpg.codec import methods
from amqpg.codec.frames import BODY, END, HEADER, METHOD, OVERHEAD, content_parts
from amqpg.codec.properties import decode_header, encode_header
from amqpg.codec.replies import Reply
from amqpg.codec.tables import encode_short_string, int64

if TYPE_CHECKING:
    from amqpg.broker.protocol.direct_reply import DirectReply
    from amqpg.broker.protocol.transaction import Transaction

_pack_start = struct.Struct(">BHI").pack
_pack_tag = struct.Struct(">Q?").pack
_pack_next = struct.Struct(">BBHI").pack  # the end of one frame and the start of the next


class WireConsumer(Consumer):
    """A consumer on a channel. One that is never registered stands for a `basic.get`."""

    __slots__ = ("_deliveries", "held", "no_ack", "prefetch", "prefix", "queue")

    def __init__(
        self, deliveries: Deliveries, queue: Queue, tag: str, no_ack: bool, exclusive: bool = False
    ) -> None:
        Consumer.__init__(self, tag, exclusive)
        self.queue = queue
        self._deliveries = deliveries
        self.no_ack = no_ack
        #: How many unsettled deliveries it may hold (0 for any number), and holds.
        self.prefetch = 0 if no_ack else deliveries.prefetch
        self.held = 0
        self.prefix = deliver_prefix(tag)

    def has_room(self) -> bool:
        deliveries = self._deliveries
        client = deliveries.client
        if client.closing or 0 < self.prefetch <= self.held:
            return False
        if client.transport.error is not None:  # a dead socket drops writes, so it never looks full
            return False
        if 0 < deliveries.shared_prefetch <= deliveries.held and not self.no_ack:
            deliveries.over_prefetch[self] = None
            return False
        if client.transport.pending >= DELIVERY_BUFFER:
            client.stalled[self] = None
            return False
        return True

    def deliver(self, entry: Entry) -> None:
        deliveries = self._deliveries
        header = _counted_header(entry) if entry.returns else entry.message.header
        deliveries.write(self.prefix, entry.message, header, entry.redelivered)
        if not self.no_ack:
            self.held += 1
            deliveries.held += 1
        deliveries.track(self, entry)

    def wake(self) -> None:
        self.queue.wake(self)

    def on_queue_deleted(self) -> None:
        deliveries = self._deliveries
        deliveries.forget(self)
        if (
            "consumer_cancel_notify" in deliveries.client.capabilities
            and not deliveries.client.closing
        ):
            deliveries.client.send(deliveries.number, methods.BasicCancel(self.tag, no_wait=True))


def deliver_prefix(consumer_tag: str) -> bytes:
    """What every basic.deliver for one consumer begins with."""
    return methods.BasicDeliver.ID + encode_short_string(consumer_tag, "consumer tag")


def _counted_header(entry: Entry) -> bytes:
    size, properties = decode_header(entry.message.header, exact=True)
    properties.headers = (properties.headers or {}) | {"x-delivery-count": int64(entry.returns)}
    return encode_header(size, properties)


class Deliveries:
    def __init__(self, client: Client, number: int, close: Callable[[Refusal], None]) -> None:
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

        self._last_tag = 0
        self._unsettled: dict[int, Entry] = {}
        #: No unsettled tag is lower. It keeps a `multiple` ack from searching.
        self._lowest_tag = 1
        self._close = close
        self._timeout = int((client.context.settings.consumer_timeout or 0) * 1000)
        self._timer = Timer(client.services.timers, self._check_timeout)

    # Consumers

    def add(self, consumer: WireConsumer) -> None:
        consumer.queue.add_consumer(consumer)
        self.consumers[consumer.tag] = consumer
        self._report_consumer(Kind.CONSUMER_REGISTERED, consumer)

    def cancel(self, consumer: WireConsumer) -> None:
        self.forget(consumer)
        consumer.queue.remove_consumer(consumer)
        consumer.queue.advance()

    def forget(self, consumer: WireConsumer) -> None:
        del self.consumers[consumer.tag]
        self.over_prefetch.pop(consumer, None)
        self.client.stalled.pop(consumer, None)
        self._report_consumer(Kind.CONSUMER_CANCELLED, consumer)

    def wake_all(self) -> None:
        self.over_prefetch.clear()
        for consumer in list(self.consumers.values()):
            consumer.wake()

    def release(self) -> None:
        self._timer.cancel()
        if self.direct_reply is not None:
            self.direct_reply.cancel()
        if self.client.context.stopping:
            return
        # All leave before anything moves, or one of them would be handed another's messages.
        queues = [consumer.queue for consumer in self.consumers.values()]
        for consumer in list(self.consumers.values()):
            self.forget(consumer)
            consumer.queue.remove_consumer(consumer)
        self.requeue_all()
        for queue in queues:
            queue.advance()

    # Delivering

    def write(self, prefix: bytes, message: Message, header: bytes, redelivered: bool) -> None:
        """Write a basic.deliver under the next tag."""
        self._last_tag += 1
        client, number, address, body = self.client, self.number, message.address, message.body
        start = _pack_start(METHOD, number, len(prefix) + 9 + len(address))
        tag = _pack_tag(self._last_tag, redelivered)
        if 0 < len(body) <= client.frame_max - OVERHEAD:
            to_header = _pack_next(0xCE, HEADER, number, len(header))
            to_body = _pack_next(0xCE, BODY, number, len(body))
            parts = (start, prefix, tag, address, to_header, header, to_body, body, END)
            client.transport.write(b"".join(parts))
        else:
            method = b"".join((start, prefix, tag, address, END))
            client.transport.write_all(
                [method, *content_parts(number, header, body, client.frame_max)]
            )

    def answer_get(self, queue: Queue, entry: Entry, no_ack: bool) -> None:
        self._last_tag += 1
        client, message = self.client, entry.message
        header = _counted_header(entry) if queue.options.quorum else message.header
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
        if services.events.active:
            self._report(Kind.MESSAGE_DELIVERED, consumer.queue, entry, False)
        if consumer.no_ack:
            consumer.queue.ack(entry)
            return
        entry.consumer = consumer
        self._unsettled[self._last_tag] = entry
        if self._timeout:
            entry.delivered_at = services.timers.clock()
            self._timer.set_by(entry.delivered_at + self._timeout)

    def _check_timeout(self) -> None:
        for entry in self._unsettled.values():  # the oldest only
            if entry.delivered_at + self._timeout > self.client.services.timers.clock():
                self._timer.set_by(entry.delivered_at + self._timeout)
            else:
                text = (
                    f"delivery acknowledgement on channel {self.number} timed out. "
                    f"Timeout value used: {self._timeout} ms. This timeout value can be "
                    "configured, see consumers doc guide to learn more"
                )
                self._close(Refusal(Reply.PRECONDITION_FAILED, text))
            return

    # Settling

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
        queue.ack(entry)
        self.client.services.acked += 1
        if not consumer.in_line:
            queue.wake(consumer)
        if self.over_prefetch:
            self._share_room()

    def settle(self, tag: int, multiple: bool, kind: Kind, requeue: bool) -> None:
        unsettled = self._unsettled
        if tag not in unsettled and (tag or not multiple):
            raise _unknown(tag)
        if multiple:
            first, self._lowest_tag = self._lowest_tag, (tag or self._last_tag) + 1
            entries = {
                t: unsettled.pop(t) for t in range(first, self._lowest_tag) if t in unsettled
            }
        else:
            entries = {tag: unsettled.pop(tag)}
        if self.transaction is None:
            self.apply(entries, kind, requeue)
        else:
            self.transaction.settle(entries, kind, requeue)

    def unsettle(self, batches: list[dict[int, Entry]]) -> None:
        """A transaction rolled back: its settlements are outstanding again."""
        if batches:
            for entries in batches:
                self._unsettled.update(entries)
            self._unsettled = dict(sorted(self._unsettled.items()))
            self._lowest_tag = next(iter(self._unsettled), self._last_tag + 1)

    def requeue_all(self) -> None:
        entries, self._unsettled = self._unsettled, {}
        self.apply(entries, None, True)

    def apply(self, entries: dict[int, Entry], kind: Kind | None, requeue: bool) -> None:
        """Ack, reject or requeue them all, and only then let deliveries go on."""
        services = self.client.services
        consumers: dict[WireConsumer, None] = {}
        for entry in entries.values():
            consumer = self._free(entry)
            consumers[consumer] = None
            queue = consumer.queue
            if kind is not None and services.events.active:
                self._report(kind, queue, entry, requeue)
            if requeue:
                queue.requeue(entry)
            elif kind is Kind.MESSAGE_ACKED:
                services.acked += 1
                queue.ack(entry)
            else:
                queue.reject(entry)
        self._share_room()
        for consumer in consumers:
            consumer.wake()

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
            entry.message,
            queue=queue.spec.name,
            connection=self.client.id,
            channel=self.number,
            requeue=requeue,
        )

    def _report_consumer(self, kind: Kind, consumer: WireConsumer) -> None:
        spec = consumer.queue.spec
        identity = self.client.id, self.number, spec.vhost, spec.name, consumer.tag
        self.client.services.events.emit(ConsumerEvent, kind, *identity)


def _unknown(tag: int) -> Refusal:
    return Refusal(Reply.PRECONDITION_FAILED, f"unknown delivery tag {tag}")
