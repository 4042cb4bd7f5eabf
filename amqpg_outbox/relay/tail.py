"""Lets polls start where the table's living rows do.

While an old snapshot lasts, as pg_dump's does, deleted rows stay in the table and its indexes,
and a walk through all lanes would visit each of them, every time. So a poll learns which lanes
have events from the ids at and above a floor, and remembers the few lanes with events below it.

The floor passes an id only when no row with that id can still appear. An INSERT locks the table
before it takes its id, and keeps that lock to the end of its transaction. So once all who held the
lock at some moment are gone, every id given out before that moment is settled.

Only PostgreSQL tells that, and a cached sequence or a long transaction keeps its floor down too.
Where looking from the floor has become slow, most looks start from a guess instead. That can
delay an event, but not reorder any: each lane is still read from the floor.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from amqpg_outbox.db.dialects import MYSQL
from amqpg_outbox.db.statements import exact_name
from amqpg_outbox.relay.pages import Row

MAX_LANES = (
    5000  # with more that flow, a poll delivers so much that it can afford to walk all lanes
)
MAX_REFUSED_LANES = 200_000  # beside those; each takes about 100 bytes
MAX_ROWS = 50_000

_LOWEST = 1 - 2**63  # a scheduled event that has been released has a negative id
_SLACK = 64  # ids that are cheaper to pass over than to settle
_SETTLING_INTERVAL = 0.25

# Rows that were loaded with ids of their own may lie below the floor. So now and then it starts
# again from nothing, but spends no more than this share of the time on that.
_RESTART_SHARE = 0.001
_RESTART_INTERVAL = 1.0, 600.0

_LOOK_INTERVAL = 1.0
# What a look takes beyond these is put down to deleted rows, and kept to this share of the time.
_SECONDS_PER_LOOK, _SECONDS_PER_ROW, _FULL_LOOK_SHARE = 0.005, 5e-6, 0.02
_LONGEST_GUESSING = 30.0
_GUESS_AGE = 2.0  # most transactions commit within this long of their `add`

# The last id given out, or NULL where that says nothing; then what changes when ids start again.
_SEQUENCE = sa.text("""
    SELECT CASE WHEN seqcache = 1 AND seqincrement > 0 AND NOT pg_is_in_recovery()
                     AND has_sequence_privilege(seqrelid, 'SELECT, USAGE')
                THEN coalesce(pg_sequence_last_value(seqrelid), 0) END,
           CAST(pg_postmaster_start_time() AS text), pg_relation_filenode(seqrelid),
           pg_relation_filenode(CAST(CAST(:table AS text) AS regclass))
    FROM pg_sequence
    WHERE seqrelid = CAST(pg_get_serial_sequence(CAST(:table AS text), 'id') AS regclass)
""")
# A transaction loses its name when it is prepared for a two-phase commit.
_PREPARED = "prepared"
_WRITERS = sa.text(f"""
    SELECT CASE WHEN pid IS NULL THEN '{_PREPARED}' ELSE virtualtransaction END FROM pg_locks
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND relation = CAST(CAST(:table AS text) AS regclass) AND mode = 'RowExclusiveLock'
""")


class _Guess:
    """An id below which new events seldom appear, and whether to look only from there."""

    def __init__(self) -> None:
        self.is_needed = False
        self._floor = self._next_floor = self._highest = 0
        self._rise_due = self._full_look_due = self._last_waste = 0.0

    def floor(self) -> int:
        return self._floor if time.monotonic() < self._full_look_due else _LOWEST

    def note_id(self, id: int) -> None:
        self._highest = max(self._highest, id + 1)
        if (now := time.monotonic()) >= self._rise_due:
            self._floor, self._next_floor = self._next_floor, self._highest
            self._rise_due = now + _GUESS_AGE

    def note_full_look(self, seconds: float) -> None:
        """A single slow one may have been this process's fault."""
        waste = seconds - _SECONDS_PER_LOOK
        pause = min(waste, self._last_waste) / _FULL_LOOK_SHARE
        self._full_look_due = time.monotonic() + min(pause, _LONGEST_GUESSING)
        self.is_needed, self._last_waste = waste > 0, waste


class Tail:
    def __init__(self, events: sa.Table) -> None:
        self._events = events
        rows = sa.select(events.c.lane, events.c.id).where(events.c.id >= sa.bindparam("floor"))
        for dialect in MYSQL:  # which would scan the other index, if it thinks the table small
            rows = rows.with_hint(events, "FORCE INDEX (PRIMARY)", dialect)
        found = rows.order_by(events.c.id).limit(sa.bindparam("rows")).subquery()
        lanes = sa.select(found.c.lane, sa.func.min(found.c.id), sa.func.max(found.c.id))
        lanes = lanes.add_columns(sa.func.count()).group_by(found.c.lane)
        self._lanes = lanes.limit(sa.bindparam("lanes"))
        #: The last id given out, where PostgreSQL's sequence tells that.
        self.last_id: int | None = None
        self._capacity = MAX_LANES
        self.forget()

    def forget(self) -> None:
        self._floor = _LOWEST
        self._below: dict[int, int] = {}  # for lanes with events below the floor, the lowest id
        self._settled = 0  # no row can appear with a lower id than this
        self._unsettled: tuple[int, set[str]] | None = None  # its next value, and whom that awaits
        self._settling_due = 0.0
        self._restart_due: float | None = None
        self._history: Sequence[object] = ()
        self._guess = _Guess()
        self._named: set[int] = set()  # lanes that looks have found, until they are seen empty
        self._look_due = 0.0

    def make_room(self, refused: int) -> None:
        """So many lanes begin with an event that was refused, and will be there poll after poll."""
        wanted = MAX_LANES + min(refused, MAX_REFUSED_LANES)
        self._capacity = max(wanted, min(self._capacity, MAX_LANES + len(self._below)))

    def follow(self, connection: sa.Connection, is_ours: Callable[[int], bool]) -> list[int] | None:
        """Our lanes that may have events, in order. None means that all must be read."""
        has_floor = connection.dialect.name == "postgresql" and self._settle(connection)
        started, guess = time.monotonic(), self._guess
        if not (has_floor or guess.is_needed):  # so a walk is as good, but see if that stays so
            if started < self._look_due:
                return None
            self._look_due = started + _LOOK_INTERVAL

        start, room = max(self._floor, guess.floor()), self._capacity - len(self._below)
        bounds = {"floor": start, "rows": MAX_ROWS, "lanes": room + 1}
        found: Sequence[Any] = connection.execute(self._lanes, bounds).all()
        seconds = time.monotonic() - started
        if self._restart_due is None:
            shortest, longest = _RESTART_INTERVAL
            self._restart_due = started + max(shortest, min(seconds / _RESTART_SHARE, longest))
        rows = sum(count for *_, count in found)
        highest = max((highest for _, _, highest, _ in found), default=0)
        fronts = {lane: lowest for lane, lowest, _, _ in found if is_ours(lane)}
        guess.note_id(highest)
        if len(found) > room or rows >= MAX_ROWS:
            self._guess = _Guess()  # it would skip the lanes that were left out
        elif start == self._floor:
            guess.note_full_look(seconds - rows * _SECONDS_PER_ROW)
        if len(found) > room:
            return None
        if start == self._floor:
            settled = self._settled or _LOWEST
            self._floor = min(settled, highest + 1) if rows >= MAX_ROWS else settled
            below = {lane: id for lane, id in fronts.items() if id < self._floor}
            self._below, self._named = below | self._below, set()
        self._named.update(fronts)
        return sorted(self._below.keys() | self._named) if rows < MAX_ROWS else None

    def start_of(self, lane: int) -> int:
        """No event of the lane has a lower id."""
        return self._below.get(lane, self._floor)

    def reopen(self, lane: int) -> None:
        """Events are about to be put in front of the lane."""
        if len(self._below) >= self._capacity:
            self.forget()
        self._below[lane] = _LOWEST

    def note(self, lanes: Sequence[int], page: Sequence[Row]) -> None:
        """The page has the oldest event of each of these lanes, unless it is empty."""
        for lane in lanes:
            self._below.pop(lane, None)
        self._named.difference_update(lanes)
        self._named.update([row.lane for row in page])
        self._below.update({row.lane: row.id for row in reversed(page) if row.id < self._floor})

    def _settle(self, connection: sa.Connection) -> bool:
        """Settle what ids it can, and say whether this sequence lets any be."""
        table = {"table": exact_name(connection, self._events)}
        last_id, *history = connection.execute(_SEQUENCE, table).first() or (None,)
        self.last_id = last_id
        is_due = self._restart_due is not None and time.monotonic() >= self._restart_due
        has_fallen = self._settled and (last_id is None or last_id + 1 < self._settled or is_due)
        if has_fallen or history != self._history:
            self.forget()
            self._history = history
        if last_id is None:
            return False
        if last_id - self._settled >= _SLACK and time.monotonic() >= self._settling_due:
            self._await_writers(last_id + 1, set(connection.scalars(_WRITERS, table)))
        return True

    def _await_writers(self, next_id: int, writers: set[str]) -> None:
        self._settling_due = time.monotonic() + _SETTLING_INTERVAL
        if not writers:
            self._settled, self._unsettled = next_id, None
        elif self._unsettled is None:
            self._unsettled = next_id, writers | {_PREPARED}
        elif not writers & self._unsettled[1]:
            self._settled, self._unsettled = self._unsettled[0], (next_id, writers | {_PREPARED})
