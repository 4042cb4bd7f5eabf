"""The wire types of method arguments and properties.

A dataclass annotated with these types describes itself: `layout` reads the description back.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from amqpg.codec import tables
from amqpg.errors import DecodeError, EncodeError


@dataclass(frozen=True)
class WireType:
    #: (value, the field's name for errors) -> bytes
    encode: Callable[[Any, str], bytes]
    #: (data, offset) -> (value, the offset after it)
    decode: Callable[[bytes, int], tuple[Any, int]]


def _unsigned(code: str) -> WireType:
    number = struct.Struct(">" + code)

    def encode(value: Any, name: str) -> bytes:
        try:
            return number.pack(value)
        except struct.error:
            most = 256**number.size - 1
            raise EncodeError(f"{name} must be a whole number from 0 to {most}") from None

    def decode(data: bytes, at: int) -> tuple[int, int]:
        if at + number.size > len(data):
            raise DecodeError("a number is cut short")
        return number.unpack_from(data, at)[0], at + number.size

    return WireType(encode, decode)


def _decode_short_string(data: bytes, at: int) -> tuple[str, int]:
    end = tables.short_string_end(data, at, len(data))
    return data[at + 1 : end].decode("utf-8", "surrogateescape"), end


def _encode_long_string(value: Any, name: str) -> bytes:
    if not isinstance(value, bytes):
        raise EncodeError(f"{name} must be bytes, not {type(value).__name__}")
    return len(value).to_bytes(4, "big") + value


def _decode_long_string(data: bytes, at: int) -> tuple[bytes, int]:
    end = tables.sized_end(data, at, len(data))
    return data[at + 4 : end], end


OCTET = _unsigned("B")
#: Neighbouring bits share an octet, which the method codec packs.
BIT = _unsigned("B")
SHORT_STRING = WireType(tables.encode_short_string, _decode_short_string)
TABLE = WireType(tables.encode_table, tables.decode_table)
TIMESTAMP = WireType(
    tables.encode_timestamp, lambda data, at: (tables.decode_timestamp(data, at), at + 8)
)

Bit = Annotated[bool, BIT]
Octet = Annotated[int, OCTET]
Short = Annotated[int, _unsigned("H")]
Long = Annotated[int, _unsigned("I")]
LongLong = Annotated[int, _unsigned("Q")]
ShortStr = Annotated[str, SHORT_STRING]
LongStr = Annotated[bytes, WireType(_encode_long_string, _decode_long_string)]
Table = Annotated[dict[str, Any], TABLE]


def layout(cls: type) -> tuple[tuple[str, WireType], ...]:
    """The name and wire type of each field that `cls` declares, in order."""
    return tuple((name, hint.__metadata__[0]) for name, hint in cls.__annotations__.items())
