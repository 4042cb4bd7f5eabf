"""Gives a key's events their ids in the order of their commits.

Relays go by id, and `add` takes its id when it is called. That may be before the transaction has
changed, and so locked, its rows: another one may add later, and yet change them and commit first.
So just before a commit, keyed events that may have been overtaken are deleted and inserted again.
By then the transaction holds all its locks, and whoever had them before has committed.

That touches only the transaction's own rows, so it waits for nobody. Flushing or locking in `add`
would change the order in which the application takes its locks, and so bring new deadlocks.
Inserting only at the commit would leave it to us, not the database, to know what was rolled back.

SQLite needs none of this, since a transaction has the only write lock from its first `add` on.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from amqpg_outbox.db import dialects
from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.statements import is_in
from amqpg_outbox.db.upgrades import quoted_name

_MOVED_AT_ONCE = 100  # their payloads pass through memory

_BURN_CACHED_IDS = sa.text(
    "SELECT count(nextval(seqrelid)) FROM pg_sequence, generate_series(2, seqcache) "
    "WHERE seqrelid = CAST(pg_get_serial_sequence(:table, 'id') AS regclass)"
)


class _Added(NamedTuple):
    id: int
    lane: int
    ctid: str | None  # where PostgreSQL has put the row


_added: weakref.WeakKeyDictionary[Any, dict[Inserter, list[_Added]]] = weakref.WeakKeyDictionary()


class Inserter:
    """Inserts rows into one table of events."""

    def __init__(self, events: sa.Table) -> None:
        self.statement = events.insert().values(created_ms=Now()).inline()
        self._returning = self.statement.returning(events.c.id, sa.literal_column("ctid::text"))
        self._events = events
        self._insert_copy = events.insert().inline()
        finding = events.select().where(events.c.id.in_(sa.bindparam("ids", expanding=True)))
        self._find = finding.with_hint(events, "FORCE INDEX (PRIMARY)")
        self._delete = events.delete().where(events.c.id == sa.bindparam("id"))
        for event in ("commit", "prepare_twophase", "commit_twophase"):
            if not sa.event.contains(sa.Engine, event, _before_commit):
                sa.event.listen(sa.Engine, event, _before_commit)

    def insert(self, connection: sa.Connection, row: Mapping[str, Any]) -> None:
        if row["event_key"] is None or connection.dialect.name == "sqlite":
            connection.execute(self.statement, row)
            return
        if connection.dialect.name == "postgresql":
            id, ctid = connection.execute(self._returning, row).one()
        else:
            id, ctid = connection.execute(self.statement, row).lastrowid, None
        inserters = _added.setdefault(connection.get_transaction(), {})
        inserters.setdefault(self, []).append(_Added(id, row["lane"], ctid))

    def put_in_order(self, connection: sa.Connection, added: Sequence[_Added]) -> None:
        """MariaDB's default level cannot see whether they were overtaken, so it is not asked."""
        if connection.dialect.name != "postgresql":
            self._move_to_the_back(connection, added)
        elif self._may_be_overtaken(connection, added):
            burn_cached_ids(connection, self._events)
            connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
            self._move_to_the_back(connection, added)
            connection.exec_driver_sql("SET LOCAL enable_seqscan = DEFAULT")  # triggers may follow

    def _may_be_overtaken(self, connection: sa.Connection, added: Sequence[_Added]) -> bool:
        """The numbers are written into the statement, so that it is planned for today's table."""
        ids = ",".join([f"{row.id:d}" for row in added])
        lanes = ",".join({f"{row.lane:d}" for row in added})
        asking = (
            "SELECT CASE current_setting('transaction_isolation') WHEN 'read committed' THEN EXISTS"
            f" (SELECT FROM {quoted_name(connection, self._events)} WHERE lane IN ({lanes})"
            f" AND id > {added[0].id:d} AND id NOT IN ({ids})) ELSE true END"
        )
        return bool(connection.exec_driver_sql(asking).scalar())

    def _move_to_the_back(self, connection: sa.Connection, added: Sequence[_Added]) -> None:
        """Those that were rolled back with a savepoint are not found, and stay gone."""
        for start in range(0, len(added), _MOVED_AT_ONCE):
            found = self._take_out(connection, added[start : start + _MOVED_AT_ONCE])
            if copies := [dict(row) for row in sorted(found, key=lambda row: row["id"])]:
                for copy in copies:
                    del copy["id"]
                connection.execute(self._insert_copy, copies)

    def _take_out(
        self, connection: sa.Connection, added: Sequence[_Added]
    ) -> Sequence[sa.RowMapping]:
        events, ids = self._events, [row.id for row in added]
        if connection.dialect.name == "postgresql":
            # At SERIALIZABLE, reading an index or the table would conflict with every other `add`.
            places = sa.text("ctid = ANY(CAST(CAST(:ctids AS text[]) AS tid[]))")
            deleting = events.delete().where(places, is_in(events.c.id + 0, ids)).returning(events)
            ctids = [row.ctid for row in added]
            return connection.execute(deleting, {"ctids": ctids}).mappings().all()
        # Deleting a row that is not there would lock the gap, and hold up other inserts.
        rows = connection.execute(self._find, {"ids": ids}).mappings().all()
        if rows:
            connection.execute(self._delete, [{"id": row["id"]} for row in rows])
        return rows


def burn_cached_ids(connection: sa.Connection, events: sa.Table) -> None:
    """Make this connection's next id higher than any so far, though the sequence has a CACHE."""
    if connection.dialect.name == "postgresql":
        connection.execute(_BURN_CACHED_IDS, {"table": quoted_name(connection, events)})


def _before_commit(connection: sa.Connection, *details: object) -> None:
    transaction = connection.get_transaction()
    if transaction is None or transaction not in _added:
        return
    try:
        for inserter, added in _added.pop(transaction).items():
            inserter.put_in_order(connection, added)
    except BaseException as error:
        if dialects.is_aborted(error):  # so the commit will roll back, as it would without us
            return
        # An error from this hook bypasses SQLAlchemy's own rollback.
        with contextlib.suppress(Exception):
            connection.invalidate()
        raise
