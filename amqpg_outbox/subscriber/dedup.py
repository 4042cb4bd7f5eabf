"""An attempt's own statements: its dedup rows, and the check before its commit.

The dedup row comes first, so two runs of one event cannot overlap. Before the commit, one query
shows that the row is still there, that the key is still this process's, and that the event
before has its dedup row. Nobody can get past the event between that query and the commit.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import Session

from amqpg_outbox.db import commits, dialects, driver, marks, round_trips
from amqpg_outbox.db.bulk import BulkInsert, is_listed
from amqpg_outbox.db.clock import Now
from amqpg_outbox.db.inbox_tables import InboxTables
from amqpg_outbox.db.plans import Planned
from amqpg_outbox.db.statements import is_in
from amqpg_outbox.db.text import storable_field
from amqpg_outbox.errors import TransactionEnded
from amqpg_outbox.event import Event
from amqpg_outbox.subscriber.endings import Ending

_COLUMNS = ("fingerprint", "subscriber", "tenant", "event_id")

_ROLLED_BACK = "the database rolled back the handler's transaction"
# Only an error keeps PostgreSQL from a COMMIT that it has been sent. Its log shows these.
_NOT_HELD = "amqpg_outbox: the dedup row has gone"
_OUT_OF_TURN = "amqpg_outbox: the event is out of turn"


class Fence(NamedTuple):
    """What must hold for one key's events to commit. A turn's first is its own `previous`."""

    fingerprints: Sequence[str]
    previous: str
    lane: int
    claim: str
    mark: int

    def values(self, place: int = 0) -> dict[str, Any]:
        """For a statement about one of the events."""
        own, previous, lane, claim, _ = self
        return {"fingerprint": own[place], "previous": previous, "lane": lane, "claim": claim}


class DedupRows:
    """Those of one attempt, on its connection."""

    def __init__(
        self, connection: sa.Connection, tables: InboxTables, fences: Sequence[Fence]
    ) -> None:
        self._connection, self._tables, self._fences = connection, tables, fences
        schema = connection.schema_for_object(tables.processed)
        self._statements = _compile(tables.processed, tables.keys, connection.dialect, schema)
        self._round_trips = round_trips.of(connection)

    def insert(self, subscriber: str, events: Sequence[Event]) -> Ending | None:
        """Take the first key's mark as well. Return why the handler may not run, if so.

        A plain INSERT, unlike the forms that ignore conflicts, hides no other error.
        """
        connection, mark = self._connection, self._fences[0].mark
        fingerprints = [each for fence in self._fences for each in fence.fingerprints]
        first, *others = [
            {
                "fingerprint": fingerprint,
                "subscriber": subscriber,
                "tenant": storable_field(connection, event.tenant),
                "event_id": storable_field(connection, event.id),
            }
            for event, fingerprint in zip(events, fingerprints, strict=True)
        ]
        if connection.dialect.name in dialects.MYSQL and not marks.take_on_mysql(connection, mark):
            return Ending.BLOCKED
        inserting, trips = self._statements.inserting, self._round_trips
        values = inserting.values({**first, "mark": mark})
        try:
            if trips is None:
                cursor = driver.execute(connection, "amqpg_outbox.dedup", inserting.text, values)
                count = cursor.rowcount
            else:
                count = trips.begin_with(self._statements.beginning.text_for(trips), values)
            if not count:
                return Ending.BLOCKED
            if others:
                self._statements.inserting_many.execute(connection, others)
        except sa.exc.IntegrityError as error:
            if dialects.is_duplicate(error):
                return Ending.DUPLICATE
            raise
        return None

    def look_ahead(self) -> Ending | None:
        """Why the handler may not run, if so, when the rows are to follow it."""
        for fence in self._fences:
            for place in range(len(fence.fingerprints)):
                is_done, follows, is_claimed = self._look(fence, place)
                if is_done:
                    return Ending.DUPLICATE
                if not (is_claimed and (follows or fence.previous == fence.fingerprints[0])):
                    return Ending.OUT_OF_TURN
        return None

    def commit(self, session: Session, *, is_ours: bool) -> Ending:
        """Commit if it is every event's turn. `is_ours`: the session's commit is the connection's.

        A database error that the handler swallowed may have ended the transaction. PostgreSQL
        would then answer COMMIT with a silent rollback, and MariaDB would commit only the later
        writes. After a deadlock this check would not do, as the row that it finds may be another
        copy's, so `dialects.rollbacks_raised` is needed too.
        """
        if is_ours and self._round_trips is not None:
            return self._check_in_commit(session, self._round_trips)
        is_held, is_in_turn = self._check()
        if not is_held:
            raise TransactionEnded(_ROLLED_BACK)
        if not is_in_turn:
            return Ending.OUT_OF_TURN
        session.commit()
        return Ending.DONE

    def _check_in_commit(self, session: Session, trips: round_trips.RoundTrips) -> Ending:
        fences, pooled = self._fences, self._connection.connection
        if len(fences) == 1:
            insisting, values = self._statements.insisting, fences[0].values()
        else:
            insisting, needs = self._statements.insisting_on_many, _Needs.of(fences)
            values = {name: ",".join(map(str, each)) for name, each in needs._asdict().items()}
            values["fingerprint"] = fences[0].fingerprints[0]
            values["count"] = len(needs.before) + len(needs.lanes)

        def commit() -> None:
            del commits.substitutes[pooled]  # a pool may commit again when it takes it back
            trips.commit_with(insisting.text_for(trips), values)

        commits.substitutes[pooled] = commit
        try:
            session.commit()
        except sa.exc.DataError as error:
            if _OUT_OF_TURN in str(error.orig):
                return Ending.OUT_OF_TURN
            if _NOT_HELD in str(error.orig):
                raise TransactionEnded(_ROLLED_BACK) from None
            raise
        finally:
            commits.substitutes.pop(pooled, None)
        return Ending.DONE

    def _check(self) -> tuple[bool, bool]:
        """Whether the first dedup row is there, and whether it is every event's turn."""
        fences, processed, keys = self._fences, self._tables.processed, self._tables.keys
        if len(fences) == 1:
            is_held, follows, is_claimed = self._look(fences[0])
            return is_held, follows and is_claimed
        before, lanes, claims = _Needs.of(fences)
        count = sa.select(sa.func.count())
        checking = sa.select(
            sa.exists().where(processed.c.fingerprint == fences[0].fingerprints[0]),
            count.where(processed.c.fingerprint.in_(before)).scalar_subquery(),
            count.where(is_in(keys.c.lane, [*lanes]), keys.c.claim.in_(claims)).scalar_subquery(),
        )
        is_held, *counts = self._connection.execute(checking).one()
        return is_held, counts == [len(before), len(lanes)]

    def _look(self, fence: Fence, place: int = 0) -> Any:
        """Whether the event has its dedup row, the one before has, and the claim stands."""
        looking = self._statements.looking
        text, values = looking.text, looking.values(fence.values(place))
        return driver.execute(self._connection, "amqpg_outbox.fence", text, values).fetchall()[0]


class _Needs(NamedTuple):
    """What must be there for a batch to commit. Its own dedup rows share the fate of its first."""

    before: set[str]
    lanes: set[int]
    claims: set[str]

    @classmethod
    def of(cls, fences: Sequence[Fence]) -> _Needs:
        before = {f.previous for f in fences if f.previous != f.fingerprints[0]}
        return cls(before, {f.lane for f in fences}, {f.claim for f in fences})


class _Statements:
    """For one dialect and schema. Those that are `Planned` are for `RoundTrips` alone."""

    def __init__(
        self, processed: sa.Table, keys: sa.Table, dialect: sa.Dialect, schema: str | None
    ) -> None:
        self._dialect = dialect
        self._rows, self._keys = rows, claims = [
            sa.table(table.name, *(sa.column(c.name, c.type) for c in table.c), schema=schema)
            for table in (processed, keys)
        ]
        row: dict[str, Any] = {n: sa.bindparam(n, type_=rows.c[n].type) for n in _COLUMNS}
        row["processed_ms"] = Now()
        if dialect.name == "postgresql":
            marking = sa.select(*row.values()).where(marks.TAKEN_ON_POSTGRESQL)
            inserting = rows.insert().from_select([*row], marking)
        else:
            inserting = rows.insert().values(row)
        conditions = (
            rows.c.fingerprint == sa.bindparam("fingerprint"),
            rows.c.fingerprint == sa.bindparam("previous"),
            (claims.c.lane == sa.bindparam("lane")) & (claims.c.claim == sa.bindparam("claim")),
        )
        one = sa.select(sa.literal_column("1", sa.Integer))
        is_held, follows, is_claimed = (one.where(each).exists() for each in conditions)
        self._is_held, self._is_in_turn = is_held, follows & is_claimed
        self.inserting = driver.Statement(inserting, dialect)
        self.inserting_many = BulkInsert(processed, _COLUMNS, processed_ms=Now())
        self.looking = driver.Statement(sa.select(is_held, follows, is_claimed), dialect)

    @functools.cached_property
    def beginning(self) -> Planned:
        return Planned(self.inserting.text)

    @functools.cached_property
    def insisting(self) -> Planned:
        return self._insist_on(self._is_in_turn)

    @functools.cached_property
    def insisting_on_many(self) -> Planned:
        rows, keys, count = self._rows.c, self._keys.c, sa.select(sa.func.count())
        before, lanes, claims = (sa.bindparam(n, type_=sa.Text) for n in _Needs._fields)
        followed = count.where(is_listed(rows.fingerprint, before))
        claimed = count.where(is_listed(keys.lane, lanes), is_listed(keys.claim, claims))
        found = followed.scalar_subquery() + claimed.scalar_subquery()
        return self._insist_on(found == sa.bindparam("count"))

    def _insist_on(self, is_in_turn: sa.ColumnElement[bool]) -> Planned:
        objection = sa.case(
            (~self._is_held, sa.literal_column(f"'{_NOT_HELD}'")),
            (~is_in_turn, sa.literal_column(f"'{_OUT_OF_TURN}'")),
        )
        insisting = driver.Statement(sa.select(sa.cast(objection, sa.Integer)), self._dialect)
        return Planned(insisting.text, by_index=True)


_compile = functools.lru_cache(256)(_Statements)
