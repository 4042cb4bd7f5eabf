"""Where the broker reports its events."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from amqpg.broker.model.events import Event, Kind

_MESSAGE_KINDS = frozenset(kind for kind in Kind if kind.startswith("message."))


class Emitter:
    """It builds an event only if a subscriber wants that kind."""

    __slots__ = ("_post", "active", "wanted")

    def __init__(self, post: Callable[[Event], None]) -> None:
        self._post = post
        self.wanted: frozenset[Kind] = frozenset()
        #: Whether any message event is wanted: the one test that hot paths pay.
        self.active = False

    def want(self, kinds: frozenset[Kind]) -> None:
        self.wanted = kinds
        self.active = not kinds.isdisjoint(_MESSAGE_KINDS)

    def emit(self, record: type[Event], kind: Kind, *args: Any, **fields: Any) -> None:
        if kind in self.wanted:
            self._post(record(kind, time.time(), *args, **fields))
