"""The `amqpg` command. It leaves the process unpatched, so that sockets have a thread of their own
and heartbeats go on while a command waits for a pipe."""

from __future__ import annotations

import importlib
import platform
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import click

import amqpg
from amqpg.cli.terminal import Commands
from amqpg.version import __version__

#: Each is defined in the module of its name, which is imported only when it is called for.
_COMMANDS = ["serve", "publish", "consume", "move", "export", "store"]


class _Commands(Commands):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"amqpg.cli.{cmd_name}"), cmd_name)
        return command


def _show_version(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        # The modules are compiled all or none.
        compiled = any(Path(amqpg.__file__).parent.rglob(f"*{EXTENSION_SUFFIXES[0]}"))
        build = "compiled" if compiled else "pure Python"
        click.echo(f"amqpg {__version__} ({build}) on Python {platform.python_version()}")
        ctx.exit()


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option(
    "--version",
    is_flag=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version, and whether the compiled modules are in use.",
)
def main() -> None:
    """Run an AMQP 0-9-1 broker, or work with the queues of any.

    \b
    Try it, in two terminals:
      amqpg serve --status-port 15672
      amqpg publish --routing-key jobs --declare 'hello'
      amqpg consume jobs --count 1

    Commands that connect take the broker from --url or AMQP_URL, and otherwise use this machine's.

    \b
    Exit codes:
      0  done
      1  refused or failed
      2  wrong usage
      3  no connection to the broker
    """
