"""Events that were taken out of the outbox undelivered, and what an operator can do with them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import sqlalchemy as sa

from amqpg_outbox.db.clock import to_datetime
from amqpg_outbox.db.statements import delete_by_key, has_event_id_in, has_id_in
from amqpg_outbox.db.tables import CONTENT
from amqpg_outbox.event import DeadEvent
from amqpg_outbox.outbox import Outbox
from amqpg_outbox.telemetry import Progress, quietly

_BATCH = 200


class DeadTable:
    """`ids` are event ids, and None means all. `progress` is told the size of each batch."""

    def __init__(self, outbox: Outbox, engine: sa.Engine) -> None:
        self._tables = outbox.tables
        self._engine = engine

    def count(self) -> int:
        with self._engine.connect() as connection:
            counting = sa.select(sa.func.count()).select_from(self._tables.dead)
            return connection.execute(counting).scalar_one()

    def peek(self, limit: int) -> list[DeadEvent]:
        """The oldest entries."""
        dead = self._tables.dead
        with self._engine.connect() as connection:
            rows = connection.execute(dead.select().order_by(dead.c.id).limit(limit)).all()
        return [
            DeadEvent(
                id=row.event_id,
                type=row.event_type,
                key=row.event_key,
                tenant=row.tenant,
                body=row.payload,
                error=row.error,
                died_at=to_datetime(row.died_ms),
            )
            for row in rows
        ]

    def replay(self, ids: Collection[str] | None = None, progress: Progress = quietly) -> int:
        """Put events back in the outbox, in their old order, behind what their keys have now."""
        return self._remove(ids, progress, replay=True)

    def discard(self, ids: Collection[str] | None = None, progress: Progress = quietly) -> int:
        return self._remove(ids, progress, replay=False)

    def _remove(self, ids: Collection[str] | None, progress: Progress, *, replay: bool) -> int:
        dead, events = self._tables.dead, self._tables.events
        chosen = sa.true() if ids is None else has_event_id_in(dead, ids)
        total = 0
        for batch in self._batches(chosen):
            with self._engine.begin() as connection:
                if replay:
                    content = sa.select(*dead.c[CONTENT]).where(has_id_in(dead, batch), chosen)
                    content = content.order_by(dead.c.id)
                    connection.execute(events.insert().from_select(CONTENT, content))
                removed = delete_by_key(connection, dead, batch, chosen)
            total += removed
            progress(removed)
        return total

    def _batches(self, chosen: sa.ColumnElement[bool]) -> Iterator[Sequence[int]]:
        """Stops at what was there at the start: a replayed event may die again at once."""
        ids = self._tables.dead.c.id
        with self._engine.connect() as connection:
            first, last = connection.execute(sa.select(sa.func.min(ids), sa.func.max(ids))).one()
        while first is not None:
            finding = sa.select(ids).where(ids.between(first, last), chosen).order_by(ids)
            with self._engine.connect() as connection:
                batch = connection.scalars(finding.limit(_BATCH)).all()
            if not batch:
                return
            yield batch
            first = batch[-1] + 1
