"""Direct reply-to: a consumer without a queue, reached through a routing key of its own."""

from __future__ import annotations

import secrets

from amqpg.broker.model.message import Message
from amqpg.broker.model.queue import ACCEPTED, REFUSED
from amqpg.broker.protocol.client import REPLY_BUFFER, Client
from amqpg.broker.protocol.deliveries import Deliveries
from amqpg.broker.protocol.delivery_frames import DeliveryFrames
from amqpg.broker.protocol.header_summary import DIRECT_REPLY
from amqpg.broker.protocol.publisher import Publisher


class DirectReply:
    def __init__(self, publisher: Publisher, deliveries: Deliveries, tag: str) -> None:
        self.tag = tag
        self._publisher = publisher
        self._deliveries = deliveries
        self._frames = DeliveryFrames(deliveries.number, tag, deliveries.client.frame_max)
        publisher.reply_key = f"{DIRECT_REPLY}.{secrets.token_urlsafe(24)}"
        self._address = deliveries.client.vhost.name, publisher.reply_key
        deliveries.client.context.callers[self._address] = self._deliver
        deliveries.direct_reply = self

    def cancel(self) -> None:
        del self._deliveries.client.context.callers[self._address]
        self._publisher.reply_key = self._deliveries.direct_reply = None

    def _deliver(self, message: Message, responder: Client) -> int:
        caller = self._deliveries.client
        if caller.closing or caller.transport.error is not None:
            return REFUSED
        self._deliveries.write(self._frames, message, message.header, False)
        if caller.transport.pending > REPLY_BUFFER:  # there is no queue for replies to wait in
            responder.slow_callers.add(caller)
        return ACCEPTED
