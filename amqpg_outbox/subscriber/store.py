"""What the parts of one running subscriber share of the database."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from amqpg_outbox.db import deadlines, dialects, upgrades
from amqpg_outbox.db.connections import connection_for
from amqpg_outbox.db.inbox_tables import scope_of
from amqpg_outbox.db.waiting import WaitingEvents
from amqpg_outbox.inbox import Inbox, SubscriberStatus
from amqpg_outbox.subscriber.decoding import Decoding
from amqpg_outbox.telemetry import InboxFigures

T = TypeVar("T")

_TRIES = 4
_LONGEST_DEADLINE = 160.0


class _FairLock:
    """A greenlet that releases a plain lock can take it again before a waiter has woken.

    The reader would keep it for a whole backlog, while no handler ran and no lease was renewed.
    """

    def __init__(self) -> None:
        self._held, self._next = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._next:
            self._held.acquire()

    def __exit__(self, *error: object) -> None:
        self._held.release()


class _Patience:
    """A statement that was overdue may only have been slow, so for a while all get longer."""

    def __init__(self) -> None:
        self._seconds = self._until = 0.0

    @property
    def seconds(self) -> float:
        return self._seconds if time.monotonic() < self._until else deadlines.SECONDS

    def note(self, error: BaseException) -> None:
        if deadlines.is_overdue(error):
            self._seconds = min(2 * self.seconds, _LONGEST_DEADLINE)
            self._until = time.monotonic() + 10 * self._seconds


class Store:
    """One connection outside the application's pool, on which the parts take turns."""

    def __init__(
        self,
        inbox: Inbox,
        name: str,
        queue: str,
        bind: dialects.Bind,
        lease: float,
        decoding: Decoding,
    ) -> None:
        self.inbox, self.name, self.queue, self.engine = inbox, name, queue, bind.engine
        self.bind, self.decoding = bind, decoding
        self.tables = inbox.tables
        self.scope = scope_of(name, queue)
        self.events = WaitingEvents(self.tables, self.scope)
        self.database = connection_for(bind, max_freeze=lease / 3, by_index=True)
        #: Held around each use of `database`.
        self.lock = _FairLock()
        self._patience = _Patience()
        self._is_checked = False

    def check_tables(self) -> None:
        """Raise `SetupError` unless the tables are ours, and up to date."""
        if not self._is_checked:
            self.read(lambda connection: upgrades.check(connection, self.tables))
            self._is_checked = True

    def register(self, connection: sa.Connection) -> None:
        """Give the subscriber its row, unless it has one."""
        subscribers = self.tables.subscribers
        finding = sa.select(subscribers.c.scope).where(subscribers.c.scope == self.scope)
        if connection.scalar(finding) is None:
            row = {"scope": self.scope, "name": self.name, "queue": self.queue}
            zeros = dict.fromkeys(("election_ms", "position", "caught_up_ms"), 0)
            with contextlib.suppress(sa.exc.IntegrityError), connection.begin_nested():
                connection.execute(subscribers.insert(), row | zeros)

    def status(self) -> SubscriberStatus:
        return self.read(lambda connection: self.inbox.status_of(connection, self.name, self.queue))

    def figures(self) -> InboxFigures:
        status = self.status()
        ages = {held.cause: held.age for held in reversed(status.held_keys)}
        held = {cause: (count, ages.get(cause, 0.0)) for cause, count in status.held.items()}
        return InboxFigures(status.waiting, held)

    def read(self, work: Callable[[sa.Connection], T]) -> T:
        try:
            with self.lock, self.database.read(self._patience.seconds) as connection:
                return work(connection)
        except sa.exc.DBAPIError as error:
            self._patience.note(error)
            raise

    def write(self, work: Callable[[sa.Connection], T], *, durable: bool = True) -> T:
        """Run `work` as one transaction, and again if it loses a deadlock or a wait for a lock."""
        for _ in range(_TRIES - 1):
            try:
                return self._write(work, durable)
            except sa.exc.DBAPIError as error:
                if not dialects.is_conflict(error):
                    raise
        return self._write(work, durable)

    def close(self) -> None:
        with self.lock:
            self.database.close()

    def _write(self, work: Callable[[sa.Connection], T], durable: bool) -> T:
        patience = self._patience
        try:
            with self.lock, self.database.use(patience.seconds, durable=durable) as connection:
                return work(connection)
        except sa.exc.DBAPIError as error:
            patience.note(error)
            raise
