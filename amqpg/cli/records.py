"""A message as one line of JSON, which `consume` writes and `publish --records` reads."""

from __future__ import annotations

import base64
import json
import math
from dataclasses import fields
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

import amqpg
from amqpg.codec.tables import Encoded, encode_table, split_table

_PROPERTIES = [field.name for field in fields(amqpg.Properties) if field.name != "headers"]


class Record(NamedTuple):
    exchange: str
    routing_key: str
    body: bytes
    properties: amqpg.Properties


def encode_record(delivery: amqpg.Delivery) -> str:
    """It is ASCII, so that it can do nothing to a terminal."""
    try:
        body = {"body": delivery.text}
    except UnicodeDecodeError:
        body = {"body_base64": _to_base64(delivery.body)}
    properties = ((name, getattr(delivery.properties, name)) for name in _PROPERTIES)
    headers = _plain(delivery.headers)
    record = {
        **body,
        "exchange": delivery.exchange,
        "routing_key": delivery.routing_key,
        "redelivered": delivery.redelivered,
        "headers": headers,
        "properties": {name: _plain(value) for name, value in properties if value is not None},
    }
    # JSON has fewer types than AMQP, so a value that it would change is given in wire form too.
    exact = {
        name: _to_base64(value.data)
        for name, value in (delivery.exact_properties().headers or {}).items()
        if not _has_wire_form(headers[name], value)
    }
    return json.dumps(record | {"exact_headers": exact} if exact else record)


def decode_record(line: str) -> Record:
    """Raises ValueError. A header that was edited since `consume` wrote it counts as edited."""
    try:
        record = json.loads(line)
        if "body_base64" in record:
            body = base64.b64decode(record["body_base64"], validate=True)
        else:
            body = record["body"].encode()
        properties = amqpg.Properties(**record.get("properties", {}))
        if isinstance(stamp := record.get("properties", {}).get("timestamp"), str):
            properties.timestamp = datetime.fromisoformat(stamp)
        headers = {**record.get("headers", {})}
        for name, data in record.get("exact_headers", {}).items():
            exact = Encoded(base64.b64decode(data, validate=True))
            if name in headers and _plain(exact.decode()) == headers[name]:
                headers[name] = exact.decode() if name in ("CC", "BCC") else exact
        properties.headers = headers or None
        return Record(record.get("exchange", ""), record.get("routing_key", ""), body, properties)
    except KeyError:
        raise ValueError("is no record of `amqpg consume`: it has no body") from None
    except (ValueError, TypeError, AttributeError, RecursionError, amqpg.Error) as error:
        raise ValueError(f"is no record of `amqpg consume`: {error}") from None


def _has_wire_form(value: Any, wanted: Encoded) -> bool:
    try:
        return bool(split_table(encode_table({"": value}))[0][""] == wanted)
    except amqpg.EncodeError:
        return False


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _plain(value: Any) -> Any:
    """A field value in a form that JSON has."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Encoded):
        return _plain(value.data)
    if isinstance(value, bytes):
        return {"base64": _to_base64(value)}
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Decimal) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value
