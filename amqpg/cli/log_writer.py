"""Logging that a slow terminal, or a pipe that nobody reads, cannot hold up."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import suppress

from gevent import monkey

from amqpg.net.hub import Signal, start_native_thread

_MOST_WAITING = 1000
_SECONDS_TO_FINISH = 1.0


class LogWriter(logging.Handler):
    """A thread writes the lines to standard error. While too many wait, new ones are dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = monkey.get_original("queue", "SimpleQueue")()
        self._finished = Signal()
        start_native_thread(self._write_all)

    def emit(self, record: logging.LogRecord) -> None:
        # In a process that began without standard error, descriptor 2 is some other file.
        if sys.stderr is not None and self._lines.qsize() < _MOST_WAITING:
            self._lines.put(f"{self.format(record)}\n")

    def finish(self) -> None:
        self._lines.put(None)
        self._finished.wait(_SECONDS_TO_FINISH)

    def _write_all(self) -> None:
        for line in iter(self._lines.get, None):
            # Not through sys.stderr, whose lock a stuck write would hold when the process ends.
            with suppress(OSError):
                os.write(2, line.encode(sys.getfilesystemencoding(), "backslashreplace"))
        self._finished.set()
