"""All that one Channel owns in this process, and its share of each phase of a close.

Publishes, declarations, gets and each consumer have separate wires, each opened on first need,
since a refusal closes a wire, which loses its pending confirms and redelivers all that it held.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

from amqpg.client.channel_context import ChannelContext, ChannelHandle
from amqpg.client.closing import Closing, Phase
from amqpg.client.consuming.fetching import Getter
from amqpg.client.message import Returned
from amqpg.client.publishing.confirmation import Outcomes
from amqpg.client.publishing.publisher import Publisher
from amqpg.client.recovery.services import ConnectionServices
from amqpg.client.rpc import Caller
from amqpg.client.waiting import Expired
from amqpg.client.wire.channel import WireChannel
from amqpg.errors import Error
from amqpg.net.hub import seconds_until


class ChannelState:
    def __init__(
        self,
        services: ConnectionServices,
        handle: Callable[[], ChannelHandle | None],
        confirm: bool,
        on_return: Callable[[Returned], object] | None,
    ) -> None:
        self.connection_closing = services.closing
        self.closing = closing = Closing()
        self.outcomes = outcomes = Outcomes()
        republish = services.settings.republish_unconfirmed
        self.publisher = Publisher(services, closing, outcomes, confirm, republish, on_return)
        self._side_publisher = Publisher(services, closing, outcomes, True, republish)
        self.copy_publisher = self.publisher if confirm else self._side_publisher
        self.context = ChannelContext(services, handle, closing, self._side_publisher)
        self.caller = Caller(self.context, outcomes)
        self.getter = Getter(self.context)

    # From any thread

    def is_in_handler(self) -> bool:
        return any(each.is_in_handler() for each in self.context.subscriptions.copy())

    def await_consumers(self, deadline: float) -> bool:
        subscriptions = self.context.subscriptions.copy()
        return all(each.closing.done.wait(seconds_until(deadline)) for each in subscriptions)

    # On the I/O hub

    def await_confirms(self, deadline: float) -> None:
        if not (self.publisher.flush(deadline) and self._side_publisher.flush(deadline)):
            raise Expired

    def start_draining(self) -> None:
        self.closing.advance(Phase.DRAINING)
        for subscription in list(self.context.subscriptions):
            subscription.stop()
        for publisher in self._publishers():
            publisher.review()

    def start_flushing(self) -> None:
        self.closing.advance(Phase.FLUSHING)
        self.publisher.stop_taking()
        self._side_publisher.stop_taking()

    def flush_and_close(self, deadline: float) -> list[WireChannel]:
        """Wait for the last confirms, then start to close every wire. Returns those to wait for."""
        context = self.context
        self.publisher.flush(deadline)
        self._side_publisher.flush(deadline)
        self.publisher.await_returns(deadline)
        self.closing.advance(Phase.CLOSED)
        if context.subscriptions:
            message = "closing with handlers still running; the broker redelivers their messages"
            context.services.events.log(logging.INFO, message)
        wires = [receiver.wire for receiver in context.receivers]
        for receiver in list(context.receivers):
            receiver.close()
        for publisher in self._publishers():
            if publisher.wire is not None:
                wires.append(publisher.wire)
            publisher.close()
        context.requests.close()
        self.outcomes.callbacks.release()
        return wires

    def abandon(self, error: Error) -> None:
        """In a forked child: drop the parent's work."""
        self.closing.advance(Phase.DISCARDED)
        for receiver in self.context.receivers:
            receiver.unsettled.clear()
        for subscription in self.context.subscriptions:
            subscription.abandon()
        for publisher in self._publishers():
            publisher.outcomes.abandon()
            publisher.abandon(error)
        self.closing.done.set()

    def _publishers(self) -> list[Publisher]:
        transactions = self.context.transactions.copy()
        return [self.publisher, self._side_publisher, self.caller, *transactions]
