"""The `amqpg` command. It leaves the process unpatched, so that sockets have a thread of their own
and heartbeats go on while a command waits for a pipe. Only `run` patches it."""

from __future__ import annotations

import pkgutil
import platform
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import click

import amqpg
from amqpg.cli.terminal import Commands, Failure
from amqpg.version import __version__

#: Where each is defined, and its summary. The help has these so that it imports none, since the
#: broker's commands cannot be imported on Windows.
_COMMANDS = {
    "serve": ("serve:serve", "Run a broker."),
    "run": ("run:run", "Run an application's relays, subscribers and consumers."),
    "publish": ("publish:publish", "Publish a message, or each line of standard input."),
    "consume": ("consume:consume", "Take messages from a queue, and write them as JSON Lines."),
    "move": ("move:move", "Move messages to another queue, on any broker."),
    "migrate": ("migration.command:migrate", "Take a whole broker to RabbitMQ, or back."),
    "list": ("listing:list_", "List queues, connections, consumers, users and more."),
    "purge": ("changing:purge", "Discard a queue's ready messages."),
    "delete": ("changing:delete", "Delete a queue, an exchange, a policy, a user and more."),
    "unbind": ("changing:unbind", "Remove a binding."),
    "close": ("changing:close", "Close a client's connection."),
    "set": ("changing:set_", "Make or change a user, permissions, a policy or a vhost."),
    "export": ("export:export", "Write a stopped broker's definitions in RabbitMQ's format."),
    "store": ("store:store", "Back up, check or repair a data directory."),
}


class _Commands(Commands):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        try:
            command: click.Command = pkgutil.resolve_name(f"amqpg.cli.{_COMMANDS[cmd_name][0]}")
        except ModuleNotFoundError as error:
            if error.name not in sys.stdlib_module_names:
                raise
            raise Failure(
                f"amqpg {cmd_name} needs a POSIX system; this one has no {error.name} module"
            ) from None
        return command


# The modules are compiled all or none.
_IS_COMPILED = any(Path(amqpg.__file__).parent.glob(f"codec/*{EXTENSION_SUFFIXES[0]}"))
_BUILD = "compiled" if _IS_COMPILED else "pure Python"


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(
    __version__,
    message=f"amqpg %(version)s ({_BUILD}) on Python {platform.python_version()}",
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
