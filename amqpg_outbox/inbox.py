"""What a subscriber keeps in the database: the events it has processed, and those it has begun."""

from __future__ import annotations

from collections.abc import Iterator

import sqlalchemy as sa

from amqpg_outbox.db.clock import Now, check_seconds, to_ms
from amqpg_outbox.db.connections import PrivateConnection
from amqpg_outbox.db.dialects import is_duplicate
from amqpg_outbox.db.inbox_tables import define_inbox, fingerprint_of
from amqpg_outbox.db.statements import delete_by_key
from amqpg_outbox.event import Event

WEEK = 7 * 24 * 3600.0
_PURGE_BATCH = 500


class Inbox:
    """Adds its tables to `metadata`. Dedup rows are kept for `retention` seconds, or for ever."""

    def __init__(self, metadata: sa.MetaData, *, retention: float | None = WEEK) -> None:
        check_seconds("retention", [] if retention is None else [retention])
        self.retention = retention
        self.tables = define_inbox(metadata)
        processed = self.tables.processed
        self.insert = processed.insert().values(processed_ms=Now())
        self._find = sa.select(processed.c.fingerprint).where(
            processed.c.fingerprint == sa.bindparam("fingerprint")
        )

    def claim(self, connection: sa.Connection, subscriber: str, event: Event) -> bool:
        """Insert the dedup row. After False, which means a duplicate, roll back.

        A second copy waits here for the first one's transaction to end. A plain INSERT, unlike
        the forms that ignore conflicts, hides no other error.
        """
        try:
            connection.execute(self.insert, _identity(subscriber, event))
        except sa.exc.IntegrityError as error:
            if is_duplicate(error):
                return False
            raise
        return True

    def holds(self, connection: sa.Connection, subscriber: str, event: Event) -> bool:
        fingerprint = fingerprint_of(subscriber, event.tenant, event.id)
        return connection.scalar(self._find, {"fingerprint": fingerprint}) is not None

    def unfinished_starts(self, connection: sa.Connection, subscriber: str, event: Event) -> int:
        started = self.tables.started
        counting = sa.select(started.c.starts).where(self._is_started(subscriber, event))
        return connection.scalar(counting) or 0

    def note_start(self, connection: sa.Connection, subscriber: str, event: Event) -> None:
        started = self.tables.started
        if self.unfinished_starts(connection, subscriber, event):
            again = started.update().values(starts=started.c.starts + 1, started_ms=Now())
            connection.execute(again.where(self._is_started(subscriber, event)))
        else:
            first = started.insert().values(starts=1, started_ms=Now())
            connection.execute(first, _identity(subscriber, event))

    def note_end(self, connection: sa.Connection, subscriber: str, event: Event) -> None:
        connection.execute(self.tables.started.delete().where(self._is_started(subscriber, event)))

    def purge(self, database: PrivateConnection, subscriber: str, age: float) -> Iterator[int]:
        """Delete that subscriber's rows older than `age` seconds, yielding each batch's size."""
        processed, started = self.tables
        with database.use() as connection:
            limit = connection.execute(sa.select(Now())).scalar_one() - to_ms(age)
        for table, time in ((processed, processed.c.processed_ms), (started, started.c.started_ms)):
            finding = sa.select(table.c.fingerprint, time).order_by(time)
            finding = finding.where(table.c.subscriber == subscriber).limit(_PURGE_BATCH)
            since = 0  # skips what was just deleted, which stays in the index for a while
            while True:
                with database.use() as connection:
                    rows = connection.execute(finding.where(time.between(since, limit))).all()
                if not rows:
                    break
                with database.use() as connection:
                    old = [row.fingerprint for row in rows]
                    deleted = delete_by_key(connection, table, old, time <= limit)
                since = rows[-1][1]
                yield deleted

    def subscribers(self, connection: sa.Connection) -> list[str]:
        names = sa.union(*(sa.select(table.c.subscriber).distinct() for table in self.tables))
        return sorted(connection.scalars(names))

    def _is_started(self, subscriber: str, event: Event) -> sa.ColumnElement[bool]:
        fingerprint = fingerprint_of(subscriber, event.tenant, event.id)
        return self.tables.started.c.fingerprint == fingerprint


def _identity(subscriber: str, event: Event) -> dict[str, str | None]:
    return {
        "fingerprint": fingerprint_of(subscriber, event.tenant, event.id),
        "subscriber": subscriber,
        "tenant": event.tenant,
        "event_id": event.id,
    }
