"""An event as handlers and sinks see it, and the limits on its fields."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, NamedTuple

from typing_extensions import TypeVar

from amqpg_outbox.errors import InvalidEvent

MAX_FIELD_BYTES = 255  # an AMQP short string
#: Where the tables and an `Envelope` keep the correlation id, among the headers.
CORRELATION = "correlation-id"

Identifier = str | int | uuid.UUID
T = TypeVar("T", default=Any)

#: That of the event whose handler is running.
current_correlation: ContextVar[str | None] = ContextVar("amqpg_outbox.correlation", default=None)


@dataclass(frozen=True, slots=True)
class Event(Generic[T]):
    """An event, as a handler gets it. `attempt` counts from 1."""

    id: str
    type: str
    payload: T
    key: str | None = None
    tenant: str | None = None
    created_at: datetime | None = None
    attempt: int = 1
    headers: Mapping[str, Any] = field(default_factory=dict, hash=False)
    correlation_id: str | None = None


class Envelope(NamedTuple):
    """An event on its way to a sink. `body` is its JSON.

    `headers` has the application's, the trace context and `correlation-id`.
    """

    id: str
    type: str
    body: bytes
    key: str | None
    tenant: str | None
    created_at: datetime
    headers: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class DeadEvent:
    """An entry of the dead table or of a dead queue. `body` is text, and may not be JSON."""

    id: str | None
    type: str | None
    key: str | None
    tenant: str | None
    body: str
    error: str | None
    died_at: datetime | None
    traceback: str | None = None


def check_field(name: str, value: object) -> str:
    """Return `value` if a message and every database can hold it."""
    if not isinstance(value, str):
        raise InvalidEvent(f"{name} must be text, not {type(value).__name__}")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise InvalidEvent(f"{name} is not valid Unicode") from None
    if not 0 < size <= MAX_FIELD_BYTES:
        raise InvalidEvent(f"{name} must be 1 to {MAX_FIELD_BYTES} bytes of UTF-8, not {size}")
    if "\0" in value:
        raise InvalidEvent(f"{name} must not contain a NUL character")
    return value


def check_identifier(name: str, value: object) -> str:
    """An integer or a UUID stands for its text, so 7 and "7" are one key."""
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return check_field(name, f"{value:d}")
    if not isinstance(value, str):
        raise InvalidEvent(f"{name} must be text, an integer or a UUID, not {type(value).__name__}")
    return check_field(name, str.__str__(value))
