"""Deliveries, and the wire on which they must be settled."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from amqpg.client import telemetry
from amqpg.client.channel_context import ChannelContext, ChannelHandle
from amqpg.client.message import Message
from amqpg.client.publishing.encoding import NO_JSON, Body, PropertyArguments
from amqpg.client.wire.channel import WireCallbacks, WireChannel
from amqpg.codec import methods
from amqpg.codec.content import frame_ack
from amqpg.codec.tables import encode_short_string, read_long_long
from amqpg.errors import EncodeError, Error

if TYPE_CHECKING:
    from opentelemetry.trace import Span
    from typing_extensions import Unpack


ACK, REQUEUE, REJECT, REJECT_AND_REQUEUE = range(4)


class Delivery(Message):
    """A message from a queue. It may be settled once, at any time, from any thread or greenlet.

    `ack`, `nack` and `reject` never wait. They return False, and send nothing, if the delivery was
    settled before, or the broker has taken it back to deliver it again.
    """

    __slots__ = ("tag", "redelivered", "queue", "_receiver", "_channel")

    #: Set on what `get` and `call` return, to keep it open. A subscription does that for its own.
    _channel: ChannelHandle | None

    def __init__(
        self, receiver: Receiver, queue: str, method: bytes, tag_at: int, header: bytes, body: bytes
    ) -> None:
        Message.__init__(self, method, tag_at + 9, header, body)
        self.tag = read_long_long(method, tag_at)
        self.redelivered = method[tag_at + 8] & 1 == 1
        #: The name of the queue that it came from.
        self.queue = queue
        self._receiver = receiver

    @property
    def is_pending(self) -> bool:
        """Whether it can still be settled."""
        return self.tag in self._receiver.unsettled

    def ack(self) -> bool:
        return self._receiver.settle(self.tag, ACK)

    def nack(self, requeue: bool = True) -> bool:
        """Put it back in the queue; or without `requeue`, dead-letter or drop it."""
        return self._receiver.settle(self.tag, REQUEUE if requeue else REJECT)

    def reject(self, requeue: bool = False) -> bool:
        """Like `nack`, but a quorum queue counts a requeue against its delivery limit."""
        return self._receiver.settle(self.tag, REJECT_AND_REQUEUE if requeue else REJECT)

    def reply(
        self,
        body: Body = b"",
        *,
        json: Any = NO_JSON,
        persistent: bool = True,
        timeout: float | None = None,
        **properties: Unpack[PropertyArguments],
    ) -> None:
        """Publish to `reply_to`, with the request's `correlation_id`. It does not settle."""
        if not self.reply_to:
            raise EncodeError("the message has no reply_to, so there is nowhere to reply")
        properties.setdefault("correlation_id", self.correlation_id)
        channel = self._receiver.context.handle()
        assert channel is not None
        # Never mandatory: RabbitMQ delivers a mandatory direct reply and also returns it.
        channel.publish(
            "",
            self.reply_to,
            body,
            json=json,
            persistent=persistent,
            mandatory=False,
            timeout=timeout,
            **properties,
        )

    def traced(self) -> AbstractContextManager[Span]:
        """Process a delivery from `get` or `deliveries` in its producer's trace."""
        return telemetry.traced(self._receiver.context.services.peer, self.queue, self)

    def _reroute(self, exchange: str, routing_key: str) -> None:
        names = (encode_short_string(name, "name") for name in (exchange, routing_key))
        self._method, self._route_at = b"".join(names), 0


class Receiver(WireCallbacks):
    """A wire on which deliveries arrive, and the record of those not yet settled."""

    __slots__ = (
        "context",
        "wire",
        "unsettled",
        "_io",
        "_unwritten",
        "_withheld",
        "_closes_when_settled",
    )

    def __init__(self, context: ChannelContext, wire: WireChannel) -> None:
        self.context = context
        self.wire = wire
        #: Whoever pops a tag, on any thread, has the sole right to settle it.
        self.unsettled: dict[int, bool] = {}
        self._io = context.services.io
        # Deliveries whose ack or nack is not written yet, even if it has left `unsettled`.
        self._unwritten = 0
        # Those among them that are to be requeued, but not yet.
        self._withheld: list[int] = []
        self._closes_when_settled = False

    def listen(self) -> None:
        self.wire.callbacks = self
        self.context.receivers.add(self)

    def expect_settlement(self, delivery: Delivery) -> None:
        self.unsettled[delivery.tag] = True
        self._unwritten += 1

    def settle(self, tag: int, how: int) -> bool:
        """From any thread."""
        if not self.unsettled.pop(tag, False):
            return False
        self.send(tag, how)
        return True

    def send(self, tag: int, how: int) -> None:
        """Settle a tag that the caller has popped from `unsettled`. From any thread."""
        if self._io.is_current():
            self._write(tag, how)
        elif self.wire.error is None:
            self._io.call_soon(self._write, tag, how)

    def _write(self, tag: int, how: int) -> None:
        wire = self.wire
        if wire.error is not None:
            return
        if how == REQUEUE and self._withholds_requeues():
            self._withheld.append(tag)
        else:
            frame = frame_ack(wire.number, tag) if how == ACK else _frame(wire.number, tag, how)
            wire.connection.transport.write(frame)
            self._unwritten -= 1
        if self._closes_when_settled and not self.is_holding:
            self.close()

    def _withholds_requeues(self) -> bool:
        return False

    @property
    def is_holding(self) -> bool:
        """Whether the program has yet to settle something."""
        return self._unwritten > len(self._withheld)

    def close_when_settled(self) -> None:
        self._closes_when_settled = True
        if not self.is_holding:
            self.close()

    def close(self) -> None:
        """Give back all that is unsettled, and close the wire.

        The close alone would requeue it too, but count against a quorum queue's delivery limit.
        """
        wire = self.wire
        if wire.error is None:
            nack_all = methods.BasicNack(0, multiple=True, requeue=True)
            wire.connection.transport.write(nack_all.frame(wire.number))
            wire.close()

    def on_close(self, error: Error) -> None:
        self.unsettled.clear()
        self.context.receivers.discard(self)


def _frame(channel: int, tag: int, how: int) -> bytes:
    if how == REQUEUE:  # RabbitMQ 4.3 drops what is rejected too often, not what is nacked
        return methods.BasicNack(tag, requeue=True).frame(channel)
    return methods.BasicReject(tag, how == REJECT_AND_REQUEUE).frame(channel)
