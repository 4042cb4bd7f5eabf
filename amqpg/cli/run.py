"""`amqpg run`: an application's relays, subscribers and consumers, in one process.

This module is loaded before the process is patched, so it imports nothing that copies a socket.
"""

from __future__ import annotations

import importlib
import logging
import operator
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping

import click

from amqpg.cli.terminal import Failure, log_to_stderr, on_stop_signal
from amqpg.supervisor import Job, Startable, Supervisor

log = logging.getLogger("amqpg.run")

_POLL = 0.05


@click.command(context_settings={"auto_envvar_prefix": "AMQPG_RUN", "show_default": True})
@click.argument("targets", nargs=-1, required=True, metavar="MODULE:NAME...")
@click.option(
    "--grace",
    type=click.FloatRange(0.1, 86400),
    default=25.0,
    show_envvar=True,
    metavar="SECONDS",
    help="How long running handlers may take after SIGTERM or Ctrl-C.",
)
@click.option(
    "--health-port",
    type=click.IntRange(0, 65535),
    show_envvar=True,
    help="Serve /healthz, /readyz and /metrics on this port.",
)
@click.option(
    "--health-host",
    default="127.0.0.1",
    show_envvar=True,
    help="The address for that port. Probes from outside a container need 0.0.0.0.",
)
@click.option(
    "--patch/--no-patch",
    default=True,
    show_envvar=True,
    help="Whether gevent patches the process before your modules are imported. "
    "Without that, handlers run in threads.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_envvar=True,
    help="Unless your modules set up logging themselves.",
)
def run(
    targets: tuple[str, ...],
    grace: float,
    health_port: int | None,
    health_host: str,
    patch: bool,
    log_level: str,
) -> None:
    """Run relays, subscribers and consumers until SIGTERM or Ctrl-C.

    Each NAME is an object with start() and stop(), a function that returns one, or a list of
    those. Modules are looked for in the current directory first.

    It exits with 1 if it had to cut a handler off, or if one of them ended by itself.
    """
    if patch:
        from gevent import monkey

        monkey.patch_all()
    sys.path.insert(0, os.getcwd())
    # One that has two names runs once.
    found = {id(job): (name, job) for target in targets for name, job in _load(target)}
    log_to_stderr(log_level)
    supervise(dict(found.values()), grace=grace, host=health_host, port=health_port)


def supervise(jobs: Mapping[str, Job], *, grace: float, host: str, port: int | None) -> None:
    """Run them until a signal, or until one ends. A second signal waits for no handler."""
    reasons_to_stop: list[str] = []
    supervisor = Supervisor(lambda: not reasons_to_stop, grace, log)

    def on_signal() -> None:
        if reasons_to_stop:
            supervisor.hurry()
        reasons_to_stop.append("signal")

    if port is not None:
        from amqpg.cli.probes import serve_probes

        log.info("health and metrics are at %s", serve_probes(supervisor, host, port))
    on_stop_signal(on_signal)
    for name, job in jobs.items():
        supervisor.add(job, name)
    log.info("running %s", ", ".join(jobs))
    ended: list[str] = []
    while not reasons_to_stop and not (ended := supervisor.ended()):
        time.sleep(_POLL)
    has_failed = bool(ended) and not reasons_to_stop
    reasons_to_stop.append("exit")
    log.info("stopping, within %g s", grace)
    if not supervisor.drain():
        Failure("stopped before all work was finished").show()
        logging.shutdown()
        sys.stdout.flush()
        os._exit(1)  # an orderly exit would wait for those handlers again
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the flush at exit can be cut short
    if has_failed:
        raise Failure(f"{', '.join(ended)} ended without being told to")
    log.info("stopped")


def _load(target: str) -> Iterator[tuple[str, Job]]:
    """An error inside the application's module keeps its traceback."""
    module_name, _, path = target.partition(":")
    if not all(word.isidentifier() for word in (*module_name.split("."), *path.split("."))):
        raise click.UsageError(f"{target!r} is not like module:name, as in shop.events:subscriber")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError)
        if is_missing and f"{module_name}.".startswith(f"{getattr(error, 'name', '')}."):
            raise click.UsageError(f"there is no module {module_name} in {os.getcwd()}") from None
        sys.excepthook(type(error), error, error.__traceback__)
        raise Failure.of(error, f"importing {module_name} failed") from None
    try:
        found = operator.attrgetter(path)(module)
    except AttributeError:
        raise click.UsageError(f"the module {module_name} has no {path}") from None
    is_list = isinstance(found, list | tuple) and bool(found)
    for number, job in enumerate(found if is_list else [found]):
        name = f"{target}[{number}]" if is_list else target
        if not (isinstance(job, Startable) or callable(job)):
            raise click.UsageError(
                f"{name} is a {type(job).__name__}; name a Relay, a Subscriber, a Consumer, "
                "or a function that returns one"
            )
        yield name, job
