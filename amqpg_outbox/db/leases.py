"""Which relay serves which shards.

Each relay has a row that says when its lease ends, and a shard belongs to the relay that it
names for as long as that lease lasts. The living relays, sorted by id, divide the shards into
equal runs. Each gives up what lies outside its run and takes what is free inside it.

Leases only keep relays from doing the same work. The order of a key does not rest on them.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
import uuid

import sqlalchemy as sa

from amqpg_outbox.db.clock import Now, to_ms
from amqpg_outbox.db.connections import PrivateConnection
from amqpg_outbox.db.tables import SHARDS, OutboxTables


class Leases:
    """One relay's side. A `greedy` one takes every free shard, not only its share."""

    def __init__(
        self, tables: OutboxTables, database: PrivateConnection, seconds: float, *, greedy: bool
    ) -> None:
        self._relays, self._shards = tables.relays, tables.shards
        self._database = database
        self._seconds = seconds
        self._greedy = greedy
        self.id = uuid.uuid4().hex
        self._renewed: float | None = None
        relays = tables.relays
        self._living = sa.select(relays.c.id).where(relays.c.expires_ms >= Now())
        self._listing = tables.shards.select()
        self._expiry = Now() + to_ms(seconds)
        self._renewal = (
            relays.update().where(relays.c.id == self.id).values(expires_ms=self._expiry)
        )

    def balance(self) -> list[int]:
        """Renew the lease if that is due, move toward a fair share, and return the shards held."""
        if self._renewed is None or time.monotonic() - self._renewed >= self._seconds / 4:
            self._renew()
        with self._database.read() as connection:
            living = sorted({self.id, *connection.scalars(self._living)})
            owners = self._owners(connection)
        if len(owners) < SHARDS:
            self._add_shards([shard for shard in range(SHARDS) if shard not in owners])
        share = range(SHARDS) if self._greedy else _share(living.index(self.id), len(living))
        surplus = [s for s, owner in owners.items() if owner == self.id and s not in share]
        free = [shard for shard in share if owners.get(shard) not in living]
        for change, shards in ((self._release, surplus), (self._take, free)):
            if shards:
                with self._database.use() as connection:
                    change(connection, shards)
                    owners = self._owners(connection)
        return sorted(shard for shard, owner in owners.items() if owner == self.id)

    def leave(self) -> None:
        """End the lease now, so that the others need not wait for it."""
        if self._renewed is not None:
            self._renewed = None
            with self._database.use() as connection:
                connection.execute(self._relays.delete().where(self._relays.c.id == self.id))

    def _renew(self) -> None:
        relays, expiry, now = self._relays, self._expiry, time.monotonic()
        with self._database.use() as connection:
            if not connection.execute(self._renewal).rowcount:
                # In this order, so that two relays that join never wait for each other's row.
                connection.execute(relays.delete().where(relays.c.expires_ms < Now()))
                joining = relays.insert().values(id=self.id, name=relay_name(), expires_ms=expiry)
                connection.execute(joining)
        self._renewed = now

    def _owners(self, connection: sa.Connection) -> dict[int, str | None]:
        return dict(connection.execute(self._listing).all())

    def _add_shards(self, numbers: list[int]) -> None:
        # Another relay may be first.
        with contextlib.suppress(sa.exc.IntegrityError), self._database.use() as connection:
            connection.execute(self._shards.insert().values([{"shard": n} for n in numbers]))

    def _release(self, connection: sa.Connection, numbers: list[int]) -> None:
        shards = self._shards
        ours = shards.c.shard.in_(numbers) & (shards.c.relay_id == self.id)
        connection.execute(shards.update().where(ours).values(relay_id=None))

    def _take(self, connection: sa.Connection, numbers: list[int]) -> None:
        shards = self._shards
        free = shards.c.relay_id.is_(None) | shards.c.relay_id.not_in(self._living)
        taking = shards.update().where(shards.c.shard.in_(numbers), free)
        connection.execute(taking.values(relay_id=self.id))


def relay_name() -> str:
    return f"{socket.gethostname()[:200]}:{os.getpid()}"


def _share(rank: int, relays: int) -> range:
    return range(rank * SHARDS // relays, (rank + 1) * SHARDS // relays)
