"""Restoring a Connection's record on a new socket: exchanges, queues, bindings, consumers.

What the broker refuses does not hold up the rest. If time may mend it, as when an exclusive queue
is still locked by our old connection, it is tried again in the background.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from amqpg.client.recovery.services import ConnectionServices
from amqpg.client.recovery.topology import Binding, Entity
from amqpg.client.waiting import FOREVER
from amqpg.client.wire.channel import RequestChannel
from amqpg.client.wire.connection import WireConnection
from amqpg.codec import methods
from amqpg.codec.method import Method
from amqpg.errors import ChannelError, Error, NotFound, ResourceLocked

_Step = Entity | Binding


class Replay:
    def __init__(self, services: ConnectionServices, connection: WireConnection) -> None:
        self._services = services
        self._topology = services.topology
        self._connection = connection
        self._requests = RequestChannel()
        self._to_retry: dict[_Step, ChannelError] = {}
        self._reported: set[_Step] = set()

    @property
    def is_locked_out(self) -> bool:
        """Whether an exclusive queue has yet to be won back."""
        return any(isinstance(step, Entity) and step.is_exclusive for step in self._to_retry)

    def run(self, on_retry: Callable[[], None]) -> None:
        """Raises only if the socket ends. `on_retry` is called after each later try."""
        self._topology.forget_expired()
        entities = [*self._topology.exchanges.values(), *self._topology.queues.values()]
        self._restore([*entities, *(binding for entity in entities for binding in entity.incoming)])
        if self._to_retry:
            self._services.io.spawn(self._keep_trying, on_retry)
        else:
            self._requests.close()

    def bring_back(self, queue: Entity) -> None:
        """Restore one auto-delete queue that went with its consumer's wire."""
        self._restore(self._with_what_may_have_gone([queue]))
        self._requests.close()

    def _keep_trying(self, on_retry: Callable[[], None]) -> None:
        failures = 0
        try:
            while self._to_retry:
                if self._connection.ended.wait(self._services.settings.backoff.pause(failures)):
                    return
                failures += 1
                self._restore(self._with_what_may_have_gone(list(self._to_retry)))
                on_retry()
        except Error:  # the socket ended; the next one starts over
            return
        self._requests.close()

    def _with_what_may_have_gone(self, steps: list[_Step]) -> list[_Step]:
        """Add the auto-delete exchanges and bindings that the broker may have deleted with them."""
        found: dict[_Step, None] = {}
        for step in (unseen := list(steps)):
            if step not in found:
                found[step] = None
                if isinstance(step, Entity):
                    unseen += step.incoming
                elif step.source.is_auto_delete:
                    unseen.append(step.source)
        return sorted(found, key=lambda step: isinstance(step, Binding))

    def _restore(self, steps: list[_Step]) -> None:
        self._try(steps)
        # The broker may have noticed only now that our old connection is gone, and deleted what we
        # had just found in place. That must be back before the connection counts as ready.
        missing = [step for step, error in self._to_retry.items() if isinstance(error, NotFound)]
        if missing:
            self._try(self._with_what_may_have_gone(missing))

    def _try(self, steps: list[_Step]) -> None:
        for step in steps:
            try:
                if step in self._topology:
                    self._apply(step)
                self._to_retry.pop(step, None)
            except ChannelError as error:
                self._refused(step, error)
        for subscription in list(self._services.subscriptions):
            with self._services.watchdog(self._connection):
                refusal = subscription.resume(self._connection)
            if isinstance(refusal, NotFound) and subscription.queue.is_auto_delete:
                self._to_retry[subscription.queue] = refusal
        if self._connection.error is not None:
            raise self._connection.error

    def _apply(self, step: _Step) -> None:
        if isinstance(step, Binding):
            self._request(step.method())
        elif isinstance(step.declaration, methods.QueueDeclare) and not step.declaration.queue:
            self._restore_server_named(step, step.declaration)
        elif step.declaration is not None:
            self._request(step.declaration)

    def _restore_server_named(self, entity: Entity, declaration: methods.QueueDeclare) -> None:
        if not declaration.exclusive:  # it may have outlived the connection, with its messages
            try:
                self._request(replace(declaration, queue=entity.name, passive=True))
                return
            except NotFound:
                pass
        name = self._request(declaration).queue
        if entity in self._topology:
            self._topology.rename(entity, name)

    def _refused(self, step: _Step, error: ChannelError) -> None:
        if isinstance(error, NotFound | ResourceLocked):
            self._to_retry[step] = error
        else:
            self._to_retry.pop(step, None)
        if step not in self._reported:
            self._reported.add(step)
            self._services.last_error = error
            self._services.events.log(logging.WARNING, "recovery was refused: %s", error)

    def _request(self, method: Method) -> Any:
        with self._services.watchdog(self._connection):
            return self._requests.request(self._connection, method, FOREVER)
