"""The fields of an entry, in each form that RabbitMQ has written them or takes them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from amqpg.codec.tables import encode_short_string
from amqpg.errors import BrokerError, EncodeError

Entry = Mapping[str, Any]

MAX_DEPTH = 32
_KINDS = {str: "text", bool: "true or false", dict: "an object", list: "a list", int: "an integer"}


def typed(entry: Entry, key: str, kind: type, default: Any = None) -> Any:
    """A field's value, which is required unless it has a default."""
    value = default if entry.get(key) is None else entry[key]
    if value is None:
        raise BrokerError(f"{key!r} is missing")
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise BrokerError(f"{key!r} must be {_KINDS[kind]}")
    return value


def name(entry: Entry, key: str, default: str | None = None) -> str:
    text: str = typed(entry, key, str, default)
    try:
        encode_short_string(text, repr(key))
    except EncodeError as error:
        raise BrokerError(str(error)) from None
    return text


def flag(entry: Entry, key: str, default: bool) -> bool:
    if entry.get(key) in ("true", "false"):  # as templates write it
        return bool(entry[key] == "true")
    return bool(typed(entry, key, bool, default))


def table(entry: Entry, key: str) -> dict[str, Any]:
    """An object. Erlang writes some as lists of pairs, and so an empty one as `[]`."""
    value = entry.get(key)
    if isinstance(value, list) and all(map(_is_pair, value)):
        return dict(value)
    return dict(typed(entry, key, dict, {}))


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str)


def tags(entry: Entry) -> list[str]:
    """A list, or text with commas."""
    if isinstance(entry.get("tags"), str):
        return re.findall(r"[^,\s]+", entry["tags"])
    return [str(tag) for tag in typed(entry, "tags", list, []) if tag]


def plain_copy(value: Any, key: str) -> Any:
    """A copy of any value that JSON can hold."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = (item for item in level if isinstance(item, (dict, list)))
        level = [x for item in nested for x in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise BrokerError(f"{key!r} is nested more than {MAX_DEPTH} deep")
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise BrokerError(f"{key!r} is not JSON: {error}") from None
