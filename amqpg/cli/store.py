"""`amqpg store`: back up, check and repair a data directory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import click

from amqpg.broker import store as storage
from amqpg.broker.store.backup import back_up
from amqpg.cli.descriptors import raise_descriptor_limit
from amqpg.cli.terminal import json_option, reading_progress, report

_MOST_SEGMENTS = 2**16  # a backup holds open all that it has yet to copy
_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


@click.group()
def store() -> None:
    """Back up a data directory, or check or repair one whose broker is stopped."""


@store.command()
@click.argument("directory", type=_DIRECTORY)
@click.argument("new_directory", type=click.Path(file_okay=False, path_type=Path))
@json_option
def backup(directory: Path, new_directory: Path, as_json: bool) -> None:
    """Copy DIRECTORY to NEW_DIRECTORY as of one moment. Its broker may be running.

    The copy has all that was confirmed before the command began. A repeat to the same place copies
    only what is new, and a kill leaves the last backup whole. To restore it, serve a copy of it.
    """
    raise_descriptor_limit(_MOST_SEGMENTS)
    with reading_progress() as on_progress:
        done = back_up(directory, new_directory, on_progress)
    report(as_json, asdict(done), f"copied {done.copied} of {done.size} bytes to {new_directory}")


@store.command()
@click.argument("directory", type=_DIRECTORY)
@json_option
def check(directory: Path, as_json: bool) -> None:
    """Verify every checksum in DIRECTORY, and say what is wrong. Nothing is changed.

    The exit code is 0 if a broker can start on it, and 1 if not.
    """
    with reading_progress() as on_progress:
        found = storage.check(directory, on_progress)
    advice = "A broker will not start on it. `amqpg store repair` salvages the rest."
    verdict = advice if found.damage else "No damage."
    report(as_json, asdict(found), *_lines(found, "holds"), verdict)
    if found.damage:
        raise SystemExit(1)


@store.command()
@click.argument("directory", type=_DIRECTORY)
@click.argument("new_directory", type=click.Path(file_okay=False, path_type=Path))
@json_option
def repair(directory: Path, new_directory: Path, as_json: bool) -> None:
    """Copy all that is sound in DIRECTORY to NEW_DIRECTORY. DIRECTORY is not changed.

    Damaged messages are lost. Messages whose acks were damaged come back as redelivered.
    """
    with reading_progress() as on_progress:
        found = storage.repair(directory, new_directory, on_progress)
    advice = f"Start the broker on {new_directory}."
    report(as_json, asdict(found), *_lines(found, "salvaged"), advice)


def _lines(found: storage.Report, verb: str) -> Iterator[str]:
    for damage in found.damage:
        yield f"damage: {damage.file} at offset {damage.offset}: {damage.problem}"
    if cut := found.cut:
        yield (
            f"incomplete last commit: {cut.file} at offset {cut.offset}, {cut.size} bytes;"
            " a crash leaves one, and it is left out"
        )
    yield (
        f"{verb}: exchanges {found.exchanges}, bindings {found.bindings},"
        f" queues {len(found.queues)}, messages {sum(q.messages for q in found.queues)}"
    )
    if found.definitions:
        counts = (f"{name.replace('_', ' ')} {count}" for name, count in found.definitions.items())
        yield f"  {', '.join(counts)}"
    for queue in found.queues:  # repr, since clients choose the names
        yield f"  queue {queue.name!r} in vhost {queue.vhost!r}: {queue.messages}"
    for queue in found.remainders:
        yield (
            f"  deleted queue {queue.name!r} in vhost {queue.vhost!r}:"
            f" {queue.messages} to dead-letter"
        )
