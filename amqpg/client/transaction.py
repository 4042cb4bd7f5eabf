"""Publishes that take effect together or not at all, on a wire of their own."""

from __future__ import annotations

from types import TracebackType
from typing import TYPE_CHECKING, Any

from amqpg.client.channel_context import ChannelContext
from amqpg.client.closing import Phase
from amqpg.client.message import Returned
from amqpg.client.publishing.confirmation import Outcomes
from amqpg.client.publishing.encoding import NO_JSON, Body, PropertyArguments, encode_body
from amqpg.client.publishing.publisher import Publisher
from amqpg.client.waiting import Expired
from amqpg.client.wire.channel import WireChannel
from amqpg.codec import methods
from amqpg.errors import Closed, Error, NotSent, Timeout, Unconfirmed, Unroutable
from amqpg.net.hub import seconds_until

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Transaction:
    """Made by `Channel.transaction`. Leaving its `with` block commits; an exception rolls back.

    The commit raises `NotSent` if nothing took effect, `Unconfirmed` if either all or nothing did,
    and `Unroutable` if it committed, but no queue took some mandatory message.
    """

    def __init__(self, context: ChannelContext, timeout: float | None) -> None:
        self._context = context
        self._channel = context.handle()  # keeps it open
        self._timeout = context.services.settings.seconds(timeout)
        self._publisher: _TransactionPublisher | None = None

    def __enter__(self) -> Transaction:
        if self._publisher is not None:
            raise RuntimeError("this transaction is in progress; ask the channel for another")
        self._publisher = _TransactionPublisher(self._context)
        self._context.transactions.add(self._publisher)
        return self

    def publish(
        self,
        exchange: str,
        routing_key: str,
        body: Body = b"",
        *,
        json: Any = NO_JSON,
        persistent: bool = True,
        mandatory: bool = True,
        **properties: Unpack[PropertyArguments],
    ) -> None:
        publisher = self._publisher
        if publisher is None:
            raise Closed("a transaction publishes only inside its `with` block")
        self._context.check_open()
        data = encode_body(body, json, persistent, properties)
        try:
            publisher.publish(
                exchange, routing_key, data, properties, mandatory, self._timeout, True
            )
        except Closed:
            publisher.check_intact()
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        publisher, self._publisher = self._publisher, None
        assert publisher is not None
        try:
            if kind is None:
                self._context.run("the commit", self._timeout, publisher.commit)
        except Timeout as timeout:
            raise publisher.failure(timeout) from timeout
        finally:
            self._context.transactions.discard(publisher)
            if self._context.closing.phase is not Phase.DISCARDED:
                self._context.services.io.call_soon(publisher.close)  # closing the wire rolls back


class _TransactionPublisher(Publisher):
    """A publisher that does not outlive its wire, since half a transaction must not."""

    __slots__ = ("_cut_by", "_is_committing", "_returned", "_first_returned")

    def __init__(self, context: ChannelContext) -> None:
        Publisher.__init__(self, context.services, context.closing, Outcomes(), False)
        self._cut_by: Error | None = None
        self._is_committing = False
        self._returned = 0
        self._first_returned: Returned | None = None

    def set_up(self, wire: WireChannel) -> None:
        wire.request(methods.TxSelect())

    def on_return(self, method: bytes, header: bytes, body: bytes) -> None:
        self._returned += 1
        self._first_returned = self._first_returned or Returned(method, header, body)

    def on_close(self, error: Error) -> None:
        self._cut_by = error
        self.wire = None
        self.buffer.close(str(error))
        self.fail_queued(str(error), error)

    def check_intact(self) -> None:
        self._cut_by = self._cut_by or self.outcomes.take_unseen()
        if self._cut_by is not None:
            raise self.failure(self._cut_by) from self._cut_by

    def failure(self, cause: Error) -> Error:
        if self._is_committing:
            return Unconfirmed(f"the transaction may or may not have committed: {cause}")
        return NotSent(f"the transaction did not commit: {cause}")

    def commit(self, deadline: float) -> None:
        if not self.flush(deadline) or not seconds_until(deadline):
            raise Expired
        self.check_intact()
        if self.wire is None:  # nothing was published
            return
        self._is_committing = True
        try:
            self.wire.request(methods.TxCommit())
        except Error as error:
            raise self.failure(error) from error
        if self._returned:
            raise Unroutable(
                f"the transaction committed, but no queue took {self._returned} of its messages, "
                f"first {self._first_returned!r}"
            )
