"""`amqpg-outbox dead`: the dead table and the dead queues, behind the same three commands."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta, timezone
from typing import Any, Literal

import click

import amqpg
from amqpg.cli.terminal import json_option, log_to_stderr, report
from amqpg_outbox.cli.options import (
    Command,
    Database,
    amqp_option,
    connect,
    database_options,
    progress_bar,
)
from amqpg_outbox.dead_filter import EVERY, DeadFilter
from amqpg_outbox.event import DeadEvent
from amqpg_outbox.relay.dead_table import DeadTable
from amqpg_outbox.subscriber.queues import DeadQueue

_ids_argument = click.argument("ids", nargs=-1, metavar="[EVENT_ID]...")
_all_option = click.option("--all", "everything", is_flag=True, help="Take every dead event.")

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _time(text: str) -> datetime:
    if age := re.fullmatch(r"(\d{1,5}(?:\.\d+)?)([smhd])", text):
        return datetime.now(timezone.utc) - timedelta(seconds=float(age[1]) * _UNITS[age[2]])
    try:
        return datetime.fromisoformat(re.sub("Z$", "+00:00", text)).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is neither an age like 90m nor like 2030-01-31T09:00") from None


def _choosing(command: Command) -> Command:
    """In place of these options, pass the command a way to open their place, and their filter."""

    @database_options
    @amqp_option
    @click.option(
        "--queue",
        metavar="QUEUE",
        help="A subscriber's queue, or its dead queue: work on that, not on the dead table.",
    )
    @click.option("--type", metavar="PATTERN", help="Only of these types, such as 'order.#'.")
    @click.option("--error", metavar="TEXT", help="Only with this in their errors.")
    @click.option(
        "--since",
        type=_time,
        metavar="TIME",
        help="Only dead since then: an age such as 90m or 2d, or an ISO time, local by default.",
    )
    @click.option("--until", type=_time, metavar="TIME", help="Only dead before then.")
    @click.option(
        "--unsubscribed/--failed",
        default=None,
        help="Only those that nobody subscribes to, or only the others.",
    )
    @functools.wraps(command)
    def gathered(database: Database, url: str | None, queue: str | None, **options: Any) -> None:
        conditions = {each.name: options.pop(each.name) for each in dataclasses.fields(DeadFilter)}
        open_place = functools.partial(_place, database, url, queue)
        command(open_place=open_place, where=DeadFilter(**conditions), **options)

    return gathered


@click.group()
def dead() -> None:
    """List, replay or discard dead events.

    The dead table has those that no queue took, and those that were skipped. A subscriber's dead
    queue, chosen with --queue, has those that its handler could not handle.
    """


@dead.command("list")
@_choosing
@click.option("--traceback", is_flag=True, help="Show where each handler failed.")
@click.option("--limit", type=click.IntRange(1, 100_000), default=100, show_default=True)
@json_option
def list_(
    open_place: Callable[[], DeadTable | DeadQueue],
    where: DeadFilter,
    traceback: bool,
    limit: int,
    as_json: bool,
) -> None:
    """Show the oldest dead events, and leave them where they are. --json adds their bodies."""
    place = open_place()
    count, events = place.count(), place.peek(limit, where=where)
    report(
        as_json,
        {"count": count, "events": [dataclasses.asdict(event) for event in events]},
        *(line for event in events for line in _lines(event, traceback)),
        f"{len(events)} of {count} shown",
    )


def _lines(event: DeadEvent, with_traceback: bool) -> Iterator[str]:
    when = (
        f"  at {event.died_at.astimezone().isoformat(timespec='seconds')}" if event.died_at else ""
    )
    yield f"{event.id}  {event.type}  key {event.key}  {event.error}{when}"
    if with_traceback:
        yield from (f"    {line}" for line in (event.traceback or "").splitlines())


@dead.command()
@_ids_argument
@_all_option
@_choosing
@json_option
def replay(**options: Any) -> None:
    """Try dead events again: from the table through the relay, from a queue to its subscriber."""
    _remove("replayed", **options)


@dead.command()
@_ids_argument
@_all_option
@_choosing
@json_option
def discard(**options: Any) -> None:
    """Delete dead events for good."""
    _remove("discarded", **options)


def _remove(
    result: Literal["replayed", "discarded"],
    open_place: Callable[[], DeadTable | DeadQueue],
    ids: tuple[str, ...],
    everything: bool,
    where: DeadFilter,
    as_json: bool,
) -> None:
    if (ids and everything) or not (ids or everything or where != EVERY):
        raise click.UsageError("give either the ids of events or --all, or a filter such as --type")
    place = open_place()
    remove = place.replay if result == "replayed" else place.discard
    with progress_bar(result, len(ids) or place.count()) as bar:
        count = remove(ids or None, bar.update, where=where)
    report(as_json, {result: count}, f"{result} {count}")
    if count < len(set(ids)):
        raise click.ClickException(f"only {count} of those {len(set(ids))} ids were found")


def _place(database: Database, url: str | None, queue: str | None) -> DeadTable | DeadQueue:
    if queue is not None:
        log_to_stderr("critical")  # what the client would log, it also raises
        connection = connect(url, reconnect=False)
        return DeadQueue(connection, _work_queue(connection, queue))
    outbox = database.outbox()
    return DeadTable(outbox, database.engine_with(outbox.tables.dead))


def _work_queue(connection: amqpg.Connection, name: str) -> str:
    """The log names the dead queue. But a work queue's own name may end as that does."""
    if name.endswith(".dead"):
        with contextlib.suppress(amqpg.NotFound), connection.channel() as channel:
            channel.declare_queue(f"{name}.dead", passive=True)
            return name
    return name.removesuffix(".dead")
