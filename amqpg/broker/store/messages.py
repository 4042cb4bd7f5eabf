"""A message as it lies in the log: a checksum, fixed fields, and the bytes that were received."""

from __future__ import annotations

import struct

from zlib_ng.zlib_ng import crc32

from amqpg.broker.model.message import Message
from amqpg.broker.store.framing import CHECKSUM, Content

# arrived, ttl, priority, persistent, and the sizes of address, header and blind keys
_MESSAGE = struct.Struct("<qqBBHII")
_HEADER_SIZE = CHECKSUM.size + _MESSAGE.size


def stored_length(message: Message) -> int:
    return (
        _HEADER_SIZE
        + len(message.address)
        + len(message.header)
        + len(message.blind_keys)
        + len(message.body)
    )


def encode_message(message: Message, parts: list[bytes]) -> int:
    """Append three parts: the checksum, the front and the body. Return that checksum."""
    address, header, blind_keys = message.address, message.header, message.blind_keys
    fields = _MESSAGE.pack(
        message.arrived,
        message.ttl,
        message.priority,
        message.persistent,
        len(address),
        len(header),
        len(blind_keys),
    )
    front = b"".join((fields, address, header, blind_keys))
    checksum = crc32(message.body, crc32(front))
    parts.append(CHECKSUM.pack(checksum))
    parts.append(front)
    parts.append(message.body)
    return checksum


def is_sound(stored: memoryview) -> bool:
    if len(stored) < _HEADER_SIZE:
        return False
    return bool(CHECKSUM.unpack_from(stored)[0] == crc32(stored[CHECKSUM.size :]))


def decode_message(stored: memoryview) -> Message:
    arrived, ttl, priority, persistent, address_size, header_size, keys_size = _MESSAGE.unpack_from(
        stored, CHECKSUM.size
    )
    header_at = _HEADER_SIZE + address_size
    keys_at = header_at + header_size
    body_at = keys_at + keys_size
    message = Message(
        stored[_HEADER_SIZE:header_at].tobytes(),
        stored[header_at:keys_at].tobytes(),
        stored[body_at:].tobytes(),
        persistent == 1,
        priority,
        ttl,
        arrived,
    )
    if keys_size:
        message.blind_keys = stored[keys_at:body_at].tobytes()
    return message


def read_times(data: Content, offset: int) -> tuple[int, int]:
    """The arrival and the TTL of the message at `offset`."""
    arrived, ttl = _MESSAGE.unpack_from(data[offset : offset + _HEADER_SIZE], CHECKSUM.size)[:2]
    return arrived, ttl


def describe_message(stored: memoryview) -> tuple[bool, int]:
    """Whether it is persistent, and the size of its body."""
    fields = _MESSAGE.unpack_from(stored, CHECKSUM.size)
    return fields[3] == 1, len(stored) - _HEADER_SIZE - sum(fields[4:])
