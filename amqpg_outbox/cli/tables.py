"""The commands that need only the database."""

from __future__ import annotations

import contextlib
import math

import click
import sqlalchemy as sa

from amqpg.cli.terminal import json_option, report
from amqpg_outbox.cli.options import Database, database_options, progress_bar
from amqpg_outbox.db import upgrades
from amqpg_outbox.db.clock import Now, to_ms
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
