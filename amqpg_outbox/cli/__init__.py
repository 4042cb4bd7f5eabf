"""The `amqpg-outbox` command."""

from __future__ import annotations

from typing import Any

import click
import sqlalchemy as sa

import amqpg
from amqpg_outbox.cli import dead, relay, tables
from amqpg_outbox.cli.output import printable
from amqpg_outbox.errors import describe


class _OneLineErrors(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except amqpg.Error as error:
            raise click.ClickException(printable(str(error))) from None
        except sa.exc.SQLAlchemyError as error:
            raise click.ClickException(printable(" ".join(describe(error).split()))) from None


@click.group(cls=_OneLineErrors, context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Run and look after a transactional outbox.

    \b
      export DATABASE_URL=postgresql+psycopg://localhost/shop AMQP_URL=amqp://localhost/
      amqpg-outbox create-tables
      amqpg-outbox relay --exchange shop.events
      amqpg-outbox status

    The exit code is 0 for success, 1 for a failure and 2 for wrong usage.
    """


main.add_command(tables.create_tables)
main.add_command(relay.relay)
main.add_command(tables.status)
main.add_command(tables.skip)
main.add_command(tables.purge)
main.add_command(dead.dead)
