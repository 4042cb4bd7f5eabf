"""How much room the log has left, under `max_store_bytes` and on the file system."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from amqpg.broker.store.directory import Directory
from amqpg.broker.store.worker import is_out_of_space, is_shortage

T = TypeVar("T")

RESERVE = "reserve"
SEGMENT_SIZE = 16 << 20
#: A smaller log keeps no reserve, since draining it would free next to nothing.
_RESERVE_FROM = 1 << 20
_SMALLEST_DRAW = 32 << 10
_FRESH_SECONDS = 0.1
_UNLIMITED = 1 << 62


class Space:
    """Freeing room takes room: for the acks, and for the manifest that drops a segment.

    So a file of no other use is kept in reserve. It is shortened when a write finds no space, and
    by little at a time, since whatever has filled the disk may take the rest.
    """

    def __init__(self, directory: Directory, max_bytes: int | None) -> None:
        self._directory = directory
        self.max_bytes = _UNLIMITED if max_bytes is None else max_bytes
        # Room comes back a segment at a time, so a small store has small segments.
        self.segment_size = min(SEGMENT_SIZE, max(self.max_bytes // 8, 512))
        #: The size of the latest manifest's file.
        self.manifest_size = 0
        #: About how many bytes the file system has left. The hub and the writer both update it.
        self.free = directory.free_bytes()
        #: The file system is nearly full, and what is left is kept for acks.
        self.is_low = False
        self._measured_at = 0.0
        self._reserved = directory.sizes().get(RESERVE, 0)

    # On the hub

    def refresh(self) -> bool:
        """Measure the file system, unless that was just done. Return whether it was measured."""
        if time.monotonic() - self._measured_at < _FRESH_SECONDS:
            return False
        self._measured_at = time.monotonic()
        self.free = self._directory.free_bytes()
        return True

    def fits(self, size: int, *, with_reserve: bool) -> bool:
        """Whether that much can be written, and leave half a reserve with which to free more."""
        drawn = 0 if with_reserve else size
        left = self.free + self._reserved - size
        return drawn <= self.free and left >= self.segment_size // 16 + self.manifest_size

    def lacks_reserve(self, log_size: int) -> bool:
        wanted = self._reserve_size()
        return log_size > _RESERVE_FROM and 4 * self._reserved < 3 * wanted < self.free // 2

    def _reserve_size(self) -> int:
        return self.segment_size // 8 + self.manifest_size

    # On the writer's thread

    def measure(self) -> None:
        self.free = self._directory.free_bytes()

    def keep_reserve(self, log_size: int) -> None:
        if self.lacks_reserve(log_size):
            self._reserved = size = self._reserve_size()
            try:
                self._directory.create(RESERVE, os.urandom(size))  # zeros might be compressed
            except OSError as error:
                if not is_shortage(error):
                    raise
                self._directory.remove(RESERVE)
                self._reserved = 0

    def with_reserve(self, job: Callable[[], T]) -> T:
        """Run a job that can be repeated, drawing on the reserve if it finds no space."""
        draw = _SMALLEST_DRAW
        while True:
            try:
                return job()
            except OSError as error:
                if not self._reserved or not is_out_of_space(error):
                    raise
            self._reserved = max(0, self._reserved - draw)
            with suppress(FileNotFoundError), self._directory.opened(RESERVE, os.O_WRONLY) as file:
                file.truncate(self._reserved)
            self.measure()
            draw *= 2
