"""Results go to standard output, as text or JSON. Progress goes to a terminal's standard error."""

from __future__ import annotations

import json
from datetime import datetime
from typing import NoReturn

import click
from tqdm import tqdm

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def report(as_json: bool, data: object, *lines: str) -> None:
    if as_json:
        click.echo(json.dumps(data, default=datetime.isoformat))
    else:
        for line in lines:
            click.echo(printable(line))


def printable(text: str) -> str:
    """Events come from elsewhere, and must not steer the terminal or forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def progress_bar(what: str, total: int | None = None) -> tqdm[NoReturn]:
    return tqdm(desc=what, total=total, unit=" events", delay=0.5, disable=None, leave=False)
