"""A subscription's present wire, and the two ways to give back what it holds.

By nack, after a cancel. RabbitMQ 4.3 does not count that against a quorum queue's delivery limit,
so it is the rule. But the cancel lets a single-active-consumer queue send later messages to its
standby before the nacked ones are back.

By closing the wire with no cancel. That requeues and hands over in one step, so it keeps the order,
but it counts. So it serves only where a standby may be waiting, and not until the limit is reached.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gevent.event import AsyncResult

from amqpg.client.channel_context import ChannelContext
from amqpg.client.consuming.delivery import Delivery
from amqpg.client.consuming.receiver import REQUEUE, Receiver
from amqpg.client.wire.channel import WireChannel
from amqpg.codec import methods
from amqpg.errors import Error, NotFound

if TYPE_CHECKING:
    from amqpg.client.consuming.subscription import Subscription

CONSUMER_TAG = "amqpg"
#: The memory that a waiting no-ack delivery takes beyond its bytes.
_WEIGHT = 512
#: How far hand-overs may raise a delivery count. It is low, since a policy's limit cannot be seen.
_MOST_COUNTED = 2


def cancelled(queue: str) -> NotFound:
    reason = "it was deleted, or its node is down"
    return NotFound(404, f"the broker cancelled the consumer of queue {queue!r}: {reason}")


def counted_closes(delivery: Delivery) -> int | None:
    """Its delivery count, if it shows that its queue counts a close and not a nack."""
    if b"x-acquired-count" not in delivery._header:
        return None
    count = delivery.headers.get("x-delivery-count")
    return count if isinstance(count, int) else 0


class SubscribedReceiver(Receiver):
    __slots__ = (
        "hands_over",
        "counts_closes",
        "_subscription",
        "_queue",
        "_no_ack",
        "_submit",
        "_cancel",
        "_last_tag_at_risk",
    )

    def __init__(
        self, subscription: Subscription, context: ChannelContext, wire: WireChannel
    ) -> None:
        Receiver.__init__(self, context, wire)
        #: Whether to give back by closing, for the sake of a standby.
        self.hands_over = False
        #: Whether a redelivery has shown it to be a quorum queue that counts a close and no nack.
        self.counts_closes = False
        self._subscription = subscription
        self._queue = subscription.queue.name
        self._no_ack = subscription.no_ack
        self._submit = subscription.buffer.submit
        self._cancel: AsyncResult[Any] | None = None
        self._last_tag_at_risk = 0

    def on_deliver(self, method: bytes, header: bytes, body: bytes) -> None:
        delivery = Delivery(self, self._queue, method, 5 + method[4], header, body)
        if self._no_ack:
            self.wire.connection.count_backlog(len(header) + len(body) + _WEIGHT)
        else:
            self.expect_settlement(delivery.tag)
            if delivery.redelivered and self._is_near_limit(delivery):
                self._last_tag_at_risk = delivery.tag
            if self._subscription.closing.phase or self._cancel is not None:
                delivery.nack()
                return
        self._submit(delivery)

    def _is_near_limit(self, delivery: Delivery) -> bool:
        count = counted_closes(delivery) if self._subscription.in_order else None
        self.counts_closes |= count is not None
        return count is not None and count >= self._most_counted()

    def _most_counted(self) -> int:
        limit = self._subscription.queue.argument("x-delivery-limit")
        return int(limit) if limit in range(_MOST_COUNTED) else _MOST_COUNTED

    def note_started(self, delivery: Delivery) -> None:
        """A no-ack delivery has left the buffer. From any thread."""
        size = len(delivery._header) + len(delivery.body) + _WEIGHT
        if self._io.is_current():
            self.wire.connection.count_backlog(-size)
        else:
            self._io.call_soon(self.wire.connection.count_backlog, -size)

    # Giving back

    def cancel(self) -> AsyncResult[Any]:
        """Send the cancel, once. No delivery comes after its answer."""
        if self._cancel is None:
            self._cancel = self.wire.send(methods.BasicCancel(CONSUMER_TAG))
        return self._cancel

    def _withholds_requeues(self) -> bool:
        """Until the cancel is answered, what we requeue may come straight back, out of order."""
        return self._subscription.is_stopping if self._cancel is None else not self._cancel.ready()

    def requeue_withheld(self) -> None:
        tags, self._withheld = sorted(self._withheld), []
        for tag in tags:
            self._write(tag, REQUEUE)

    def close(self) -> None:
        self._withheld += [tag for tag in list(self.unsettled) if self.unsettled.pop(tag, False)]
        is_safe = all(tag > self._last_tag_at_risk for tag in self._withheld)
        if self._no_ack or (self.hands_over and is_safe and self._most_counted()):
            self.wire.close()
        elif self.cancel().ready():
            Receiver.close(self)
        else:
            self.cancel().rawlink(lambda _: Receiver.close(self))

    def await_release(self, timeout: float) -> None:
        """If the wire is closing, wait until the broker has taken back what it held."""
        if self.wire.error is not None or not self.is_holding:
            self.wire.released.wait(timeout)

    def on_cancel(self) -> None:
        self._subscription.lose(self, None)
        self.close_when_settled()

    def on_close(self, error: Error) -> None:
        Receiver.on_close(self, error)
        self._subscription.lose(self, error)
        self._subscription.changed.notify()
