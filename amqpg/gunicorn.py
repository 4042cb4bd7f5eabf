"""gunicorn hooks that run consumers in each worker, and drain them when it stops.

The application says what to run::

    @in_each_worker
    def emails():
        channel.declare_queue("emails")
        return channel.consume("emails", send_email)

    in_each_worker(relay)       # anything with start() and stop()

and gunicorn takes this module as its configuration, `-c python:amqpg.gunicorn`, or the hooks
from a configuration file of your own::

    from amqpg.gunicorn import post_worker_init, worker_exit, worker_int

No signal handler is installed. Each service watches `worker.alive`, which gunicorn clears on
SIGTERM, on a reload and after `max_requests`, so it drains alongside the HTTP requests. Those
may still publish, so connections stay open until the client's own flush at exit.

gunicorn reads every global of a configuration module: name none after one of its settings.
"""

from __future__ import annotations

import inspect
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, runtime_checkable

__all__ = ["Service", "in_each_worker", "post_worker_init", "worker_exit", "worker_int"]

_POLL = 0.05
_FIRST_RETRY, _LONGEST_RETRY = 0.5, 15.0
_EXIT_MARGIN = 1.0
"""The part of `graceful_timeout` that is left for sending the last acks and publishes."""


@runtime_checkable
class Service(Protocol):
    """Background work, such as the outbox's `Relay` or `Subscriber`."""

    def start(self) -> object: ...
    def stop(self) -> object: ...


@runtime_checkable
class _Consumer(Protocol):
    def cancel(self, *, timeout: float) -> object: ...


_Job = Service | Callable[[], Service | _Consumer]
_J = TypeVar("_J", bound=_Job)

_jobs: list[_Job] = []
_crew: _Crew | None = None


def in_each_worker(job: _J) -> _J:
    """Run `job` in each gunicorn worker, and nowhere else. Usable as a decorator.

    `job` is an object with `start()` and `stop()`, or a function that returns one such object,
    not yet started, or one `Consumer`. A start that raises is logged and tried again. A `stop`
    that takes `timeout` is given the seconds that gunicorn allows.
    """
    if not isinstance(job, Service) and not callable(job):
        raise TypeError(
            "in_each_worker takes an object with start() and stop(), or a function that returns "
            f"a Consumer, such as `lambda: channel.consume(...)`; got {type(job).__name__}"
        )
    if job not in _jobs:
        if not _jobs:
            _report_missing_hooks()
        _jobs.append(job)
        if _crew is not None:
            _crew.add(job)
    return job


def _report_missing_hooks() -> None:
    """If it is gunicorn that is loading the application, look at its configuration."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "gunicorn.app.base":
        frame = frame.f_back
    config = getattr(frame.f_locals.get("self"), "cfg", None) if frame else None
    for hook, effect in (("post_worker_init", "start"), ("worker_exit", "drain")):
        if config is not None and getattr(config, hook).__module__ == "gunicorn.config":
            logging.getLogger("gunicorn.error").error(
                "amqpg: nothing will %s the jobs of in_each_worker, because gunicorn has no %s "
                "hook; run it with `-c python:amqpg.gunicorn`, or import the hooks from "
                "amqpg.gunicorn in your configuration file",
                effect,
                hook,
            )
            return


def post_worker_init(worker: Any) -> None:
    """Start the jobs. This is the first hook that runs after gevent's worker has patched."""
    global _crew
    _crew = _Crew(worker)
    for job in _jobs:
        _crew.add(job)


def worker_int(worker: Any) -> None:
    """On a quick shutdown (SIGINT, SIGQUIT), wait for no handler: the broker redelivers."""
    if _crew is not None:
        _crew.deadline = time.monotonic()


def worker_exit(server: Any, worker: Any) -> None:
    """Wait until the jobs have stopped, within what is left of `graceful_timeout`."""
    if _crew is not None:  # gunicorn also calls this in the master, for a worker that vanished.
        _crew.drain()


class _Crew:
    """The jobs of one worker, each in a thread, which is a greenlet once patched.

    They start in the background because a broker that is down must not stop the worker from
    serving HTTP, and because an exception in `post_worker_init` halts the whole server.
    """

    def __init__(self, worker: Any) -> None:
        self.deadline: float | None = None
        """When draining must be over; None until it begins."""
        self._worker = worker
        self._running: list[_Job] = []

    def add(self, job: _Job) -> None:
        name = f"amqpg {_name(job)}"
        threading.Thread(target=self._run, args=(job,), name=name, daemon=True).start()

    def drain(self) -> None:
        # A job that is still trying to start holds no work, so it is not waited for.
        while self._time_left() and self._running:
            time.sleep(_POLL)
        for job in list(self._running):
            self._worker.log.warning(
                "amqpg: %s was still busy at exit; the broker will redeliver what it held",
                _name(job),
            )

    def _run(self, job: _Job) -> None:
        started = self._start(job)
        if started is None:
            return
        self._running.append(job)
        try:
            self._serve_for(float("inf"))
            if _stop(started, self._time_left()) is False:
                return  # It is still busy, which `drain` reports.
        except Exception:
            self._worker.log.exception("amqpg: %s did not stop cleanly", _name(job))
        self._running.remove(job)

    def _start(self, job: _Job) -> Service | _Consumer | None:
        pause = _FIRST_RETRY
        while self._serving():
            try:
                # A class has start and stop too, but it is an instance that can run.
                started = job() if isinstance(job, type) or not isinstance(job, Service) else job
                if isinstance(started, Service):
                    started.start()
            except Exception:
                self._worker.log.exception(
                    "amqpg: %s failed to start; trying again in %g s", _name(job), pause
                )
                self._serve_for(pause)
                pause = min(pause * 2, _LONGEST_RETRY)
                continue
            if isinstance(started, Service | _Consumer):
                return started
            self._worker.log.error(
                "amqpg: %s returned %s, so nothing will drain what it started; return one "
                "Consumer, or an object with start() and stop()",
                _name(job),
                type(started).__name__,
            )
            break
        return None

    def _serving(self) -> bool:
        return self._worker.alive and self.deadline is None

    def _serve_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._serving() and time.monotonic() < until:
            time.sleep(_POLL)

    def _time_left(self) -> float:
        """Return the seconds left for draining. The first call starts that clock."""
        if self.deadline is None:
            graceful = self._worker.cfg.graceful_timeout
            self.deadline = time.monotonic() + max(graceful - _EXIT_MARGIN, graceful / 2)
        return max(0.0, self.deadline - time.monotonic())


def _stop(started: Service | _Consumer, seconds: float) -> object:
    stop: Callable[..., object] = started.stop if isinstance(started, Service) else started.cancel
    # Left to its own default, it would give up before a long graceful_timeout is over.
    return stop(timeout=seconds) if "timeout" in inspect.signature(stop).parameters else stop()


def _name(job: _Job) -> str:
    return getattr(job, "__name__", type(job).__name__)
