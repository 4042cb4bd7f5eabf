"""A file that is sliced and searched like bytes, with little of it in memory."""

from __future__ import annotations

from amqpg.broker.store.directory import File
from amqpg.broker.store.framing import PIECE_SIZE

_AFTER_A_JUMP = 16 << 10


class Window:
    """A segment can be as large as a transaction, for which a long backlog leaves no room."""

    __slots__ = ("_block", "_file", "_size", "_start", "_stop")

    def __init__(self, file: File, size: int) -> None:
        self._file = file
        self._size = size
        self._block = b""
        self._start = self._stop = 0

    def another(self) -> Window:
        """For reading elsewhere in the file meanwhile, without moving this one to and fro."""
        return Window(self._file, self._size)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, bounds: slice) -> bytes:
        start, stop = bounds.start, bounds.stop
        if start < self._start or stop > self._stop:
            ahead = PIECE_SIZE if self._start <= start <= self._stop else _AFTER_A_JUMP
            size = min(max(stop - start, ahead), self._size - start)
            self._block = self._file.read(start, size) if size > 0 else b""
            self._start, self._stop = start, start + len(self._block)
        return self._block[start - self._start : stop - self._start]

    def find(self, wanted: bytes, start: int, /) -> int:
        for at in range(start, self._size, PIECE_SIZE):
            found = self[at : at + PIECE_SIZE + len(wanted) - 1].find(wanted)
            if found >= 0:
                return at + found
        return -1
