"""One client's greenlet: it reads frames, hands them to channels, and closes in good order."""

from __future__ import annotations

from typing import Any

from greenlet import getcurrent

from amqpg.broker.access.control import Login
from amqpg.broker.model.events import ConnectionEvent, Kind
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.protocol.channel import Channel
from amqpg.broker.protocol.client import REPLY_BUFFER, Client, Interrupted
from amqpg.broker.protocol.context import Context
from amqpg.broker.protocol.handshake import Handshake, WrongProtocol
from amqpg.codec import methods
from amqpg.codec.frames import HEARTBEAT, METHOD, FrameParser
from amqpg.codec.method import Method, decode_method
from amqpg.codec.replies import Reply
from amqpg.errors import DecodeError
from amqpg.net.transport import Transport

#: How long a client whose bytes make no sense has to read our answer before the socket closes.
_LINGER = 0.5


class Connection:
    def __init__(self, context: Context, socket: Any, address: Any) -> None:
        local_address = socket.getsockname()[:2]
        self.client = Client(context, Transport(socket), address)
        self.client.local_address = local_address
        self.channels: dict[int, Channel] = {}
        self.greenlet = getcurrent()
        self._context = context
        self._parser = FrameParser(context.settings.max_login_frame)
        #: Why it is closing.
        self._reason: str | None = None
        self._released = False

    def serve(self, tls: Any, by_certificate: bool) -> None:
        client, context = self.client, self._context
        client.services.events.emit(ConnectionEvent, Kind.CONNECTION_OPENED, client.id, client.peer)
        client.abort_after(context.settings.handshake_timeout, "the handshake took too long")
        try:
            if tls is not None:
                client.transport.start_tls(tls, server_side=True, server_name=None)
            self._converse(by_certificate)
        except OSError as error:
            self._note_loss(error)
        finally:
            client.abort("closed")
            self._release()
            context.opened -= client.opened
            if client.opened:
                text = "connection %d from %s closed: %.400r"
                context.log.info(text, client.id, client.peer, self._reason)
            vhost = client.vhost.name if client.opened else None
            identity = client.id, client.peer, client.user, vhost, client.name
            client.services.events.emit(
                ConnectionEvent, Kind.CONNECTION_CLOSED, *identity, self._reason
            )

    def _note_loss(self, error: OSError) -> None:
        if self._reason is not None:
            return
        client = self.client
        cause = client.transport.error or error
        self._reason = str(cause)
        has_left = isinstance(cause, (ConnectionResetError, BrokenPipeError))
        if not (has_left or self._context.stopping):  # as it is in a forked child, too
            self._log_drop()

    def _log_drop(self) -> None:
        client = self.client
        stage = "" if client.opened else " during its handshake"
        text = f"dropping connection %d from %s{stage}: %.400r"
        self._context.log.warning(text, client.id, client.peer, self._reason)

    def _converse(self, by_certificate: bool) -> None:
        try:
            Handshake(self.client, self._parser, by_certificate).run()
            self.client.cancel_abort()
            self._read_frames()
        except _ClosedByClient:
            self._answer_close()
            return
        except WrongProtocol as error:
            self._reason = str(error)
            self._log_drop()
            self._linger()
        except Interrupted:
            pass
        except Refusal as refusal:
            if self._parser.kind == METHOD:
                refusal.method_id = self._parser.payload[:4]
            self.close(refusal)
        except DecodeError as error:
            self.close(Refusal(Reply.FRAME_ERROR, str(error)))
        except OSError:
            raise
        except Exception:
            text = "a bug in the broker closes connection %d"
            self._context.log.error(text, self.client.id, exc_info=True)
            self.close(Refusal(Reply.INTERNAL_ERROR, "see the broker's log"))
        self._await_close_ok()

    # Frames

    def _read_frames(self) -> None:
        """Handle every frame of a read, then answer them together. It ends by raising."""
        client, parser, scheduler = self.client, self._parser, self.client.services.scheduler
        client.begin_slice()
        was_asking = False
        while True:
            channel, number = None, 0
            while not client.closing and parser.advance():
                if channel is None or parser.channel != number:
                    number = parser.channel
                    channel = self.channels.get(number)
                if channel is None:
                    self._on_frame(parser.kind, number, parser.payload)
                elif not channel.on_frame(parser):
                    self._drop_channel(number)
                    channel = None
                if client.replies > REPLY_BUFFER:
                    client.wait_for_reader()
                # Looking at the clock after every message would cost a tenth of a small one.
                if channel is None or (channel.publisher.expects == METHOD and scheduler.spend(4)):
                    client.give_way()
            if client.closing:
                raise Interrupted
            client.end_batch()
            # A client that asks waits for each answer. Served first and answered at once, it waits
            # for the rest of one turn of the hub, and not for the whole of the next as well.
            is_asking = client.replies > 0 and not client.has_published
            if is_asking:
                client.transport.flush()
            if is_asking != was_asking:
                client.transport.read_first(is_asking)
                was_asking = is_asking
            if client.has_published and client.services.store.congested:
                client.wait_out_congestion()
            client.has_published = False
            if client.slow_callers:
                client.wait_for_callers()
            parser.feed(self._read())
            client.begin_slice()

    def _read(self) -> bytes:
        data = self.client.transport.read(self._parser.size, self.client.services.budget.read_size)
        self._context.count_read(len(data))
        return data

    def _on_frame(self, kind: int, number: int, payload: bytes) -> None:
        """A frame for no open channel."""
        if kind == HEARTBEAT and not number:
            if payload:
                raise DecodeError("a heartbeat frame has a payload")
            return
        if kind != METHOD:
            raise Refusal(Reply.UNEXPECTED_FRAME, f"type {kind} frame on unopened channel {number}")
        method = decode_method(payload, self._context.settings.max_table_depth)
        if number:
            self._open_channel(number, method)
        elif isinstance(method, methods.ConnectionClose):
            raise _ClosedByClient
        elif isinstance(method, methods.ConnectionUpdateSecret):
            self._update_secret(method.new_secret)
        elif not isinstance(method, (methods.ConnectionBlocked, methods.ConnectionUnblocked)):
            text = f"unexpected method in connection state running: '{method.NAME}'"
            raise Refusal(Reply.CHANNEL_ERROR, text)

    def _open_channel(self, number: int, method: Method) -> None:
        if number > self.client.channel_max:
            text = f"channel number {number} is above the negotiated channel_max"
            raise Refusal(Reply.NOT_ALLOWED, f"{text} ({self.client.channel_max})")
        if not isinstance(method, methods.ChannelOpen):
            raise Refusal(Reply.CHANNEL_ERROR, "expected 'channel.open'")
        self._context.quotas.add_channel(str(self.client.user))
        self.channels[number] = Channel(self.client, number)
        self.client.send(number, methods.ChannelOpenOk())

    def _drop_channel(self, number: int) -> Channel | None:
        if number in self.channels:
            self._context.quotas.remove_channel(str(self.client.user))
        return self.channels.pop(number, None)

    def _update_secret(self, secret: bytes) -> None:
        client = self.client
        assert client.user is not None
        password = secret.decode("utf-8", "surrogateescape")
        login = Login(client.user, password, client.host, client.certificate())
        if not self._context.access.accepts_new_secret(login):
            raise Refusal(Reply.NOT_ALLOWED, "New secret was refused")
        if not client.closing:
            client.send(0, methods.ConnectionUpdateSecretOk())

    # Closing

    def close(self, refusal: Refusal) -> None:
        """Begin to close, from any of the hub's greenlets. The client has a while to answer."""
        client = self.client
        if self._reason is not None:
            return
        self._reason = str(refusal)
        if refusal.code is not Reply.CONNECTION_FORCED:
            text = "closing connection %d from %s: %.400r"
            self._context.log.warning(text, client.id, client.peer, self._reason)
        elif not client.opened:
            client.abort(self._reason)
            return
        client.end_batch()
        self._release()
        client.send(0, methods.ConnectionClose(*refusal.close_arguments()))
        client.abort_after(self._context.settings.close_timeout, "the close got no answer")
        client.wake()

    def _await_close_ok(self) -> None:
        parser = self._parser
        try:
            while True:
                while parser.advance():
                    if parser.kind == METHOD and not parser.channel:
                        if parser.payload == methods.ConnectionCloseOk.ID:
                            return
                        if parser.payload.startswith(methods.ConnectionClose.ID):
                            self.client.send(0, methods.ConnectionCloseOk())
                            self._await_hang_up()
                parser.feed(self.client.transport.read())
        except DecodeError:
            self._linger()

    def _linger(self) -> None:
        self.client.abort_after(_LINGER, "malformed input")
        self._await_hang_up()

    def _await_hang_up(self) -> None:
        """Read to the end: closing over unread bytes resets, and may destroy our answer."""
        while True:
            self.client.transport.read()

    def _answer_close(self) -> None:
        client = self.client
        client.closing = True  # the client discards whatever is delivered from now on
        self._reason = self._reason or "closed by the client"
        client.wait_for_store(client.wait)  # close-ok promises that its work is on the disk
        client.end_batch()
        self._release()
        client.wait_for_tasks()
        client.abort_after(self._context.settings.close_timeout, "the client did not hang up")
        client.send(0, methods.ConnectionCloseOk())
        self._await_hang_up()

    def _release(self) -> None:
        """Give back all that the client holds."""
        client = self.client
        client.closing = True
        client.stalled.clear()
        if client.opened and not self._released:  # at once, so that it can connect again
            self._context.quotas.remove_connection(str(client.user), client.vhost.name)
        self._released = True
        client.begin_slice()
        for number in list(self.channels):
            if channel := self._drop_channel(number):  # or another greenlet has released it
                channel.release()
                client.give_way()
        if client.opened and not self._context.stopping:
            client.start(client.vhost.remove_exclusive_queues(client))


class _ClosedByClient(Exception):
    """The client has sent connection.close."""
