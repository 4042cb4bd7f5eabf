"""`amqpg consume`"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

import click

import amqpg
from amqpg.cli.connecting import (
    connected,
    queue_name,
    seconds_option,
    take,
    timeout_option,
    url_option,
)
from amqpg.cli.records import encode_record
from amqpg.cli.terminal import Failure

_PEEK_COUNT = 100


@click.command()
@click.argument("queue", callback=queue_name)
@click.option("-n", "--count", type=click.IntRange(1), metavar="N", help="Stop after so many.")
@seconds_option("--idle-timeout", help="Stop when nothing has come for this long.")
@click.option(
    "--peek",
    is_flag=True,
    help=f"Show the first --count ({_PEEK_COUNT}) and put them back. RabbitMQ marks them as "
    "redelivered, and before 4.3 counts that toward a quorum queue's delivery limit.",
)
@click.option("--json", is_flag=True, expose_value=False, help="It is JSON in any case.")
@url_option
@timeout_option
def consume(
    queue: str, count: int | None, idle_timeout: float | None, peek: bool, url: str, timeout: float
) -> None:
    """Take messages from QUEUE, and write them as JSON Lines.

    Each is acked once its line is written. It runs until Ctrl-C unless told when to stop. To take
    a few, use --count and not `head`, which throws away what it has not shown.

    \b
    Examples:
      amqpg consume jobs --count 1
      amqpg consume jobs.dead --peek | jq .headers
      amqpg consume events --idle-timeout 2 > events.jsonl
    """
    if sys.stdout is None:
        raise Failure("standard output is closed, so messages would be lost")
    name = "peek" if peek else None  # by which amqpg's broker knows to count nothing
    with connected(url, timeout, name) as channel, suppress(KeyboardInterrupt):
        waiting = channel.declare_queue(queue, passive=True).message_count
        if peek:
            _peek(islice(take(channel, queue, idle_timeout or 0), count or _PEEK_COUNT))
            if count is None and waiting > _PEEK_COUNT:
                click.echo(f"showed {_PEEK_COUNT} of {waiting}; --count shows more", err=True)
            return
        for delivery in islice(take(channel, queue, idle_timeout), count):
            _write(delivery)
            if not delivery.ack():
                raise Failure("lost the broker before an ack; that message will come again", 3)


def _peek(deliveries: Iterable[amqpg.Delivery]) -> None:
    held = []
    try:
        for delivery in deliveries:
            held.append(delivery)
            _write(delivery)
    finally:
        # Closing would put them back too, but RabbitMQ 4.3 exempts a nack from the delivery limit.
        for delivery in held:
            delivery.nack()


def _write(delivery: amqpg.Delivery) -> None:
    """Past Python's buffer, so that a line is the system's before its message is acked."""
    data = memoryview(encode_record(delivery).encode() + b"\n")
    try:
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]
    except OSError as error:
        raise Failure(
            f"cannot write: {error.strerror}; what was not written is not acked"
        ) from None
