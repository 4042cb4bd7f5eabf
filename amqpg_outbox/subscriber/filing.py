"""The reader's transaction, which files a batch of messages in the inbox.

Each new event gets the next position, and goes to the back of its key's lane. A message whose
event is known already is a duplicate, or a copy that comes back from a retry queue or the dead
queue. Each such copy carries a ticket, so that only the latest one of an event counts.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

import amqpg
from amqpg.client.consuming import parking
from amqpg_outbox import message, telemetry
from amqpg_outbox.db.bulk import BulkInsert, IsEach, in_chunks
from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.inbox_tables import (
    PARKED,
    PARKING,
    RELEASED,
    fingerprint_of,
    inbox_lane_of,
)
from amqpg_outbox.db.text import storable_field
from amqpg_outbox.errors import InvalidEvent, OutboxError
from amqpg_outbox.subscriber.store import Store

# Of the standbys that could take over, the one that has most. Logical replicas and
# pg_receivewal do not count, and a user without pg_monitor sees none.
_STANDBY = sa.text("""
    SELECT max(flush_lsn - '0/0'),
           CASE WHEN count(*) > 0 THEN pg_current_wal_insert_lsn() - '0/0' END
    FROM pg_stat_replication
    WHERE state = 'streaming' AND replay_lsn IS NOT NULL AND NOT EXISTS (
        SELECT FROM pg_replication_slots WHERE slot_type = 'logical' AND active_pid = pid
    )
""")


class Superseded(OutboxError):
    """What this reader has filed is no longer the end of the inbox."""


class Replication(NamedTuple):
    """How far PostgreSQL's log has come, on the best standby and here."""

    standby: int
    primary: int


class _Arrival(NamedTuple):
    delivery: amqpg.Delivery
    fingerprint: str
    untyped_fingerprint: str
    lane: int
    event_id: str | None
    key: str | None


def fingerprints_of(
    subscriber: str, delivery: amqpg.Delivery, id: str | None = None
) -> tuple[str, str]:
    """With and without the type. A message that is no event is like no other."""
    try:
        tenant, event_id, type = message.identity_of(delivery, id or message.id_of(delivery))
    except InvalidEvent:
        return (unique := secrets.token_hex(16)), unique
    typed = fingerprint_of(subscriber, tenant, event_id, type)
    return typed, fingerprint_of(subscriber, tenant, event_id, None)


class Filing:
    """One reader's right to file, from now until another one takes it.

    Every transaction checks the reader's token and its last position. That stops a reader that
    has been replaced, and shows a failover that has lost some of what it filed.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._events = store, store.events
        self._token = secrets.token_hex(16)
        subscribers, waiting = store.tables.subscribers, store.tables.waiting
        self._is_our_row = subscribers.c.scope == store.scope
        self._is_current = sa.and_(
            self._is_our_row,
            subscribers.c.reader == self._token,
            subscribers.c.position == sa.bindparam("last"),
        )
        self._advancing = subscribers.update().where(self._is_current)
        self._finding = sa.select(*waiting.c["fingerprint", "lane", "state", "ticket"]).where(
            self._events.is_ours, IsEach(waiting.c.fingerprint)
        )
        names = ["fingerprint", "lane", "position", "event_id", "event_key", "attempts"]
        self._adding = BulkInsert(waiting, [*names, "message", "size"], scope=store.scope, due_ms=0)
        self._adding_keys = BulkInsert(
            store.tables.keys, ["lane", "position", "mark"], scope=store.scope, due_ms=Now()
        )
        self._is_on_disk = True
        self._position = store.write(self._begin)

    def file(self, deliveries: Sequence[amqpg.Delivery], *, durable: bool = True) -> None:
        """Unless it is `durable`, they may be acked only after `confirm`."""
        arrivals = [self._arrival(delivery) for delivery in deliveries]
        duplicates = self._store.write(
            lambda connection: self._file(connection, arrivals), durable=durable
        )
        self._position += len(arrivals)
        self._is_on_disk = durable
        telemetry.record_duplicates(self._store.name, duplicates)

    def confirm(self) -> Replication | None:
        """Raise `Superseded` unless the database still has all that was filed, on its disk."""

        def look(connection: sa.Connection) -> Replication | None:
            finding = sa.select(sa.func.count()).where(self._is_current)
            self._require(connection.scalar(finding, {"last": self._position}))
            return _replication(connection)

        def flush(connection: sa.Connection) -> Replication | None:
            """A durable commit takes all earlier ones along, if it has written."""
            same = {"last": self._position, "position": self._position}
            self._require(connection.execute(self._advancing, same).rowcount)
            return _replication(connection)

        replication = self._store.read(look) if self._is_on_disk else self._store.write(flush)
        self._is_on_disk = True
        return replication

    def _begin(self, connection: sa.Connection) -> int:
        subscribers = self._store.tables.subscribers
        self._store.register(connection)
        connection.execute(subscribers.update().where(self._is_our_row).values(reader=self._token))
        finding = sa.select(subscribers.c.position).where(self._is_our_row)
        return int(connection.execute(finding).scalar_one())

    def _require(self, is_current: object) -> None:
        if not is_current:
            raise Superseded("the database has gone back in time, or another reader has begun")

    def _arrival(self, delivery: amqpg.Delivery) -> _Arrival:
        id = self._store.decoding.id_of(delivery)
        fingerprint, untyped = fingerprints_of(self._store.name, delivery, id)
        # Nobody could name a message without an id, to release its key.
        key = message.key_of(delivery) if fingerprint != untyped else None
        lane = inbox_lane_of(self._store.scope, key, fingerprint)
        return _Arrival(delivery, fingerprint, untyped, lane, id, key)

    def _file(self, connection: sa.Connection, arrivals: list[_Arrival]) -> int:
        """Return the number of duplicates."""
        events, last = self._events, self._position
        advance = {"last": last, "position": last + len(arrivals)}
        self._require(connection.execute(self._advancing, advance).rowcount)
        keys = events.lock(connection, (arrival.lane for arrival in arrivals))
        # In this order: an event gets its dedup row before it leaves its lane.
        known = {
            row.fingerprint: row
            for chunk in in_chunks({arrival.fingerprint for arrival in arrivals})
            for row in connection.execute(self._finding, chunk)
        }
        seen = events.processed(connection, {each for a in arrivals for each in a[1:3]})
        rows: list[dict[str, Any]] = []
        duplicates = 0
        for position, arrival in enumerate(arrivals, last + 1):
            headers, row = arrival.delivery.headers, known.get(arrival.fingerprint)
            is_discard = message.DISCARDED in headers
            is_seen = arrival.fingerprint in seen or arrival.untyped_fingerprint in seen
            if is_seen or (row is not None and not _is_awaited(arrival, row)):
                duplicates += message.TICKET not in headers
            elif is_discard:
                events.discard(connection, arrival.fingerprint)
                seen.add(arrival.fingerprint)
            elif row is not None and row.state != RELEASED:
                self._wake(connection, arrival, row)
                seen.add(arrival.fingerprint)
            else:
                if row is not None:
                    events.delete(connection, [arrival.fingerprint])
                rows.append(self._row(connection, arrival, position))
                seen.add(arrival.fingerprint)
        if rows:
            if any(message.DISCARDED in arrival.delivery.headers for arrival in arrivals):
                keys = events.lock(connection, keys)  # some may have gone with their last events
            self._insert(connection, rows, set(keys))
        return duplicates

    def _row(self, connection: sa.Connection, arrival: _Arrival, position: int) -> dict[str, Any]:
        return {
            "fingerprint": arrival.fingerprint,
            "lane": arrival.lane,
            "position": position,
            "event_id": storable_field(connection, arrival.event_id),
            "event_key": storable_field(connection, arrival.key),
            "attempts": parking.failed_attempts(arrival.delivery),
            **self._events.store(connection, arrival.fingerprint, arrival.delivery.pack()),
        }

    def _insert(
        self, connection: sa.Connection, rows: list[dict[str, Any]], lanes: set[int]
    ) -> None:
        keys = []
        for row in rows:
            if row["lane"] not in lanes:
                lanes.add(row["lane"])
                key = {name: row[name] for name in ("lane", "position")}
                keys.append(key | {"mark": secrets.randbits(63)})
        self._adding.execute(connection, rows)
        self._adding_keys.execute(connection, keys)

    def _wake(self, connection: sa.Connection, arrival: _Arrival, row: sa.Row[Any]) -> None:
        """The event keeps its place, before the others of its key."""
        events, waiting = self._events, self._store.tables.waiting
        events.lock(connection, [row.lane])  # somebody may have edited the copy's key
        values: dict[str, Any] = {"due_ms": 0, "ticket": None}
        if row.state in (PARKING, PARKED):  # a replay, whose body somebody may have mended
            events.delete_parts(connection, [row.fingerprint])
            values |= events.store(connection, row.fingerprint, arrival.delivery.pack())
            values |= {"state": None, "failed_ms": None, "error": None}
            values["attempts"] = parking.failed_attempts(arrival.delivery)
        is_that_event = (events.is_ours, waiting.c.fingerprint == row.fingerprint)
        connection.execute(waiting.update().where(*is_that_event).values(values))
        events.refresh(connection, [row.lane])


def _replication(connection: sa.Connection) -> Replication | None:
    if connection.dialect.name != "postgresql":
        return None
    standby, primary = connection.execute(_STANDBY).one()
    return None if standby is None else Replication(int(standby), int(primary))


def _is_awaited(arrival: _Arrival, row: sa.Row[Any]) -> bool:
    """Whether a message whose event is in the inbox means more than a duplicate."""
    delivery = arrival.delivery
    if (ticket := delivery.headers.get(message.TICKET)) is not None:
        return bool(ticket == row.ticket)
    if row.state not in (PARKING, PARKED, RELEASED):
        return False
    # A tool may have dropped the ticket, but a relay does not address a queue. And an event with
    # no key has no order to break, so sending it anew may as well replay it.
    is_sent_anew = not delivery.redelivered and (delivery.exchange == "" or arrival.key is None)
    return is_sent_anew or parking.ORIGINAL_QUEUE in delivery.headers
