"""One channel: which frame may come next, who handles it, and what an error closes."""

from __future__ import annotations

from amqpg.broker.access.control import Action, Resource
from amqpg.broker.model.events import ChannelEvent, Kind
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.scheduler import STEPS_PER_LOOK
from amqpg.broker.model.traffic import ChannelTraffic
from amqpg.broker.protocol.client import Client, Interrupted
from amqpg.broker.protocol.deliveries import Deliveries
from amqpg.broker.protocol.publisher import Publisher
from amqpg.broker.protocol.requests import answer
from amqpg.codec import methods
from amqpg.codec.frames import BODY, HEADER, METHOD, FrameParser
from amqpg.codec.method import Method, decode_method
from amqpg.codec.replies import Reply
from amqpg.codec.tables import read_long_long

_PUBLISH = methods.BasicPublish.ID
_ACK = methods.BasicAck.ID
_FRAME_NAMES = {METHOD: "method", HEADER: "content header", BODY: "content body"}


class Channel:
    def __init__(self, client: Client, number: int) -> None:
        self.client = client
        self.number = number
        self.traffic = ChannelTraffic(client.vhost.traffic)
        self.deliveries = Deliveries(client, number, self.traffic, self.close)
        self.publisher = Publisher(client, number, self.traffic)
        #: The queue declared last, for which an empty name stands.
        self.last_queue = ""
        #: Whether it has declared a queue since it last began to consume.
        self.has_declared = False
        #: Whether its shared prefetch was asked for with the `global` flag.
        self.global_qos = False
        self.closing = False
        client.services.events.emit(ChannelEvent, Kind.CHANNEL_OPENED, client.id, number)

    def on_frame(self, frame: FrameParser) -> bool:
        """Handle the parser's frame. False means that the channel is closed, its number free."""
        kind, payload = frame.kind, frame.payload
        if self.closing:
            return self._on_frame_while_closing(kind, payload)
        publisher = self.publisher
        if kind != publisher.expects:
            got = _FRAME_NAMES.get(kind, "heartbeat")
            text = f"expected {_FRAME_NAMES[publisher.expects]} frame, got {got} frame instead"
            raise Refusal(Reply.UNEXPECTED_FRAME, text)
        try:
            if kind == BODY:
                publisher.on_body(frame)
            elif kind == HEADER:
                publisher.on_header(payload)
            elif payload.startswith(_PUBLISH):
                publisher.on_publish(payload)
            elif len(payload) == 13 and payload.startswith(_ACK):
                self.deliveries.ack(read_long_long(payload, 4), payload[12] & 1 == 1)
            else:
                return self._on_method(payload)
        except Refusal as refusal:
            refusal.method_id = payload[:4] if kind == METHOD else _PUBLISH
            if refusal.closes_connection:
                raise
            self.close(refusal)
        except Interrupted:
            pass
        return True

    def _on_method(self, payload: bytes) -> bool:
        method = decode_method(payload, self.client.context.settings.max_table_depth)
        self.client.end_batch()
        if isinstance(method, methods.ChannelClose):
            self.release()
            self.client.wait_for_tasks()  # close-ok says that its deliveries are requeued
            self.client.send(self.number, methods.ChannelCloseOk())
            return False
        reply = answer(self, method)
        self.client.services.scheduler.spend(STEPS_PER_LOOK)  # there is no telling what it took
        if reply is not None and not getattr(method, "no_wait", False):
            self.send(reply)
        return True

    def _on_frame_while_closing(self, kind: int, payload: bytes) -> bool:
        if kind == METHOD and payload.startswith(methods.ChannelClose.ID):
            self.client.send(self.number, methods.ChannelCloseOk())
        elif kind == METHOD and payload.startswith(methods.ChannelOpen.ID):
            raise Refusal(Reply.CHANNEL_ERROR, "second 'channel.open' seen")
        return kind != METHOD or payload != methods.ChannelCloseOk.ID

    def send(self, method: Method) -> None:
        if not self.closing:
            self.client.send(self.number, method)

    def permit(self, action: Action, kind: Resource, name: str) -> None:
        self.client.permit(action, kind, name)
        self.check_still_open()

    def check_still_open(self) -> None:
        """Call after every wait: a consumer time-out may have closed the channel meanwhile."""
        if self.closing:
            raise Interrupted

    def close(self, refusal: Refusal) -> None:
        client = self.client
        text = "closing channel %d of connection %d from %s: %.400r"
        client.context.log.warning(text, self.number, client.id, client.peer, str(refusal))
        client.end_batch()
        self.send(methods.ChannelClose(*refusal.close_arguments()))
        self.release()

    def release(self) -> None:
        """Cancel the consumers, requeue what they hold, and drop what is uncommitted."""
        if self.closing:
            return
        self.closing = True
        self.publisher.release()
        self.deliveries.release()
        client = self.client
        client.services.events.emit(ChannelEvent, Kind.CHANNEL_CLOSED, client.id, self.number)
