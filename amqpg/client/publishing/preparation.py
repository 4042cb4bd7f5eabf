"""What a publisher must wait for before it can write: a socket, a wire, and its exchange.

A publish to a missing exchange would close the wire, and take every other caller's pending
confirm with it. So each exchange is first looked for on another wire.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from amqpg.client.publishing.confirmation import Publish
from amqpg.client.waiting import Expired
from amqpg.client.wire.channel import Line
from amqpg.client.wire.connection import Session
from amqpg.codec import methods
from amqpg.errors import AccessRefused, ConnectionLost, Error, NotFound

if TYPE_CHECKING:
    from amqpg.client.publishing.publisher import Publisher

_MOST_KNOWN_EXCHANGES = 10_000


class Preparation:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._sockets = publisher.sockets
        self._line = Line()
        self._is_running = False
        self._is_closed = False

    def start(self) -> None:
        """Clear the way for the head of the queue, or fail it; then pump again."""
        if not self._is_running:
            self._is_running = True
            self._sockets.observers.add(self._publisher.review)
            self._sockets.io.spawn(self._run)

    def close(self) -> None:
        self._is_closed = True
        self._line.close()

    def _run(self) -> None:
        messages = self._publisher.queue.messages
        try:
            if messages and not messages[0].done:
                self._prepare(messages[0])
        finally:
            self._is_running = False
            self._sockets.io.call_soon(self._publisher.pump)

    def _prepare(self, head: Publish) -> None:
        publisher, sockets = self._publisher, self._sockets
        try:
            session = sockets.acquire(sockets.publishing, head.deadline)
            if publisher.wire is None:
                self._open_wire(session)
            if head.exchange not in session.exchanges:
                self._look_for_exchange(session, head)
        except Expired:
            publisher.expire(head)
        except Error as error:
            if not isinstance(error, ConnectionLost) or sockets.failure is not None:
                publisher.fail_queued(str(error), error)

    def _open_wire(self, session: Session) -> None:
        wire = session.open_wire()
        try:
            self._publisher.set_up(wire)
        except Error:
            wire.close()
            raise
        if self._is_closed:
            wire.close()
        elif wire.error is None:
            wire.listener, self._publisher.wire = self._publisher, wire

    def _look_for_exchange(self, session: Session, head: Publish) -> None:
        last = self._publisher.queue.sequence
        try:
            look = methods.ExchangeDeclare(exchange=head.exchange, passive=True)
            self._line.request(session, look, head.deadline)
        except AccessRefused:  # a user may be allowed to publish to what it may not look at
            pass
        except NotFound as error:
            self._refuse(head.exchange, last, error)
            return
        if len(session.exchanges) >= _MOST_KNOWN_EXCHANGES:
            session.exchanges.intersection_update([""])
        session.exchanges.add(head.exchange)

    def _refuse(self, exchange: str, last: int, error: NotFound) -> None:
        """One answer does for the run of messages that were waiting for it when it was asked."""
        messages = self._publisher.queue.messages
        while messages:
            message = messages[0]
            if message.exchange != exchange or message.sequence > last:
                return
            if message.wire is None:
                message.end(NotFound(error.reply_code, error.reply_text))
            else:
                message.fail(str(error), error)
            self._publisher.queue.free(messages.popleft().empty())
