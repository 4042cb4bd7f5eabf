"""`amqpg store`: back up, check and repair a data directory."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

import click

from amqpg.broker import store as storage
from amqpg.broker.store.backup import back_up
from amqpg.cli.descriptors import raise_descriptor_limit
from amqpg.cli.terminal import printable, reading_progress

_MOST_SEGMENTS = 2**16  # a backup holds open all that it has yet to copy
_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


@click.group()
def store() -> None:
    """Back up a data directory, or check or repair one whose broker is stopped."""


@store.command()
@click.argument("directory", type=_DIRECTORY)
@click.argument("new_directory", type=click.Path(file_okay=False, path_type=Path))
@_json_option
def backup(directory: Path, new_directory: Path, as_json: bool) -> None:
    """Copy DIRECTORY to NEW_DIRECTORY as of one moment. Its broker may be running.

    The copy has all that was confirmed before the command began. A repeat to the same place copies
    only what is new, and a kill leaves the last backup whole. To restore it, serve a copy of it.
    """
    raise_descriptor_limit(_MOST_SEGMENTS)
    with reading_progress() as on_progress:
        report = back_up(directory, new_directory, on_progress)
    if as_json:
        click.echo(json.dumps(asdict(report)))
    else:
        click.echo(printable(f"copied {report.copied} of {report.size} bytes to {new_directory}"))


@store.command()
@click.argument("directory", type=_DIRECTORY)
@_json_option
def check(directory: Path, as_json: bool) -> None:
    """Verify every checksum in DIRECTORY, and say what is wrong. Nothing is changed.

    The exit code is 0 if a broker can start on it, and 1 if not.
    """
    with reading_progress() as on_progress:
        report = storage.check(directory, on_progress)
    if as_json:
        click.echo(json.dumps(asdict(report)))
    else:
        _show(report, "holds")
        if report.damage:
            click.echo("A broker will not start on it. `amqpg store repair` salvages the rest.")
        else:
            click.echo("No damage.")
    if report.damage:
        raise SystemExit(1)


@store.command()
@click.argument("directory", type=_DIRECTORY)
@click.argument("new_directory", type=click.Path(file_okay=False, path_type=Path))
@_json_option
def repair(directory: Path, new_directory: Path, as_json: bool) -> None:
    """Copy all that is sound in DIRECTORY to NEW_DIRECTORY. DIRECTORY is not changed.

    Damaged messages are lost. Messages whose acks were damaged come back as redelivered.
    """
    with reading_progress() as on_progress:
        report = storage.repair(directory, new_directory, on_progress)
    if as_json:
        click.echo(json.dumps(asdict(report)))
    else:
        _show(report, "salvaged")
        click.echo(f"Start the broker on {printable(str(new_directory))}.")


def _show(report: storage.Report, verb: str) -> None:
    for damage in report.damage:
        click.echo(f"damage: {damage.file} at offset {damage.offset}: {damage.problem}")
    if cut := report.cut:
        click.echo(
            f"incomplete last commit: {cut.file} at offset {cut.offset}, {cut.size} bytes;"
            " a crash leaves one, and it is left out"
        )
    click.echo(
        f"{verb}: exchanges {report.exchanges}, bindings {report.bindings},"
        f" queues {len(report.queues)}, messages {sum(q.messages for q in report.queues)}"
    )
    if report.definitions:
        counts = (f"{name.replace('_', ' ')} {count}" for name, count in report.definitions.items())
        click.echo(f"  {', '.join(counts)}")
    for queue in report.queues:  # repr, since clients choose the names
        click.echo(f"  queue {queue.name!r} in vhost {queue.vhost!r}: {queue.messages}")
