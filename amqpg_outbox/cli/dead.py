"""`amqpg-outbox dead`: the dead table and the dead queues, behind the same three commands."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import click

from amqpg.cli.terminal import log_to_stderr
from amqpg_outbox.cli.options import Database, amqp_option, connect, database_options
from amqpg_outbox.cli.output import json_option, progress_bar, report
from amqpg_outbox.relay.dead_table import DeadTable
from amqpg_outbox.subscriber.queues import DeadQueue

_queue_option = click.option(
    "--queue",
    metavar="QUEUE",
    help="A subscriber's queue: work on QUEUE.dead, not on the dead table.",
)
_ids_argument = click.argument("ids", nargs=-1, metavar="[EVENT_ID]...")
_all_option = click.option("--all", "everything", is_flag=True, help="Take every dead event.")


@click.group()
def dead() -> None:
    """List, replay or discard dead events.

    The dead table has those that no queue took, and those that were skipped. A subscriber's dead
    queue, chosen with --queue, has those that its handler could not handle.
    """


@dead.command("list")
@database_options
@amqp_option
@_queue_option
@click.option("--limit", type=click.IntRange(1, 100_000), default=100, show_default=True)
@json_option
def list_(
    database: Database, url: str | None, queue: str | None, limit: int, as_json: bool
) -> None:
    """Show the oldest dead events, and leave them where they are. --json adds their bodies."""
    place = _place(database, url, queue)
    count, events = place.count(), place.peek(limit)
    report(
        as_json,
        {"count": count, "events": [dataclasses.asdict(event) for event in events]},
        *(f"{event.id}  {event.type}  key {event.key}  {event.error}" for event in events),
        f"{len(events)} of {count} shown",
    )


@dead.command()
@_ids_argument
@_all_option
@database_options
@amqp_option
@_queue_option
@json_option
def replay(**options: Any) -> None:
    """Try dead events again: from the table through the relay, from a queue to its subscriber."""
    _remove("replayed", **options)


@dead.command()
@_ids_argument
@_all_option
@database_options
@amqp_option
@_queue_option
@json_option
def discard(**options: Any) -> None:
    """Delete dead events for good."""
    _remove("discarded", **options)


def _remove(
    result: Literal["replayed", "discarded"],
    database: Database,
    url: str | None,
    queue: str | None,
    ids: tuple[str, ...],
    everything: bool,
    as_json: bool,
) -> None:
    if bool(ids) == everything:
        raise click.UsageError("give either the ids of events or --all")
    place = _place(database, url, queue)
    remove = place.replay if result == "replayed" else place.discard
    with progress_bar(result, len(ids) or place.count()) as bar:
        count = remove(ids or None, bar.update)
    report(as_json, {result: count}, f"{result} {count}")
    if count < len(set(ids)):
        raise click.ClickException(f"only {count} of those {len(set(ids))} ids were found")


def _place(database: Database, url: str | None, queue: str | None) -> DeadTable | DeadQueue:
    if queue is not None:
        log_to_stderr("critical")  # what the client would log, it also raises
        return DeadQueue(connect(url, reconnect=False), queue)
    outbox = database.outbox()
    return DeadTable(outbox, database.engine_with(outbox.tables.dead))
