"""Starts the services of one process, and drains them against one deadline."""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias, runtime_checkable

import amqpg
from amqpg.errors import describe

_POLL = 0.05


@runtime_checkable
class Startable(Protocol):
    """All that is asked of a service, so that a program's own objects qualify."""

    def start(self) -> object: ...
    def stop(self) -> object: ...


Job: TypeAlias = Startable | Callable[[], Startable]


@dataclass(eq=False)
class _Entry:
    name: str
    job: Job
    #: Set from its start until it has stopped.
    service: Startable | None = None
    #: Why it does not run.
    reason: str = "it is starting"
    is_given_up: bool = False


class Supervisor:
    """Runs each job in a worker, until `is_serving()` turns false. They then have `grace` seconds.

    Jobs start in the background, so that a broker that is down keeps nothing else from starting.
    """

    def __init__(self, is_serving: Callable[[], bool], grace: float, log: logging.Logger) -> None:
        self._is_serving = is_serving
        self._grace = grace
        self._log = log
        self._deadline: float | None = None
        self._entries: list[_Entry] = []

    def add(self, job: Job, name: str | None = None) -> None:
        entry = _Entry(name or _name(job), job)
        self._entries.append(entry)
        amqpg.spawn_worker(lambda: self._run(entry))

    def health(self) -> dict[str, amqpg.Health]:
        """Each job's, by its name."""
        return {entry.name: self._health(entry) for entry in self._entries}

    def ended(self) -> list[str]:
        """The names of those that will not work again, as when a connection has given up."""
        return [e.name for e in self._entries if e.is_given_up or _has_ended(e.service)]

    def hurry(self) -> None:
        """Stop now, and wait for no handler."""
        self._deadline = time.monotonic()

    def drain(self) -> bool:
        """Return whether all have finished in time."""
        # A job that is still trying to start holds no work, so it is not waited for.
        while self._time_left() and any(entry.service is not None for entry in self._entries):
            time.sleep(_POLL)
        busy = [entry.name for entry in self._entries if entry.service is not None]
        for name in busy:
            self._log.warning(
                "amqpg: %s was still busy at exit; the broker will redeliver what it held", name
            )
        return not busy

    def _health(self, entry: _Entry) -> amqpg.Health:
        if not self._serving():
            return amqpg.Health(("it is stopping",))
        if (service := entry.service) is None:
            return amqpg.Health((entry.reason,))
        return service.health() if isinstance(service, amqpg.Service) else amqpg.Health()

    def _run(self, entry: _Entry) -> None:
        entry.service = service = self._start(entry)
        if service is None:
            return
        try:
            self._serve_for(float("inf"))
            if _stop(service.stop, self._time_left()) is False:
                return  # It is still busy, which `drain` reports.
        except Exception:
            self._log.exception("amqpg: %s did not stop cleanly", entry.name)
        entry.service = None

    def _start(self, entry: _Entry) -> Startable | None:
        job = entry.job
        pauses = amqpg.Backoff(initial=0.5, maximum=15).pauses()
        while self._serving():
            try:
                # A class has start and stop too, but it is an instance that can run.
                service = job() if isinstance(job, type) or not isinstance(job, Startable) else job
                if isinstance(service, Startable):
                    service.start()
                    return service
            except Exception as error:
                pause, entry.reason = next(pauses), f"it failed to start: {describe(error)}"
                message = "amqpg: %s failed to start; trying again in %.1f s"
                self._log.exception(message, entry.name, pause)
                self._serve_for(pause)
                continue
            self._log.error(
                "amqpg: %s returned %s, so nothing will drain what it started; return one "
                "Consumer, or an object with start() and stop()",
                entry.name,
                type(service).__name__,
            )
            entry.is_given_up = True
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


def _has_ended(service: Startable | None) -> bool:
    try:
        return isinstance(service, amqpg.Service) and service.wait(0)
    except amqpg.ConnectionLost:
        return True


def _stop(stop: Callable[..., object], seconds: float) -> object:
    # Left to its own default, it would give up before a long grace is over.
    return stop(timeout=seconds) if "timeout" in inspect.signature(stop).parameters else stop()


def _name(job: Job) -> str:
    return getattr(job, "__name__", type(job).__name__)
