"""`outbox`: adding events in the current atomic() block."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from datetime import datetime, timedelta

import sqlalchemy as sa
from django.db import connections

from amqpg_outbox.django import conf
from amqpg_outbox.django.borrowing import joined
from amqpg_outbox.errors import SetupError
from amqpg_outbox.event import Event, Identifier
from amqpg_outbox.outbox import Status


class DjangoOutbox:
    """`Outbox`, with `using=` in place of a session."""

    def add(
        self,
        type: str,
        payload: object,
        *,
        key: Identifier | None = None,
        tenant: Identifier | None = None,
        event_id: Identifier | None = None,
        headers: Mapping[str, str | int | bool] | None = None,
        correlation_id: Identifier | None = None,
        delay: float | timedelta | None = None,
        deliver_at: datetime | None = None,
        using: str | None = None,
    ) -> str:
        """Write an event in the current atomic() block, and return its id."""
        with _atomic_block(using) as connection:
            return conf.current().outbox.add(
                connection,
                type,
                payload,
                key=key,
                tenant=tenant,
                event_id=event_id,
                headers=headers,
                correlation_id=correlation_id,
                delay=delay,
                deliver_at=deliver_at,
            )

    def cancel(self, event_id: Identifier, *, using: str | None = None) -> bool:
        """Withdraw a scheduled event, in the current atomic() block. False if it is too late."""
        with _atomic_block(using) as connection:
            return conf.current().outbox.cancel(connection, event_id)

    def pending(self, *, using: str | None = None) -> list[Event]:
        with joined(conf.current().alias(using)) as connection:
            return conf.current().outbox.pending(connection)

    def scheduled(self, *, using: str | None = None) -> list[Event]:
        with joined(conf.current().alias(using)) as connection:
            return conf.current().outbox.scheduled(connection)

    def status(self, *, using: str | None = None) -> Status:
        with joined(conf.current().alias(using)) as connection:
            return conf.current().outbox.status(connection)


def _atomic_block(using: str | None) -> contextlib.AbstractContextManager[sa.Connection]:
    """A TestCase's own blocks do not count, or a test would pass where production is refused."""
    alias = conf.current().alias(using)
    if all(vars(block)["_from_testcase"] for block in connections[alias].atomic_blocks):
        raise SetupError(
            "an event must commit together with the writes that it reports; "
            f"call this inside transaction.atomic(using={alias!r})"
        )
    return joined(alias)


outbox = DjangoOutbox()
