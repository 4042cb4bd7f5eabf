"""Frames: a kind, a channel and a payload."""

from __future__ import annotations

import struct

from amqpg.errors import DecodeError

PROTOCOL_HEADER = b"AMQP\x00\x00\x09\x01"

METHOD = 1
HEADER = 2
BODY = 3
HEARTBEAT = 8

END = b"\xce"
#: What a frame adds to its payload. Frame-max counts it.
OVERHEAD = 8
MIN_FRAME_MAX = 4096

_LARGE_FRAME = 32768

_pack_start = struct.Struct(">BHI").pack


def encode_frame(kind: int, channel: int, payload: bytes) -> bytes:
    return _pack_start(kind, channel, len(payload)) + payload + END


HEARTBEAT_FRAME = encode_frame(HEARTBEAT, 0, b"")


def encode_content(channel: int, header: bytes, body: bytes, frame_max: int) -> bytes:
    """The header frame and the body frames that follow a publish, deliver, get-ok or return."""
    return b"".join(content_parts(channel, header, body, frame_max))


def content_parts(
    channel: int, header: bytes, body: bytes, frame_max: int
) -> list[bytes | memoryview]:
    """`encode_content` in pieces, which spares a large body one copy."""
    parts: list[bytes | memoryview] = [_pack_start(HEADER, channel, len(header)), header, END]
    view = memoryview(body)
    step = frame_max - OVERHEAD
    for at in range(0, len(body), step):
        piece = view[at : at + step]
        parts += (_pack_start(BODY, channel, len(piece)), piece, END)
    return parts


class FrameParser:
    """Cuts a byte stream into frames, in time linear in its length however it is split.

    After `feed`, call `advance` until it returns False. Each True puts a frame into `kind`,
    `channel` and `payload`, which saves a tuple per frame. A payload's bytes are copied once.

    A large body frame is not copied at all: it comes as `views` of what was fed, since its caller
    will join a whole body anyway. For every other frame, `views` is None.
    """

    __slots__ = (
        "_at",
        "_data",
        "_pieces",
        "channel",
        "frame_max",
        "kind",
        "missing",
        "payload",
        "size",
        "views",
    )

    def __init__(self, frame_max: int) -> None:
        #: May change between two frames.
        self.frame_max = frame_max
        #: The payload size of the frame begun last, and how many more bytes that frame needs.
        self.size = 0
        self.missing = 0
        self.kind = 0
        self.channel = 0
        self.payload = b""
        self.views: list[bytes | memoryview] | None = None
        self._data = b""
        self._at = 0
        #: What earlier feeds held of that frame's payload.
        self._pieces: list[bytes | memoryview] = []

    def feed(self, data: bytes) -> None:
        if self._at < len(self._data):
            data = self._data[self._at :] + data
        self._data = data
        self._at = 0

    def advance(self) -> bool:
        data = self._data
        at = self._at
        self.views = None
        if not self.missing:
            if len(data) - at < 7:
                self._data, self._at, self.payload = data[at:], 0, b""  # idle, it holds no buffer
                return False
            self._read_start(data, at)
            at += 7
        end = at + self.missing - 1
        if end >= len(data):
            # A view saves a copy, but costs some hundred bytes and pins all of `data`.
            self._pieces.append(memoryview(data)[at:] if len(data) - at > 1024 else data[at:])
            self.missing -= len(data) - at
            self._data, self._at = b"", 0
            return False
        if data[end] != 0xCE:
            self._at = at
            raise DecodeError(f"a frame ends in {data[end]:#04x}, not 0xce")
        if self.size >= _LARGE_FRAME and self.kind == BODY:
            self._pieces.append(memoryview(data)[at:end])
            self.views, self._pieces, self.payload = self._pieces, [], b""
        elif self._pieces:
            self._pieces.append(memoryview(data)[at:end])
            self.payload = b"".join(self._pieces)
            self._pieces.clear()
        else:
            chars = data  # compiled, this is a pointer, which is sliced without a slice object
            self.payload = chars[at:end]
        self._at = end + 1
        self.missing = 0
        return True

    def _read_start(self, data: bytes, at: int) -> None:
        kind = data[at]
        size = data[at + 3]
        size = ((size << 8 | data[at + 4]) << 8 | data[at + 5]) << 8 | data[at + 6]
        if not (1 <= kind <= 3 or kind == 8):
            raise DecodeError(f"unknown frame type {kind}")
        # As RabbitMQ does, allow for peers that leave the overhead out of frame-max.
        if size > self.frame_max:
            raise DecodeError(f"a frame of {size + 8} bytes is over frame-max {self.frame_max}")
        self.kind = kind
        self.channel = data[at + 1] << 8 | data[at + 2]
        self.size = size
        self.missing = size + 1
