"""`amqpg publish`"""

from __future__ import annotations

import io
import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import click

import amqpg
from amqpg.cli.connecting import (
    connected,
    declare_if_missing,
    seconds_option,
    timeout_option,
    url_option,
)
from amqpg.cli.records import Record, decode_record
from amqpg.cli.terminal import Failure, counted

_WINDOW = 500


def _headers(
    _: click.Context, __: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    headers = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE")
        headers[name] = value
    return headers or None


def _encoding(_: click.Context, __: click.Parameter, name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise click.BadParameter(f"{name!r} is no text encoding") from None
    return name


@click.command()
@click.argument("body", required=False)
@click.option("-e", "--exchange", help="Without one, the key is a queue's name.")
@click.option("-k", "--routing-key", metavar="KEY", help="Where it goes.")
@click.option(
    "--records",
    is_flag=True,
    help="Read the lines that `amqpg consume` writes, and send each as the message that it was: "
    "to its own exchange with its own key, unless you give another.",
)
@click.option("--declare", is_flag=True, help="Declare the queue KEY if it is missing.")
@click.option("--whole", is_flag=True, help="Send standard input as one message, byte for byte.")
@click.option(
    "--encoding",
    default="utf-8-sig",
    callback=_encoding,
    help="Of the lines on standard input, if not UTF-8. They are sent as UTF-8.",
)
@click.option(
    "-H",
    "--header",
    "headers",
    multiple=True,
    callback=_headers,
    metavar="NAME=VALUE",
    help="A text header. Repeat it for more.",
)
@click.option("--content-type", help="Such as application/json.")
@click.option("--priority", type=click.IntRange(0, 255), metavar="N", help="Higher goes first.")
@seconds_option("--expiration", help="Drop the message if it waits this long.")
@click.option("--transient", is_flag=True, help="Do not have the broker write it to disk.")
@click.option("--allow-unroutable", is_flag=True, help="Succeed even if no queue takes it.")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON, on standard output.")
@url_option
@timeout_option
def publish(
    body: str | None,
    exchange: str | None,
    routing_key: str | None,
    records: bool,
    declare: bool,
    whole: bool,
    encoding: str,
    transient: bool,
    allow_unroutable: bool,
    as_json: bool,
    url: str,
    timeout: float,
    **properties: Any,
) -> None:
    """Publish BODY, or each line of standard input.

    It succeeds only when the broker has confirmed every message. Empty lines are skipped.

    \b
    Examples:
      amqpg publish --routing-key jobs --declare 'hello'
      amqpg publish -e shop -k order.created --content-type application/json < orders.jsonl
      amqpg publish -k thumbnails --whole < photo.jpg
      amqpg publish --records < saved.jsonl
    """
    if records:
        shaping = [body, *properties.values()]
        if whole or transient or allow_unroutable or any(each is not None for each in shaping):
            raise click.UsageError("--records gives whole messages, so say only where they go")
    elif routing_key is None:
        raise click.UsageError("give --routing-key, or --records")
    if whole and body is not None:
        raise click.UsageError("--whole reads standard input, so give no BODY")
    if body is None and sys.stdin is None:
        raise click.UsageError("standard input is closed, so give a BODY")
    if declare and (exchange or not routing_key):
        raise click.UsageError("--declare needs a queue's name as the key, and no --exchange")
    with connected(url, timeout) as channel:
        key = routing_key or ""
        if declare:
            declare_if_missing(channel, key)
        options = {"persistent": not transient, "mandatory": not allow_unroutable, **properties}
        count = 1
        if body is not None or whole:
            data = sys.stdin.buffer.read() if body is None else os.fsencode(body)
            channel.publish(exchange or "", key, data, **options)
        else:

            def send(line: str) -> amqpg.Confirmation:
                data = line.encode()
                if records:
                    return _send_record(channel, decode_record(line), exchange, routing_key)
                return channel.publish_nowait(exchange or "", key, data, **options)

            count = _Lines(send).publish(_read_lines(encoding))
    if as_json:
        click.echo(json.dumps({"published": count}))
    else:
        click.echo(f"published {counted(count, 'message')}", err=True)


def _send_record(
    channel: amqpg.Channel, record: Record, exchange: str | None, key: str | None
) -> amqpg.Confirmation:
    if exchange is None:  # as for any message, a key alone is a queue's name
        exchange = record.exchange if key is None else ""
    key = record.routing_key if key is None else key
    return channel.publish_exact_nowait(exchange, key, record.body, record.properties)


def _read_lines(encoding: str) -> Iterable[str]:
    # Bad bytes become surrogates, and so fail on their own line, after the lines before it.
    return io.TextIOWrapper(sys.stdin.buffer, encoding, errors="surrogateescape")


class _Lines:
    """Publishes lines without waiting for each, and on a failure says exactly how far it got."""

    def __init__(self, send: Callable[[str], amqpg.Confirmation]) -> None:
        self._send = send
        self._open: deque[tuple[int, amqpg.Confirmation]] = deque()
        self._confirmed = 0
        self._last_confirmed = 0
        self._failures: list[tuple[int, BaseException]] = []

    def publish(self, lines: Iterable[str]) -> int:
        number = 1
        try:
            for line in lines:
                if line != "\n":
                    self._open.append((number, self._send(line.removesuffix("\n"))))
                number += 1
                # The first goes alone, so that a wrong route fails at once.
                self._settle(_WINDOW if self._confirmed else 0)
                if self._failures:
                    break
        except UnicodeError:
            mend = "cannot be decoded; give its --encoding, or --whole to send bytes as they are"
            self._failures.append((number, ValueError(mend)))
        except (amqpg.Error, ValueError, KeyboardInterrupt) as error:
            self._failures.append((number, error))
        self._settle(0)
        if self._failures:
            number, failure = min(self._failures, key=lambda pair: pair[0])
            outcome = f"{counted(self._confirmed, 'message')} published"
            if self._confirmed:
                outcome += f", the last from line {self._last_confirmed}"
            raise Failure.of(failure, f"line {number}: {str(failure) or 'interrupted'} ({outcome})")
        return self._confirmed

    def _settle(self, leave: int) -> None:
        while self._open and (len(self._open) > leave or self._open[0][1].done):
            number, confirmation = self._open[0]
            try:
                confirmation.wait()
            except amqpg.Error as error:
                self._failures.append((number, error))
            else:
                self._confirmed += 1
                self._last_confirmed = number
            self._open.popleft()
