"""What a dead letter looks like: the message with its history in `x-death`, and a new address."""

from __future__ import annotations

import time
from itertools import takewhile
from typing import Any

from amqpg.broker.model.message import NO_TTL, Message
from amqpg.broker.model.router import routing_keys
from amqpg.broker.model.storage import Cause
from amqpg.codec.properties import decode_header, encode_header
from amqpg.codec.tables import (
    Encoded,
    Timestamp,
    encode_short_string,
    int64,
    split_array,
    split_table,
)

Death = tuple[Any, Any]  # queue and reason, as a client may have written them


def cycle_of(deaths: list[Death]) -> set[str]:
    """The queues that it must not return to: where it has died since a client last rejected it."""
    since = takewhile(lambda death: death[1] != "rejected", deaths)
    return {queue for queue, _ in since if isinstance(queue, str)}


def make_dead_letter(
    message: Message, queue: str, cause: Cause, now: int
) -> tuple[Message, list[str], list[Death]]:
    """Return the dead letter, its CC and BCC keys, and where it has died, newest first."""
    # Exact values, since a client in a typed language would notice a narrower integer.
    size, properties = decode_header(message.header, exact=True)
    headers = properties.headers = properties.headers or {}
    copies = routing_keys(headers.get("CC"))
    death: dict[str, Any] = {
        "count": int64(1),
        "reason": cause.reason,
        "queue": queue,
        "time": Timestamp(int(time.time())),
        "exchange": message.exchange,
        "routing-keys": [message.routing_key, *copies],
    }
    if properties.expiration is not None:
        death["original-expiration"] = properties.expiration
        properties.expiration = None
    for field in ("reason", "queue", "exchange"):
        if "x-death" not in headers:
            headers[f"x-first-death-{field}"] = death[field]
        headers[f"x-last-death-{field}"] = death[field]
    headers["x-death"], deaths = _add_death(headers.get("x-death"), death)

    key, blind_keys = cause.key, b""
    if key is None:
        key, blind_keys = message.routing_key, message.blind_keys
        copies += routing_keys(Encoded(blind_keys) if blind_keys else None)
    else:
        headers.pop("CC", None)
        copies = []
    address = encode_short_string(cause.exchange, "exchange")
    address += encode_short_string(key, "routing key")
    header = encode_header(size, properties)
    persistent = properties.delivery_mode == 2
    letter = Message(address, header, message.body, persistent, message.priority, NO_TTL, now)
    letter.blind_keys = blind_keys
    return letter, copies, deaths


def _add_death(history: Encoded | None, death: dict[str, Any]) -> tuple[list[Any], list[Death]]:
    """Put `death` first in x-death, or count it on the entry of the same queue and reason."""
    newest = (death["queue"], death["reason"])
    entries: list[Any] = [death]
    deaths: list[Death] = [newest]
    for entry in split_array(history) if history and history.data[:1] == b"A" else []:
        if entry.data[:1] != b"F":
            continue
        fields = split_table(entry.data, 1)[0]
        queue, reason, count = (
            fields[name].decode() if name in fields else None
            for name in ("queue", "reason", "count")
        )
        if (queue, reason) == newest:
            count = count if type(count) is int else 1
            entries[0] = fields | {"count": int64(min(count + 1, 2**63 - 1))}
        else:
            entries.append(entry)
            deaths.append((queue, reason))
    return entries, deaths
