"""The basic properties, and the content header that carries them."""

import struct
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

from amqpg.codec.fields import OCTET, SHORT_STRING, TABLE, TIMESTAMP, layout
from amqpg.codec.tables import split_table
from amqpg.errors import DecodeError

BASIC_CLASS = 60
#: Class, weight, body size and property flags.
HEADER_START = struct.Struct(">HHQH")

_Text = Annotated[str | None, SHORT_STRING]
_Octet = Annotated[int | None, OCTET]


@dataclass(slots=True, repr=False)
class Properties:
    """A message's properties, in wire order. None means absent."""

    content_type: _Text = None
    content_encoding: _Text = None
    headers: Annotated[dict[str, Any] | None, TABLE] = None
    delivery_mode: _Octet = None
    priority: _Octet = None
    correlation_id: _Text = None
    reply_to: _Text = None
    expiration: _Text = None
    message_id: _Text = None
    timestamp: Annotated[datetime | int | None, TIMESTAMP] = None
    type: _Text = None
    user_id: _Text = None
    app_id: _Text = None
    cluster_id: _Text = None

    def __repr__(self) -> str:
        values = ((name, getattr(self, name)) for _, name, _ in _FIELDS)
        return f"Properties({', '.join(f'{n}={v!r}' for n, v in values if v is not None)})"


_FIELDS = tuple((0x8000 >> index, *field) for index, field in enumerate(layout(Properties)))
#: By name, the bit that shows a property's presence.
FLAGS = {name: flag for flag, name, _ in _FIELDS}


def encode_header(body_size: int, properties: Properties) -> bytes:
    """The payload of a content header frame."""
    flags = 0
    parts = []
    for flag, name, wire_type in _FIELDS:
        value = getattr(properties, name)
        if value is not None:
            flags |= flag
            parts.append(wire_type.encode(value, name))
    return HEADER_START.pack(BASIC_CLASS, 0, body_size, flags) + b"".join(parts)


def decode_header(payload: bytes, *, exact: bool = False) -> tuple[int, Properties]:
    """Return the body size and the properties. `exact` leaves header values `Encoded`."""
    if len(payload) < HEADER_START.size:
        raise DecodeError("a content header is cut short")
    class_id, _, body_size, flags = HEADER_START.unpack_from(payload)
    if class_id != BASIC_CLASS or flags & 3:
        raise DecodeError("a content header is not of the basic class")
    properties = Properties()
    at = HEADER_START.size
    for flag, name, wire_type in _FIELDS:
        if flags & flag:
            decode = split_table if exact and wire_type is TABLE else wire_type.decode
            value, at = decode(payload, at)
            setattr(properties, name, value)
    if at != len(payload):
        raise DecodeError(f"{len(payload) - at} bytes follow the last property")
    return body_size, properties
