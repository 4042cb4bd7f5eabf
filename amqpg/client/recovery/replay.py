"""Restoring a Connection's record on a new session: exchanges, queues, bindings, consumers.

What the broker refuses does not hold up the rest. If time may mend it, as when an exclusive queue
is still locked by our old connection, it is tried again in the background.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from amqpg.client.recovery.topology import Binding, Node
from amqpg.client.waiting import FOREVER
from amqpg.client.wire.channel import Line
from amqpg.client.wire.connection import Session
from amqpg.codec import methods
from amqpg.codec.method import Method
from amqpg.errors import ChannelError, Error, NotFound, ResourceLocked

if TYPE_CHECKING:
    from amqpg.client.recovery.reconnect import Sockets

_Step = Node | Binding


class Replay:
    def __init__(self, sockets: Sockets, session: Session) -> None:
        self._sockets = sockets
        self._topology = sockets.topology
        self._session = session
        self._line = Line()
        self._to_retry: dict[_Step, None] = {}
        self._reported: set[_Step] = set()

    @property
    def is_locked_out(self) -> bool:
        """Whether an exclusive queue has yet to be won back."""
        return any(isinstance(step, Node) and step.is_exclusive for step in self._to_retry)

    def run(self) -> None:
        """Raises only if the session ends."""
        self._topology.forget_expired()
        nodes = [*self._topology.exchanges.values(), *self._topology.queues.values()]
        self._restore([*nodes, *(binding for node in nodes for binding in node.incoming)])
        if self._to_retry:
            self._sockets.io.spawn(self._keep_trying)
        else:
            self._line.close()

    def bring_back(self, queue: Node) -> None:
        """Restore one auto-delete queue that went with its consumer's wire."""
        self._restore(self._with_what_may_have_gone([queue]))
        self._line.close()

    def _keep_trying(self) -> None:
        failures = 0
        try:
            while self._to_retry:
                if self._session.ended.wait(self._sockets.settings.backoff.pause(failures)):
                    return
                failures += 1
                self._restore(self._with_what_may_have_gone(list(self._to_retry)))
                self._sockets.review()
        except Error:  # the session ended; the next one starts over
            return
        self._line.close()

    def _with_what_may_have_gone(self, steps: list[_Step]) -> list[_Step]:
        """When our old connection goes at last, it takes auto-delete things with it."""
        nodes = [step for step in steps if isinstance(step, Node)]
        bindings = [step for step in steps if isinstance(step, Binding)]
        bindings += [binding for node in nodes for binding in node.incoming]
        sources = [binding.source for binding in bindings if binding.source.is_auto_delete]
        bindings += [binding for source in sources for binding in source.incoming]
        return list(dict.fromkeys([*sources, *nodes, *bindings]))

    def _restore(self, steps: list[_Step]) -> None:
        for step in steps:
            try:
                if step in self._topology:
                    self._apply(step)
                self._to_retry.pop(step, None)
            except ChannelError as error:
                self._refused(step, error)
        for subscription in list(self._sockets.subscriptions):
            with self._sockets.watchdog(self._session):
                refusal = subscription.resume(self._session)
            if isinstance(refusal, NotFound) and subscription.node.is_auto_delete:
                self._to_retry[subscription.node] = None
        if self._session.error is not None:
            raise self._session.error

    def _apply(self, step: _Step) -> None:
        if isinstance(step, Binding):
            self._request(step.method())
        elif isinstance(step.declaration, methods.QueueDeclare) and not step.declaration.queue:
            self._restore_server_named(step, step.declaration)
        elif step.declaration is not None:
            self._request(step.declaration)

    def _restore_server_named(self, node: Node, declaration: methods.QueueDeclare) -> None:
        if not declaration.exclusive:  # it may have outlived the connection, with its messages
            try:
                self._request(replace(declaration, queue=node.name, passive=True))
                return
            except NotFound:
                pass
        name = self._request(declaration).queue
        if node in self._topology:
            self._topology.rename(node, name)

    def _refused(self, step: _Step, error: ChannelError) -> None:
        if isinstance(error, NotFound | ResourceLocked):
            self._to_retry[step] = None
        else:
            self._to_retry.pop(step, None)
        if step not in self._reported:
            self._reported.add(step)
            self._sockets.last_error = error
            self._sockets.events.log(logging.WARNING, "recovery was refused: %s", error)

    def _request(self, method: Method) -> Any:
        with self._sockets.watchdog(self._session):
            return self._line.request(self._session, method, FOREVER)
