"""Lets work that is no `Consumer` stop with a connection, and be waited for, as consumers are."""

from __future__ import annotations

from collections.abc import Callable

from amqpg.client.channel_context import ChannelContext
from amqpg.client.closing import Closing, Phase
from amqpg.errors import ConnectionLost


class Tie:
    """Made by `Channel.tie`. A drain or a close waits until `end` is called."""

    def __init__(
        self,
        context: ChannelContext,
        request_stop: Callable[[], None],
        is_in_handler: Callable[[], bool],
    ) -> None:
        self.closing = Closing()
        #: Set if the stop was requested because the Connection has given up.
        self.failure: ConnectionLost | None = None
        self.ask_to_stop = self.stop = request_stop
        self.is_in_handler = is_in_handler
        self._context = context
        context.subscriptions.add(self)
        context.services.observers.add(self._review)
        if max(context.closing.phase, context.services.closing.phase) >= Phase.STOPPING:
            request_stop()

    def end(self) -> None:
        self._context.services.observers.discard(self._review)
        self._context.subscriptions.discard(self)
        self.closing.done.set()

    def abandon(self) -> None:
        self.closing.done.set()

    def _review(self) -> None:
        if isinstance(failure := self._context.services.failure, ConnectionLost):
            self.failure = failure
            self.stop()
