"""From the arguments of a publish to bytes, checked before anything is sent."""

from __future__ import annotations

import json as json_module
import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeAlias, TypedDict

from amqpg.codec.content import encode_properties
from amqpg.errors import EncodeError

Body: TypeAlias = bytes | bytearray | memoryview | str

#: The default of `json=`, where None is a value.
NO_JSON: Any = type("NoJson", (), {"__repr__": lambda self: "<none>"})()

_to_json = json_module.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":")
).encode
_LONGEST_EXPIRATION = 315_360_000_000  # ten years in milliseconds, as far as RabbitMQ goes


class PropertyArguments(TypedDict, total=False):
    """The keywords that set a message's properties. None leaves one out."""

    content_type: str | None
    content_encoding: str | None
    headers: Mapping[str, Any] | None
    delivery_mode: int | None
    priority: int | None
    correlation_id: str | None
    reply_to: str | None
    #: Seconds. A str is AMQP's own form, in milliseconds, as a delivery shows it.
    expiration: float | str | None
    message_id: str | None
    timestamp: datetime | int | None
    type: str | None
    user_id: str | None
    app_id: str | None
    cluster_id: str | None


def encode_body(body: Any, json: Any, persistent: bool, properties: Any) -> bytes:
    """Return the body, and add to `properties` what `json` and `persistent` imply."""
    if properties.get("delivery_mode") is None:
        properties["delivery_mode"] = 2 if persistent else 1
    if json is not NO_JSON:
        if body != b"":
            raise EncodeError("a message has a body or json=, not both")
        properties.setdefault("content_type", "application/json")
        try:
            body = _to_json(json)
        except (TypeError, ValueError, RecursionError) as error:
            raise EncodeError(f"json has no JSON form: {error}") from None
    if type(body) is bytes:
        return body
    if isinstance(body, str):
        try:
            return body.encode()
        except UnicodeEncodeError as error:
            raise EncodeError(f"body has no UTF-8 form: {error.reason}") from None
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    raise EncodeError(f"body must be bytes or str, not {type(body).__name__}; for data, use json=")


def encode_header(body_size: int, properties: dict[str, Any]) -> bytes:
    """Also refuses what would make the broker close a wire channel that other callers share."""
    expiration = properties.get("expiration")
    if expiration is not None:
        properties["expiration"] = _milliseconds(expiration)
    header = encode_properties(body_size, **properties)
    headers = properties.get("headers")
    if headers and ("CC" in headers or "BCC" in headers):
        for name in ("CC", "BCC"):
            if not isinstance(headers.get(name, ()), list | tuple):
                raise EncodeError(f"headers[{name!r}] must be a list of routing keys")
    return header


def _milliseconds(expiration: object) -> str:
    number = -1
    if isinstance(expiration, str):
        if expiration.isascii() and expiration.isdigit() and len(expiration) < 20:
            number = int(expiration)
    elif isinstance(expiration, int | float) and 0 <= expiration <= _LONGEST_EXPIRATION:
        number = math.ceil(round(expiration * 1000, 3))
    if not 0 <= number <= _LONGEST_EXPIRATION:
        raise EncodeError(
            "expiration must be seconds, or milliseconds as a str of digits, from 0 to ten years"
        )
    return str(number)
