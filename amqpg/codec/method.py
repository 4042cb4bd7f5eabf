"""Encoding and decoding of any method, from its description in `methods`."""

from __future__ import annotations

from typing import Any, ClassVar

from amqpg.codec import frames
from amqpg.codec.fields import BIT, OCTET, TABLE, WireType, layout
from amqpg.codec.tables import check_table
from amqpg.errors import DecodeError

BY_ID: dict[bytes, type[Method]] = {}


class Method:
    """A subclass gives its name and numbers, and declares its arguments as dataclass fields."""

    NAME: ClassVar[str]
    #: The four bytes that open its frame's payload.
    ID: ClassVar[bytes]
    LAYOUT: ClassVar[tuple[tuple[str, WireType], ...]]

    def __init_subclass__(cls, name: str, ids: tuple[int, int]) -> None:
        cls.NAME = name
        class_id, method_id = ids
        cls.ID = (class_id << 16 | method_id).to_bytes(4, "big")
        cls.LAYOUT = layout(cls)
        BY_ID[cls.ID] = cls

    def encode(self) -> bytes:
        """The payload of this method's frame."""
        payload = bytearray(self.ID)
        bit = 0
        for name, wire_type in self.LAYOUT:
            value = getattr(self, name)
            if wire_type is BIT:
                if not bit:
                    payload.append(0)
                payload[-1] |= bool(value) << bit
                bit += 1
            else:
                payload += wire_type.encode(value, name)
                bit = 0
        return bytes(payload)

    def frame(self, channel: int) -> bytes:
        return frames.encode_frame(frames.METHOD, channel, self.encode())


def decode_method(payload: bytes, max_depth: int | None = None) -> Method:
    """Decode a method frame's payload. With `max_depth`, refuse tables that nest deeper."""
    cls = BY_ID.get(payload[:4])
    if cls is None:
        class_id, method_id = (int.from_bytes(payload[at : at + 2], "big") for at in (0, 2))
        raise DecodeError(f"unknown method {class_id}.{method_id}")
    values: dict[str, Any] = {}
    at, bit, bits = 4, 0, 0
    try:
        for name, wire_type in cls.LAYOUT:
            if wire_type is BIT:
                if not bit:
                    bits, at = OCTET.decode(payload, at)
                values[name] = bool(bits >> bit & 1)
                bit += 1
            else:
                if wire_type is TABLE and max_depth is not None:
                    check_table(payload, at, max_depth)
                values[name], at = wire_type.decode(payload, at)
                bit = 0
    except DecodeError as error:
        raise DecodeError(f"{cls.NAME}: {error}") from None
    if at != len(payload):
        raise DecodeError(f"{cls.NAME}: {len(payload) - at} bytes follow the last argument")
    return cls(**values)
