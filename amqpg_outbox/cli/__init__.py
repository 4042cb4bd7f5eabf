"""The `amqpg-outbox` command."""

from __future__ import annotations

from typing import Any

import click
import sqlalchemy as sa

from amqpg.cli.terminal import UNREACHABLE, Commands, Failure
from amqpg.errors import describe
from amqpg_outbox.cli import dead, relay, status, tables
from amqpg_outbox.db import dialects


class _Commands(Commands):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except sa.exc.SQLAlchemyError as error:
            is_unreachable = isinstance(error, sa.exc.DBAPIError) and (
                error.connection_invalidated or dialects.is_from_connecting(error)
            )
            message = " ".join(describe(error).split())
            raise Failure(message, UNREACHABLE if is_unreachable else 1) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Run and look after a transactional outbox.

    \b
      export DATABASE_URL=postgresql+psycopg://localhost/shop AMQP_URL=amqp://localhost/
      amqpg-outbox create-tables
      amqpg-outbox relay --exchange shop.events
      amqpg-outbox status

    \b
    Exit codes:
      0  done
      1  refused or failed
      2  wrong usage
      3  no connection to the broker or the database
    """


main.add_command(tables.create_tables)
main.add_command(relay.relay)
main.add_command(status.status)
main.add_command(tables.skip)
main.add_command(tables.release)
main.add_command(tables.purge)
main.add_command(dead.dead)
