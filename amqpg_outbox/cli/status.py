"""`amqpg-outbox status`, for people and for monitoring."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import click
import sqlalchemy as sa

import amqpg
from amqpg.cli.terminal import Failure, counted, json_option, log_to_stderr, report
from amqpg.client.consuming.parking import Parking
from amqpg_outbox.cli.options import Database, amqp_option, connect, database_options
from amqpg_outbox.db import upgrades
from amqpg_outbox.inbox import SubscriberStatus
from amqpg_outbox.outbox import Status

_BROKER_SECONDS = 5.0


@click.command()
@database_options
@amqp_option
@click.option("--check", is_flag=True, help="Exit with 1 if there is a problem, for monitoring.")
@click.option(
    "--max-age",
    type=click.FloatRange(0),
    default=60.0,
    show_default=True,
    metavar="SECONDS",
    help="An event that has been pending for longer is a problem.",
)
@json_option
def status(database: Database, url: str | None, check: bool, max_age: float, as_json: bool) -> None:
    """Show what is pending, stuck, dead and held, and the relays and subscribers at work.

    Given the broker too, it counts the parked events in the dead queues themselves.
    """
    outbox, inbox = database.outbox(), database.inbox()
    data: dict[str, object] = {}
    lines: list[str] = []
    problems: list[str] = []
    with database.engine(must_exist=True).connect() as connection:
        has_outbox, has_inbox = (
            sa.inspect(connection).has_table(table.name, table.schema)
            for table in (outbox.tables.events, inbox.tables.subscribers)
        )
        subscribers = inbox.status(connection) if has_inbox else []
        if has_outbox or not has_inbox:  # a service may have only one of the two
            upgrades.check(connection, outbox.tables)
            now = outbox.status(connection)
            data |= dataclasses.asdict(now)
            lines += _outbox_lines(now)
            had_a_relay = connection.execute(outbox.tables.shards.select().limit(1)).first()
            if had_a_relay or now.pending or now.scheduled or not subscribers:
                problems += _outbox_problems(now, max_age)
    if subscribers:
        try:
            subscribers = _counted_at_the_broker(subscribers, url) if url else subscribers
        except (amqpg.Error, OSError) as error:
            problems.append(f"cannot look at the dead queues: {error}")
        data["subscribers"] = [dataclasses.asdict(each) for each in subscribers]
        lines += [line for each in subscribers for line in _subscriber_lines(each)]
        problems += [problem for each in subscribers for problem in _subscriber_problems(each)]
    report(as_json, data | {"problems": problems}, *lines, *(f"problem     {p}" for p in problems))
    if check and problems:
        raise Failure("; ".join(problems))


def _counted_at_the_broker(subscribers: list[SubscriberStatus], url: str) -> list[SubscriberStatus]:
    """The inbox forgets in time those that hold no key. But a look at a queue hides its events.

    So a subscriber has at least as many as hold its keys. One whose queue is gone has retired.
    """
    log_to_stderr("critical")  # what the client would log, it also raises
    channel = connect(url, reconnect=False).channel()

    def depth(queue: str) -> int | None:
        with contextlib.suppress(amqpg.NotFound):
            return channel.declare_queue(queue, passive=True, timeout=_BROKER_SECONDS).message_count
        return None

    living = []
    for each in subscribers:
        parked = max(depth(Parking(each.queue).dead_queue) or 0, each.held.get("parked", 0))
        if parked or each.processes or each.waiting or depth(each.queue) is not None:
            living.append(dataclasses.replace(each, parked=parked))
    return living


def _outbox_problems(now: Status, max_age: float) -> Iterator[str]:
    if not now.relays:
        yield "no relay is at work"
    if now.pending and now.oldest_age > max_age:
        yield f"an event has been pending for {now.oldest_age:.0f} s"
    if now.refused:
        yield f"the broker has refused {counted(now.refused, 'event')}"
    if skipped := now.dead - now.unsubscribed:
        yield f"the dead table has {counted(skipped, 'skipped event')}"


def _subscriber_problems(now: SubscriberStatus) -> Iterator[str]:
    if not now.processes:
        yield f"{now.name} has no process"
    if now.parked:
        yield f"{now.name} has {counted(now.parked, 'parked event')}"
    if stuck := now.held.get("running"):
        yield f"{now.name} has {counted(stuck, 'handler')} running for over a minute"


def _outbox_lines(now: Status) -> list[str]:
    unsubscribed = now.unsubscribed
    return [
        f"pending     {now.pending}",
        f"oldest age  {now.oldest_age:.1f} s",
        f"scheduled   {now.scheduled}",
        f"refused     {now.refused}",
        *(f"  {e.id}  {e.type}  key {e.key}  {e.attempts} attempts  {e.error}" for e in now.stuck),
        f"dead        {now.dead}"
        + (f"  {unsubscribed} with no subscriber" if unsubscribed else ""),
        f"relays      {len(now.relays)}",
        *(f"  {r.name}  {r.shards} shards  lease ends in {r.lease_left:.1f} s" for r in now.relays),
    ]


def _subscriber_lines(now: SubscriberStatus) -> list[str]:
    causes = ", ".join(f"{count} {cause}" for cause, count in now.held.items())
    return [
        f"subscriber  {now.name}" + ("" if now.queue == now.name else f"  queue {now.queue}"),
        f"  processes  {len(now.processes)}  {' '.join(now.processes)}".rstrip(),
        f"  waiting    {now.waiting}",
        f"  parked     {now.parked}",
        f"  held keys  {causes or 0}",
        *(
            f"    key {held.key}  {held.cause} for {held.age:.0f} s  {held.behind} behind  "
            f"event {held.event_id}  {held.error or ''}".rstrip()
            for held in now.held_keys
        ),
    ]
