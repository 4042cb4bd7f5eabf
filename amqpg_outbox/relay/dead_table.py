"""Events that were taken out of the outbox undelivered, and what an operator can do with them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db.clock import to_datetime
from amqpg_outbox.db.commit_order import burn_cached_ids
from amqpg_outbox.db.deadlines import deadline
from amqpg_outbox.db.dialects import adapt, suit_pooler
from amqpg_outbox.db.statements import (
    Identity,
    chunks,
    delete_events,
    has_event_id_in,
    has_id_in,
    is_one_of,
)
from amqpg_outbox.db.tables import CONTENT
from amqpg_outbox.dead_filter import EVERY, DeadEvents, DeadFilter
from amqpg_outbox.event import DeadEvent
from amqpg_outbox.outbox import Outbox
from amqpg_outbox.telemetry import Progress

_BATCH = 200
_SCAN_SECONDS = 120.0  # some statements read the whole table


class DeadTable(DeadEvents):
    """A replay puts events in the outbox, in their old order, behind what their keys have now."""

    def __init__(self, outbox: Outbox, engine: sa.Engine) -> None:
        adapt(engine)
        self._tables = outbox.tables
        self._engine = engine

    def count(self) -> int:
        return int(self._fetch(sa.select(sa.func.count()).select_from(self._tables.dead))[0][0])

    def peek(self, limit: int, *, where: DeadFilter = EVERY) -> list[DeadEvent]:
        """The oldest entries."""
        dead = self._tables.dead
        chosen = itertools.islice(itertools.chain.from_iterable(self._batches(None, where)), limit)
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
            for some in chunks(list(chosen))
            for row in self._fetch(
                dead.select()
                .where(has_id_in(dead, [each.id for each in some]))
                .order_by(*dead.primary_key)
            )
            if Identity(row.id, row.created_ms, row.event_id) in some
        ]

    def _remove(
        self, ids: Collection[str] | None, where: DeadFilter, progress: Progress, *, replay: bool
    ) -> int:
        dead, events = self._tables.dead, self._tables.events
        total = 0
        for batch in self._batches(ids, where):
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

    def _batches(self, ids: Collection[str] | None, where: DeadFilter) -> Iterator[list[Identity]]:
        """Stops at what was there at the start: a replayed event may die again at once."""
        dead = self._tables.dead
        [(last, latest)] = self._fetch(sa.select(*map(sa.func.max, dead.c["id", "died_ms"])))
        if last is None:
            return
        finding = sa.select(*dead.c[(*Identity._fields, "event_type", "error", "died_ms")])
        finding = finding.where(dead.c.id <= last, dead.c.died_ms <= latest)
        if ids is not None:
            finding = finding.where(has_event_id_in(dead, ids))
        page = finding = finding.order_by(*dead.primary_key).limit(_BATCH)
        while rows := self._fetch(page):
            if batch := [
                Identity(*row[:3])
                for row in rows
                if where.takes(row.event_type, row.error, to_datetime(row.died_ms))
            ]:
                yield batch
            end = rows[-1]  # whose row id another dead event may share
            is_later = (dead.c.id > end.id) | (dead.c.event_id > end.event_id)
            page = finding.where(dead.c.id >= end.id, is_later)

    def _fetch(self, query: sa.Select[Any]) -> Sequence[Any]:
        with deadline(_SCAN_SECONDS), self._engine.connect() as connection:
            suit_pooler(connection)
            return connection.execute(query).all()
