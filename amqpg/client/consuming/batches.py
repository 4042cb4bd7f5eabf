"""Deliveries for a program that stores them elsewhere, many at a time and in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from amqpg.client.channel_context import ChannelContext
from amqpg.client.consuming.delivery import Delivery
from amqpg.client.consuming.receiver import Receiver
from amqpg.client.consuming.subscribed_receiver import CONSUMER_TAG, cancelled, counted_closes
from amqpg.client.message import Message
from amqpg.client.wire.channel import WireChannel
from amqpg.client.wire.connection import WireConnection
from amqpg.codec import methods
from amqpg.errors import Error
from amqpg.net.hub import seconds_until

#: How far closes may raise a delivery count. The default limit is 20, and drops count too.
_MOST_COUNTED = 10


class Batches(Receiver):
    """Made by `Channel.batches`. It ends with its wire channel, and never subscribes again.

    So what it gives is the queue's order, without a gap or a repeat. While a megabyte waits to
    be taken, its socket is not read. One thread or greenlet at a time may use it.
    """

    __slots__ = (
        "_queue",
        "_on_arrival",
        "_arrived",
        "_acked",
        "_error",
        "_channel",
        "_may_be_limited",
        "_last_tag_at_risk",
    )

    def __init__(
        self,
        context: ChannelContext,
        wire: WireChannel,
        queue: str,
        on_arrival: Callable[[], None],
        may_be_limited: bool,
    ) -> None:
        Receiver.__init__(self, context, wire)
        self._queue = queue
        self._on_arrival = on_arrival
        self._arrived: deque[Delivery] = deque()
        self._acked = 0  # the broker numbers a wire's deliveries from 1
        self._error: Error | None = None
        self._channel = context.handle()  # keeps it open
        self._may_be_limited = may_be_limited
        self._last_tag_at_risk = 0

    def take(self, limit: int) -> list[Delivery]:
        """What has arrived, without waiting. Once it has ended, this raises the reason."""
        if self._error is not None:
            raise self._error
        deliveries = [self._arrived.popleft() for _ in range(min(limit, len(self._arrived)))]
        if deliveries:
            self._io.call_soon(self.wire.connection.count_backlog, -sum(map(_size, deliveries)))
        return deliveries

    def ack(self, count: int) -> None:
        """Ack that many of the oldest that were taken. They cannot be settled one by one."""
        self._acked += count
        self._io.call_soon(self._write_ack, self._acked)

    def end(self) -> None:
        """Return once the broker has put all that is not acked back in its place."""

        def end(deadline: float) -> None:
            self.close()
            self.wire.released.wait(seconds_until(deadline))

        if self.wire.error is None:
            with suppress(Error):
                self.context.run(f"leaving {self._queue!r}", None, end)

    # On the I/O hub

    def close(self) -> None:
        """A nack gives a quorum queue a new order, so it is only to save a message from a drop."""
        if self._last_tag_at_risk > self._acked:
            answer = self.wire.send(methods.BasicCancel(CONSUMER_TAG))
            answer.rawlink(lambda _: Receiver.close(self))
        else:
            self.wire.close()

    def on_deliver(self, method: bytes, header: bytes, body: bytes) -> None:
        delivery = Delivery(self, self._queue, method, 5 + method[4], header, body)
        if self._may_be_limited and (counted_closes(delivery) or 0) >= _MOST_COUNTED:
            self._last_tag_at_risk = delivery.tag
        self.wire.connection.count_backlog(_size(delivery))
        self._arrived.append(delivery)
        self._on_arrival()

    def on_cancel(self) -> None:
        self._error = cancelled(self._queue)
        self.close()

    def on_close(self, error: Error) -> None:
        Receiver.on_close(self, error)
        self._error = self._error or error
        self.wire.connection.count_backlog(-sum(map(_size, self._arrived.copy())))
        self._on_arrival()

    def _write_ack(self, tag: int) -> None:
        if self.wire.error is None:
            frame = methods.BasicAck(tag, multiple=True).frame(self.wire.number)
            self.wire.connection.transport.write(frame)


def subscribe(
    context: ChannelContext,
    queue: str,
    prefetch: int,
    exclusive: bool,
    on_arrival: Callable[[], None],
    may_be_limited: bool,
) -> Batches:
    consume = methods.BasicConsume(queue=queue, consumer_tag=CONSUMER_TAG, exclusive=exclusive)
    consume.encode()

    def work(connection: WireConnection, deadline: float) -> Batches:
        batches = Batches(context, connection.open_wire(), queue, on_arrival, may_be_limited)
        batches.listen()
        batches.wire.send(methods.BasicQos(prefetch_count=prefetch))
        batches.wire.request(consume)
        return batches

    repeated = partial(context.services.repeat, work)
    return context.run(f"consuming from {queue!r}", None, repeated, Batches.close)


def _size(message: Message) -> int:
    return len(message._header) + len(message.body)
