"""A native thread that runs jobs in order and reports to the hub."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from gevent import monkey

from amqpg.net.hub import IOHub, Signal, native_lock, start_native_thread

if TYPE_CHECKING:
    from queue import SimpleQueue

T = TypeVar("T")

_native_queue: Callable[[], SimpleQueue[Any]] = monkey.get_original("queue", "SimpleQueue")

#: The errors that say "not now": nothing is wrong with the disk, and the call can be made again.
_SHORTAGES = {errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE}
RETRY_SECONDS = 0.2


def is_out_of_space(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_shortage(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _SHORTAGES


class Worker:
    """A job that lacks space or descriptors is repeated. After any other error, no job runs.

    Later jobs rely on earlier ones: a manifest must not vouch for a commit that failed.
    """

    def __init__(
        self,
        io: IOHub,
        on_error: Callable[[Exception], None],
        on_shortage: Callable[[OSError], None] | None = None,
    ) -> None:
        self._io = io
        self._on_error = on_error
        self._on_shortage = on_shortage
        self._jobs = _native_queue()
        self._patient = native_lock()
        self._patient.acquire()
        self._stopped = Signal()
        start_native_thread(self._serve)

    def submit(self, job: Callable[[], T], done: Callable[[T], None] | None = None) -> None:
        self._jobs.put((job, done))

    def stop(self) -> None:
        """Wait until every job has run and been reported. A shortage is now an error."""
        self._patient.release()
        self._jobs.put(None)
        self._stopped.wait()

    def _serve(self) -> None:
        failed = False
        while (item := self._jobs.get()) is not None:
            failed = failed or not self._run(*item)
            del item  # an idle thread must not keep its last job's messages alive
        self._io.call_soon(self._stopped.set)

    def _run(self, job: Callable[[], T], done: Callable[[T], None] | None) -> bool:
        while True:
            try:
                result = job()
            except Exception as error:
                if is_shortage(error):
                    if self._on_shortage is not None:
                        self._io.call_soon(self._on_shortage, error)
                    if not self._patient.acquire(True, RETRY_SECONDS):
                        continue
                self._io.call_soon(self._on_error, error)
                return False
            if done is not None:
                self._io.call_soon(done, result)
            return True


class Workers:
    """One thread for each kind of work, so that no commit waits for a read or a copy."""

    def __init__(
        self,
        io: IOHub,
        on_error: Callable[[Exception], None],
        on_stall: Callable[[OSError], None],
    ) -> None:
        self.writing = Worker(io, on_error, on_stall)
        self.compacting = Worker(io, on_error)
        self.reading = Worker(io, on_error)

    def stop(self) -> None:
        for worker in (self.writing, self.reading, self.compacting):  # each makes work for the next
            worker.stop()
