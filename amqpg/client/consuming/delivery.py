"""A message from a queue, as a program holds it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from amqpg.client import telemetry
from amqpg.client.channel_context import ChannelHandle
from amqpg.client.consuming.receiver import ACK, REJECT, REJECT_AND_REQUEUE, REQUEUE, Receiver
from amqpg.client.message import Message
from amqpg.client.publishing.encoding import NO_JSON, Body, PropertyArguments
from amqpg.codec.tables import encode_short_string, read_long_long
from amqpg.errors import EncodeError

if TYPE_CHECKING:
    from opentelemetry.trace import Span
    from typing_extensions import Unpack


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
