"""The client's hand-tuned paths for publish, deliver and ack. Each equals the general codec."""

from __future__ import annotations

import struct
from functools import lru_cache
from typing import Any

from amqpg.codec.fields import OCTET
from amqpg.codec.frames import BODY, END, HEADER, METHOD, OVERHEAD, content_parts
from amqpg.codec.methods import BasicAck, BasicPublish
from amqpg.codec.properties import BASIC_CLASS, HEADER_START
from amqpg.codec.tables import (
    decode_table,
    decode_timestamp,
    encode_short_string,
    encode_table,
    encode_timestamp,
    short_string_end,
    sized_end,
)
from amqpg.errors import DecodeError

_pack_header_start = HEADER_START.pack
_pack_start = struct.Struct(">BHI").pack
_pack_next = struct.Struct(">cBHI").pack  # the end of one frame and the start of the next
_pack_ack = struct.Struct(">BHI4sQ?c").pack
_PUBLISH = BasicPublish.ID + b"\x00\x00"
_ACK = BasicAck.ID
_PROPERTIES_AT = HEADER_START.size
# The flags of the properties that are no short strings.
_TABLE, _OCTETS, _TIMESTAMP = 0x2000, 0x1800, 0x0040


@lru_cache(maxsize=4096)
def encode_route(exchange: str, routing_key: str, mandatory: bool) -> bytes:
    """The payload of a basic.publish frame."""
    names = encode_short_string(exchange, "exchange") + encode_short_string(
        routing_key, "routing_key"
    )
    return _PUBLISH + names + (b"\x01" if mandatory else b"\x00")


def encode_properties(
    body_size: int,
    /,
    content_type: Any = None,
    content_encoding: Any = None,
    headers: Any = None,
    delivery_mode: Any = None,
    priority: Any = None,
    correlation_id: Any = None,
    reply_to: Any = None,
    expiration: Any = None,
    message_id: Any = None,
    timestamp: Any = None,
    type: Any = None,
    user_id: Any = None,
    app_id: Any = None,
    cluster_id: Any = None,
) -> bytes:
    """The payload of a content header frame. Unrolled, it builds no `Properties` to walk."""
    flags = 0
    data = b""
    if content_type is not None:
        flags |= 0x8000
        data += encode_short_string(content_type, "content_type")
    if content_encoding is not None:
        flags |= 0x4000
        data += encode_short_string(content_encoding, "content_encoding")
    if headers is not None:
        flags |= 0x2000
        data += encode_table(headers, "headers")
    if delivery_mode is not None:
        flags |= 0x1000
        data += b"\x02" if delivery_mode == 2 else OCTET.encode(delivery_mode, "delivery_mode")
    if priority is not None:
        flags |= 0x0800
        data += OCTET.encode(priority, "priority")
    if correlation_id is not None:
        flags |= 0x0400
        data += encode_short_string(correlation_id, "correlation_id")
    if reply_to is not None:
        flags |= 0x0200
        data += encode_short_string(reply_to, "reply_to")
    if expiration is not None:
        flags |= 0x0100
        data += encode_short_string(expiration, "expiration")
    if message_id is not None:
        flags |= 0x0080
        data += encode_short_string(message_id, "message_id")
    if timestamp is not None:
        flags |= 0x0040
        data += encode_timestamp(timestamp, "timestamp")
    if type is not None:
        flags |= 0x0020
        data += encode_short_string(type, "type")
    if user_id is not None:
        flags |= 0x0010
        data += encode_short_string(user_id, "user_id")
    if app_id is not None:
        flags |= 0x0008
        data += encode_short_string(app_id, "app_id")
    if cluster_id is not None:
        flags |= 0x0004
        data += encode_short_string(cluster_id, "cluster_id")
    return _pack_header_start(BASIC_CLASS, 0, body_size, flags) + data


def frame_publish(
    channel: int, route: bytes, header: bytes, body: bytes, frame_max: int
) -> list[bytes | memoryview]:
    """Every frame of one publish, in pieces. A body that takes several frames is not copied."""
    start = _pack_start(METHOD, channel, len(route))
    if not 0 < len(body) <= frame_max - OVERHEAD:
        return [start, route, END, *content_parts(channel, header, body, frame_max)]
    to_header = _pack_next(END, HEADER, channel, len(header))
    to_body = _pack_next(END, BODY, channel, len(body))
    return [b"".join((start, route, to_header, header, to_body, body, END))]


def frame_ack(channel: int, tag: int) -> bytes:
    return _pack_ack(METHOD, channel, 13, _ACK, tag, False, END)


def read_short_string(data: bytes, at: int) -> str:
    return data[at + 1 : at + 1 + data[at]].decode("utf-8", "surrogateescape")


def read_property(header: bytes, flag: int) -> Any:
    """The property of a content header that has this flag, without decoding the others."""
    size = len(header)
    if size < _PROPERTIES_AT:
        raise DecodeError("a content header is cut short")
    flags = header[_PROPERTIES_AT - 2] << 8 | header[_PROPERTIES_AT - 1]
    if not flags & flag:
        return None
    at, earlier = _PROPERTIES_AT, 0x8000
    while earlier > flag:
        if flags & earlier:
            at = _property_end(header, at, earlier)
        earlier >>= 1
    if _property_end(header, at, flag) > size:
        raise DecodeError("a number is cut short")
    if flag == _TABLE:
        return decode_table(header, at)[0]
    if flag == _TIMESTAMP:
        return decode_timestamp(header, at)
    return header[at] if flag & _OCTETS else read_short_string(header, at)


def _property_end(header: bytes, at: int, flag: int) -> int:
    if flag == _TABLE:
        return sized_end(header, at, len(header))
    if flag == _TIMESTAMP:
        return at + 8
    return at + 1 if flag & _OCTETS else short_string_end(header, at, len(header))


def read_headers(header: bytes) -> dict[str, Any]:
    """Empty if it has none."""
    return read_property(header, _TABLE) or {}
