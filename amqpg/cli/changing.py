"""`amqpg purge`, `delete`, `unbind`, `close` and `set`: changes through the management API."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from amqpg.cli.api import API, path, with_api
from amqpg.cli.connecting import queue_name
from amqpg.cli.terminal import Failure, counted, printable

_PASSWORD = "AMQPG_NEW_PASSWORD"
_yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


def _is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _confirm(action: str, yes: bool) -> None:
    if yes:
        return
    if not _is_interactive():
        raise click.UsageError(f"give --yes to {action}")
    if not click.confirm(printable(f"Really {action}?"), err=True):
        raise Failure("nothing was changed")


def _holding(api: API, target: str, field: str) -> str:
    # RabbitMQ leaves a count out until it has first sampled it.
    count = api.get(target).get(field)
    return "any messages" if count is None else counted(count, "message")


@click.command()
@click.argument("queue", callback=queue_name)
@_yes_option
@with_api
def purge(api: API, queue: str, yes: bool) -> None:
    """Discard the ready messages of QUEUE.

    \b
    Example:
      amqpg purge jobs.dead
    """
    target = path("queues", api.vhost, queue)
    _confirm(f"discard {_holding(api, target, 'messages_ready')} of queue {queue!r}", yes)
    api.request("DELETE", f"{target}/contents")
    _say(f"purged queue {queue!r}")


@click.command()
@click.argument(
    "kind", type=click.Choice(["queue", "exchange", "policy", "permissions", "user", "vhost"])
)
@click.argument("name")
@_yes_option
@with_api
def delete(api: API, kind: str, name: str, yes: bool) -> None:
    """Delete a queue, an exchange, a policy, a user's permissions, a user or a vhost.

    What may hold messages is deleted only after a question, or with --yes.

    \b
    Examples:
      amqpg delete queue jobs.old
      amqpg delete permissions app --vhost staging
    """
    if not name:
        raise click.UsageError("NAME cannot be empty")
    section = {"policy": "policies", "permissions": "permissions"}.get(kind, f"{kind}s")
    target = path(section, name) if kind in ("user", "vhost") else path(section, api.vhost, name)
    if kind in ("queue", "vhost"):
        _confirm(f"delete {kind} {name!r} with {_holding(api, target, 'messages')}", yes)
    elif kind == "exchange" and (delayed := api.get(target).get("messages_delayed")):
        _confirm(f"delete exchange {name!r} with {counted(delayed, 'delayed message')}", yes)
    api.request("DELETE", target)
    _say(f"deleted {kind} {name!r}")


@click.command()
@click.argument("exchange")
@click.argument("destination", callback=queue_name)
@click.option("-k", "--routing-key", required=True, metavar="KEY", help="The binding's key.")
@click.option("--to-exchange", is_flag=True, help="DESTINATION is an exchange, not a queue.")
@click.option("--arguments", metavar="JSON", help="The binding's, if several have that key.")
@with_api
def unbind(
    api: API,
    exchange: str,
    destination: str,
    routing_key: str,
    to_exchange: bool,
    arguments: str | None,
) -> None:
    """Remove a binding from EXCHANGE to the queue DESTINATION.

    \b
    Example:
      amqpg unbind shop emails --routing-key 'order.*'
    """
    wanted = None if arguments is None else _json_object(arguments, "--arguments")
    between = path("bindings", api.vhost, "e", exchange, "e" if to_exchange else "q", destination)
    found = [
        binding
        for binding in api.get(between)
        if binding["routing_key"] == routing_key and wanted in (None, binding["arguments"] or {})
    ]
    about = f"from {exchange!r} to {destination!r} with the key {routing_key!r}"
    if len(found) != 1:
        hint = "choose one with --arguments" if found else "see `amqpg list bindings`"
        raise Failure(f"found {counted(len(found), 'binding')} {about}; {hint}")
    api.request("DELETE", f"{between}/{path(found[0]['properties_key'])}")
    _say(f"removed the binding {about}")


@click.command()
@click.argument("connection")
@click.option("--reason", default="closed by an operator", help="What the client is told.")
@with_api
def close(api: API, connection: str, reason: str) -> None:
    """Close CONNECTION, named as in the first column of `amqpg list connections`.

    \b
    Example:
      amqpg close '10.0.0.7:51234 -> 10.0.0.2:5672'
    """
    header = {"X-Reason": printable(reason).encode().decode("latin-1")}
    api.request("DELETE", path("connections", connection), None, **header)
    _say(f"closed connection {connection!r}")


@click.group("set")
def set_() -> None:
    """Make or change a user, permissions, a policy or a vhost.

    \b
    Examples:
      amqpg set user app --password-file /run/secrets/app
      amqpg set permissions app '^app\\.' '.*' '.*'
      amqpg set policy short '^events\\.' '{"max-length": 10000}'
    """


@set_.command()
@click.argument("name")
@click.option("--tags", metavar="TAG,...", help="Such as management or administrator.")
@click.option(
    "--password-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help=f"A file that holds the password. Or set {_PASSWORD}.",
)
@with_api
def user(api: API, name: str, tags: str | None, password_file: Path | None) -> None:
    """Make or change the user NAME. The tags or the password that you leave out stay."""
    present = next((each for each in api.get("users") if each["name"] == name), None)
    password = os.environ.get(_PASSWORD)
    if password_file is not None:
        password = password_file.read_text("utf-8-sig", "surrogateescape").rstrip("\n")
    if password is None and (present is None or tags is None) and _is_interactive():
        password = click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    entry = {"tags": present["tags"] if present else ""} if tags is None else {"tags": tags}
    if password:
        entry["password"] = password
    elif present is not None and password is None:  # a PUT with neither would clear it
        entry |= {key: present[key] for key in ("password_hash", "hashing_algorithm")}
    else:
        raise click.UsageError(f"give a password, in {_PASSWORD} or --password-file")
    api.request("PUT", path("users", name), entry)
    _say(f"set user {name!r}")


@set_.command()
@click.argument("name", metavar="USER")
@click.argument("configure")
@click.argument("write")
@click.argument("read")
@with_api
def permissions(api: API, name: str, **patterns: str) -> None:
    """Give USER three patterns for the names that they may use in the virtual host."""
    api.request("PUT", path("permissions", api.vhost, name), patterns)
    _say(f"set the permissions of {name!r} in vhost {api.vhost!r}")


@set_.command()
@click.argument("name")
@click.argument("pattern")
@click.argument("definition")
@click.option("--apply-to", default="all", show_default=True, help="Such as queues or exchanges.")
@click.option("--priority", default=0, show_default=True, help="The highest that matches applies.")
@with_api
def policy(
    api: API, name: str, pattern: str, definition: str, apply_to: str, priority: int
) -> None:
    """Apply DEFINITION, a JSON object, to the queues and exchanges whose names match PATTERN."""
    entry = {"pattern": pattern, "apply-to": apply_to, "priority": priority}
    entry["definition"] = _json_object(definition, "DEFINITION")
    api.request("PUT", path("policies", api.vhost, name), entry)
    _say(f"set policy {name!r} in vhost {api.vhost!r}")


@set_.command()
@click.argument("name")
@with_api
def vhost(api: API, name: str) -> None:
    """Make the virtual host NAME, if it is missing."""
    if all(each["name"] != name for each in api.get("vhosts")):
        api.request("PUT", path("vhosts", name), {})
    _say(f"set vhost {name!r}")


def _json_object(text: str, name: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise click.UsageError(f"{name} must be a JSON object")
    return value
