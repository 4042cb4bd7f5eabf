"""What it takes to drop or expire a subqueue's paged messages without reading them."""

from __future__ import annotations

import struct
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

#: Position, body size, arrival and TTL.
Row = tuple[int, int, int, int]

_ROW = struct.Struct("<qIqq")
_CHUNK_BYTES = 256 * _ROW.size


class Outline:
    """Rows by rising position. Those in the middle are compressed, to a few bytes each."""

    __slots__ = ("_chunks", "_first", "_last")

    def __init__(self) -> None:
        self._first = b""
        #: Each with the position of its last row.
        self._chunks: list[tuple[int, bytes]] = []
        self._last = bytearray()

    def add(self, position: int, size: int, arrived: int, ttl: int) -> None:
        self._last += _ROW.pack(position, size, arrived, ttl)
        if len(self._last) == _CHUNK_BYTES:
            self._chunks.append((position, zlib.compress(self._last, 1)))
            self._last = bytearray()

    def drop_below(self, position: int) -> bool:
        """Let go of most earlier rows. Return whether any row is left."""
        del self._chunks[: bisect_left(self._chunks, (position, b""))]
        if self._first and _last_position(self._first) < position:
            self._first = b""
        if self._last and _last_position(self._last) < position:
            self._last = bytearray()
        return bool(self._first or self._chunks or self._last)

    def starting_at(self, position: int, count: int) -> Iterator[Row]:
        """Some of the first rows from `position` on. Earlier ones may be lost by this."""
        self.drop_below(position)
        if not self._first and self._chunks:
            self._first = zlib.decompress(self._chunks.pop(0)[1])
        rows = _ROW.iter_unpack(self._first or bytes(self._last))
        return islice((row for row in rows if row[0] >= position), count)


def _last_position(rows: bytes | bytearray) -> int:
    return int(_ROW.unpack_from(rows, len(rows) - _ROW.size)[0])
