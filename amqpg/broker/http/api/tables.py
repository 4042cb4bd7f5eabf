"""Field tables as JSON holds them."""

from __future__ import annotations

import base64
import math
from datetime import datetime
from decimal import Decimal
from typing import Any

from amqpg.broker.http.api.errors import bad_request
from amqpg.codec.tables import Encoded, encode_table

#: About what one frame holds, which is all that a client could send over AMQP.
MAX_TABLE = 120 * 1024


def to_json(value: Any) -> Any:
    """What JSON has no type for becomes a number or text."""
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, str) and not value.isascii():
        return _text(value.encode("utf-8", "surrogateescape"))
    if isinstance(value, (bytes, Encoded)):
        return _text(value if isinstance(value, bytes) else value.data)
    if isinstance(value, datetime):
        return int(value.timestamp())
    if isinstance(value, (Decimal, float)):
        return float(value) if math.isfinite(value) else str(value)
    return value


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"Not UTF-8, base64 is: {base64.b64encode(data).decode()}"


def checked_table(table: dict[str, Any], name: str) -> dict[str, Any]:
    if None in table.values():
        raise bad_request("null_not_allowed")
    if len(encode_table(table, name)) > MAX_TABLE:
        raise bad_request(f"{name} take more than {MAX_TABLE} bytes")
    return table
