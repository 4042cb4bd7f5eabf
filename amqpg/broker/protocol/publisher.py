"""A channel's publishing side: from method, header and body frames to messages in queues."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from amqpg.broker.model.events import Kind
from amqpg.broker.model.message import Message
from amqpg.broker.model.queue import ACCEPTED, BEHIND, OFFERS_AT_ONCE, REFUSED, UNSYNCED, Queue
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.router import Route, routing_keys
from amqpg.broker.model.scheduler import Task
from amqpg.broker.model.traffic import ChannelTraffic
from amqpg.broker.protocol.client import Client
from amqpg.broker.protocol.confirms import Confirms
from amqpg.broker.protocol.context import DeliverReply
from amqpg.broker.protocol.header_summary import DIRECT_REPLY, HeaderSummary
from amqpg.codec import methods
from amqpg.codec.assembly import Assembly
from amqpg.codec.frames import BODY, HEADER, METHOD, FrameParser, encode_content
from amqpg.codec.properties import decode_header, encode_header
from amqpg.codec.replies import Reply
from amqpg.codec.tables import short_string_end
from amqpg.errors import DecodeError

if TYPE_CHECKING:
    from amqpg.broker.protocol.transaction import Transaction

_NO_KEYS: list[str] = []
_REPLY_PREFIX = DIRECT_REPLY.encode()


class Publisher:
    def __init__(self, client: Client, number: int, traffic: ChannelTraffic) -> None:
        self._client = client
        self.traffic = traffic
        self._number = number
        self._give_way = client.give_way  # bound once, since every publish passes it on
        self._router = client.vhost.router
        self._max_size = client.context.settings.max_message_size
        #: The kind of frame that must come next.
        self.expects = METHOD
        self.confirms: Confirms | None = None
        self.transaction: Transaction | None = None
        #: The routing key that reaches this channel's direct reply-to consumer.
        self.reply_key: str | None = None

        # The publish under way. Most repeat the one before, so it is parsed only if it differs.
        self._method = b""
        self._address = b""
        self._mandatory = False
        self._route: Route | None = None
        self._summary = HeaderSummary(client.context.settings.max_table_depth)
        self._body = Assembly()
        #: How much of that body `arrivals` counts.
        self._arrived = 0
        #: The exchange that passed the checks last, and under which revision of the definitions.
        self._permitted: object = None
        self._registry = client.context.access.registry
        self._revision = 0
        #: Whether the user has a topic permission on it.
        self._checks_keys = False

    def release(self) -> None:
        self._body.clear()
        self._end_arrival()
        if self.confirms is not None:
            self.confirms.closed = True
        if self.transaction is not None:
            self.transaction.roll_back()
            self.transaction = None

    # Frames

    def on_publish(self, payload: bytes) -> None:
        if payload != self._method:
            size = len(payload)
            end = short_string_end(payload, short_string_end(payload, 6, size), size)
            if end + 1 != size:
                raise DecodeError("basic.publish does not end with its flags")
            if payload[end] & 2:
                raise Refusal(Reply.NOT_IMPLEMENTED, "immediate=true")
            self._method = payload
            chars = payload  # compiled, this is a pointer, which is sliced without a slice object
            self._address = chars[6:end]
            self._mandatory = payload[end] & 1 == 1
            self._route = None
        if self._client.alarmed and not (self.transaction and self.transaction.may_finish()):
            self._client.wait_out_alarm()
        self._client.has_published = True
        self.expects = HEADER

    def on_header(self, payload: bytes) -> None:
        self._summary.read(payload)
        size = self._summary.body_size
        if size > self._max_size:
            text = f"message size {size} is larger than configured max size {self._max_size}"
            raise Refusal(Reply.PRECONDITION_FAILED, text)
        if size:
            self._body.begin(size)
            self.expects = BODY
        else:
            self._publish(b"")

    def on_body(self, frame: FrameParser) -> None:
        if frame.size > self._body.missing:
            raise Refusal(Reply.UNEXPECTED_FRAME, "a body is longer than its content header says")
        body = self._body.add(frame)
        if body is not None:
            self._end_arrival()
            self._publish(body)
        elif frame.size:
            self._arrived += frame.size
            self._client.context.arrivals.add(self._client, frame.size)

    def _end_arrival(self) -> None:
        if self._arrived:
            self._client.context.arrivals.remove(self._client, self._arrived)
            self._arrived = 0

    # Messages

    def _publish(self, body: bytes) -> None:
        self.expects = METHOD
        transaction = self.transaction  # now, since the channel may be released during a pause
        route = self._route
        if route is None or route.version != self._router.version:
            route = self._route = self._find_route()
        summary = self._summary
        assert summary.header is not None
        now = self._client.now
        message = Message(
            route.address,
            summary.header,
            body,
            summary.persistent,
            summary.priority,
            summary.ttl,
            now,
        )
        if summary.user_id is not None:
            self._check_user_id(summary.user_id)
        more_keys = _NO_KEYS
        if summary.has_copies or summary.wants_direct_reply:
            more_keys = self._rewrite(message)
            for key in more_keys if self._checks_keys else _NO_KEYS:
                self._client.permits.check_key("write", route.exchange.spec, key)
                self._give_way()
        queues = self._router.find(route, message, more_keys, self._give_way)
        if transaction is not None:
            transaction.publish(message, route, more_keys, queues, self._mandatory)
            return
        self.traffic.count_publish(route.exchange.traffic, len(queues) > 0)
        if self.store_refuses(message, queues):
            why = self._client.services.store.refusal
            self._report(Kind.MESSAGE_REFUSED, message, False, why)
            if self.confirms is None:  # there is no nack to send, and silence would lose it
                raise Refusal(Reply.PRECONDITION_FAILED, f"the message was not stored: {why}")
            outcome = REFUSED
        elif len(queues) <= OFFERS_AT_ONCE:
            outcome = self.enqueue(message, queues, self._mandatory)
        else:
            outcome = self._fan_out(message, queues)
        if outcome & UNSYNCED:
            self._client.has_recorded = True
        if self.confirms is not None:
            self.confirms.add(outcome)
        if outcome & BEHIND:
            self.wait_for(queues)
        # One read can hold a thousand messages, which is too many to multiply unchecked.
        if len(queues) > 1 and self._client.services.store.congested:
            self._client.wait_out_congestion()

    def _fan_out(self, message: Message, queues: list[Queue]) -> int:
        """In slices, but in one commit, so that the message is written once."""
        outcomes = [ACCEPTED]

        def offering() -> Task:
            for outcome in self.enqueue_in_steps(message, queues, self._mandatory):
                outcomes[0] |= outcome
                yield None

        self._client.complete(self._client.services.atomically(offering()))
        return outcomes[0]

    def wait_for(self, queues: list[Queue]) -> None:
        """Wait until these have caught up with what they must drop or dead-letter."""
        for queue in queues:
            if queue.is_behind():
                self._client.wait_while_behind(queue)

    def _find_route(self) -> Route:
        route = self._router.route(self._address)
        revision = self._registry.revision
        if route is not None and route.exchange is self._permitted and revision == self._revision:
            if self._checks_keys:
                self._client.permits.check_key("write", route.exchange.spec, route.key)
            return route
        name = self._address[1 : 1 + self._address[0]].decode("utf-8", "surrogateescape")
        self._client.permit("write", "exchange", name)
        exchange = self._client.vhost.exchange(name)
        if exchange.spec.internal:
            raise Refusal(Reply.ACCESS_REFUSED, f"cannot publish to internal {exchange}")
        self._permitted, self._revision = exchange, revision
        self._checks_keys = self._client.permits.restricts_keys(exchange.spec)
        return self._find_route()

    def _check_user_id(self, user_id: bytes) -> None:
        claimed, user = user_id.decode("utf-8", "surrogateescape"), str(self._client.user)
        if claimed != user and not self._client.context.access.may_impersonate(user):
            text = f"user_id property set to '{claimed}' but authenticated user was '{user}'"
            raise Refusal(Reply.PRECONDITION_FAILED, text)

    def _rewrite(self, message: Message) -> list[str]:
        """Fill in a direct reply-to and take out BCC. Return the keys of CC and BCC."""
        size, properties = decode_header(message.header, exact=True)
        if properties.reply_to == DIRECT_REPLY:
            if self.reply_key is None:
                raise Refusal(Reply.PRECONDITION_FAILED, "fast reply consumer does not exist")
            properties.reply_to = self.reply_key
        headers = properties.headers or {}
        keys = []
        for name in ("CC", "BCC"):
            if name in headers and not headers[name].data.startswith(b"A"):
                text = f"invalid message: the {name} header must be an array of routing keys"
                raise Refusal(Reply.PRECONDITION_FAILED, text)
            keys += routing_keys(headers.get(name))
        if "BCC" in headers:
            message.blind_keys = headers.pop("BCC").data
        if message.blind_keys or self._summary.wants_direct_reply:
            message.header = encode_header(size, properties)
        return keys

    def enqueue(self, message: Message, queues: list[Queue], mandatory: bool) -> int:
        """Offer a message to its queues, and return what they made of it."""
        services = self._client.services
        services.published += 1
        if not queues:
            return self._handle_unrouted(message, mandatory)
        if services.events.active:
            self._report(Kind.MESSAGE_PUBLISHED, message, False, None)
        outcome = ACCEPTED
        if message.address.startswith(_REPLY_PREFIX, 2):  # a direct reply with CC or BCC
            deliver_reply = self._reply_target(message)
            outcome = ACCEPTED if deliver_reply is None else deliver_reply(message, self._client)
        services.scheduler.spend(len(queues) - 1)
        return outcome | _offer(message, queues)

    def enqueue_in_steps(
        self, message: Message, queues: list[Queue], mandatory: bool
    ) -> Iterator[int]:
        """The same for any number of queues. Each step gives the outcome of some."""
        for low in range(0, len(queues) or 1, OFFERS_AT_ONCE):
            some = queues[low : low + OFFERS_AT_ONCE]
            self._client.services.scheduler.spend(len(some))
            yield _offer(message, some) if low else self.enqueue(message, some, mandatory)

    def store_refuses(self, message: Message, queues: list[Queue]) -> bool:
        """Whether the message would have to be stored, and cannot be now. If so it is counted."""
        for queue in queues:
            if queue.survives_restart and (message.persistent or queue.keeps_transient):
                if self._client.services.store.refusal is None:
                    return False
                self._client.vhost.traffic.refused += 1
                for each in queues:
                    each.traffic.refused += 1
                return True
        return False

    def _reply_target(self, message: Message) -> DeliverReply | None:
        address = self._client.vhost.name, message.routing_key
        return None if message.exchange else self._client.context.callers.get(address)

    def _handle_unrouted(self, message: Message, mandatory: bool) -> int:
        client = self._client
        deliver_reply = self._reply_target(message)
        self._report(Kind.MESSAGE_PUBLISHED, message, deliver_reply is None, None)
        if deliver_reply is None or mandatory:
            self.traffic.count_unroutable(mandatory)
        outcome = ACCEPTED if deliver_reply is None else deliver_reply(message, client)
        if mandatory:  # as in RabbitMQ, even a direct reply that was delivered
            exchange, key = message.exchange, message.routing_key
            client.send(
                self._number, methods.BasicReturn(Reply.NO_ROUTE, "NO_ROUTE", exchange, key)
            )
            client.reply(
                encode_content(self._number, message.header, message.body, client.frame_max)
            )
        return outcome

    def _report(self, kind: Kind, message: Message, unroutable: bool, reason: str | None) -> None:
        client = self._client
        client.services.report(
            kind,
            client.vhost.name,
            message,
            connection=client.id,
            channel=self._number,
            unroutable=unroutable,
            reason=reason,
        )


def _offer(message: Message, queues: list[Queue]) -> int:
    outcome = ACCEPTED
    for queue in queues:
        outcome |= queue.offer(message)
    return outcome
