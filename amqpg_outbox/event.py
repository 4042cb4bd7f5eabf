"""An event as handlers and sinks see it, and the limits on its fields."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from amqpg_outbox.errors import InvalidEvent

MAX_FIELD_BYTES = 255  # an AMQP short string


@dataclass(frozen=True, slots=True)
class Event:
    """An event, as a handler gets it. `attempt` counts from 1."""

    id: str
    type: str
    payload: Any
    key: str | None = None
    tenant: str | None = None
    created_at: datetime | None = None
    attempt: int = 1


class Envelope(NamedTuple):
    """An event on its way to a sink. `body` is its JSON, and `headers` its trace context."""

    id: str
    type: str
    body: bytes
    key: str | None
    tenant: str | None
    created_at: datetime
    headers: Mapping[str, str]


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


def encode_payload(payload: object, max_bytes: int) -> str:
    try:
        text = json.dumps(payload, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidEvent(f"payload is not JSON: {error}") from None
    if size > max_bytes:
        raise InvalidEvent(
            f"payload is {size} bytes of JSON, and the limit is {max_bytes}; "
            "send a reference to the data, or raise max_payload_bytes"
        )
    return text
