"""`amqpg-outbox relay`. It runs unpatched, on threads, so any database driver will do."""

from __future__ import annotations

import logging
from typing import Any

import click

import amqpg
from amqpg.cli.terminal import json_option, log_to_stderr, on_stop_signal, report
from amqpg_outbox.cli.options import Database, amqp_option, connect, database_options, progress_bar
from amqpg_outbox.relay.relay import Relay
from amqpg_outbox.relay.sinks import AmqpSink

log = logging.getLogger("amqpg_outbox.relay")

_SECONDS = click.FloatRange(0.01, 86400)


@click.command(context_settings={"auto_envvar_prefix": "OUTBOX", "show_default": True})
@database_options
@amqp_option
@click.option("--exchange", required=True, show_envvar=True, help="The topic exchange for events.")
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    default=1000,
    show_envvar=True,
    help="The most events that await their confirms at once.",
)
@click.option(
    "--lease",
    type=_SECONDS,
    default=15.0,
    show_envvar=True,
    metavar="SECONDS",
    help="How long other relays wait before they take over from this one.",
)
@click.option(
    "--poll-interval",
    type=_SECONDS,
    default=1.0,
    show_envvar=True,
    metavar="SECONDS",
    help="The longest rest between two polls. Probes come every 1.2% of it.",
)
@click.option(
    "--listen",
    is_flag=True,
    show_envvar=True,
    help="Wake on PostgreSQL's NOTIFY, for an application with Outbox(notify=True).",
)
@click.option(
    "--drop-undeliverable",
    is_flag=True,
    show_envvar=True,
    help="Delete events that no queue takes, and do not keep them in the dead table.",
)
@click.option("--once", is_flag=True, help="Deliver what is due, and exit.")
@json_option
def relay(
    database: Database,
    url: str | None,
    exchange: str,
    listen: bool,
    once: bool,
    as_json: bool,
    **tuning: Any,
) -> None:
    """Publish committed events until SIGTERM or Ctrl-C.

    It then finishes what is in flight and hands its shards over. Run as many as you like.
    """
    log_to_stderr("info")
    outbox = database.outbox(notify=listen)
    sink = AmqpSink(connect(url), exchange)
    relay = Relay(outbox, database.engine_with(*outbox.tables), sink, **tuning)
    if once:
        with progress_bar("delivering") as bar:
            count = relay.run_once(bar.update)
        report(as_json, {"delivered": count}, f"delivered {count}")
        return
    on_stop_signal(relay.request_stop)
    with relay:
        log.info("relaying %s to the exchange %r", outbox.tables.events.fullname, exchange)
        # A wrong password ends the command. A broker that is down is waited for.
        while not relay.wait(0.1):
            if isinstance(relay.last_error, amqpg.AuthenticationError | amqpg.TLSError):
                raise relay.last_error
    log.info("stopped")
