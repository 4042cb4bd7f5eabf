"""What the commands that connect to a broker share."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any, TypeVar

import click

import amqpg
from amqpg.cli.terminal import log_to_stderr

F = TypeVar("F", bound=Callable[..., Any])

PREFETCH = 200
#: Up to so many messages are fetched one by one. A subscription is quicker, but it is sent more
#: than it wants, and those go back marked as redelivered.
_FEW = 1000
_POLL_INTERVAL = 0.1


def _positive(_: click.Context, __: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and not seconds > 0:  # click's ranges let NaN through
        raise click.BadParameter("give a number of seconds above 0")
    return seconds


def seconds_option(flag: str, **details: Any) -> Callable[[F], F]:
    return click.option(flag, type=float, callback=_positive, metavar="SECONDS", **details)


url_option = click.option(
    "--url",
    envvar="AMQP_URL",
    show_envvar=True,
    default="amqp://localhost/",
    show_default=True,
    metavar="URL",
    help="The broker. Put one with a password in the variable, where other users cannot read it.",
)
timeout_option = seconds_option(
    "--timeout", default=30.0, show_default=True, help="How long the broker may take to answer."
)


@contextmanager
def connected(url: str, timeout: float) -> Iterator[amqpg.Channel]:
    """A channel that does not outlive a drop: whoever ran the command decides on a second try."""
    log_to_stderr("critical")  # what the client would log, it also raises
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    troubles: list[amqpg.Error] = []

    def give_up(_: object, error: amqpg.Error) -> None:
        troubles.append(error)
        connection.request_stop()

    connection = amqpg.Connection(
        url,
        name=f"amqpg {click.get_current_context().info_name}",
        reconnect=False,
        timeout=timeout,
        connect_timeout=min(timeout, 10.0),
        on_consumer_error=give_up,
    )
    with connection:
        yield connection.channel()
    if troubles:
        raise troubles[0]


def take(
    channel: amqpg.Channel, queue: str, count: int | None, idle_timeout: float | None
) -> Generator[amqpg.Delivery, None, None]:
    """Up to `count` deliveries. Settle them before asking for one more than that."""
    if count is not None and count <= _FEW:
        source = fetch(channel, queue, idle_timeout)
    else:
        source = channel.deliveries(queue, idle_timeout=idle_timeout, prefetch=PREFETCH)
    with closing(source):
        yield from islice(source, count)


def fetch(
    channel: amqpg.Channel, queue: str, idle_timeout: float | None
) -> Generator[amqpg.Delivery, None, None]:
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
