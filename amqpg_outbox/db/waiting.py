"""The events that wait in an inbox, and their keys.

A lane has a row in the keys table for as long as it has events. That row is due when the lane's
first event is, and never while that one is parked. So finding work costs the same however long
a key's backlog is. Whoever changes a lane's events locks its key first, and keys are locked in
ascending order.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from amqpg_outbox.db.bulk import IsEach, in_chunks
from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.dialects import MYSQL
from amqpg_outbox.db.inbox_tables import PARKED, PARKING, RELEASED, RETRYING, InboxTables

# A larger message is stored in parts and loaded only to be handled. So a page of events is small,
# and no statement outgrows what a server takes.
SMALL_MESSAGE = 16 * 2**10
_PART = 2**20


class WaitingEvent(NamedTuple):
    """What a turn reads of a row. These fields are several times quicker than a `Row`'s."""

    lane: int
    fingerprint: str
    event_id: str | None
    event_key: str | None
    message: bytes | None  # or else it is in parts
    state: str | None
    attempts: int
    error: str | None
    ticket: str | None


class WaitingEvents:
    """The statements on one subscriber's rows. Each runs in the caller's transaction."""

    def __init__(self, tables: InboxTables, scope: int) -> None:
        self.tables, self.scope = tables, scope
        waiting, keys, processed = tables.waiting, tables.keys, tables.processed
        self.is_ours = waiting.c.scope == scope
        locking = sa.select(keys.c.lane, keys.c.claim).where(IsEach(keys.c.lane))
        for dialect in MYSQL:  # which would scan a small table, and wait for other rows' locks
            locking = locking.with_hint(keys, "FORCE INDEX (PRIMARY)", dialect)
        self._locking = locking.order_by(keys.c.lane).with_for_update()
        self._processed = sa.select(processed.c.fingerprint).where(IsEach(processed.c.fingerprint))
        self._deleting = waiting.delete().where(self.is_ours, IsEach(waiting.c.fingerprint))
        in_lane = waiting.c.lane == keys.c.lane

        def of_first(value: sa.ColumnElement[Any]) -> sa.ScalarSelect[Any]:
            first = sa.select(value).where(in_lane).order_by(waiting.c.position).limit(1)
            return first.correlate(keys).scalar_subquery()

        # NOT EXISTS could be planned as a join that reads every event.
        is_empty = of_first(waiting.c.position).is_(None)
        self._dropping = keys.delete().where(IsEach(keys.c.lane), is_empty)
        # A key whose turn is over goes behind those that have waited meanwhile.
        due = sa.case((waiting.c.due_ms < Now(), Now()), else_=waiting.c.due_ms)
        self._refreshing = (
            keys.update()
            .where(IsEach(keys.c.lane))
            .values(due_ms=of_first(due), position=of_first(waiting.c.position))
        )
        self._unclaiming = self._refreshing.values(
            process_id=None, claim=None, claimed_ms=None, crashed_ms=sa.bindparam("crashed")
        )

    def lock(self, connection: sa.Connection, lanes: Iterable[int]) -> dict[int, str | None]:
        """Lock the keys that exist, and return the claim on each."""
        return {
            lane: claim
            for chunk in in_chunks(sorted(set(lanes)))
            for lane, claim in connection.execute(self._locking, chunk).all()
        }

    def refresh(self, connection: sa.Connection, lanes: Iterable[int]) -> None:
        """Make locked keys follow their events again."""
        self._follow(connection, lanes, self._refreshing, {})

    def unclaim(
        self, connection: sa.Connection, lanes: Iterable[int], crashed_ms: int | None = None
    ) -> None:
        """Refresh locked keys, and free them for any process."""
        self._follow(connection, lanes, self._unclaiming, {"crashed": crashed_ms})

    def processed(self, connection: sa.Connection, fingerprints: Iterable[str]) -> set[str]:
        """Those that have a dedup row."""
        return {
            fingerprint
            for chunk in in_chunks(fingerprints)
            for fingerprint in connection.scalars(self._processed, chunk).all()
        }

    def delete(self, connection: sa.Connection, fingerprints: Iterable[str]) -> None:
        for chunk in in_chunks(fingerprints):
            connection.execute(self._deleting, chunk)

    def release(self, connection: sa.Connection, fingerprints: Collection[str]) -> int:
        """Take parked events out of their lanes, so that their keys move on."""
        waiting, released = self.tables.waiting, 0
        are_parked = (self.is_ours, IsEach(waiting.c.fingerprint))
        finding = sa.select(waiting.c.fingerprint, waiting.c.lane).where(
            *are_parked, waiting.c.state.in_([PARKING, PARKED])
        )
        for chunk in in_chunks(fingerprints):
            lanes = self.lock(connection, (row.lane for row in connection.execute(finding, chunk)))
            rows = [row for row in connection.execute(finding, chunk) if row.lane in lanes]
            found = [row.fingerprint for row in rows]
            leaving = waiting.update().where(*are_parked)
            leaving = leaving.values(
                state=RELEASED, lane=None, due_ms=None, message=None, size=0, failed_ms=Now()
            )
            connection.execute(leaving, {"each": found})
            self.delete_parts(connection, found)
            self.refresh(connection, lanes)
            released += len(found)
        return released

    def discard(self, connection: sa.Connection, fingerprint: str) -> None:
        """Release a parked event, and no longer count it as parked."""
        self.release(connection, [fingerprint])
        waiting = self.tables.waiting
        is_that = (self.is_ours, waiting.c.fingerprint == fingerprint, waiting.c.state == RELEASED)
        connection.execute(waiting.update().where(*is_that).values(error=None))

    def hasten_retries(self, connection: sa.Connection) -> None:
        waiting = self.tables.waiting
        is_retrying = self.is_ours & (waiting.c.state == RETRYING)
        lanes = self.lock(
            connection, connection.scalars(sa.select(waiting.c.lane).where(is_retrying))
        )
        connection.execute(waiting.update().where(is_retrying).values(due_ms=0))
        self.refresh(connection, lanes)

    def count_parked_keys(self, connection: sa.Connection) -> int:
        waiting = self.tables.waiting
        is_held = (self.is_ours, waiting.c.state == PARKED, waiting.c.event_key.is_not(None))
        return connection.execute(sa.select(sa.func.count()).where(*is_held)).scalar_one()

    def totals(self, connection: sa.Connection) -> tuple[int, int]:
        """How many events wait, and their bytes."""
        waiting = self.tables.waiting
        summing = sa.select(sa.func.count(), sa.func.coalesce(sa.func.sum(waiting.c.size), 0))
        summing = summing.where(self.is_ours, waiting.c.lane.is_not(None))
        count, size = connection.execute(summing).one()
        return count, int(size)

    def store(self, connection: sa.Connection, fingerprint: str, message: bytes) -> dict[str, Any]:
        """Store what does not fit the event's row, and return the values for that row."""
        if len(message) <= SMALL_MESSAGE:
            return {"message": message, "size": len(message)}
        for number, start in enumerate(range(0, len(message), _PART)):
            part = {"number": number, "data": message[start : start + _PART]}
            connection.execute(
                self.tables.parts.insert(),
                {"fingerprint": fingerprint, "scope": self.scope, **part},
            )
        return {"message": None, "size": len(message)}

    def load_parts(self, connection: sa.Connection, fingerprint: str) -> bytes:
        """Empty if the event has gone."""
        parts = self.tables.parts
        finding = sa.select(parts.c.data).order_by(parts.c.number)
        finding = finding.where(parts.c.fingerprint == fingerprint, parts.c.scope == self.scope)
        return b"".join(connection.scalars(finding))

    def delete_parts(self, connection: sa.Connection, fingerprints: Iterable[str]) -> None:
        parts = self.tables.parts
        for chunk in in_chunks(fingerprints):
            ours = (parts.c.scope == self.scope, IsEach(parts.c.fingerprint))
            connection.execute(parts.delete().where(*ours), chunk)

    def _follow(
        self,
        connection: sa.Connection,
        lanes: Iterable[int],
        updating: sa.Update,
        values: dict[str, Any],
    ) -> None:
        for chunk in in_chunks(lanes):
            if connection.execute(self._dropping, chunk).rowcount < len(chunk["each"]):
                connection.execute(updating, chunk | values)
