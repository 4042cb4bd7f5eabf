"""The commands that need only the database."""

from __future__ import annotations

import contextlib
import dataclasses
import math

import click
import sqlalchemy as sa

from amqpg_outbox.cli.options import Database, database_options
from amqpg_outbox.cli.output import json_option, progress_bar, report
from amqpg_outbox.db import upgrades
from amqpg_outbox.db.clock import Now, to_ms
from amqpg_outbox.db.connections import PrivateConnection
from amqpg_outbox.inbox import SubscriberStatus
from amqpg_outbox.outbox import Status

_DAY = 24 * 3600


@click.command("create-tables")
@database_options
@json_option
def create_tables(database: Database, as_json: bool) -> None:
    """Create the outbox's and the inbox's tables, or bring older ones up to date."""
    private = PrivateConnection(database.engine())
    with contextlib.closing(private), private.use(math.inf) as connection:  # an index takes a while
        names = upgrades.upgrade(connection, [*database.outbox().tables, *database.inbox().tables])
    report(as_json, {"created": names}, f"created {', '.join(names) or 'nothing: all exist'}")


@click.command()
@database_options
@json_option
def status(database: Database, as_json: bool) -> None:
    """Show what is pending, stuck, dead and held, and the relays and subscribers at work."""
    outbox, inbox = database.outbox(), database.inbox()
    data: dict[str, object] = {}
    lines: list[str] = []
    with database.engine(must_exist=True).connect() as connection:
        has_outbox, has_inbox = (
            sa.inspect(connection).has_table(table.name, table.schema)
            for table in (outbox.tables.events, inbox.tables.subscribers)
        )
        if has_outbox or not has_inbox:  # a service may have only one of the two
            upgrades.check(connection, outbox.tables)
            now = outbox.status(connection)
            data |= dataclasses.asdict(now)
            lines += _outbox_lines(now)
        if subscribers := inbox.status(connection) if has_inbox else []:
            data["subscribers"] = [dataclasses.asdict(each) for each in subscribers]
            lines += [line for each in subscribers for line in _subscriber_lines(each)]
    report(as_json, data, *lines)


def _outbox_lines(now: Status) -> list[str]:
    return [
        f"pending     {now.pending}",
        f"oldest age  {now.oldest_age:.1f} s",
        f"scheduled   {now.scheduled}",
        f"refused     {now.refused}",
        *(f"  {e.id}  {e.type}  key {e.key}  {e.attempts} attempts  {e.error}" for e in now.stuck),
        f"dead        {now.dead}",
        f"relays      {len(now.relays)}",
        *(f"  {r.name}  {r.shards} shards  lease ends in {r.lease_left:.1f} s" for r in now.relays),
    ]


def _subscriber_lines(now: SubscriberStatus) -> list[str]:
    causes = ", ".join(f"{count} {cause}" for cause, count in now.held.items())
    return [
        f"subscriber  {now.name}" + ("" if now.queue == now.name else f"  queue {now.queue}"),
        f"  processes  {len(now.processes)}  {' '.join(now.processes)}".rstrip(),
        f"  waiting    {now.waiting}",
        f"  held keys  {causes or 0}",
        *(
            f"    key {held.key}  {held.cause} for {held.age:.0f} s  {held.behind} behind  "
            f"event {held.event_id}  {held.error or ''}".rstrip()
            for held in now.held_keys
        ),
    ]


@click.command()
@click.argument("event_id")
@database_options
@click.option("--queue", help="Only for the subscriber of this queue.")
@json_option
def release(database: Database, event_id: str, queue: str | None, as_json: bool) -> None:
    """Let the key that a parked event holds move on, and leave the event in its dead queue.

    `status` shows the held keys. `dead replay` and `dead discard` free a key too.
    """
    inbox = database.inbox()
    private = PrivateConnection(database.engine_with(*inbox.tables))
    with contextlib.closing(private), private.use() as connection:
        count = inbox.release(connection, event_id, queue=queue)
    if not count:
        raise click.ClickException(f"no parked event with the id {event_id!r} holds a key")
    report(as_json, {"released": count}, f"released {count}")


@click.command()
@click.argument("event_id")
@database_options
@json_option
def skip(database: Database, event_id: str, as_json: bool) -> None:
    """Move a stuck event to the dead table, so that its key moves on.

    `status` shows the ids of stuck events, and `dead replay` brings one back.
    """
    outbox = database.outbox()
    with database.engine_with(outbox.tables.events).begin() as connection:
        if not outbox.skip(connection, event_id):
            raise click.ClickException(f"no pending event has the id {event_id!r}")
    report(as_json, {"skipped": event_id}, f"moved {event_id} to the dead table")


@click.command()
@database_options
@click.option(
    "--older-than-days",
    "days",
    type=click.FloatRange(0, 36500),
    required=True,
    metavar="DAYS",
    help="A duplicate that comes later than this takes effect again.",
)
@click.option("--subscriber", help="Purge only this subscriber's rows.")
@json_option
def purge(database: Database, days: float, subscriber: str | None, as_json: bool) -> None:
    """Delete old dedup rows, in small batches.

    A running subscriber purges its own. This is for those that are retired or keep theirs.
    """
    inbox = database.inbox()
    private = PrivateConnection(database.engine_with(*inbox.tables))
    with private.read(math.inf) as connection:
        before_ms = connection.execute(sa.select(Now())).scalar_one() - to_ms(days * _DAY)
        names = inbox.subscribers(connection) if subscriber is None else [subscriber]
    total = 0
    with progress_bar("purging") as bar:
        for name in names:
            for count in inbox.purge(private, name, before_ms):
                total += count
                bar.update(count)
    private.close()
    report(as_json, {"purged": total}, f"purged {total}")
