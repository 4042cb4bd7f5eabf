"""Direct reply-to: a consumer without a queue, reached through a routing key of its own."""

from __future__ import annotations

import secrets

from amqpg.broker.model.message import Message
from amqpg.broker.model.queue import ACCEPTED, REFUSED
from amqpg.broker.protocol.client import REPLY_BUFFER
from amqpg.broker.protocol.deliveries import Deliveries, deliver_prefix
from amqpg.broker.protocol.header_summary import DIRECT_REPLY
from amqpg.broker.protocol.publisher import Publisher


class DirectReply:
    def __init__(self, publisher: Publisher, deliveries: Deliveries, tag: str) -> None:
        self.tag = tag
        self._publisher = publisher
        self._deliveries = deliveries
        self._prefix = deliver_prefix(tag)
        self._key = publisher.reply_key = f"{DIRECT_REPLY}.{secrets.token_urlsafe(24)}"
        deliveries.client.vhost.reply_targets[self._key] = self._deliver
        deliveries.direct_reply = self

    def cancel(self) -> None:
        del self._deliveries.client.vhost.reply_targets[self._key]
        self._publisher.reply_key = self._deliveries.direct_reply = None

    def _deliver(self, message: Message) -> int:
        client = self._deliveries.client
        # There is no queue to wait in, so a caller that has stopped reading gets no more.
        if client.closing or client.transport.pending > REPLY_BUFFER:
            return REFUSED
        self._deliveries.write(self._prefix, message, message.header, False)
        return ACCEPTED
