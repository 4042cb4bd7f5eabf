"""`amqpg move`"""

from __future__ import annotations

import json
from collections import deque
from contextlib import ExitStack
from itertools import islice
from typing import Any

import click

import amqpg
from amqpg.cli.connecting import (
    connected,
    declare_if_missing,
    queue_name,
    take,
    timeout_option,
    url_option,
)
from amqpg.cli.terminal import Failure, brokers_option, counted, progress

_WINDOW = 100


@click.command()
@click.argument("source", callback=queue_name)
@click.argument("destination", callback=queue_name)
@click.option("-n", "--count", type=click.IntRange(1), metavar="N", help="Move at most so many.")
@click.option("--declare", is_flag=True, help="Declare DESTINATION if it is missing.")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON, on standard output.")
@url_option
@brokers_option(
    "--to-url",
    envvar="AMQP_TO_URL",
    help="The broker of DESTINATION, if it is another.",
)
@timeout_option
def move(
    source: str,
    destination: str,
    count: int | None,
    declare: bool,
    as_json: bool,
    url: str,
    to_url: str | None,
    timeout: float,
) -> None:
    """Move the messages now in queue SOURCE to queue DESTINATION.

    Each leaves SOURCE only after its copy is confirmed, so a failure may double a message but
    cannot lose one. Copies keep their order, are persistent, and have no expiry of their own.

    \b
    Examples:
      amqpg move jobs.dead jobs
      AMQP_TO_URL=amqps://app:secret@rabbit.example.com/ amqpg move jobs jobs
    """
    if source == destination and to_url in (None, url):
        raise click.UsageError("SOURCE and DESTINATION are the same queue")
    with ExitStack() as stack:
        here = there = stack.enter_context(connected(url, timeout))
        if to_url is not None:
            there = stack.enter_context(connected(to_url, timeout))
        waiting = here.declare_queue(source, passive=True).message_count
        if declare:
            declare_if_missing(there, destination)
        there.declare_queue(destination, passive=True)
        # A fixed number, or messages that fail their way back to SOURCE would go round for ever.
        total = min(waiting, count or waiting)
        bar = stack.enter_context(progress("moving", total, unit=" messages"))
        mover = _Mover(there, destination, bar)
        mover.run(here, source, total)
    if as_json:
        click.echo(json.dumps({"moved": mover.moved, "found": waiting}))
    else:
        click.echo(f"moved {mover.moved} of {counted(waiting, 'message')}", err=True)


class _Mover:
    def __init__(self, channel: amqpg.Channel, destination: str, bar: Any) -> None:
        self._channel = channel
        self._destination = destination
        self._bar = bar
        self._open: deque[tuple[amqpg.Delivery, amqpg.Confirmation]] = deque()
        self._failure: BaseException | None = None
        self.moved = 0

    def run(self, channel: amqpg.Channel, source: str, total: int) -> None:
        try:
            for delivery in islice(take(channel, source, idle_timeout=0), total):
                copy = self._channel.publish_copy_nowait(delivery, "", self._destination)
                self._open.append((delivery, copy))
                self._settle(_WINDOW)
                if self._failure:
                    break
        except (amqpg.Error, KeyboardInterrupt) as error:
            self._failure = error
        self._settle(0)
        if self._failure:
            reason = str(self._failure) or "interrupted"
            outcome = f"{counted(self.moved, 'message')} moved; the rest is still in {source!r}"
            raise Failure.of(self._failure, f"{reason} ({outcome})")

    def _settle(self, leave: int) -> None:
        while len(self._open) > leave:
            delivery, copy = self._open[0]
            try:
                copy.wait()
            except amqpg.Error as error:
                self._failure = self._failure or error
            else:
                if delivery.ack():
                    self.moved += 1
                    self._bar.update()
                else:
                    lost = amqpg.ConnectionLost("lost the source's broker; expect duplicates")
                    self._failure = self._failure or lost
            self._open.popleft()
