"""Field tables and their values, with RabbitMQ's type tags.

Whatever decodes can be encoded again, and only malformed bytes fail to decode:

- Text that is not UTF-8 becomes a `str` with surrogate escapes, and goes back as the same bytes.
- A timestamp beyond `datetime` becomes a `Timestamp`.
- A table or array nested deeper than MAX_DEPTH stays `Encoded`.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

from amqpg.errors import DecodeError, EncodeError

MAX_DEPTH = 64

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_LAST_SECOND = 253402300799  # of the year 9999

_NUMBERS = {
    ord(tag): struct.Struct(">" + layout)
    for tag, layout in zip("tbBsUuIilLfd", "?bBhhHiIqqfd", strict=True)
}
_pack_size = struct.Struct(">I").pack
_pack_sized = struct.Struct(">cI").pack
_pack_int32 = struct.Struct(">ci").pack
_pack_int64 = struct.Struct(">cq").pack
_pack_double = struct.Struct(">cd").pack
_UINT64 = struct.Struct(">Q")
_DECIMAL = struct.Struct(">Bi")

# The size of a value by its tag: a number of bytes, or one of these two.
_SIZED, _UNKNOWN = 254, 255
_FIXED = {tag: number.size for tag, number in _NUMBERS.items()} | {68: 5, 84: 8, 86: 0}  # D, T, V
_WIDTHS = bytes(_SIZED if tag in b"SxAF" else _FIXED.get(tag, _UNKNOWN) for tag in range(256))
_TABLE, _ARRAY = ord("F"), ord("A")


class Timestamp(int):
    """Seconds since the epoch, where `datetime` cannot hold them."""


class Encoded:
    """A field value in wire form, tag first. Encoding passes it on untouched."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data

    def decode(self) -> Any:
        return _decode_value(self.data, 0, _value_end(self.data, 0, len(self.data)), 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoded) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    def __repr__(self) -> str:
        return f"Encoded({self.data!r})"


def int64(value: int) -> Encoded:
    """An integer that stays 64 bits wide, for clients in typed languages that cast it."""
    return Encoded(_pack_int64(b"l", value))


# Encoding


def encode_text(value: Any, name: str) -> bytes:
    if not isinstance(value, str):
        raise EncodeError(f"{name} must be a str, not {type(value).__name__}")
    try:
        if type(value) is str:
            text = value  # compiled, this is encoded with no look-up, but cannot be of a subclass
            return text.encode("utf-8", "surrogateescape")
        return value.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise EncodeError(f"{name} has no UTF-8 form: {error.reason}") from None


def encode_short_string(value: Any, name: str) -> bytes:
    data = encode_text(value, name)
    if len(data) > 255:
        raise EncodeError(f"{name} is {len(data)} bytes long; AMQP allows 255")
    return _OCTETS[len(data)] + data


_OCTETS = tuple(bytes([number]) for number in range(256))


def encode_timestamp(value: Any, name: str) -> bytes:
    """Whole seconds. A naive datetime is local time, as everywhere in Python."""
    try:
        if isinstance(value, datetime):
            elapsed = value.astimezone(timezone.utc) - _EPOCH
            value = elapsed.days * 86400 + elapsed.seconds
        return _UINT64.pack(value)
    except (struct.error, OverflowError, ValueError):
        raise EncodeError(f"{name} must be a datetime or whole seconds, from 1970 on") from None


def encode_table(table: Any, name: str = "table") -> bytes:
    """Return the table with its size in front. `name` is what errors call it."""
    if type(table) is not dict and not isinstance(table, Mapping):
        raise EncodeError(f"{name} must be a dict, not {type(table).__name__}")
    try:
        data = _encode_fields(table, 1)
    except EncodeError as error:
        raise EncodeError(f"{name}{error}") from None
    return _pack_size(len(data)) + data


def _encode_fields(table: Any, depth: int) -> bytes:
    # An error's text grows its path on the way out, so that success pays nothing for it.
    parts = []
    for key, value in table.items():
        try:
            parts.append(encode_short_string(key, " has a key that"))
            parts.append(_encode_value(value, depth))
        except EncodeError as error:
            raise EncodeError(f"[{key!r:.60}]{error}") from None
    return b"".join(parts)


def _encode_items(items: Any, depth: int) -> bytes:
    parts: list[bytes] = []
    for value in items:
        try:
            parts.append(_encode_value(value, depth))
        except EncodeError as error:
            raise EncodeError(f"[{len(parts)}]{error}") from None
    return b"".join(parts)


def _encode_value(value: Any, depth: int) -> bytes:
    if isinstance(value, str):
        data = encode_text(value, "")
        return _pack_sized(b"S", len(data)) + data
    if isinstance(value, int):
        return _encode_integer(value)
    if isinstance(value, float):
        return _pack_double(b"d", value)
    if value is None:
        return b"V"
    if isinstance(value, Encoded):
        return value.data
    if isinstance(value, (bytes, bytearray, memoryview)):
        data = bytes(value)
        return _pack_sized(b"x", len(data)) + data
    if isinstance(value, datetime):
        return b"T" + encode_timestamp(value, "")
    if isinstance(value, Decimal):
        return b"D" + _encode_decimal(value)
    if not isinstance(value, (list, tuple, Mapping)):
        raise EncodeError(f" is a {type(value).__name__}, which AMQP cannot carry")
    if depth >= MAX_DEPTH:
        raise EncodeError(f" is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        data = _encode_fields(value, depth + 1)
        return _pack_sized(b"F", len(data)) + data
    data = _encode_items(value, depth + 1)
    return _pack_sized(b"A", len(data)) + data


def _encode_integer(value: Any) -> bytes:
    if type(value) is not int:
        if isinstance(value, bool):
            return b"t\x01" if value else b"t\x00"
        if isinstance(value, Timestamp):
            return b"T" + encode_timestamp(value, "")
    # Clients disagree on the tags of narrower integers, but all read these two.
    if -0x80000000 <= value <= 0x7FFFFFFF:
        return _pack_int32(b"I", value)
    try:
        return _pack_int64(b"l", value)
    except struct.error:
        raise EncodeError(" does not fit in a signed 64-bit integer") from None


def _encode_decimal(value: Decimal) -> bytes:
    sign, digits, exponent = value.as_tuple()
    if isinstance(exponent, int) and -255 <= exponent <= 10 and len(digits) <= 10:
        unscaled = int(Decimal((sign, digits, max(exponent, 0))))
        if -0x80000000 <= unscaled <= 0x7FFFFFFF:
            return _DECIMAL.pack(max(-exponent, 0), unscaled)
    raise EncodeError(" does not fit in an AMQP decimal (32 bits, up to 255 places)")


# Decoding


def decode_timestamp(data: bytes, at: int) -> datetime | Timestamp:
    if at + 8 > len(data):
        raise DecodeError("a timestamp is cut short")
    seconds = _UINT64.unpack_from(data, at)[0]
    return _EPOCH + timedelta(seconds=seconds) if seconds <= _LAST_SECOND else Timestamp(seconds)


def read_long_long(data: bytes, at: int) -> int:
    """A delivery tag or a body size."""
    if not 0 <= at <= len(data) - 8:
        raise DecodeError("a number is cut short")
    number = 0
    for index in range(at, at + 8):
        number = number << 8 | data[index]
    return number


def short_string_end(data: bytes, at: int, limit: int) -> int:
    """Where the short string at `at` ends."""
    if at >= limit or (end := at + 1 + data[at]) > limit:
        raise DecodeError("a short string is cut short")
    return end


def sized_end(data: bytes, at: int, limit: int) -> int:
    """Where the long string, table or array whose 32-bit size stands at `at` ends."""
    if at + 4 <= limit:
        size = data[at]
        size = ((size << 8 | data[at + 1]) << 8 | data[at + 2]) << 8 | data[at + 3]
        if size <= limit - at - 4:
            return at + 4 + size
    raise DecodeError("a field table or long string is cut short")


def _value_end(data: bytes, at: int, limit: int) -> int:
    if at >= limit:
        raise DecodeError("a field has no value")
    width = _WIDTHS[data[at]]
    if width == _SIZED:
        return sized_end(data, at + 1, limit)
    if width == _UNKNOWN:
        raise DecodeError(f"a field has the unknown type {data[at : at + 1]!r}")
    if at + 1 + width > limit:
        raise DecodeError("a field's value is cut short")
    return at + 1 + width


def decode_table(data: bytes, at: int = 0) -> tuple[dict[str, Any], int]:
    """Return the table whose size stands at `at`, and where it ends."""
    end = sized_end(data, at, len(data))
    return _decode_fields(data, at + 4, end, 1), end


def split_table(data: bytes, at: int = 0) -> tuple[dict[str, Any], int]:
    """Like `decode_table`, but every value stays `Encoded`, so that a copy keeps its exact type."""
    end = sized_end(data, at, len(data))
    return _decode_fields(data, at + 4, end, 0), end


def split_array(array: Encoded) -> list[Encoded]:
    """The items of an encoded array, each still encoded."""
    return _decode_items(array.data, 5, len(array.data), 0)


def _decode_fields(data: bytes, at: int, end: int, depth: int) -> dict[str, Any]:
    table = {}
    while at < end:
        key_end = short_string_end(data, at, end)
        key = data[at + 1 : key_end].decode("utf-8", "surrogateescape")
        at = _value_end(data, key_end, end)
        table[key] = _decode_value(data, key_end, at, depth)
    return table


def _decode_items(data: bytes, at: int, end: int, depth: int) -> list[Any]:
    items = []
    while at < end:
        start = at
        at = _value_end(data, start, end)
        items.append(_decode_value(data, start, at, depth))
    return items


def _decode_value(data: bytes, at: int, end: int, depth: int) -> Any:
    """`depth` is that of the table or array around the value; 0 leaves the value encoded."""
    if not depth:
        return Encoded(data[at:end])
    tag = data[at]
    if tag == ord("S"):
        return data[at + 5 : end].decode("utf-8", "surrogateescape")
    number = _NUMBERS.get(tag)
    if number is not None:
        return number.unpack_from(data, at + 1)[0]
    if tag == ord("V"):
        return None
    if tag == ord("x"):
        return data[at + 5 : end]
    if tag == ord("T"):
        return decode_timestamp(data, at + 1)
    if tag == ord("D"):
        scale, unscaled = _DECIMAL.unpack_from(data, at + 1)
        return Decimal(f"{unscaled}e-{scale}")
    if depth >= MAX_DEPTH:
        return Encoded(data[at:end])
    if tag == ord("F"):
        return _decode_fields(data, at + 5, end, depth + 1)
    return _decode_items(data, at + 5, end, depth + 1)


def check_table(data: bytes, at: int, max_depth: int) -> int:
    """Return where the table at `at` ends, if it is well-formed. Builds no values."""
    end = sized_end(data, at, len(data))
    _check_nested(data, at + 4, end, True, max_depth)
    return end


def check_value(data: bytes, at: int, limit: int, levels: int) -> int:
    """Return where the value at `at` ends, if it is well-formed and nests `levels` deep at most."""
    end = _value_end(data, at, limit)
    tag = data[at]
    if tag in (_TABLE, _ARRAY):
        _check_nested(data, at + 5, end, tag == _TABLE, levels)
    return end


def _check_nested(data: bytes, at: int, end: int, keyed: bool, levels: int) -> None:
    if levels <= 0:
        raise DecodeError("a field table is nested too deep")
    while at < end:
        at = check_value(data, short_string_end(data, at, end) if keyed else at, end, levels - 1)
