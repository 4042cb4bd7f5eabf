"""The options that say where the tables and the broker are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import sqlalchemy as sa

import amqpg
from amqpg.cli.terminal import url_option
from amqpg_outbox.db.dialects import MYSQL
from amqpg_outbox.inbox import Inbox
from amqpg_outbox.outbox import Outbox

Command = Callable[..., None]

amqp_option = url_option()
_DATABASE_OPTIONS = (
    click.option(
        "--database-url",
        envvar="DATABASE_URL",
        show_envvar=True,
        metavar="URL",
        help="A SQLAlchemy URL: sqlite:///shop.db, postgresql+psycopg://... or mysql+pymysql://...",
    ),
    click.option(
        "--name",
        envvar="OUTBOX_NAME",
        show_envvar=True,
        default="outbox",
        help="The outbox's name, if the application gave it one.",
    ),
    click.option(
        "--schema", envvar="OUTBOX_SCHEMA", show_envvar=True, help="The schema of the tables."
    ),
)


@dataclass(frozen=True)
class Database:
    url: str | None
    name: str
    schema: str | None

    def outbox(self, *, notify: bool = False) -> Outbox:
        try:
            return Outbox(sa.MetaData(self.schema), name=self.name, notify=notify)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--name") from None

    def inbox(self) -> Inbox:
        return Inbox(sa.MetaData(self.schema))

    def engine_with(self, table: sa.Table) -> sa.Engine:
        """An engine for a database that has the table, so that a wrong URL shows at once."""
        engine = self.engine()
        file = engine.url.database if engine.name == "sqlite" else None
        if file and "uri" not in engine.url.query and not Path(file).exists():
            raise click.ClickException(f"there is no database file {file}")
        if not sa.inspect(engine).has_table(table.name, table.schema):
            raise click.ClickException(
                f"the database has no table {table.fullname}; "
                "run your migrations, or `amqpg-outbox create-tables`"
            )
        return engine

    def engine(self) -> sa.Engine:
        if not self.url:
            raise click.UsageError("give --database-url, or set DATABASE_URL")
        try:
            url = sa.make_url(self.url)
        except (sa.exc.ArgumentError, ValueError):
            url = None
        # The parser's and the driver's own errors would show parts of the password.
        if url is None or "@" in f"{url.host}" or (url.host and "@" in f"{url.database}"):
            raise click.UsageError(
                "the database URL is not like dialect+driver://user:password@host/database; "
                "percent-encode any @ or / in the password"
            )
        # At MariaDB's default level, these commands could hold up the application's inserts.
        level = {"isolation_level": "READ COMMITTED"} if url.get_backend_name() in MYSQL else {}
        try:
            engine = sa.create_engine(url, hide_parameters=True, **level)
        except (ImportError, sa.exc.NoSuchModuleError) as error:
            raise click.ClickException(
                f"there is no driver for {url.drivername}:// ({error}); use postgresql+psycopg:// "
                "with the extra amqpg[postgresql], or mysql+pymysql:// with amqpg[mysql]"
            ) from None
        click.get_current_context().call_on_close(engine.dispose)
        return engine


def database_options(command: Command) -> Command:
    """Pass the command one `database` in place of the three options."""

    @functools.wraps(command)
    def gathered(database_url: str | None, name: str, schema: str | None, **rest: Any) -> None:
        command(database=Database(database_url, name, schema), **rest)

    wrapped: Command = gathered
    for option in reversed(_DATABASE_OPTIONS):
        wrapped = option(wrapped)
    return wrapped


def connect(url: str | None, **options: Any) -> amqpg.Connection:
    """The connection closes when the command ends."""
    if not url:
        raise click.UsageError("give --url, or set AMQP_URL")
    connection = amqpg.Connection(url, **options)
    click.get_current_context().call_on_close(connection.close)
    return connection
