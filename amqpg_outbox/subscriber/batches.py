"""Many events in one attempt, for a handler with `batch=`.

A batch is the next events of several keys, each claimed as for any turn. If it does not commit,
its halves are tried in order, down to single events. Those run as any event does, so only they
can use an attempt, and a key stops at its first that fails.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import amqpg
from amqpg_outbox.background import is_interrupt
from amqpg_outbox.db.waiting import WaitingEvent
from amqpg_outbox.errors import InvalidEvent
from amqpg_outbox.event import Event
from amqpg_outbox.router import Route
from amqpg_outbox.subscriber import poison
from amqpg_outbox.subscriber.claims import Turn
from amqpg_outbox.subscriber.decoding import Decoding
from amqpg_outbox.subscriber.endings import Ending
from amqpg_outbox.subscriber.keeping import Keeper
from amqpg_outbox.subscriber.turn import Turns, fence_of

# Whose events the next keys have shows only once they are claimed, so they are taken in steps.
_GROWTH = 4


class Gathering:
    """Makes batches of the turns that a process has just claimed."""

    def __init__(self, decoding: Decoding) -> None:
        self.depth = decoding.router.largest_batch
        self._decoding = decoding

    def gather(self, turns: list[Turn], claim_more: Callable[[int], list[Turn]]) -> list[Turn]:
        """Return one turn for each piece of work, with the rest of its batch as companions."""
        leaders: list[Turn] = []
        unfilled: dict[Route, tuple[Turn, int]] = {}  # each with the room that it has left
        wanted, keys, events = len(turns), 0, 0
        while turns:
            for turn in turns:
                route, count = self._front(turn)
                if route is None:
                    leaders.append(turn)
                    continue
                leader, room = unfilled.pop(route, (turn, route.batch or 1))
                del turn.events[min(count, room) :]
                (leaders if leader is turn else leader.companions).append(turn)
                turn.is_batched = True
                keys, events = keys + 1, events + len(turn.events)
                if room > count:
                    unfilled[route] = leader, room - count
            if not unfilled or len(leaders) > wanted + keys:  # the others have waited enough
                break
            room = sum(room for _, room in unfilled.values())
            turns = claim_more(min(math.ceil(room * keys / events), _GROWTH * keys))
        return leaders

    def _front(self, turn: Turn) -> tuple[Route | None, int]:
        """The batch handler of the key's next events, and how many in a row are for it.

        An event runs alone if it has failed before, may have killed a process, or is large.
        """
        route, count = None, 0
        for row in turn.events if turn.crashed_ms is None else ():
            if row.state is not None or row.message is None:
                break
            found = self._decoding.route_of(amqpg.Message.unpack(row.message))
            if found is None or not found.batch or route not in (None, found):
                break
            route, count = found, count + 1
        return route, count


class _Span(NamedTuple):
    """Some of a turn's events, in a row."""

    turn: Turn
    start: int
    stop: int

    @property
    def rows(self) -> list[WaitingEvent]:
        return self.turn.events[self.start : self.stop]


def _split(spans: list[_Span], count: int) -> tuple[list[_Span], list[_Span]]:
    """The first `count` events, and the others."""
    front, back = [], []
    for turn, start, stop in spans:
        middle = min(start + count, stop)
        count -= middle - start
        front.append(_Span(turn, start, middle))
        back.append(_Span(turn, middle, stop))
    return front, back


def _unpack(row: WaitingEvent) -> amqpg.Message:
    assert row.message is not None
    return amqpg.Message.unpack(row.message)


class Batches:
    """Takes turns as `Turns` does, and those that are batched together."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns

    def keeper(self) -> Keeper | contextlib.nullcontext[None]:
        """For a worker to enter. A handler with `transaction=False` is to find none in use."""
        store = self._turns.store
        may_keep = store.decoding.router.is_transactional
        return Keeper(store.engine) if may_keep else contextlib.nullcontext()

    def take(self, leader: Turn) -> None:
        if not leader.is_batched:
            self._turns.take(leader)
            return
        try:
            self._settle([_Span(turn, 0, len(turn.events)) for turn in leader.with_companions()])
        except BaseException as error:
            if is_interrupt(error):
                raise
            self._turns.pause(error)

    def _settle(self, spans: list[_Span]) -> None:
        spans = [span for span in spans if span.turn.done == span.start < span.stop]
        if not spans or not self._turns.may_go_on(spans[0].turn):
            return
        count = sum(span.stop - span.start for span in spans)
        if count == 1:
            spans[0].turn.done += self._turns.settle(spans[0].turn, spans[0].rows[0])
        elif self._attempt(spans):
            for span in spans:
                span.turn.done = span.stop
            self._turns.record("done", count)
        else:
            for half in _split(spans, count // 2):
                self._settle(half)

    def _attempt(self, spans: list[_Span]) -> bool:
        """Return whether they are done. An outage raises."""
        turns, rows = self._turns, [row for span in spans for row in span.rows]
        events: list[Event] = []
        try:  # anew for each attempt, since a handler may change its payloads
            for row in rows:
                route, event = turns.store.decoding.event_of(_unpack(row), row)
                events.append(event)
        except InvalidEvent:
            return False
        claimed = [span.turn for span in spans]
        for turn in claimed:
            turn.has_begun = True
        fences = [fence_of(*span) for span in spans]
        with turns.channel.traced(_unpack(rows[0]), turns.store.queue), poison.beside_others():
            ending, error = turns.attempts.run(turns.store.bind, route, events, fences)
        if ending in (Ending.DONE, Ending.FAILED, Ending.DUPLICATE):
            turns.note_no_outage()
        else:  # a transaction may be open on any of the keys, this attempt's or an earlier one
            turns.claims.clear_way(*claimed)
        if ending is Ending.UNAVAILABLE:
            assert error is not None
            raise error
        return ending is Ending.DONE
