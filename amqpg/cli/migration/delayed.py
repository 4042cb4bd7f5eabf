"""Moving the messages that wait in a delayed exchange of amqpg's broker.

Each is read through the API, published with what is left of its delay, and removed once confirmed.
"""

from __future__ import annotations

import base64
import math
import time
from collections.abc import Callable

import click

import amqpg
from amqpg.cli.api import API
from amqpg.cli.migration.plan import Entry
from amqpg.cli.terminal import printable
from amqpg.codec.properties import decode_header

#: Seconds. A message that is due sooner could fire on both brokers, so it is left to fire.
MARGIN = 3


def move_delayed(
    source: API,
    target: str,
    there: amqpg.Channel,
    exchange: str,
    longest: float,
    on_moved: Callable[[], None],
) -> None:
    """`target` is the exchange's path in the source's API. Delays above `longest` ms stay there."""
    after, latest_due = "0-0", 0.0
    while batch := source.get(f"{target}/delayed?after={after}&least_delay={MARGIN * 1000}"):
        began, moved = time.monotonic(), []
        try:
            for message in batch:
                # The time that a publish takes must not let a later message overtake an earlier.
                delay = max(message["delay"], math.ceil((latest_due - began) * 1000))
                if delay > longest:
                    return
                after = message["id"]
                if _publish(there, exchange, message, delay):
                    moved.append(after)
                    on_moved()
                if time.monotonic() - began > MARGIN / 3:
                    break
        finally:
            source.request("POST", f"{target}/delayed/discard", {"ids": moved})
        latest_due = time.monotonic() + delay / 1000


def _publish(there: amqpg.Channel, exchange: str, message: Entry, delay: int) -> bool:
    _, properties = decode_header(base64.b64decode(message["content_header"]), exact=True)
    headers = properties.headers = (properties.headers or {}) | {"x-delay": delay}
    if "CC" in headers:
        headers["CC"] = headers["CC"].decode()
    if message["bcc"]:
        headers["BCC"] = message["bcc"]
    body = base64.b64decode(message["payload"])
    try:
        there.publish_exact_nowait(exchange, message["routing_key"], body, properties).wait()
    except amqpg.Unroutable:
        pass  # RabbitMQ's plugin returns every message that it delays
    except amqpg.Error as error:
        refusals = amqpg.Nacked, amqpg.PreconditionFailed, amqpg.EncodeError
        if not any(isinstance(cause, refusals) for cause in (error, error.__cause__)):
            raise
        about = f"{len(body)} bytes, routing key {message['routing_key']!r}"
        line = f"stays behind: a delayed message of {exchange!r} ({about}): {error}"
        click.echo(printable(line), err=True)
        return False
    return True
