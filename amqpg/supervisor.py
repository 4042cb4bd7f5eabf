"""Starts the services of one process, and drains them against one deadline."""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Callable
from typing import Protocol, TypeAlias, runtime_checkable

import amqpg

_POLL = 0.05


@runtime_checkable
class Startable(Protocol):
    """All that is asked of a service, so that a program's own objects qualify."""

    def start(self) -> object: ...
    def stop(self) -> object: ...


Job: TypeAlias = Startable | Callable[[], Startable]


class Supervisor:
    """Runs each job in a worker, until `is_serving()` turns false. They then have `grace` seconds.

    Jobs start in the background, so that a broker that is down keeps nothing else from starting.
    """

    def __init__(self, is_serving: Callable[[], bool], grace: float, log: logging.Logger) -> None:
        self._is_serving = is_serving
        self._grace = grace
        self._log = log
        self._deadline: float | None = None
        self._running: list[Job] = []

    def add(self, job: Job) -> None:
        amqpg.spawn_worker(lambda: self._run(job))

    def hurry(self) -> None:
        """Stop now, and wait for no handler."""
        self._deadline = time.monotonic()

    def drain(self) -> None:
        # A job that is still trying to start holds no work, so it is not waited for.
        while self._time_left() and self._running:
            time.sleep(_POLL)
        for job in list(self._running):
            self._log.warning(
                "amqpg: %s was still busy at exit; the broker will redeliver what it held",
                _name(job),
            )

    def _run(self, job: Job) -> None:
        service = self._start(job)
        if service is None:
            return
        self._running.append(job)
        try:
            self._serve_for(float("inf"))
            if _stop(service.stop, self._time_left()) is False:
                return  # It is still busy, which `drain` reports.
        except Exception:
            self._log.exception("amqpg: %s did not stop cleanly", _name(job))
        self._running.remove(job)

    def _start(self, job: Job) -> Startable | None:
        pauses = amqpg.Backoff(initial=0.5, maximum=15).pauses()
        while self._serving():
            try:
                # A class has start and stop too, but it is an instance that can run.
                service = job() if isinstance(job, type) or not isinstance(job, Startable) else job
                if isinstance(service, Startable):
                    service.start()
                    return service
            except Exception:
                pause = next(pauses)
                message = "amqpg: %s failed to start; trying again in %.1f s"
                self._log.exception(message, _name(job), pause)
                self._serve_for(pause)
                continue
            self._log.error(
                "amqpg: %s returned %s, so nothing will drain what it started; return one "
                "Consumer, or an object with start() and stop()",
                _name(job),
                type(service).__name__,
            )
            break
        return None

    def _serving(self) -> bool:
        return self._is_serving() and self._deadline is None

    def _serve_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._serving() and time.monotonic() < until:
            time.sleep(_POLL)

    def _time_left(self) -> float:
        """The seconds left for draining. The first call starts that clock."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._grace
        return max(0.0, self._deadline - time.monotonic())


def _stop(stop: Callable[..., object], seconds: float) -> object:
    # Left to its own default, it would give up before a long grace is over.
    return stop(timeout=seconds) if "timeout" in inspect.signature(stop).parameters else stop()


def _name(job: Job) -> str:
    return getattr(job, "__name__", type(job).__name__)
