"""Calls over direct reply-to.

A direct reply comes back on the wire that published the request, so calls have a publisher of
their own that also consumes. Its reply address dies with that wire, and so do its calls.
"""

from __future__ import annotations

import uuid
from time import monotonic
from typing import Any

from amqpg.client.channel_context import ChannelContext
from amqpg.client.closing import Phase
from amqpg.client.consuming.delivery import Delivery
from amqpg.client.consuming.receiver import Receiver
from amqpg.client.publishing.confirmation import Outcomes
from amqpg.client.publishing.confirms import DIRECT_REPLY_TO
from amqpg.client.publishing.publisher import Publisher
from amqpg.client.waiting import Condition
from amqpg.client.wire.channel import WireChannel
from amqpg.codec import methods
from amqpg.errors import Closed, ConnectionLost, Error, Timeout, Unconfirmed
from amqpg.net.hub import seconds_until

_LONGEST_EXPIRATION = 86400 * 365


class _Call:
    __slots__ = ("reply", "changed")

    def __init__(self) -> None:
        self.reply: Delivery | None = None
        self.changed = Condition()


class Caller(Publisher):
    __slots__ = ("_context", "_calls", "_receiver")

    def __init__(self, context: ChannelContext, outcomes: Outcomes) -> None:
        Publisher.__init__(self, context.services, context.closing, outcomes, True)
        self._context = context
        self._calls: dict[str | None, _Call] = {}
        self._receiver: Receiver

    def call(
        self, exchange: str, routing_key: str, body: bytes, properties: Any, timeout: float | None
    ) -> Delivery:
        """From any thread."""
        for name in ("reply_to", "correlation_id", "expiration"):
            if properties.get(name) is not None:
                raise ValueError(f"call sets {name} itself; to choose it, publish the request")
        seconds = self.services.settings.seconds(timeout)
        deadline = monotonic() + seconds
        call, identity = _Call(), uuid.uuid4().hex
        expiration = min(seconds, _LONGEST_EXPIRATION)
        properties.update(reply_to=DIRECT_REPLY_TO, correlation_id=identity, expiration=expiration)
        cut_by: BaseException | None
        try:
            self._calls[identity] = call
            wire = self.publish(exchange, routing_key, body, properties, True, seconds, True).wire
            assert wire is not None
            call.changed.wait(lambda: call.reply or wire.error, deadline)
            cut_by = wire.error
        except Unconfirmed as error:  # a caller awaits the reply, and the confirm is no matter
            cut_by = error if seconds_until(deadline) else None
        finally:
            self._calls.pop(identity, None)
        if call.reply is not None:
            return call.reply
        request = f"the call to exchange {exchange!r} with routing key {routing_key!r}"
        if cut_by is None:
            raise Timeout(f"{request} got no reply within {seconds:g} s")
        kind = Closed if self._context.closing.phase >= Phase.CLOSED else ConnectionLost
        raise kind(f"{request} was sent, but no reply can come: {cut_by}") from cut_by

    def set_up(self, wire: WireChannel) -> None:
        Publisher.set_up(self, wire)
        wire.request(methods.BasicConsume(queue=DIRECT_REPLY_TO, no_ack=True))
        self._receiver = Receiver(self._context, wire)

    def on_deliver(self, method: bytes, header: bytes, body: bytes) -> None:
        reply = Delivery(self._receiver, DIRECT_REPLY_TO, method, 5 + method[4], header, body)
        call = self._calls.pop(reply.correlation_id, None)
        if call is not None:
            reply._channel = self._context.handle()
            call.reply = reply
            call.changed.notify()

    def on_close(self, error: Error) -> None:
        Publisher.on_close(self, error)
        self._wake_all()

    def abandon(self, error: Error) -> None:
        Publisher.abandon(self, error)
        self._wake_all()

    def _wake_all(self) -> None:
        for call in self._calls.copy().values():
            call.changed.notify()
