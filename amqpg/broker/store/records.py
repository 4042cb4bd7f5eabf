"""What each kind of record says, to bytes and back."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from amqpg.broker.model.registry import Definition
from amqpg.broker.model.storage import DELAY_QUEUE, BindingSpec, ExchangeSpec, QueueSpec
from amqpg.broker.store.framing import record
from amqpg.codec.tables import decode_table, encode_short_string, encode_table

PLACEMENT = 2  # these messages joined this subqueue
PROGRESS = 3  # these positions of this subqueue are gone
EXCHANGE = 4
QUEUE = 5
BINDING = 6
DELETION = 7  # of an exchange, a queue, a binding, an entry or a remainder
STOP = 8  # the broker stopped cleanly
FILES = 9  # in the manifest only
CLOCK = 10  # stored times are this far ahead of the time of day
ENTRY = 11  # a vhost, a user, a policy and so on
REMAINDER = 12  # this queue is deleted, but for these messages

Spec = ExchangeSpec | QueueSpec | BindingSpec

_ID = struct.Struct("<Q")

# Subqueues

_PLACEMENT = struct.Struct("<QBI")  # queue, priority, messages
_PROGRESS = struct.Struct("<QBQII")  # queue, priority, delivered_below, bounds, returns


@lru_cache(64)
def _with_columns(fields: struct.Struct, longs: int, ints: int) -> struct.Struct:
    return struct.Struct(f"{fields.format}{longs}Q{ints}I")


class Placement(NamedTuple):
    """Columns, by rising position. The offsets are in the file that holds this record."""

    queue: int
    priority: int
    positions: Sequence[int]
    offsets: Sequence[int]
    lengths: Sequence[int]
    body_sizes: Sequence[int]


def encode_placement(
    queue: int,
    priority: int,
    positions: Sequence[int],
    offsets: Sequence[int],
    lengths: Sequence[int],
    body_sizes: Sequence[int],
) -> bytes:
    count = len(positions)
    pack = _with_columns(_PLACEMENT, 2 * count, 2 * count).pack
    body = pack(queue, priority, count, *positions, *offsets, *lengths, *body_sizes)
    return record(PLACEMENT, body)


def decode_placement(body: bytes) -> Placement:
    queue, priority, n = _PLACEMENT.unpack_from(body)
    cells = struct.unpack_from(f"<{2 * n}Q{2 * n}I", body, _PLACEMENT.size)
    return Placement(
        queue, priority, cells[:n], cells[n : 2 * n], cells[2 * n : 3 * n], cells[3 * n :]
    )


class Progress(NamedTuple):
    queue: int
    priority: int
    delivered_below: int
    #: Start, stop, start, stop and so on, of the positions that are gone.
    bounds: Sequence[int]
    #: How often the message at a position was given back.
    returns: dict[int, int]


def encode_progress(
    queue: int, priority: int, delivered_below: int, bounds: Sequence[int], returns: dict[int, int]
) -> bytes:
    pack = _with_columns(_PROGRESS, len(bounds) + 2 * len(returns), 0).pack
    cells = (*bounds, *returns, *returns.values()) if returns else bounds
    return record(
        PROGRESS, pack(queue, priority, delivered_below, len(bounds), len(returns), *cells)
    )


def decode_progress(body: bytes) -> Progress:
    queue, priority, delivered_below, bounds, returns = _PROGRESS.unpack_from(body)
    cells = struct.unpack_from(f"<{bounds + 2 * returns}Q", body, _PROGRESS.size)
    counts = dict(zip(cells[bounds : bounds + returns], cells[bounds + returns :], strict=True))
    return Progress(queue, priority, delivered_below, cells[:bounds], counts)


# Definitions


def encode_names(names: list[str]) -> bytes:
    return b"".join(encode_short_string(name, "a name") for name in names)


def decode_names(body: bytes, at: int, count: int) -> tuple[list[str], int]:
    """The names from `at` on, and where they end."""
    names = []
    for _ in range(count):
        end = at + 1 + body[at]
        names.append(body[at + 1 : end].decode("utf-8", "surrogateescape"))
        at = end
    return names, at


def encode_spec(spec: Spec) -> tuple[int, bytes]:
    """The kind of its record, and all of the body but the id."""
    if isinstance(spec, ExchangeSpec):
        kind, flags = EXCHANGE, spec.auto_delete | spec.internal << 1
        names = [spec.vhost, spec.name, spec.type]
    elif isinstance(spec, QueueSpec):
        kind, flags = QUEUE, spec.auto_delete | bool(spec.delays_for) << 1
        names = [spec.vhost, spec.delays_for or spec.name]
    else:
        kind, flags = BINDING, int(spec.to_exchange)
        names = [spec.vhost, spec.source, spec.destination, spec.routing_key]
    return kind, bytes([flags]) + encode_names(names) + encode_table(spec.arguments, "arguments")


def encode_definition(identity: int, spec: Spec) -> bytes:
    kind, body = encode_spec(spec)
    return record(kind, _ID.pack(identity) + body)


def decode_definition(kind: int, body: bytes) -> tuple[int, Spec]:
    flags = body[_ID.size]
    first, second = bool(flags & 1), bool(flags & 2)
    names, at = decode_names(body, _ID.size + 1, {EXCHANGE: 3, QUEUE: 2, BINDING: 4}[kind])
    arguments = decode_table(body, at)[0]
    spec: Spec
    if kind == EXCHANGE:
        spec = ExchangeSpec(names[0], names[1], names[2], True, first, second, arguments)
    elif kind == QUEUE:
        name = DELAY_QUEUE + names[1] if second else names[1]
        spec = QueueSpec(names[0], name, auto_delete=first, arguments=arguments)
    else:
        spec = BindingSpec(names[0], names[1], names[2], first, names[3], arguments)
    return decode_id(body), spec


def encode_entry(identity: int, definition: Definition) -> bytes:
    text = json.dumps([definition.section, definition.entry], separators=(",", ":"))
    return record(ENTRY, _ID.pack(identity) + text.encode())


def decode_entry(body: bytes) -> tuple[int, Definition]:
    return decode_id(body), Definition(*json.loads(body[_ID.size :]))


def encode_deletion(identity: int) -> bytes:
    return record(DELETION, _ID.pack(identity))


def decode_id(body: bytes) -> int:
    return int(_ID.unpack_from(body)[0])


def encode_clock(lead: int) -> bytes:
    return record(CLOCK, lead.to_bytes(8, "little", signed=True))


def decode_clock(body: bytes) -> int:
    return int.from_bytes(body, "little", signed=True)


def encode_stop() -> bytes:
    return record(STOP, b"")
