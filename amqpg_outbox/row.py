"""A waiting event, as the relay holds it between reading and deleting it."""

from __future__ import annotations

import json
from typing import Any

from amqpg_outbox.clock import to_datetime
from amqpg_outbox.event import Envelope

COLUMNS = (
    *("lane", "id", "event_id", "event_type", "event_key", "tenant", "headers", "created_ms"),
    *("attempts", "retry_ms", "size", "payload"),
)


class Row:
    """Made from the values of COLUMNS, in that order."""

    __slots__ = COLUMNS

    def __init__(self, values: Any) -> None:
        self.lane: int
        self.id: int
        self.size: int
        #: None while a large one has yet to be fetched.
        self.payload: Any
        self.attempts: int
        self.retry_ms: int | None
        (
            self.lane,
            self.id,
            self.event_id,
            self.event_type,
            self.event_key,
            self.tenant,
            self.headers,
            self.created_ms,
            self.attempts,
            self.retry_ms,
            self.size,
            self.payload,
        ) = values

    def envelope(self) -> Envelope:
        return Envelope(
            self.event_id,
            self.event_type,
            self.payload.encode(),
            self.event_key,
            self.tenant,
            to_datetime(self.created_ms),
            json.loads(self.headers) if self.headers else {},
        )
