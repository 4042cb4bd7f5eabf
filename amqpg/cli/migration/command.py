"""The flags of `amqpg migrate`, the order of its steps, and its report."""

from __future__ import annotations

import json
from contextlib import suppress

import click

from amqpg.cli.api import API, Refused, api_url_option, path
from amqpg.cli.connecting import connected, seconds_option, url_option
from amqpg.cli.migration.backlog import Backlog, Side
from amqpg.cli.migration.plan import Plan, find_refusals, make_plan
from amqpg.cli.migration.quorum import convert_to_quorum
from amqpg.cli.terminal import Failure, brokers_option, counted, printable, progress
from amqpg.client.url import parse_urls, with_vhost


@click.command()
@url_option
@api_url_option
@brokers_option("--to-url", envvar="AMQP_TO_URL", required=True, help="The destination.")
@click.option(
    "--to-api-url",
    envvar="AMQP_TO_API_URL",
    show_envvar=True,
    metavar="URL",
    help="Its management API, if that is not on port 15672 of its host.",
)
@click.option("--quorum", is_flag=True, help="Make quorum queues of those that can be.")
@click.option("--dry-run", is_flag=True, help="Change nothing, and list what would be refused.")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON, on standard output.")
@seconds_option("--timeout", default=120.0, show_default=True, help="For each answer of a broker.")
def migrate(
    url: str,
    api_url: str | None,
    to_url: str,
    to_api_url: str | None,
    quorum: bool,
    dry_run: bool,
    as_json: bool,
    timeout: float,
) -> None:
    """Take a whole broker to another: its definitions, and then all its messages.

    Either may be amqpg's broker or RabbitMQ. Stop the applications first, and log in to both as an
    administrator. A message leaves only once its copy is confirmed, so after a failure or a kill,
    run it again.

    \b
    Example:
      export AMQP_URL=amqp://ops:secret@old/ AMQP_TO_URL=amqps://ops:secret@rabbit.example.com/
      amqpg migrate --quorum --dry-run
      amqpg migrate --quorum
    """
    to_address = parse_urls(to_url)[0]
    source = API(api_url, parse_urls(url)[0], timeout, "--api-url")
    destination = API(to_api_url, to_address, timeout, "--to-api-url")
    plan = make_plan(source, destination, to_address.username)
    vhosts = _vhosts_with_content(plan)
    if vhosts:
        _refuse_same_broker(url, vhosts[0], destination, timeout)
    if quorum:
        convert_to_quorum(plan)
    find_refusals(plan, source, destination)
    for label, lines in ("note", plan.notes), ("refused", plan.refusals):
        for line in lines:
            click.echo(printable(f"{label}: {line}"), err=True)

    found = sum(row.get("messages", 0) for row in plan.queues.values() if not row["exclusive"])
    found += sum(row.get("messages_delayed", 0) for row in plan.exchanges.values())
    moved, problems = 0, []
    if not dry_run and not plan.refusals:
        _import(plan, destination)
        with progress("migrating", found, unit=" messages") as bar:
            for vhost in vhosts:
                with (
                    connected(with_vhost(url, vhost), timeout) as here,
                    connected(with_vhost(to_url, vhost), timeout) as there,
                ):
                    backlog = Backlog(
                        plan, vhost, Side(source, here), Side(destination, there), bar
                    )
                    backlog.move()
                moved += backlog.moved
                problems += backlog.problems

    for line in problems:
        click.echo(printable(f"incomplete: {line}"), err=True)
    if as_json:
        lists = {"notes": plan.notes, "refused": plan.refusals, "incomplete": problems}
        click.echo(json.dumps({"found": found, "moved": moved, **lists}))
    if plan.refusals:
        raise Failure(f"{counted(len(plan.refusals), 'definition')} refused; nothing was changed")
    if problems:
        raise Failure(f"moved {counted(moved, 'message')}, but the migration is incomplete")
    queues = counted(len(plan.definitions["queues"]), "queue")
    if dry_run:
        click.echo(f"would migrate {queues} and {counted(found, 'message')}", err=True)
    else:
        click.echo(f"migrated {queues} and {counted(moved, 'message')}; the counts agree", err=True)


def _refuse_same_broker(url: str, vhost: str, destination: API, timeout: float) -> None:
    with connected(with_vhost(url, vhost), timeout) as channel:
        marker = channel.declare_queue("", exclusive=True, durable=False).name
        with suppress(Refused):
            destination.get(path("queues", vhost, marker))
            raise click.UsageError("the source and the destination are the same broker")


def _import(plan: Plan, destination: API) -> None:
    destination.request("POST", "definitions", plan.definitions)
    for vhost in plan.quorum_vhosts:  # an import may leave a vhost that exists as it is
        target = path("vhosts", vhost["name"])
        present = destination.get(target)
        if present.get("default_queue_type") != "quorum":
            kept = {"description": present["description"], "tags": ",".join(present["tags"])}
            destination.request("PUT", target, kept | {"default_queue_type": "quorum"})


def _vhosts_with_content(plan: Plan) -> list[str]:
    delaying = (key for key, row in plan.exchanges.items() if row.get("messages_delayed"))
    return sorted({vhost for vhost, _ in [*plan.queues, *delaying]})
