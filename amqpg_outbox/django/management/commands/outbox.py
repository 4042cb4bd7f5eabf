"""`manage.py outbox`: `run`, and the commands of `amqpg-outbox` on the project's settings."""

from __future__ import annotations

import argparse
import contextlib
from dataclasses import dataclass
from typing import Any

import click
import sqlalchemy as sa
from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser

from amqpg.cli.run import run as amqpg_run
from amqpg.cli.run import supervise
from amqpg.cli.terminal import log_to_stderr
from amqpg_outbox import cli
from amqpg_outbox.cli.options import Database
from amqpg_outbox.django import conf
from amqpg_outbox.django.engines import create_engine
from amqpg_outbox.django.running import services
from amqpg_outbox.errors import SetupError

_SHARED_OPTIONS = ("grace", "health_port", "health_host", "log_level")
_NEED_THE_BROKER = (["status"], ["dead", "list"], ["dead", "replay"], ["dead", "discard"])


@click.command(context_settings=amqpg_run.context_settings)
@click.option("--queue", "queues", multiple=True, help="Run only this subscriber. Repeatable.")
@click.option("--relays/--no-relays", default=True, help="Whether to run the relays.")
@click.option("--subscribers/--no-subscribers", default=True, help="Likewise.")
def run(
    queues: tuple[str, ...],
    relays: bool,
    subscribers: bool,
    grace: float,
    health_port: int | None,
    health_host: str,
    log_level: str,
) -> None:
    """Run the relays and the subscribers until SIGTERM or Ctrl-C."""
    try:
        jobs = services(relays=relays, queues=(queues or None) if subscribers else ())
    except ImproperlyConfigured as error:
        raise click.UsageError(str(error)) from None
    if not jobs:
        raise click.UsageError("there is nothing to run")
    log_to_stderr(log_level)
    supervise(jobs, grace=grace, host=health_host, port=health_port)


run.params += [each for each in amqpg_run.params if each.name in _SHARED_OPTIONS]

_commands = type(cli.main)(
    commands=[run, *(cli.main.commands[n] for n in ("status", "dead", "skip", "release", "purge"))],
    help="Run and look after the outbox. --database ALIAS chooses among several.",
    context_settings=cli.main.context_settings,
)


@dataclass(frozen=True)
class _ProjectsDatabase(Database):
    alias: str

    def _create_engine(self, must_exist: bool) -> sa.Engine:
        return create_engine(self.alias, pooled=True)


class _Parser(CommandParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Take Django's options, and leave the rest to click."""
        options, rest = self.parse_known_args(args, namespace or argparse.Namespace())
        options.args = rest
        return options


class Command(BaseCommand):
    help = "Run and look after the outbox."

    def create_parser(self, prog_name: str, subcommand: str, **options: Any) -> CommandParser:
        parser = super().create_parser(prog_name, subcommand, add_help=False, allow_abbrev=False)
        parser.__class__ = _Parser
        parser.add_argument("--database")
        return parser

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self.handle("--help", database=None)

    def handle(self, *args: str, **options: Any) -> None:
        settings, arguments = conf.current(), list(args)
        if arguments[:2] == ["dead", "list"] and options["traceback"]:  # Django has taken it
            arguments.append("--traceback")
        for words in _NEED_THE_BROKER:
            if arguments[: len(words)] == words:
                arguments.insert(len(words), f"--url={settings.url}")
        try:
            alias = settings.alias(options["database"])
            names = settings.outbox.name, settings.inbox.name
            database = _ProjectsDatabase(None, *names, None, alias)
            with contextlib.redirect_stdout(self.stdout._out):
                code = _commands.main(
                    arguments, "manage.py outbox", obj=database, standalone_mode=False
                )
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from None
        except SetupError as error:
            raise CommandError(str(error)) from None
        if code:
            raise CommandError("the check failed", returncode=code)
