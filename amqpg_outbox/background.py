"""Starting and stopping work that runs beside the application."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator

import gevent

import amqpg
from amqpg_outbox.errors import describe

log = logging.getLogger("amqpg_outbox")

# What users' code may raise. gevent's time-out is not an Exception, yet is an ordinary failure.
FAILURES = (Exception, gevent.Timeout)

# A forked child kills the workers that it inherits. Their database connections are the parent's,
# and collecting them would send a rollback, so they are kept here.
inherited: list[object] = []

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0


class Background:
    """The workers of one relay or subscriber. They end by themselves once `stopping` is set."""

    def __init__(self, what: str) -> None:
        self.stopping = amqpg.Signal()
        self._what = what
        self._pid = os.getpid()
        self._ended: list[amqpg.Signal] = []
        self._failure: Exception | None = None

    @property
    def has_started(self) -> bool:
        return bool(self._ended) and self._pid == os.getpid()

    def reset(self) -> None:
        """Make ready for a start. A stop that was requested before the first one still counts."""
        if not self.wait(0):
            raise RuntimeError(f"this {self._what} is running already")
        if self._ended:
            self.stopping, self._ended = amqpg.Signal(), []
        self._pid, self._failure = os.getpid(), None

    def spawn(self, work: Callable[[], object]) -> None:
        ended, stopping = amqpg.Signal(), self.stopping

        def run() -> None:
            try:
                work()
            except gevent.GreenletExit as kill:
                inherited.append(kill)  # its traceback holds the worker's connections
                raise
            except Exception as error:
                self._failure = error
                unexpected = not isinstance(error, amqpg.Error)
                log.error("the %s stops: %r", self._what, describe(error), exc_info=unexpected)
            finally:
                stopping.set()
                ended.set()

        self._ended.append(ended)
        amqpg.spawn_worker(run)

    def raise_failure(self) -> None:
        """Raise what ended the work, if it was not a request to stop."""
        if self._failure is not None:
            raise self._failure

    def wait(self, timeout: float | None) -> bool:
        """Whether all workers ended in time. Those from before a fork do not count."""
        if not self.has_started:
            return True
        if timeout is None:
            return all(ended.wait() for ended in self._ended)
        deadline = time.monotonic() + timeout
        return all(ended.wait(deadline - time.monotonic()) for ended in self._ended)


def pauses() -> Iterator[float]:
    """How long to wait after each failure of an outage."""
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)
