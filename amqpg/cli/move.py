"""`amqpg move`"""

from __future__ import annotations

import json
from contextlib import ExitStack
from itertools import islice

import click

from amqpg.cli.connecting import (
    connected,
    declare_if_missing,
    queue_name,
    take,
    timeout_option,
    url_option,
)
from amqpg.cli.mover import Mover
from amqpg.cli.terminal import Failure, brokers_option, counted, printable, progress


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
    cannot lose one. Copies keep their order, routing key, properties and expiry. A message that
    DESTINATION refuses stays behind and is named, and the rest go on.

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
        mover = Mover(source, there, destination)
        mover.run(islice(take(here, source, idle_timeout=0), total), bar.update)
    show_exceptions(mover)
    if as_json:
        click.echo(json.dumps({"moved": mover.moved, "found": waiting}))
    outcome = f"{counted(mover.moved, 'message')} moved; the rest is still in {source!r}"
    if mover.failure:
        raise Failure.of(mover.failure, f"{str(mover.failure) or 'interrupted'} ({outcome})")
    if mover.refused:
        raise Failure(f"{destination!r} refused {len(mover.refused)} ({outcome})")
    if not as_json:
        click.echo(f"moved {mover.moved} of {counted(waiting, 'message')}", err=True)


def show_exceptions(mover: Mover) -> None:
    for line in mover.refused:
        click.echo(printable(f"stays behind: {line}"), err=True)
    if mover.without_user:
        click.echo(
            f"the user_id of {counted(mover.without_user, 'message')} is now in the header"
            " x-original-user-id; a user with the tag impersonator can keep it",
            err=True,
        )
