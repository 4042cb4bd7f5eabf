"""The writer thread's jobs: append a commit, and install a manifest. Both can be repeated."""

from __future__ import annotations

import os
import time
from functools import partial

from amqpg.broker.store import framing, manifest
from amqpg.broker.store.commit import Commit
from amqpg.broker.store.directory import Directory, File
from amqpg.broker.store.space import Space

_MEASURE_EVERY = 1 << 20


class Writer:
    """Its first job is a checkpoint, which gives it a head."""

    def __init__(self, directory: Directory, space: Space) -> None:
        self._directory = directory
        self._space = space
        self._head: File | None = None
        self._mark = b""
        self._unmeasured = 0

    def append(self, commit: Commit) -> float:
        """Return how many seconds it took."""
        started = time.perf_counter()
        assert self._head is not None
        # Compiled code never gives up the GIL by itself. This loop does, between two pieces.
        payload = []
        for pieces in commit.encode(self._mark):
            payload += pieces
        header = payload.pop()
        self._space.with_reserve(partial(self._head.write, commit.offset, header, *payload))
        self._head.sync()
        size = sum(map(len, payload))
        self._space.free -= size
        self._unmeasured += size
        if self._unmeasured > _MEASURE_EVERY:
            self._unmeasured = 0
            self._space.measure()
        return time.perf_counter() - started

    def checkpoint(self, head: str, payload: bytes) -> None:
        self._space.with_reserve(partial(manifest.install, self._directory, head, payload))
        file = self._directory.open(head, os.O_WRONLY)
        if self._head is not None:
            self._directory.release(self._head)
        self._head = file
        self._mark = framing.mark_of(head)
