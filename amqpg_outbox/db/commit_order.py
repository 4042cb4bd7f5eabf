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
from amqpg_outbox.db.statements import delete_by_key, has_id_in, is_in
from amqpg_outbox.db.upgrades import quoted_name

_MOVED_AT_ONCE = 100  # their payloads pass through memory

_ISOLATION = sa.func.current_setting("transaction_isolation")
_BURN_CACHED_IDS = sa.text(
    "SELECT count(nextval(seqrelid)) FROM pg_sequence, generate_series(2, seqcache) "
    "WHERE seqrelid = CAST(pg_get_serial_sequence(:table, 'id') AS regclass)"
)


class _Added(NamedTuple):
    id: int
    lane: int
    ctid: str | None  # where PostgreSQL has put the row


_added: weakref.WeakKeyDictionary[Any, dict[sa.Table, list[_Added]]] = weakref.WeakKeyDictionary()


class Inserter:
    """Inserts rows into one table of events."""

    def __init__(self, events: sa.Table) -> None:
        self.statement = events.insert().values(created_ms=Now()).inline()
        self._returning = self.statement.returning(events.c.id, sa.literal_column("ctid::text"))
        self._events = events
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
        tables = _added.setdefault(connection.get_transaction(), {})
        tables.setdefault(self._events, []).append(_Added(id, row["lane"], ctid))


def burn_cached_ids(connection: sa.Connection, events: sa.Table) -> None:
    """Make this connection's next id higher than any so far, though the sequence has a CACHE."""
    if connection.dialect.name == "postgresql":
        connection.execute(_BURN_CACHED_IDS, {"table": quoted_name(connection, events)})


def _before_commit(connection: sa.Connection, *details: object) -> None:
    transaction = connection.get_transaction()
    if transaction is None or transaction not in _added:
        return
    try:
        for events, added in _added.pop(transaction).items():
            if connection.dialect.name != "postgresql" or _is_overtaken(connection, events, added):
                _move_to_the_back(connection, events, added)
    except BaseException as error:
        if dialects.is_aborted(error):  # so the commit will roll back, as it would without us
            return
        # An error from this hook bypasses SQLAlchemy's own rollback.
        with contextlib.suppress(Exception):
            connection.invalidate()
        raise


def _is_overtaken(connection: sa.Connection, events: sa.Table, added: Sequence[_Added]) -> bool:
    """Only READ COMMITTED can see that. MariaDB's default level cannot, so it is not asked."""
    ids = [row.id for row in added]
    later = sa.exists().where(
        is_in(events.c.lane, list({row.lane for row in added})),
        events.c.id > sa.literal(min(ids), sa.BigInteger, literal_execute=True),
        ~has_id_in(events, ids),
    )
    asking = sa.select(sa.case((_ISOLATION == "read committed", later), else_=sa.true()))
    return bool(connection.scalar(asking))


def _move_to_the_back(connection: sa.Connection, events: sa.Table, added: Sequence[_Added]) -> None:
    """Those that were rolled back with a savepoint are not found, and stay gone."""
    if connection.dialect.name == "postgresql":
        burn_cached_ids(connection, events)
        connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
    for start in range(0, len(added), _MOVED_AT_ONCE):
        if rows := _take_out(connection, events, added[start : start + _MOVED_AT_ONCE]):
            rows = sorted(rows, key=lambda row: row["id"])
            copies = [{name: value for name, value in row.items() if name != "id"} for row in rows]
            connection.execute(events.insert(), copies)
    if connection.dialect.name == "postgresql":  # deferred triggers are yet to run
        connection.exec_driver_sql("SET LOCAL enable_seqscan = DEFAULT")


def _take_out(
    connection: sa.Connection, events: sa.Table, added: Sequence[_Added]
) -> Sequence[sa.RowMapping]:
    ids = [row.id for row in added]
    if connection.dialect.name == "postgresql":
        # At SERIALIZABLE, reading an index or the table would conflict with every other `add`.
        places = sa.text("ctid = ANY(CAST(CAST(:ctids AS text[]) AS tid[]))")
        deleting = events.delete().where(places, is_in(events.c.id + 0, ids)).returning(events)
        return connection.execute(deleting, {"ctids": [row.ctid for row in added]}).mappings().all()
    # Deleting a row that is not there would lock the gap, and with it other transactions' inserts.
    finding = events.select().where(has_id_in(events, ids))
    rows = connection.execute(finding.with_hint(events, "FORCE INDEX (PRIMARY)")).mappings().all()
    if rows:
        delete_by_key(connection, events, [row["id"] for row in rows])
    return rows
