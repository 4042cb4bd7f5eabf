"""An event as an AMQP message. These names are a format: queues hold messages that carry them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import amqpg
from amqpg.client.consuming import parking
from amqpg_outbox import telemetry
from amqpg_outbox.errors import InvalidEvent
from amqpg_outbox.event import CORRELATION, DeadEvent, Envelope, Event, check_field

TENANT = "tenant-id"
KEY = "event-key"
#: On a copy in a retry queue or the dead queue: which of its event's failures made it.
TICKET = "x-ticket"
#: On a parked copy that comes back only to free its key.
DISCARDED = "x-discarded"
#: On a copy of a message that came with no id: the one that the subscriber derived.
DERIVED_ID = "x-event-id"

MAX_HEADER_BYTES = 16 * 2**10

#: The tenant, the id and the type.
Identity = tuple[str | None, str, str]

# Those that we or a broker set, or that would route the message.
_RESERVED = frozenset(
    (
        *(TENANT, KEY, CORRELATION, TICKET, DISCARDED, DERIVED_ID),
        *("CC", "BCC", "x-death", "x-delivery-count"),
        *(parking.ORIGINAL_QUEUE, parking.ORIGINAL_EXCHANGE, parking.ORIGINAL_ROUTING_KEY),
        *parking.FAILURE_HEADERS,
        *(f"x-{a}-death-{b}" for a in ("first", "last") for b in ("queue", "reason", "exchange")),
    )
)


def check_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    """Return them if JSON and a message both hold them exactly."""
    if not isinstance(headers, Mapping):
        raise InvalidEvent(f"headers must be a mapping, not {type(headers).__name__}")
    for name, value in headers.items():
        if check_field("a header's name", name) in _RESERVED:
            raise InvalidEvent(f"the header {name!r} is reserved")
        if not (isinstance(value, str) or (isinstance(value, int) and -(2**63) <= value < 2**63)):
            raise InvalidEvent(f"the header {name!r} must be text, a 64-bit integer or a bool")
    checked = dict(headers)
    try:
        size = len(json.dumps(checked, ensure_ascii=False).encode())
    except UnicodeEncodeError:
        raise InvalidEvent("a header is not valid Unicode") from None
    if size > MAX_HEADER_BYTES:
        raise InvalidEvent(f"headers are {size} bytes of JSON, and the limit is {MAX_HEADER_BYTES}")
    return checked


def own_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the application set."""
    own = {name: value for name, value in headers.items() if name not in _RESERVED}
    for name in telemetry.trace_headers() if own else ():
        own.pop(name, None)
    return own


def headers_of(envelope: Envelope) -> dict[str, Any]:
    headers = dict(envelope.headers)
    headers.pop(CORRELATION, None)  # it has a property of its own
    if envelope.tenant is not None:
        headers[TENANT] = envelope.tenant
    if envelope.key is not None:
        headers[KEY] = envelope.key
    return headers


def key_of(delivery: amqpg.Message) -> str | None:
    return _text(delivery.headers.get(KEY))


def id_of(delivery: amqpg.Message) -> str | None:
    return _text(delivery.message_id or delivery.headers.get(DERIVED_ID))


def identity_of(delivery: amqpg.Message, id: str | None) -> Identity:
    """Raises `InvalidEvent` for a message that is no event."""
    if not id:
        raise InvalidEvent(
            "the message has no message_id, so duplicates cannot be told apart; "
            "Subscriber(message_id=) can derive one"
        )
    tenant = delivery.headers.get(TENANT)
    return (
        None if tenant in (None, "") else check_field(TENANT, tenant),
        check_field("message_id", id),
        type_of(delivery) or "",
    )


def event_of(
    delivery: amqpg.Message, identity: Identity, payload: object, failed_attempts: int
) -> Event:
    tenant, id, type = identity
    headers = delivery.headers
    return Event(
        id,
        type,
        payload,
        key_of(delivery),
        tenant,
        _time(delivery.timestamp),
        failed_attempts + 1,
        own_headers(headers),
        delivery.correlation_id or _text(headers.get(CORRELATION)),  # as 0.1.0's relay sends it
    )


def dead_event_of(delivery: amqpg.Message) -> DeadEvent:
    headers = delivery.headers
    return DeadEvent(
        id_of(delivery),
        type_of(delivery),
        key_of(delivery),
        _text(headers.get(TENANT)),
        delivery.body.decode(errors="replace"),
        _text(headers.get(parking.ERROR)),
        _time(headers.get(parking.FAILED_AT)),
        _text(headers.get(parking.TRACEBACK)),
    )


def declare_topic_exchange(channel: amqpg.Channel, name: str, timeout: float | None = None) -> None:
    """One that exists is used as it is: it may have arguments, or not be ours to configure."""
    try:
        channel.declare_exchange(name, "topic", timeout=timeout)
    except (amqpg.PreconditionFailed, amqpg.AccessRefused) as refusal:
        try:
            channel.declare_exchange(name, passive=True, timeout=timeout)
        except amqpg.NotFound:
            raise refusal from None


def type_of(delivery: amqpg.Message) -> str | None:
    """Other publishers may set no type. The routing key that they used stands in."""
    return _text(
        delivery.type or delivery.headers.get(parking.ORIGINAL_ROUTING_KEY, delivery.routing_key)
    )


def _text(value: object) -> str | None:
    if value is None or type(value) is str:
        return value
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _time(value: object) -> datetime | None:
    return value if isinstance(value, datetime) else None
