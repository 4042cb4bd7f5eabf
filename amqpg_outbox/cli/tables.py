"""The commands that need only the database."""

from __future__ import annotations

import contextlib
import dataclasses
import math

import click

from amqpg_outbox.cli.options import Database, database_options
from amqpg_outbox.cli.output import json_option, progress_bar, report
from amqpg_outbox.db import upgrades
from amqpg_outbox.db.connections import PrivateConnection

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
    """Show what is pending, stuck and dead, and the relays at work."""
    outbox = database.outbox()
    with database.engine_with(outbox.tables.events).connect() as connection:
        now = outbox.status(connection)
    report(
        as_json,
        dataclasses.asdict(now),
        f"pending     {now.pending}",
        f"oldest age  {now.oldest_age:.1f} s",
        f"refused     {now.refused}",
        *(f"  {e.id}  {e.type}  key {e.key}  {e.attempts} attempts  {e.error}" for e in now.stuck),
        f"dead        {now.dead}",
        f"relays      {len(now.relays)}",
        *(f"  {r.name}  {r.shards} shards  lease ends in {r.lease_left:.1f} s" for r in now.relays),
    )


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
    private = PrivateConnection(database.engine_with(inbox.tables.processed))
    with private.use() as connection:
        names = inbox.subscribers(connection) if subscriber is None else [subscriber]
    total = 0
    with progress_bar("purging") as bar:
        for name in names:
            for count in inbox.purge(private, name, days * _DAY):
                total += count
                bar.update(count)
    private.close()
    report(as_json, {"purged": total}, f"purged {total}")
