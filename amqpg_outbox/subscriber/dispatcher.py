"""Keeps one process's workers supplied with turns, and gives the finished ones back in batches."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterator

import amqpg
from amqpg.errors import describe
from amqpg_outbox.background import FAILURES, OUTAGE, is_interrupt
from amqpg_outbox.subscriber.batches import Batches
from amqpg_outbox.subscriber.claims import TURN_SECONDS, Claims, Turn
from amqpg_outbox.wakeups import Sleeper

log = logging.getLogger("amqpg_outbox.subscriber")

_SHORTEST_REST, _LONGEST_REST = 0.004, 0.25
_SHORTEST_BUSY_REST = 0.05  # workers wake it sooner if they are running out of turns
# Beyond one for each worker, a process claims only the turns that it can begin in this time,
_LOOKAHEAD_SECONDS = 0.25
# and it leaves them to the others if they have not begun after this long.
_PATIENCE = 1.0


class Dispatcher:
    def __init__(
        self, name: str, claims: Claims, turns: Batches, *, concurrency: int, prefetch: int
    ) -> None:
        self.sleeper = Sleeper()
        self._name = name
        self._claims = claims
        self._turns = turns
        self._concurrency = concurrency
        self._prefetch = prefetch
        self._in_hand: set[Turn] = set()
        self._trouble: str | None = None
        # Other threads or greenlets share these, each through single calls that need no lock.
        self._waiting: deque[Turn] = deque()
        self._finished: deque[Turn] = deque()
        self._workers: set[object] = set()
        self._filings: deque[float] = deque()
        self._exchanged_at = self._yields_until = 0.0
        self._turn_seconds = TURN_SECONDS
        self._event_seconds = TURN_SECONDS / 10

    def troubles(self) -> Iterator[str]:
        if trouble := self._trouble:
            yield f"{self._name!r} cannot use its inbox: {trouble}"
        elif held := self._claims.parked_keys:
            yield f"{self._name!r} holds {held} key(s) behind parked events"

    def on_filed(self, began: float, is_behind: bool) -> None:
        """A reader that is behind goes first, so that a turn finds more of its key's events."""
        self._filings.append(began)
        self._yields_until = self._exchanged_at + _LOOKAHEAD_SECONDS if is_behind else 0.0
        self.sleeper.wake()

    def work_until(self, stopping: amqpg.Signal) -> None:
        """Return once the running handlers have finished. The lease is kept up until then."""
        rest, pauses = _SHORTEST_REST, OUTAGE.pauses()
        while True:
            self.sleeper.arm()
            if stopping.is_set() and not self._workers:
                break
            try:
                found = self._step(stopping)
            except BaseException as error:  # an engine's listener may raise anything
                if is_interrupt(error):
                    raise
                if (trouble := describe(error)) != self._trouble:
                    log.warning("%r pauses: %r", self._name, trouble)
                self._trouble = trouble
                self._claims.doubt()
                (self.sleeper.sleep if stopping.is_set() else stopping.wait)(next(pauses))
                continue
            if self._trouble is not None:
                self._trouble, pauses = None, OUTAGE.pauses()
                log.info("%r works again", self._name)
            rest = _SHORTEST_REST if found else min(2 * rest, _LONGEST_REST, self._claims.interval)
            self.sleeper.sleep(max(rest, _SHORTEST_BUSY_REST) if self._in_hand else rest)
        try:
            if self._in_hand:
                self._claims.exchange(list(self._in_hand))
            self._claims.leave()
        except FAILURES as error:
            log.warning("%r stopped without handing over: %r", self._name, describe(error))

    def _step(self, stopping: amqpg.Signal) -> bool:
        """Return whether there was work."""
        claims, now = self._claims, time.monotonic()
        self._take_back_waiting(now if stopping.is_set() else now - _PATIENCE)
        self._start_workers(stopping)
        if claims.is_renewal_due():
            claims.renew(self._in_hand)
        if now < self._yields_until:
            return True
        was_told = False
        while self._filings:
            claims.expect(self._filings.popleft())
            was_told = True
        finished = [self._finished[index] for index in range(len(self._finished))]
        keys = spare_keys = 0
        if self._is_running_low() and not stopping.is_set():
            room = min(self._concurrency, self._prefetch) - (len(self._in_hand) - len(finished))
            keys, spare_keys = max(0, room), max(0, self._lookahead() + min(0, room))
        elif self._waiting and now < self._exchanged_at + _LOOKAHEAD_SECONDS / 2:
            return True  # the finished ones can go back with the next claim
        if not (finished or (keys + spare_keys and (was_told or claims.is_any_due()))):
            return False
        turns = claims.exchange(finished, keys, spare_keys, self._event_seconds)
        self._exchanged_at = time.monotonic()
        for _ in finished:
            self._in_hand.remove(self._finished.popleft())
        self._in_hand.update(turns)
        self._waiting.extend(turns)
        self._start_workers(stopping)
        return bool(turns or finished)

    def _lookahead(self) -> int:
        turns = int(self._concurrency * _LOOKAHEAD_SECONDS / self._turn_seconds)
        return max(0, min(turns, self._prefetch - self._concurrency))

    def _is_running_low(self) -> bool:
        return len(self._waiting) <= self._lookahead() // 2

    def _take_back_waiting(self, claimed_by: float) -> None:
        while (turn := self._next_waiting()) is not None:
            if turn.claimed_at > claimed_by:
                self._waiting.appendleft(turn)
                return
            self._finished.append(turn)
            self._turn_seconds = _PATIENCE * self._concurrency  # so it claims none ahead for now

    def _next_waiting(self) -> Turn | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def _start_workers(self, stopping: amqpg.Signal) -> None:
        for _ in range(min(len(self._waiting), self._concurrency - len(self._workers))):
            self._start_worker(stopping)

    def _start_worker(self, stopping: amqpg.Signal) -> None:
        def work() -> None:
            try:
                with self._turns.keeper():
                    while not stopping.is_set() and (turn := self._next_waiting()) is not None:
                        self._take(turn)
            finally:
                self._workers.discard(work)
                self.sleeper.wake()

        self._workers.add(work)
        try:
            amqpg.spawn_worker(work)
        except RuntimeError:  # no more threads
            self._workers.discard(work)
            raise

    def _take(self, turn: Turn) -> None:
        began = time.monotonic()
        try:
            self._turns.take(turn)
        finally:
            seconds = min(max(time.monotonic() - began, 1e-6), 2 * _PATIENCE)
            self._turn_seconds += (seconds - self._turn_seconds) / 8
            self._event_seconds += (seconds / max(1, turn.done) - self._event_seconds) / 8
            self._finished.append(turn)
        if self._is_running_low():
            self.sleeper.wake()
