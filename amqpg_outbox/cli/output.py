"""Results go to standard output, as text or JSON. Progress goes to a terminal's standard error."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any

import click

from amqpg.cli.terminal import printable, progress

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def report(as_json: bool, data: object, *lines: str) -> None:
    if as_json:
        click.echo(json.dumps(data, default=datetime.isoformat))
    else:
        for line in lines:
            click.echo(printable(line))


def progress_bar(what: str, total: int | None = None) -> Any:
    return progress(what, total, unit=" events", disable=None, leave=False)
