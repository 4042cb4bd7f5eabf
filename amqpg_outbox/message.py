"""An event as an AMQP message. These names are a format: queues hold messages that carry them."""

from __future__ import annotations

import json
from datetime import datetime
from typing import NoReturn

import amqpg
from amqpg.client.consuming import parking
from amqpg_outbox.errors import InvalidEvent
from amqpg_outbox.event import DeadEvent, Envelope, Event, check_field

TENANT = "tenant-id"
KEY = "event-key"
#: On a copy in a retry queue or the dead queue: which of its event's failures made it.
TICKET = "x-ticket"
#: On a parked copy that comes back only to free its key.
DISCARDED = "x-discarded"


def headers_of(envelope: Envelope) -> dict[str, str]:
    headers = dict(envelope.headers)
    if envelope.tenant is not None:
        headers[TENANT] = envelope.tenant
    if envelope.key is not None:
        headers[KEY] = envelope.key
    return headers


def key_of(delivery: amqpg.Message) -> str | None:
    return _text(delivery.headers.get(KEY))


def identity_of(delivery: amqpg.Message) -> tuple[str | None, str, str]:
    """The tenant, the id and the type. Raises `InvalidEvent` for a message that is no event."""
    if not delivery.message_id:
        raise InvalidEvent("the message has no message_id, so duplicates cannot be told apart")
    tenant = delivery.headers.get(TENANT)
    return (
        None if tenant in (None, "") else check_field(TENANT, tenant),
        check_field("message_id", delivery.message_id),
        _type_of(delivery) or "",
    )


def event_of(delivery: amqpg.Message, failed_attempts: int) -> Event:
    """Raises `InvalidEvent` for a message that no attempt could handle."""
    tenant, id, type = identity_of(delivery)
    try:
        payload = json.loads(delivery.body, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise InvalidEvent(f"the body is not JSON: {error}") from None
    created_at = _time(delivery.properties.timestamp)
    return Event(id, type, payload, key_of(delivery), tenant, created_at, failed_attempts + 1)


def dead_event_of(delivery: amqpg.Delivery) -> DeadEvent:
    headers = delivery.headers
    return DeadEvent(
        _text(delivery.message_id),
        _type_of(delivery),
        key_of(delivery),
        _text(headers.get(TENANT)),
        delivery.body.decode(errors="replace"),
        _text(headers.get(parking.ERROR)),
        _time(headers.get(parking.FAILED_AT)),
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


def _type_of(delivery: amqpg.Message) -> str | None:
    """Other publishers may set no type. The routing key that they used stands in."""
    first_key = delivery.headers.get(parking.ORIGINAL_ROUTING_KEY, delivery.routing_key)
    return _text(delivery.properties.type or first_key)


def _text(value: object) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if value is None else str(value)


def _time(value: object) -> datetime | None:
    return value if isinstance(value, datetime) else None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")
