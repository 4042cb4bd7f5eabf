"""`amqpg list`"""

from __future__ import annotations

import json
from typing import Any

import click

from amqpg.cli.api import API, path, with_api
from amqpg.cli.terminal import printable

#: Each kind's path in one vhost, and its columns. A dot leads into a nested object.
_KINDS = {
    "queues": ("queues/{}", "name type messages_ready messages_unacknowledged consumers policy"),
    "exchanges": ("exchanges/{}", "name type durable policy"),
    "bindings": ("bindings/{}", "source routing_key destination_type destination arguments"),
    "connections": (
        "vhosts/{}/connections",
        "name user state channels client_properties.connection_name",
    ),
    "consumers": (
        "consumers/{}",
        "queue.name consumer_tag prefetch_count active channel_details.connection_name",
    ),
    "policies": ("policies/{}", "name pattern apply-to priority definition"),
    "permissions": ("vhosts/{}/permissions", "user configure write read"),
    "users": ("users", "name tags"),
    "vhosts": ("vhosts", "name messages description"),
}


@click.command("list")
@click.argument("kind", type=click.Choice(list(_KINDS)), metavar="KIND")
@click.option("--all-vhosts", is_flag=True, help="List those of every virtual host.")
@click.option("--json", "as_json", is_flag=True, help="Write all that the API tells, as JSON.")
@with_api
def list_(api: API, kind: str, all_vhosts: bool, as_json: bool) -> None:
    """List a broker's queues, exchanges, bindings, connections, consumers, policies, permissions,
    users or vhosts.

    \b
    Examples:
      amqpg list queues
      amqpg list connections --all-vhosts --json
    """
    target, names = _KINDS[kind]
    rows = api.get(kind if all_vhosts else target.format(path(api.vhost)))
    for row in rows:
        row.pop("password_hash", None)
    if as_json:
        click.echo(json.dumps(rows))
        return
    columns = names.split()
    if all_vhosts and target != kind:
        columns.insert(0, "queue.vhost" if kind == "consumers" else "vhost")
    table = [[_heading(column) for column in columns]]
    table += [[_cell(row, column) for column in columns] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    for cells in table:
        click.echo("  ".join(map(str.ljust, cells, widths)).rstrip())


def _heading(column: str) -> str:
    return column.removesuffix(".name").rpartition(".")[2].removeprefix("messages_").upper()


def _cell(value: Any, column: str) -> str:
    for key in column.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    if value in (None, "", [], {}):
        return "-"
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
