"""What became of published events, held until the database knows it too."""

from __future__ import annotations

import logging
from collections import defaultdict

from amqpg_outbox import dead_table
from amqpg_outbox.clock import Now, to_ms
from amqpg_outbox.database import PrivateConnection, chunks, delete_by_key, has_id_in
from amqpg_outbox.errors import describe
from amqpg_outbox.row import Row
from amqpg_outbox.tables import OutboxTables

log = logging.getLogger("amqpg_outbox.relay")


class Ledger:
    """Every write can be repeated, so after an error `write` is simply called again."""

    def __init__(
        self, tables: OutboxTables, database: PrivateConnection, retry_delays: tuple[float, ...]
    ) -> None:
        self._tables = tables
        self._database = database
        self._retry_delays = retry_delays
        self._finished: list[int] = []
        self._dead: defaultdict[str, list[int]] = defaultdict(list)
        self._refused: defaultdict[tuple[int, str], list[int]] = defaultdict(list)

    def finish(self, row: Row) -> None:
        self._finished.append(row.id)

    def bury(self, row: Row, error: Exception) -> None:
        self._dead[describe(error)].append(row.id)

    def refuse(self, row: Row, error: Exception) -> None:
        self._refused[row.attempts + 1, describe(error)].append(row.id)

    def write(self) -> None:
        if not (self._finished or self._dead or self._refused):
            return
        events = self._tables.events
        with self._database.use() as connection:
            for error, ids in self._dead.items():
                for some in chunks(ids):
                    dead_table.bury(connection, self._tables, some, error)
                log.warning("moved %d event(s) to the dead table: %r", len(ids), error)
            for some in chunks(sorted(self._finished)):
                delete_by_key(connection, events, some)
            for (attempts, error), ids in self._refused.items():
                delay = self._retry_delays[min(attempts, len(self._retry_delays)) - 1]
                backoff = events.update().values(
                    attempts=attempts, last_error=error, retry_ms=Now() + to_ms(delay)
                )
                for some in chunks(ids):
                    connection.execute(backoff.where(has_id_in(events, some)))
                log.warning("%d event(s) will be tried again in %g s: %r", len(ids), delay, error)
        self._finished.clear()
        self._dead.clear()
        self._refused.clear()
