"""The writer thread's jobs: append a commit, and install a manifest. Both can be repeated."""

from __future__ import annotations

import os
import time

from amqpg.broker.store import framing, manifest
from amqpg.broker.store.commit import Commit
from amqpg.broker.store.directory import Directory

_MEASURE_EVERY = 1 << 20


class Writer:
    def __init__(self, directory: Directory, head: str) -> None:
        self._directory = directory
        self._head = directory.open(head, os.O_WRONLY)
        self._mark = framing.mark_of(head)
        #: About how many bytes the file system has left. The hub reads it.
        self.free = directory.free_bytes()
        self._unmeasured = 0

    def append(self, commit: Commit) -> float:
        """Return how many seconds it took."""
        started = time.perf_counter()
        payload = commit.payload()
        header = framing.commit_header(self._mark, commit.offset, *payload)
        self._head.write(commit.offset, header, *payload)
        self._head.sync()
        size = sum(map(len, payload))
        self.free -= size
        self._unmeasured += size
        if self._unmeasured > _MEASURE_EVERY:
            self.measure()
        return time.perf_counter() - started

    def measure(self) -> None:
        self.free = self._directory.free_bytes()
        self._unmeasured = 0

    def checkpoint(self, head: str, payload: bytes) -> None:
        manifest.install(self._directory, head, payload)
        file = self._directory.open(head, os.O_WRONLY)
        self._directory.release(self._head)
        self._head = file
        self._mark = framing.mark_of(head)
