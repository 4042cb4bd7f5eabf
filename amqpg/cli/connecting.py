"""What the commands that connect to a broker share."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import click

import amqpg
from amqpg.cli import terminal
from amqpg.cli.terminal import F, log_to_stderr

_POLL_INTERVAL = 0.1


def _positive(_: click.Context, __: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and not seconds > 0:  # click's ranges let NaN through
        raise click.BadParameter("give a number of seconds above 0")
    return seconds


def seconds_option(flag: str, **details: Any) -> Callable[[F], F]:
    return click.option(flag, type=float, callback=_positive, metavar="SECONDS", **details)


url_option = terminal.url_option(default=["amqp://localhost/"], show_default=True)
timeout_option = seconds_option(
    "--timeout", default=30.0, show_default=True, help="How long the broker may take to answer."
)


@contextmanager
def connected(url: str, timeout: float, name: str | None = None) -> Iterator[amqpg.Channel]:
    """A channel that does not outlive a drop: whoever ran the command decides on a second try."""
    log_to_stderr("critical")  # what the client would log, it also raises
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    connection = amqpg.Connection(
        url,
        name=f"amqpg {name or click.get_current_context().info_name}",
        reconnect=False,
        timeout=timeout,
        connect_timeout=min(timeout, 10.0),
    )
    with connection:
        yield connection.channel()


def take(
    channel: amqpg.Channel, queue: str, idle_timeout: float | None
) -> Generator[amqpg.Delivery, None, None]:
    """Deliveries, until the queue has been empty for `idle_timeout` seconds.

    A subscription would be quicker, but its end deletes an auto-delete queue with all that it
    holds, and AMQP has no way to ask whether a queue is one.
    """
    last = time.monotonic()
    while True:
        if (delivery := channel.get(queue)) is not None:
            yield delivery
            last = time.monotonic()
        elif idle_timeout is not None and time.monotonic() - last >= idle_timeout:
            return
        else:
            time.sleep(_POLL_INTERVAL)


def declare_if_missing(channel: amqpg.Channel, queue: str) -> None:
    """One that exists is left as it is, whatever its arguments."""
    try:
        channel.declare_queue(queue, passive=True)
    except amqpg.NotFound:
        channel.declare_queue(queue)


def queue_name(_: click.Context, __: click.Parameter, name: str) -> str:
    if not name:
        raise click.BadParameter("a queue's name cannot be empty")
    return name
