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

from amqpg_outbox.db import commits, dialects, driver, prepared, savepoints
from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.statements import chunks, exact_name, is_in
from amqpg_outbox.db.upgrades import quoted_name

_MOVED_AT_ONCE = 100  # their payloads pass through memory
_IDS_PER_PLAN = 1024
_MOST_PREPARED = 8  # rows; each count of them is another statement
_ADDING, _ASKING, _MOVING = "amqpg_outbox.adding", "amqpg_outbox.asking", "amqpg_outbox.moving"

# Above READ COMMITTED, later commits cannot be seen.
_OVERTAKEN = (
    "SELECT 'yes' WHERE CASE current_setting('transaction_isolation') WHEN 'read committed' "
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
        self._copied = [column.name for column in events.c if column.name != "id"]

    def insert(self, connection: sa.Connection, row: Mapping[str, Any]) -> None:
        """The row leaves out what is NULL."""
        dialect, events = connection.dialect, self._events
        statement = _insert(events, dialect, connection.schema_for_object(events), tuple(row))
        values = statement.values(row)
        result = driver.execute(connection, _ADDING, statement.text, values, prepared.cursor_for)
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
        """Those that were rolled back with a savepoint are not found, and stay gone.

        MariaDB's default level cannot see whether they were overtaken, so it is not asked.
        """
        if connection.dialect.name != "postgresql":
            for some in chunks(added, _MOVED_AT_ONCE):
                self._move_on_mysql(connection, some)
        elif self._may_be_overtaken(connection, added):
            burn_cached_ids(connection, self._events)
            connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
            for some in chunks(added, _MOVED_AT_ONCE):
                self._move_on_postgresql(connection, some)
            connection.exec_driver_sql("SET LOCAL enable_seqscan = DEFAULT")  # triggers may follow

    def _may_be_overtaken(self, connection: sa.Connection, added: Sequence[_Added]) -> bool:
        """A plan that was made while the table was small would be to read all of it.

        So the usual statement, which the driver prepares, changes every so many ids.
        """
        table, first = quoted_name(connection, self._events), added[0].id
        values = (*[row.lane for row in added], *[row.id for row in added])
        if len(added) <= _MOST_PREPARED:
            least_id = first - first % _IDS_PER_PLAN
            text = _ask_with_parameters(table, connection.dialect.paramstyle, len(added), least_id)
        else:
            text, values = _ask(table, [f"{value:d}" for value in values], first), ()
        answer = driver.execute(connection, _ASKING, text, values, prepared.cursor_for)
        return bool(answer.fetchall())

    def _move_on_postgresql(self, connection: sa.Connection, added: Sequence[_Added]) -> None:
        """At SERIALIZABLE, reading an index or the table would conflict with every other `add`."""
        events, ids = self._events, [row.id for row in added]
        places = sa.text("ctid = ANY(CAST(CAST(:ctids AS text[]) AS tid[]))")
        deleting = events.delete().where(places, is_in(events.c.id + 0, ids)).returning(events)
        found = connection.execute(deleting, {"ctids": [row.ctid for row in added]}).mappings()
        rows = sorted(found, key=lambda row: row["id"])
        if copies := [{name: row[name] for name in self._copied} for row in rows]:
            connection.execute(self._insert_copy, copies)

    def _move_on_mysql(self, connection: sa.Connection, added: Sequence[_Added]) -> None:
        """Deleting a row that is not there would lock the gap, and hold up other inserts.

        So would INSERT ... SELECT, which locks the table's counter as well.
        """
        table, columns = quoted_name(connection, self._events), ", ".join(self._copied)
        ids = ",".join([f"{row.id:d}" for row in added])
        finding = f"SELECT id, {columns} FROM {table} FORCE INDEX (PRIMARY) WHERE id IN ({ids})"
        rows = sorted(driver.execute(connection, _MOVING, finding, ()).fetchall())
        for row in rows:
            driver.execute(connection, _MOVING, f"DELETE FROM {table} WHERE id = {row[0]:d}", ())
        place = "?" if connection.dialect.paramstyle == "qmark" else "%s"
        places = ",".join([place] * len(self._copied))
        inserting = f"INSERT INTO {table} ({columns}) VALUES ({places})"
        if len(rows) == 1:
            driver.execute(connection, _MOVING, inserting, tuple(rows[0][1:]))
        elif rows:
            connection.exec_driver_sql(inserting, [tuple(row[1:]) for row in rows])


def burn_cached_ids(connection: sa.Connection, events: sa.Table) -> None:
    """Make this connection's next id higher than any so far, though the sequence has a CACHE."""
    if connection.dialect.name == "postgresql":
        connection.execute(_BURN_CACHED_IDS, {"table": exact_name(connection, events)})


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
def _ask_with_parameters(table: str, paramstyle: str, rows: int, least_id: int) -> str:
    place = "${}" if paramstyle == "numeric_dollar" else "%s"
    return _ask(table, [place.format(number + 1) for number in range(2 * rows)], least_id)


def _ask(table: str, values: list[str], least_id: int) -> str:
    """`values` has the rows' lanes, and then their ids."""
    count = len(values) // 2
    first, *others = values[count:]
    later = f"lane IN ({','.join(values[:count])}) AND id > {first} AND id > {least_id:d}"
    if others:
        later += f" AND id NOT IN ({','.join(others)})"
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
