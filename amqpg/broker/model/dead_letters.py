"""Dead-lettering: republishing what queues discard, as fast as the hub and the disk allow.

A discarded message stays in its queue's part of the log until the commit that republishes it, so a
crash in between loses nothing. If the queue is deleted first, that part stays as its remainder.
While a message waits, no more of it need be in memory than its position. Delayed messages that are
due take the same way.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain

from amqpg.broker.model.delays import released
from amqpg.broker.model.events import Kind
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.pausing import Pause, as_task, paced
from amqpg.broker.model.queue import OFFERS_AT_ONCE, Queue
from amqpg.broker.model.router import Router, routing_keys
from amqpg.broker.model.scheduler import BLOCKED, Task
from amqpg.broker.model.services import Services
from amqpg.broker.model.storage import Cause, Discards
from amqpg.broker.model.subqueue import Subqueue
from amqpg.broker.model.timers import Timer
from amqpg.broker.model.x_death import cycle_of, make_dead_letter

#: Behind this many of one queue's dead letters, those that the log holds are not kept in memory.
_KEPT = 256
#: How many queues may have dead letters in memory that were read back for the move.
_READERS = 4
#: What one of them takes on at a time: messages, their bytes, and reads from the log.
_BATCH_COUNT = 256
_BATCH_BYTES = 1 << 20
_BATCH_READS = 12
#: Rewriting a header is worth about this many deliveries.
_STEPS = 8
_REST_MILLISECONDS = 100

# A request that waits for moves is as patient with a slow disk as any other. But on a full one they
# may never end, nor in a cycle that multiplies them. So its patience grows with each move that it
# waits for, up to where it began, and shrinks with each setback.
_PATIENCE = 3000
_MOVE = 100
_DEATH_ON_ARRIVAL = 1
_REST_OR_NO_ROOM = 200

#: Many messages wait for the same cause, and need not have a copy each.
_cause = lru_cache(256)(Cause)


@dataclass(slots=True)
class _Discarded:
    queue: Queue
    #: A policy may change the queue's options while it waits.
    cause: Cause
    entry: Entry


@dataclass(slots=True)
class _Shelved:
    """Discarded messages that are on disk only. Only a restart leaves gaps between them."""

    queue: Queue
    cause: Cause
    subqueue: Subqueue
    start: int
    stop: int
    #: Of their bodies.
    size: int

    def absorb(self, discarded: _Discarded) -> bool:
        """Shelve it with these, if it is stored and comes next."""
        entry = discarded.entry
        if not (entry.stored and entry.subqueue is self.subqueue and entry.position == self.stop):
            return False
        if discarded.cause != self.cause:
            return False
        entry.subqueue.shelve(entry)
        self.stop += 1
        self.size += entry.size
        return True


class DeadLetters:
    """One virtual host's dead letters. Those of one queue keep their order; queues take turns."""

    def __init__(self, router: Router, services: Services) -> None:
        self._router = router
        self._services = services
        self._waiting: dict[Queue, deque[_Discarded | _Shelved]] = {}
        #: Each queue in `_waiting` is in one of these three, or is being read.
        self._turns: deque[Queue] = deque()
        self._to_read: deque[Queue] = deque()
        self._resting: list[Queue] = []
        #: Those being read, and those that have yet to move what was read.
        self._readers: set[Queue] = set()
        #: What has left the front of a queue's line, to be read or to be moved.
        self._in_hand: dict[Queue, list[_Discarded | _Shelved]] = {}
        #: Those of a queue that wait in another's line, by subqueue and position.
        self._strays: dict[Queue, dict[tuple[Subqueue, int], _Discarded]] = {}
        self._working = False
        #: The dead letter that is being offered, for the queue whose turn it is.
        self._letter: Message | None = None
        #: It has gone to several queues, of which one is far behind with its own dead letters.
        self._overwhelms = False
        self._setbacks = 0

    def post(self, queue: Queue, entry: Entry, reason: str) -> None:
        options = queue.options
        cause = _cause(reason, options.dead_letter_exchange, options.dead_letter_key)
        discarded = _Discarded(queue, cause, entry)
        if self._letter is not None and entry.message is self._letter:
            # It died on arrival. Following it depth first keeps a cycle that multiplies messages,
            # as through a fanout, from holding a whole generation of them.
            self._waiting[self._turns[0]].appendleft(discarded)
            self._setbacks += _DEATH_ON_ARRIVAL
            if queue is not self._turns[0]:
                self._strays.setdefault(queue, {})[entry.subqueue, entry.position] = discarded
            return
        waiting = self._waiting.get(queue)
        if waiting is None:
            waiting = self._waiting[queue] = deque()
            self._turns.append(queue)
        budget = self._services.budget
        last = waiting[-1] if waiting else None
        if not entry.stored or (
            entry.message is not None and len(waiting) < _KEPT and budget.taken < budget.cache_limit
        ):
            waiting.append(discarded)
        elif not (isinstance(last, _Shelved) and last.absorb(discarded)):
            waiting.append(_shelve(discarded))
        self.start()

    def waiting_of(self, queue: Queue) -> Iterator[Discards]:
        """All that the queue has waiting now, in order, whatever moves before the result is read.

        A stretch may overlap the one before it. Some may be of other queues' subqueues.
        """
        items = list(self._waiting.get(queue, ()))
        items[:0] = self._in_hand.get(queue, ())
        items += self._strays.get(queue, {}).values()
        items.reverse()
        return _described(items)

    def restore(self, queue: Queue, waiting: Iterator[Discards]) -> None:
        """Take on a recovered remainder's messages, for `start` to move."""
        self._waiting[queue] = deque(
            _Shelved(queue, each.cause, each.subqueue, each.start, each.stop, each.size)
            for each in waiting
        )
        self._turns.append(queue)

    def are_waiting(self) -> bool:
        return bool(self._waiting)

    def bound_for(self, exchanges: set[str], pause: Pause) -> list[Queue]:
        """The queues in whose line the next or the last goes to one of these exchanges."""
        found = []
        for queue in paced(self._waiting, pause):
            parts = self._in_hand.get(queue), self._waiting.get(queue)
            if any(p[at].cause.exchange in exchanges for p in parts if p for at in (0, -1)):
                found.append(queue)
        return found

    def finishing(self, queues: Iterable[Queue]) -> Task:
        """End once those that these queues have waiting now have moved, or make no headway."""
        goals = {queue: queue.buried + queue.dying for queue in queues}
        patience, left, setbacks = _PATIENCE, _still_to_move(goals), self._setbacks
        while left and patience > 0 and self._services.store.failure is None:
            yield BLOCKED
            moved = left - _still_to_move(goals)
            patience = min(patience + _MOVE * moved - (self._setbacks - setbacks), _PATIENCE)
            left, setbacks = left - moved, self._setbacks

    def would_lose_some(self) -> bool:
        """Whether any come from a queue whose messages are in no log."""
        return any(not queue.survives_restart for queue in chain(self._waiting, self._strays))

    def start(self) -> None:
        if self._turns and not self._working:
            self._working = True
            self._services.scheduler.start(self._work())

    def _work(self) -> Task:
        # After a move, every queue has a turn before one that finds no room holds up the rest.
        turns_owed = 0
        try:
            while self._turns:
                queue = self._turns[0]
                first = self._waiting[queue][0]
                if isinstance(first, _Shelved) or first.entry.message is None:
                    self._to_read.append(self._turns.popleft())
                    self._readers.discard(queue)
                    self._read_on()
                elif self._services.store.congested and first.cause.exchange is not None:
                    yield BLOCKED
                elif (yield from self._take_turn(queue, first, first.entry.message)):
                    turns_owed = len(self._turns) - 1
                elif turns_owed > 0:
                    turns_owed -= 1
                else:
                    yield BLOCKED
                if self._turns:
                    yield None
        finally:
            self._working = False

    def _take_turn(
        self, queue: Queue, discarded: _Discarded, message: Message
    ) -> Generator[bool | None, None, bool]:
        """Move the first of the queue's line. False means that the store has no room for it."""
        self._in_hand[queue] = [self._waiting[queue].popleft()]
        services = self._services
        try:
            letter, targets = yield from self._route(discarded, message)
            on_disk = message.persistent or discarded.entry.stored
            size = len(message.body) + len(message.header) if on_disk else 0
            # One that no queue takes needs no room, so deleting its target frees a full disk.
            if targets and not services.store.has_room_for(size):
                self._waiting[queue].appendleft(discarded)
                self._setbacks += 0 if services.store.congested else _REST_OR_NO_ROOM
                return False
            self._count(discarded, message, bool(targets))
            offering = self._offer(discarded, letter, targets)
            yield from offering if len(targets) <= OFFERS_AT_ONCE else services.atomically(offering)
            return True
        finally:
            self._end_turn(queue)

    def _end_turn(self, queue: Queue) -> None:
        del self._in_hand[queue]
        overwhelms, self._overwhelms, self._letter = self._overwhelms, False, None
        if self._waiting[queue] and not overwhelms:
            self._turns.rotate(-1)
            return
        self._turns.popleft()
        if self._waiting[queue]:  # only for a while, since in a cycle it would wait for itself
            if not self._resting:  # a timer that we kept would be a cycle with us
                timers = self._services.timers
                Timer(timers, self._end_rest).set_by(timers.clock() + _REST_MILLISECONDS)
            self._resting.append(queue)
            self._setbacks += _REST_OR_NO_ROOM
        else:
            del self._waiting[queue]
        self._readers.discard(queue)
        self._read_on()

    def _end_rest(self) -> None:
        self._turns += self._resting
        self._resting = []
        self.start()

    def _route(
        self, discarded: _Discarded, message: Message
    ) -> Generator[bool | None, None, tuple[Message, list[Queue]]]:
        """The message as it goes on, and where to."""
        queue, services = discarded.queue, self._services
        services.scheduler.spend(_STEPS)
        letter, targets = message, []
        if queue.spec.delays_for:
            letter, copies = released(message, services.timers.clock())
            more_keys = [key for each in copies for key in routing_keys(each)]
            find = partial(self._router.find_from, queue.spec.delays_for, letter, more_keys)
            targets = yield from as_task(find, services.scheduler)
        elif discarded.cause.exchange is not None:
            letter, more_keys, deaths = make_dead_letter(
                message, queue.spec.name, discarded.cause, services.timers.clock()
            )
            if route := self._router.route(letter.address):
                find = partial(self._router.find, route, letter, more_keys)
                found, cycle = (yield from as_task(find, services.scheduler)), cycle_of(deaths)
                targets = [target for target in found if target.spec.name not in cycle]
        return letter, targets

    def _count(self, discarded: _Discarded, message: Message, is_taken: bool) -> None:
        queue, reason = discarded.queue, discarded.cause.reason
        queue.count_discard(is_taken)
        if self._services.events.active and not queue.spec.delays_for:
            if reason == "expired":
                self._report(Kind.MESSAGE_EXPIRED, queue, message, None)
            kind = Kind.MESSAGE_DEAD_LETTERED if is_taken else Kind.MESSAGE_DROPPED
            self._report(kind, queue, message, reason)

    def _offer(self, discarded: _Discarded, letter: Message, targets: list[Queue]) -> Task:
        entry = discarded.entry
        entry.subqueue.forget(entry)
        if strays := self._strays.get(discarded.queue):
            strays.pop((entry.subqueue, entry.position), None)
            if not strays:
                del self._strays[discarded.queue]
        self._letter = letter if targets else None
        for done, target in enumerate(targets):
            if done and not done % OFFERS_AT_ONCE:
                yield None
            self._services.scheduler.spend(1)
            target.offer(letter)
            self._overwhelms |= len(targets) > 1 and target.is_far_behind()
        discarded.queue.on_buried()

    def _read_on(self) -> None:
        # A failed store writes nothing more, so what is on disk stays there until the restart.
        while self._to_read and len(self._readers) < _READERS and not self._services.store.failure:
            queue = self._to_read.popleft()
            self._readers.add(queue)
            batch = self._in_hand[queue] = _take_batch(self._waiting[queue])
            unread = [each for each in batch if isinstance(each, _Shelved)]
            read: dict[int, list[Entry]] = {}
            for shelved in unread:
                done = partial(self._on_read, queue, read, len(unread), shelved)
                shelved.subqueue.recall(shelved.start, shelved.stop, done)

    def _on_read(
        self,
        queue: Queue,
        read: dict[int, list[Entry]],
        reads: int,
        shelved: _Shelved,
        entries: list[Entry],
    ) -> None:
        """After the last of its reads, the batch goes back to the front of the queue's line."""
        read[id(shelved)] = entries
        if len(read) < reads:
            return
        waiting = self._waiting[queue]
        for each in reversed(self._in_hand.pop(queue)):
            if isinstance(each, _Discarded):
                waiting.appendleft(each)
                continue
            entries = read[id(each)]
            start, size = entries[-1].position + 1, sum(entry.size for entry in entries)
            if start < each.stop:  # a new one, since `waiting_of` may have promised the old
                waiting.appendleft(replace(each, start=start, size=each.size - size))
            waiting.extendleft(_Discarded(each.queue, each.cause, e) for e in reversed(entries))
        self._turns.append(queue)
        self.start()

    def _report(self, kind: Kind, queue: Queue, message: Message, reason: str | None) -> None:
        self._services.report(kind, queue.spec.vhost, message, queue=queue.spec.name, reason=reason)


def _still_to_move(goals: dict[Queue, int]) -> int:
    return sum([max(0, goal - queue.buried) for queue, goal in goals.items()])


def _shelve(discarded: _Discarded) -> _Shelved:
    queue, cause, entry = discarded.queue, discarded.cause, discarded.entry
    entry.subqueue.shelve(entry)
    return _Shelved(queue, cause, entry.subqueue, entry.position, entry.position + 1, entry.size)


def _described(items: list[_Discarded | _Shelved]) -> Iterator[Discards]:
    """Last to first. It lets go of them one by one, since freeing them takes time too."""
    while items:
        item = items.pop()
        if isinstance(item, _Shelved):
            yield Discards(item.subqueue, item.start, item.stop, item.cause, item.size)
        else:
            entry, position = item.entry, item.entry.position
            yield Discards(entry.subqueue, position, position + 1, item.cause, entry.size)


def _take_batch(waiting: deque[_Discarded | _Shelved]) -> list[_Discarded | _Shelved]:
    """The first few, with those shelved that were paged out while they waited.

    A queue waits in line for each batch, so one message at a time would starve its publishers.
    """
    batch: list[_Discarded | _Shelved] = []
    count = size = reads = 0
    while waiting and reads < _BATCH_READS:
        item = waiting[0]
        count += item.stop - item.start if isinstance(item, _Shelved) else 1
        size += item.size if isinstance(item, _Shelved) else item.entry.size
        if batch and (count > _BATCH_COUNT or size > _BATCH_BYTES):
            break
        waiting.popleft()
        if isinstance(item, _Discarded) and item.entry.message is None:
            if batch and isinstance(batch[-1], _Shelved) and batch[-1].absorb(item):
                continue
            item = _shelve(item)
        batch.append(item)
        reads += isinstance(item, _Shelved)
    return batch
