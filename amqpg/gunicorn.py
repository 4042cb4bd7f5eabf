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
from typing import Any, TypeVar

import amqpg
from amqpg.supervisor import Job, Startable, Supervisor

__all__ = ["in_each_worker", "post_worker_init", "worker_exit", "worker_int"]

_EXIT_MARGIN = 1.0
"""The part of `graceful_timeout` that is left for sending the last acks and publishes."""

_J = TypeVar("_J", bound=Job)

_jobs: list[Job] = []
_supervisor: Supervisor | None = None


def in_each_worker(job: _J) -> _J:
    """Run `job` in each gunicorn worker, and nowhere else. Usable as a decorator.

    `job` is an object with `start()` and `stop()`, or a function that returns one such object,
    not yet started, or one `Consumer`. A start that raises is logged and tried again. A `stop`
    that takes `timeout` is given the seconds that gunicorn allows.
    """
    # A Consumer is running already, and with --preload it would stay in the master.
    if isinstance(job, amqpg.Consumer) or not (isinstance(job, Startable) or callable(job)):
        raise TypeError(
            "in_each_worker takes an object with start() and stop(), or a function that returns "
            f"a Consumer, such as `lambda: channel.consume(...)`; got {type(job).__name__}"
        )
    if job not in _jobs:
        if not _jobs:
            _report_missing_hooks()
        _jobs.append(job)
        if _supervisor is not None:
            _supervisor.add(job)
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
    global _supervisor
    graceful = worker.cfg.graceful_timeout
    grace = max(graceful - _EXIT_MARGIN, graceful / 2)
    _supervisor = Supervisor(lambda: worker.alive, grace, worker.log)
    for job in _jobs:
        _supervisor.add(job)


def worker_int(worker: Any) -> None:
    """On a quick shutdown (SIGINT, SIGQUIT), wait for no handler: the broker redelivers."""
    if _supervisor is not None:
        _supervisor.hurry()


def worker_exit(server: Any, worker: Any) -> None:
    """Wait until the jobs have stopped, within what is left of `graceful_timeout`."""
    if _supervisor is not None:  # gunicorn also calls this in the master, for a vanished worker
        _supervisor.drain()
