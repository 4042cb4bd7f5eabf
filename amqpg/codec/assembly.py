"""A message's body, put together from its frames."""

from __future__ import annotations

from io import BytesIO

from amqpg.codec.frames import FrameParser

#: From this size on, malloc takes new pages from the kernel for every block. Keeping the pieces and
#: then joining them would pay for that twice, and hold twice the memory.
HUGE_BODY = 32 << 20


class Assembly:
    """Memory is taken as the bytes arrive, never on the word of a content header."""

    __slots__ = ("_buffer", "_pieces", "missing")

    def __init__(self) -> None:
        self.missing = 0
        self._pieces: list[bytes | memoryview] = []
        self._buffer: BytesIO | None = None

    def begin(self, size: int) -> None:
        self.missing = size
        if size >= HUGE_BODY:
            self._buffer = BytesIO()

    def add(self, frame: FrameParser) -> bytes | None:
        """Take a body frame of at most `missing` bytes, and return the body once it is whole."""
        self.missing -= frame.size
        if frame.views is not None:
            self._pieces += frame.views
        elif not self.missing and not self._pieces and self._buffer is None:
            return frame.payload
        elif frame.size:
            self._pieces.append(frame.payload)
        if self._buffer is not None:
            self._buffer.writelines(self._pieces)
            self._pieces.clear()
        if self.missing:
            return None
        # `getvalue` hands over the buffer itself, not a copy.
        body = b"".join(self._pieces) if self._buffer is None else self._buffer.getvalue()
        self.clear()
        return body

    def clear(self) -> None:
        self._pieces.clear()
        self._buffer = None
