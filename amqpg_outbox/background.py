"""Starting and stopping work that runs beside the application."""

from __future__ import annotations

import logging
import os
import signal
import time
import traceback
from abc import abstractmethod
from collections.abc import Callable, Iterator

import gevent

import amqpg
from amqpg.errors import describe

log = logging.getLogger("amqpg_outbox")

# What users' code may raise. The last two are no Exceptions, yet are ordinary failures there.
FAILURES = (Exception, gevent.Timeout, SystemExit)

# A forked child kills the workers that it inherits. Their database connections are the parent's,
# and collecting them would send a rollback, so they are kept here.
inherited: list[object] = []

OUTAGE = amqpg.Backoff(initial=0.05, maximum=2.0)


def is_interrupt(error: BaseException) -> bool:
    """Whether it is meant for the worker or the program, and is no failure of the code it hit.

    A signal handler's `sys.exit()` is raised in whichever greenlet happens to run.
    """
    if isinstance(error, SystemExit):
        handlers = (signal.getsignal(number) for number in signal.valid_signals())
        codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
        return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, KeyboardInterrupt | gevent.GreenletExit)


class Background(amqpg.Service):
    """The life cycle of a relay or a subscriber, whose workers end once `stopping` is set."""

    def __init__(self, what: str) -> None:
        self._stopping = amqpg.Signal()
        self._what = what
        self._pid = os.getpid()
        self._ended: list[amqpg.Signal] = []
        self._failure: Exception | None = None

    @abstractmethod
    def _begin(self, stopping: amqpg.Signal) -> None:
        """Check the set-up, and `_spawn` the workers."""

    @abstractmethod
    def _troubles(self) -> Iterator[str]:
        """The reasons for ill health while it runs."""

    def start(self) -> None:
        if not self.wait(0):
            raise RuntimeError(f"this {self._what} is running already")
        if self._ended:  # a stop that was requested before the first start still counts
            self._stopping, self._ended = amqpg.Signal(), []
        self._pid, self._failure = os.getpid(), None
        self._begin(self._stopping)

    def request_stop(self) -> None:
        self._stopping.set()

    def stop(self, timeout: float = 30.0) -> bool:
        if not self.wait(0):
            self.request_stop()
        return self.wait(timeout)

    def run(self) -> None:
        """Work until a stop is requested. Raises `ConnectionLost` if the connection gives up."""
        with self:
            self._stopping.wait()
        if self._failure is not None:
            raise self._failure

    def wait(self, timeout: float | None = None) -> bool:
        if self._pid != os.getpid():  # the workers are the parent's
            return True
        if timeout is None:
            return all(ended.wait() for ended in self._ended)
        deadline = time.monotonic() + timeout
        return all(ended.wait(deadline - time.monotonic()) for ended in self._ended)

    def health(self) -> amqpg.Health:
        if self.wait(0):
            return amqpg.Health((f"the {self._what} is not running",))
        return amqpg.Health(tuple(self._troubles()))

    def _spawn(self, work: Callable[[], object]) -> amqpg.Signal:
        """Return what is set when the work has ended."""
        ended, stopping = amqpg.Signal(), self._stopping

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
        return ended
