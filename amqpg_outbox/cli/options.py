"""What the commands share: where the tables and the broker are, and the progress bar."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import sqlalchemy as sa

import amqpg
from amqpg.cli.terminal import progress, url_option
from amqpg_outbox.cli import database_url
from amqpg_outbox.db import dialects, upgrades
from amqpg_outbox.db.deadlines import deadline
from amqpg_outbox.inbox import Inbox
from amqpg_outbox.outbox import Outbox

Command = Callable[..., None]

_STATEMENT_SECONDS = 120.0  # `status` counts whole tables

amqp_option = url_option()


@dataclass(frozen=True)
class Database:
    url: str | None
    name: str
    inbox_name: str
    schema: str | None

    def outbox(self, *, notify: bool = False) -> Outbox:
        try:
            return Outbox(sa.MetaData(self.schema), name=self.name, notify=notify)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--name") from None

    def inbox(self) -> Inbox:
        try:
            return Inbox(sa.MetaData(self.schema), name=self.inbox_name)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--inbox-name") from None

    def engine_with(self, *tables: sa.Table) -> sa.Engine:
        """An engine for a database that has the tables, so that a wrong URL shows at once."""
        engine = self.engine(must_exist=True)
        with engine.connect() as connection:
            upgrades.check(connection, tables)
        return engine

    def engine(self, *, must_exist: bool = False) -> sa.Engine:
        """It is disposed of when the command ends. Until then its statements have a deadline."""
        engine = self._create_engine(must_exist)
        dialects.adapt(engine)
        context = click.get_current_context()
        context.with_resource(deadline(_STATEMENT_SECONDS))
        context.call_on_close(engine.dispose)
        try:
            with engine.connect() as connection:  # which the pool keeps for the command
                dialects.suit_pooler(connection)
        except sa.exc.SQLAlchemyError:
            raise
        except Exception as error:  # drivers raise what they like at a parameter that they dislike
            raise database_url.unusable(error) from None
        return engine

    def _create_engine(self, must_exist: bool) -> sa.Engine:
        if not self.url:
            raise click.UsageError("give --database-url, or set DATABASE_URL")
        engine = database_url.create_engine(self.url)
        file = engine.url.database if engine.name == "sqlite" else None
        if must_exist and file and "uri" not in engine.url.query and not Path(file).exists():
            raise click.ClickException(f"there is no database file {file}")
        return engine


def database_options(command: Command) -> Command:
    """Pass the command one `database` in place of these options."""

    @click.option(
        "--database-url",
        envvar="DATABASE_URL",
        show_envvar=True,
        metavar="URL",
        help="The database, such as sqlite:///shop.db, postgres://... or mysql://...",
    )
    @click.option(
        "--name",
        envvar="OUTBOX_NAME",
        show_envvar=True,
        default="outbox",
        help="The outbox's name, if the application gave it one.",
    )
    @click.option(
        "--inbox-name",
        envvar="INBOX_NAME",
        show_envvar=True,
        default="inbox",
        help="The inbox's name, if the application gave it one.",
    )
    @click.option(
        "--schema", envvar="OUTBOX_SCHEMA", show_envvar=True, help="The schema of the tables."
    )
    @functools.wraps(command)
    def gathered(
        database_url: str | None, name: str, inbox_name: str, schema: str | None, **rest: Any
    ) -> None:
        given = click.get_current_context().find_object(Database)  # as by manage.py
        command(database=given or Database(database_url, name, inbox_name, schema), **rest)

    return gathered


def connect(url: str | None, **options: Any) -> amqpg.Connection:
    """The connection closes when the command ends."""
    if not url:
        raise click.UsageError("give --url, or set AMQP_URL")
    connection = amqpg.Connection(url, **options)
    click.get_current_context().call_on_close(connection.close)
    return connection


def progress_bar(what: str, total: int | None = None) -> Any:
    """It shows only if standard error is a terminal."""
    return progress(what, total, unit=" events", disable=None, leave=False)
