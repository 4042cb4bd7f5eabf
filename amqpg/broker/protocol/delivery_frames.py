"""The frames of a basic.deliver, written around the bytes that were published."""

from __future__ import annotations

import struct

from amqpg.broker.model.message import Message
from amqpg.codec.frames import BODY, END, HEADER, METHOD, OVERHEAD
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
        "_header_size",
        "_method_size",
        "_most_in_frame",
        "_tag",
        "_to_address",
        "_to_body",
        "_to_header",
    )

    def __init__(self, channel: int, consumer_tag: str, frame_max: int) -> None:
        self._channel = channel
        self._most_in_frame = frame_max - OVERHEAD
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
        return 0 < size < _LARGE_BODY and size <= self._most_in_frame

    def joined(self, tag: int, redelivered: bool, message: Message, header: bytes) -> bytes:
        address, body = message.address, message.body
        self._mend(tag, redelivered, len(address), len(header), len(body))
        to_address, to_header, to_body = self._to_address, self._to_header, self._to_body
        return b"".join((to_address, address, to_header, header, to_body, body, END))

    def in_pieces(
        self, tag: int, redelivered: bool, message: Message, header: bytes
    ) -> list[bytes | memoryview]:
        address, body, step = message.address, message.body, self._most_in_frame
        self._mend(tag, redelivered, len(address), len(header), min(len(body), step))
        after_header = self._to_body if body else END
        start = b"".join((self._to_address, address, self._to_header, header, after_header))
        if len(body) <= step:
            return [start, body, END] if body else [start]
        view = memoryview(body)
        pieces: list[bytes | memoryview] = [start, view[:step]]
        for at in range(step, len(body), step):
            piece = view[at : at + step]
            pieces += (END + _pack_start(BODY, self._channel, len(piece)), piece)
        pieces.append(END)
        return pieces

    def _mend(
        self, tag: int, redelivered: bool, address_size: int, header_size: int, body_size: int
    ) -> None:
        start = self._to_address
        size = len(start)
        start[size - 1] = redelivered
        self._tag = _replace(start, size - 2, self._tag, tag)
        method_size = size - 7 + address_size
        if method_size != self._method_size:
            self._method_size = _replace(start, 6, self._method_size, method_size)
        if header_size != self._header_size:
            self._header_size = _replace(self._to_header, 7, self._header_size, header_size)
        if body_size != self._body_size:
            self._body_size = _replace(self._to_body, 7, self._body_size, body_size)


def _replace(data: bytearray, last: int, old: int, new: int) -> int:
    """Change the big-endian number whose last byte is at `last`. Most often that byte is all."""
    rest = new
    while old != rest:
        data[last] = rest & 0xFF
        last, old, rest = last - 1, old >> 8, rest >> 8
    return new
