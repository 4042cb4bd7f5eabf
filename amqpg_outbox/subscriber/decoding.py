"""From a message to an event and its handler, also for publishers that know nothing of us."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import amqpg
from amqpg.errors import describe
from amqpg_outbox import message
from amqpg_outbox.background import FAILURES
from amqpg_outbox.db.waiting import WaitingEvent
from amqpg_outbox.errors import InvalidEvent
from amqpg_outbox.event import Event, Identifier, check_identifier
from amqpg_outbox.router import Route, Router


class NoHandler(InvalidEvent):
    """In this process, that is. Another release may have one."""


@dataclass(frozen=True, slots=True)
class Decoding:
    router: Router
    message_id: Callable[[amqpg.Message], Identifier] | None
    decode: Callable[[amqpg.Message], object] | None

    def id_of(self, delivery: amqpg.Message) -> str | None:
        """The id to file it under. Why there is none shows when its turn comes."""
        try:
            return self._id_of(delivery)
        except InvalidEvent:
            return None

    def route_of(self, stored: amqpg.Message) -> Route | None:
        return self.router.route_for(message.type_of(stored) or "")

    def event_of(self, stored: amqpg.Message, row: WaitingEvent) -> tuple[Route, Event]:
        """Raises `InvalidEvent` for a message that no attempt could handle."""
        id = message.id_of(stored) or row.event_id
        if not id:
            self._id_of(stored)
        _, _, type = identity = message.identity_of(stored, id)
        route = self.router.route_for(type)
        if route is None:
            raise NoHandler(f"there is no handler for the type {type!r}")
        if self.decode is None:
            payload = route.decode(stored.body)
        else:
            payload = _call("decode", self.decode, stored)
        return route, message.event_of(stored, identity, payload, row.attempts)

    def _id_of(self, delivery: amqpg.Message) -> str | None:
        if (id := message.id_of(delivery)) or self.message_id is None:
            return id
        derived = _call("message_id", self.message_id, delivery)
        return check_identifier("the result of message_id()", derived)


def _call(name: str, function: Callable[[amqpg.Message], object], given: amqpg.Message) -> object:
    try:
        return function(given)
    except FAILURES as error:
        raise InvalidEvent(f"{name}() raised {describe(error)}") from error
