"""Keeps the relays of one outbox to one destination, since each sends only its share of the events.

One row names the destination, and every relay that agrees with it renews it, in an outage too.
Once none does, the next relay names its own.

An address does not tell whether two relays have the same broker: one cluster has many, and
`localhost` is many brokers. So the first relay leaves a mark on its broker, and the row names it.
"""

from __future__ import annotations

import contextlib
import time
import uuid
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db.clock import Now, to_ms
from amqpg_outbox.db.connections import PrivateConnection
from amqpg_outbox.db.leases import relay_name
from amqpg_outbox.db.tables import OutboxTables
from amqpg_outbox.errors import SetupError
from amqpg_outbox.relay.sinks import AmqpSink, Sink, destination_of


class Destination:
    """One relay's side."""

    def __init__(
        self, tables: OutboxTables, database: PrivateConnection, sink: Sink, seconds: float
    ) -> None:
        self._table, self._relays, self._events = tables.destination, tables.relays, tables.events
        self._database = database
        self._name = destination_of(sink)
        self._broker = sink if isinstance(sink, AmqpSink) else None
        self._seconds = seconds
        self._expiry = Now() + to_ms(seconds)
        self._token: str | None = None  # the row's, while this relay agrees with it
        self._mark: str | None = None
        self._renewal_due = 0.0

    def require(self) -> None:
        """Raise `SetupError` if a living relay has another destination. The sink must be open."""
        self.renew()
        while self._token is None:
            self._join()

    def renew(self) -> None:
        table, now = self._table, time.monotonic()
        if self._token is None or now < self._renewal_due:
            return
        later = sa.case((table.c.expires_ms > self._expiry, table.c.expires_ms), else_=self._expiry)
        renewal = table.update().where(table.c.token == self._token)
        with self._database.use() as connection:
            if not connection.execute(
                renewal.values(expires_ms=later, relay=relay_name())
            ).rowcount:
                self._token = None
        self._renewal_due = now + self._seconds / 4

    def leave(self) -> bool:
        """Call this once the lease is given up. Says whether this relay was the last."""
        token, self._token = self._token, None
        if token is None:
            return False
        is_last = ~sa.exists().where(self._relays.c.expires_ms >= Now())
        with self._database.use() as connection:
            leaving = self._table.delete().where(self._table.c.token == token, is_last)
            return bool(connection.execute(leaving).rowcount)

    def remove_mark(self) -> None:
        if self._broker is not None and self._mark is not None:
            self._broker.remove_mark(self._mark)

    def _join(self) -> None:
        """It may have to be called again, since other relays change the row meanwhile."""
        row = self._read()
        if row is not None and self._agrees_with(row):
            if self._broker is not None and row.mark is not None:
                self._broker.leave_mark(row.mark)  # so that it comes back after a restart
            self._token, self._mark, self._renewal_due = row.token, row.mark, 0.0
            self.renew()
        elif row is None or row.expires_ms < row.now:
            self._replace(row)
        elif (again := self._read()) is not None and again.token == row.token:
            where = " on another broker or virtual host" if row.name == self._name else ""
            raise SetupError(
                f"the relay {row.relay} sends {self._events.fullname} to {row.name}{where}, so "
                f"this one, which sends to {self._name}, does not work until that has stopped; "
                "for two destinations, give each an Outbox with a name of its own"
            )

    def _agrees_with(self, row: sa.Row[Any]) -> bool:
        if row.name != self._name:
            return False
        return self._broker is None or row.mark is None or self._broker.has_mark(row.mark)

    def _read(self) -> sa.Row[Any] | None:
        with self._database.read() as connection:
            return connection.execute(sa.select(self._table, Now().label("now"))).first()

    def _replace(self, old: sa.Row[Any] | None) -> None:
        table, token, now = self._table, uuid.uuid4().hex, time.monotonic()
        self._mark = None if self._broker is None else self._broker.leave_mark()
        ours = {"token": token, "name": self._name, "mark": self._mark, "relay": relay_name()}
        if old is None:
            claim: sa.Insert | sa.Update = table.insert().values(id=1)
        else:
            claim = table.update().where(table.c.token == old.token, table.c.expires_ms < Now())
        try:
            with contextlib.suppress(sa.exc.IntegrityError):  # another relay was first
                with self._database.use() as connection:
                    won = connection.execute(claim.values(expires_ms=self._expiry, **ours)).rowcount
                self._token, self._renewal_due = token if won else None, now + self._seconds / 4
        finally:
            if self._token is None:
                self.remove_mark()
