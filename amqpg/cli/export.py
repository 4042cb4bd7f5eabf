"""`amqpg export`"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import click

from amqpg.broker import definitions
from amqpg.broker.operations.loading import export_stopped
from amqpg.broker.store import stored_topology
from amqpg.cli import broker_options
from amqpg.cli.terminal import Failure, log_to_stderr, reading_progress


@click.command()
@broker_options.content_options
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new file, readable by its owner only, in place of standard output.",
)
@click.option("--json", is_flag=True, expose_value=False, help="It is JSON in any case.")
def export(data_dir: Path, vhosts: tuple[str, ...], output: Path | None, **flags: Any) -> None:
    """Write a stopped broker's definitions in RabbitMQ's format.

    They come from the data directory, which is not changed. Users and policies that a file or a
    flag gives are not kept there, so give the --definitions or --user that `amqpg serve` is given.

    \b
    Example:
      amqpg export --definitions users.json --output definitions.json
      rabbitmqctl import_definitions definitions.json

    A running broker has the same, without users, at /definitions.json on its status port.
    """
    log_to_stderr("warning")
    file = flags["definitions"]
    given = definitions.Definitions() if file is None else definitions.read(file)
    given = given.with_options(["/", *vhosts], broker_options.take_users(flags))
    with reading_progress() as on_progress:
        stored = stored_topology(data_dir, on_progress)
    text = json.dumps(export_stopped(given, stored), indent=2)
    if output is None:
        click.echo(text)
    elif output.exists():
        raise Failure(f"{output} exists; remove it, or give another name")
    else:
        with open(output, "x", opener=lambda path, how: os.open(path, how, 0o600)) as new:
            print(text, file=new)
