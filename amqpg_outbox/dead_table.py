"""Events that were taken out of the outbox undelivered, and what an operator can do with them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

import sqlalchemy as sa

from amqpg_outbox.clock import Now, to_datetime
from amqpg_outbox.database import delete_by_key, has_event_id_in, has_id_in
from amqpg_outbox.progress import Progress, quietly
from amqpg_outbox.tables import CONTENT, OutboxTables

if TYPE_CHECKING:
    from amqpg_outbox.outbox import Outbox

_BATCH = 200


@dataclass(frozen=True, slots=True)
class DeadEvent:
    """An entry of the dead table or of a dead queue. `body` is text, and may not be JSON."""

    id: str | None
    type: str | None
    key: str | None
    tenant: str | None
    body: str
    error: str | None
    died_at: datetime | None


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


def bury(connection: sa.Connection, tables: OutboxTables, ids: Sequence[int], error: str) -> int:
    """Move events to the dead table. It copies first, so it is safe without a transaction."""
    events, dead = tables.events, tables.dead
    copied = sa.exists().where(dead.c.id == events.c.id, dead.c.event_id == events.c.event_id)
    copies = sa.select(events.c.id, *events.c[CONTENT], Now(), sa.literal(error, sa.Text))
    copies = copies.where(has_id_in(events, ids), ~copied)
    connection.execute(dead.insert().from_select(["id", *CONTENT, "died_ms", "error"], copies))
    return delete_by_key(connection, events, ids)
