"""Gives a key's events their ids in the order of their commits.

Relays go by id, and `add` takes its id when it is called. That may be before the transaction has
changed, and so locked, its rows: another one may add later, and yet change them and commit first.
So just before a commit, keyed events that may have been overtaken are deleted and inserted again.
By then the transaction holds all its locks, and whoever had them before has committed.

That touches only the transaction's own rows, so it waits for nobody. Flushing or locking in `add`
would change the order in which the application takes its locks, and so bring new deadlocks.
Inserting only at the commit would lose the events of one that goes past SQLAlchemy.

SQLite needs none of this, since a transaction has the only write lock from its first `add` on.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from amqpg_outbox.db import commits, dialects, driver, savepoints
from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.statements import is_in
from amqpg_outbox.db.upgrades import quoted_name

_MOVED_AT_ONCE = 100  # their payloads pass through memory
_IDS_PER_PLAN = 1024
_ADDING, _ASKING = "amqpg_outbox.adding", "amqpg_outbox.asking"

# Above READ COMMITTED, later commits cannot be seen.
_OVERTAKEN = (
    "SELECT 1 WHERE CASE current_setting('transaction_isolation') WHEN 'read committed' "
    "THEN EXISTS (SELECT FROM {table} WHERE {later}) ELSE true END"
)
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
        self._events = events
        self._insert_copy = events.insert().inline()
        finding = events.select().where(events.c.id.in_(sa.bindparam("ids", expanding=True)))
        self._find = finding.with_hint(events, "FORCE INDEX (PRIMARY)")
        self._delete = events.delete().where(events.c.id == sa.bindparam("id"))

    def insert(self, connection: sa.Connection, row: Mapping[str, Any]) -> None:
        """The row leaves out what is NULL."""
        dialect, events = connection.dialect, self._events
        statement = _insert(events, dialect, connection.schema_for_object(events), tuple(row))
        result = driver.execute(connection, _ADDING, statement.text, statement.values(row))
        if "event_key" not in row or dialect.name == "sqlite":
            return
        if dialect.name == "postgresql":
            id, ctid = result.fetchall()[0][0].split()
        else:
            id, ctid = result.lastrowid, None
        inserters = _added.setdefault(connection.get_transaction(), {})
        inserters.setdefault(self, []).append(_Added(int(id), row["lane"], ctid))
        commits.before_next(connection, before_commit)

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
        """A plan that was made while the table was small would be to read all of it.

        So the usual statement, which the driver prepares, changes every so many ids.
        """
        table, first = quoted_name(connection, self._events), added[0]
        if len(added) == 1:
            least_id = first.id - first.id % _IDS_PER_PLAN
            text = _ask_for_one(table, connection.dialect.paramstyle, least_id)
            values: tuple[int, ...] = first.lane, first.id
        else:
            ids = ",".join([f"{row.id:d}" for row in added])
            lanes = ",".join({f"{row.lane:d}" for row in added})
            later = f"lane IN ({lanes}) AND id > {first.id:d} AND id NOT IN ({ids})"
            text, values = _OVERTAKEN.format(table=table, later=later), ()
        return bool(driver.execute(connection, _ASKING, text, values).fetchall())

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


@functools.lru_cache(1024)
def _insert(
    events: sa.Table, dialect: sa.Dialect, schema: str | None, columns: tuple[str, ...]
) -> driver.Statement:
    table = sa.table(events.name, *[sa.column(c.name, c.type) for c in events.c], schema=schema)
    values: dict[str, Any] = {name: sa.bindparam(name) for name in columns}
    inserting = table.insert().values(created_ms=Now(), attempts=sa.literal_column("0"), **values)
    if "event_key" in columns and dialect.name == "postgresql":
        inserting = inserting.returning(sa.literal_column("id || ' ' || ctid"))
    return driver.Statement(inserting, dialect)


@functools.lru_cache(64)
def _ask_for_one(table: str, paramstyle: str, least_id: int) -> str:
    lane, id = ("$1", "$2") if paramstyle == "numeric_dollar" else ("%s", "%s")
    later = f"lane = {lane} AND id > {id} AND id > {least_id:d}"
    return _OVERTAKEN.format(table=table, later=later)


def before_commit(connection: sa.Connection) -> None:
    if (transaction := connection.get_transaction()) is None:
        return
    try:
        if followed := savepoints.of(connection):
            followed.write()
        for inserter, added in _added.pop(transaction, {}).items():
            inserter.put_in_order(connection, added)
    except BaseException as error:
        if dialects.is_aborted(error):  # so the commit will roll back, as it would without us
            return
        # After a failed commit, SQLAlchemy sends no rollback.
        with contextlib.suppress(Exception):
            connection.invalidate()
        raise
