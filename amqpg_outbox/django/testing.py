"""For an application's tests. They need no broker, and never reach the one in the settings."""

from __future__ import annotations

import contextlib

from django.db.transaction import atomic

import amqpg
from amqpg.broker import Broker
from amqpg_outbox.django import conf, handlers, running
from amqpg_outbox.django.borrowing import joined


def deliver(*, raise_errors: bool = True, skip_delays: bool = False) -> int:
    """Relay and handle the pending events, and those that handlers add, and count those handled.

    What first failed an attempt is raised. `skip_delays` runs scheduled events and retries now.
    """
    settings, total = conf.current(), 0
    failure: Exception | None = None
    with contextlib.ExitStack() as stack:
        broker = stack.enter_context(Broker.in_memory(port=0))
        connection = stack.enter_context(amqpg.Connection(broker.url))
        databases = {}
        for alias in settings.aliases:
            stack.enter_context(atomic(alias))
            databases[alias] = stack.enter_context(joined(alias))
        relays = {alias: running.relay(alias, connection) for alias in databases}
        subscribers = {
            running.subscriber(name, connection): queue.alias
            for name, queue in handlers.queues.items()
        }
        try:
            while True:
                for alias, relay in relays.items():
                    relay.run_once(skip_delays=skip_delays, connection=databases[alias])
                handled = sum(
                    each.drain(
                        raise_errors=raise_errors,
                        skip_delays=skip_delays,
                        connection=databases[alias],
                    )
                    for each, alias in subscribers.items()
                )
                if not handled:
                    break
                total += handled
        except Exception as error:  # raised outside the blocks, which keep what has been done
            failure = error
    if failure is not None:
        raise failure
    return total


def clear() -> None:
    """Empty the tables. They have no models, so a TransactionTestCase's flush passes them over."""
    settings = conf.current()
    for alias in settings.aliases:
        with atomic(alias), joined(alias) as connection:
            for table in settings.tables:
                connection.execute(table.delete())
