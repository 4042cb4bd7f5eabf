"""The frames of a basic.deliver, written around the bytes that were published."""

from __future__ import annotations

import struct

from amqpg.broker.model.message import Message
from amqpg.codec.frames import BODY, END, HEADER, METHOD, OVERHEAD, content_parts
from amqpg.codec.methods import BasicDeliver
from amqpg.codec.tables import encode_short_string

_pack_start = struct.Struct(">BHI").pack
#: A body of this size goes to the socket as it is. A smaller one is cheaper to copy.
_LARGE_BODY = 16384


class DeliveryFrames:
    """For one consumer. It keeps what stands between a message's parts, and mends the numbers."""

    __slots__ = (
        "_body_size",
        "_channel",
        "_frame_max",
        "_header_size",
        "_method_size",
        "_tag",
        "_to_address",
        "_to_body",
        "_to_header",
    )

    def __init__(self, channel: int, consumer_tag: str, frame_max: int) -> None:
        self._channel = channel
        self._frame_max = frame_max
        method = BasicDeliver.ID + encode_short_string(consumer_tag, "consumer tag")
        #: It ends in the delivery tag and the redelivered flag.
        self._to_address = bytearray(_pack_start(METHOD, channel, 0) + method + bytes(9))
        self._to_header = bytearray(END + _pack_start(HEADER, channel, 0))
        self._to_body = bytearray(END + _pack_start(BODY, channel, 0))
        #: The numbers that those three hold now.
        self._method_size = self._tag = self._header_size = self._body_size = 0

    def is_small(self, message: Message) -> bool:
        """Whether its body is for `joined`. Any body will do for `in_pieces`."""
        size = len(message.body)
        return 0 < size < _LARGE_BODY and size <= self._frame_max - OVERHEAD

    def joined(self, tag: int, redelivered: bool, message: Message, header: bytes) -> bytes:
        address, body = message.address, message.body
        self._begin(tag, redelivered, address)
        self._header_size = _replace(self._to_header, 7, self._header_size, len(header))
        self._body_size = _replace(self._to_body, 7, self._body_size, len(body))
        to_address, to_header, to_body = self._to_address, self._to_header, self._to_body
        return b"".join((to_address, address, to_header, header, to_body, body, END))

    def in_pieces(
        self, tag: int, redelivered: bool, message: Message, header: bytes
    ) -> list[bytes | memoryview]:
        self._begin(tag, redelivered, message.address)
        start, *rest = content_parts(self._channel, header, message.body, self._frame_max)
        return [b"".join((self._to_address, message.address, END, start, *rest[:3])), *rest[3:]]

    def _begin(self, tag: int, redelivered: bool, address: bytes) -> None:
        start = self._to_address
        size = len(start)
        self._method_size = _replace(start, 6, self._method_size, size - 7 + len(address))
        self._tag = _replace(start, size - 2, self._tag, tag)
        start[size - 1] = redelivered


def _replace(data: bytearray, last: int, old: int, new: int) -> int:
    """Change the big-endian number whose last byte is at `last`. Most often that byte is all."""
    rest = new
    while old != rest:
        data[last] = rest & 0xFF
        last, old, rest = last - 1, old >> 8, rest >> 8
    return new
