"""Events that were taken out of the outbox undelivered, and what an operator can do with them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db.clock import to_datetime
from amqpg_outbox.db.commit_order import burn_cached_ids
from amqpg_outbox.db.deadlines import deadline
from amqpg_outbox.db.dialects import adapt, suit_pooler
from amqpg_outbox.db.statements import (
    Identity,
    delete_events,
    has_event_id_in,
    is_one_of,
)
from amqpg_outbox.db.tables import CONTENT
from amqpg_outbox.event import DeadEvent
from amqpg_outbox.outbox import Outbox
from amqpg_outbox.telemetry import Progress, quietly

_BATCH = 200
_SCAN_SECONDS = 120.0  # some statements read the whole table


class DeadTable:
    """`ids` are event ids, and None means all. `progress` is told the size of each batch."""

    def __init__(self, outbox: Outbox, engine: sa.Engine) -> None:
        adapt(engine)
        self._tables = outbox.tables
        self._engine = engine

    def count(self) -> int:
        return int(self._fetch(sa.select(sa.func.count()).select_from(self._tables.dead))[0][0])

    def peek(self, limit: int) -> list[DeadEvent]:
        """The oldest entries."""
        dead = self._tables.dead
        rows = self._fetch(dead.select().order_by(dead.c.id).limit(limit))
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
            with deadline(_SCAN_SECONDS), self._engine.begin() as connection:
                suit_pooler(connection)
                if replay:
                    burn_cached_ids(connection, events)
                    content = sa.select(*dead.c[CONTENT]).where(is_one_of(connection, dead, batch))
                    content = content.order_by(dead.c.id, dead.c.created_ms)
                    connection.execute(events.insert().from_select(CONTENT, content))
                removed = delete_events(connection, dead, batch)
            total += removed
            progress(removed)
        return total

    def _batches(self, chosen: sa.ColumnElement[bool]) -> Iterator[Sequence[Identity]]:
        """Stops at what was there at the start: a replayed event may die again at once."""
        dead = self._tables.dead
        ends = sa.select(
            sa.func.min(dead.c.id), sa.func.max(dead.c.id), sa.func.max(dead.c.died_ms)
        )
        [(first, last, latest)] = self._fetch(ends)
        finding = sa.select(*dead.c[Identity._fields]).where(
            chosen, dead.c.died_ms <= (latest or 0)
        )
        finding = finding.order_by(dead.c.id).limit(_BATCH)
        while first is not None:
            batch = self._fetch(finding.where(dead.c.id.between(first, last)))
            if not batch:
                return
            yield [Identity(*row) for row in batch]
            first = batch[-1].id  # which another dead event may share

    def _fetch(self, query: sa.Select[Any]) -> Sequence[Any]:
        with deadline(_SCAN_SECONDS), self._engine.connect() as connection:
            suit_pooler(connection)
            return connection.execute(query).all()
