"""Dead-lettering: republishing what queues discard, as fast as the hub and the disk allow.

A discarded message stays in its queue's part of the log until the commit that republishes it, so a
crash in between loses nothing. While it waits, no more of it need be in memory than its position.
Delayed messages that are due take the same way.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import partial

from amqpg.broker.model.arguments import QueueOptions
from amqpg.broker.model.delays import released
from amqpg.broker.model.events import Kind
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.pausing import as_task
from amqpg.broker.model.queue import OFFERS_AT_ONCE, Queue
from amqpg.broker.model.router import Router, routing_keys
from amqpg.broker.model.scheduler import BLOCKED, Task
from amqpg.broker.model.services import Services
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


@dataclass(slots=True)
class _Discarded:
    queue: Queue
    #: As they were when it was discarded. A policy may change them while it waits.
    options: QueueOptions
    reason: str
    entry: Entry


@dataclass(slots=True)
class _Shelved:
    """Discarded messages at consecutive positions, which are on disk only."""

    queue: Queue
    options: QueueOptions
    reason: str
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
        if discarded.options is not self.options or discarded.reason != self.reason:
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
        self._working = False
        #: The dead letter that is being offered, for the queue whose turn it is.
        self._letter: Message | None = None
        #: It has gone to several queues, of which one is far behind with its own dead letters.
        self._overwhelms = False

    def post(self, queue: Queue, entry: Entry, reason: str) -> None:
        discarded = _Discarded(queue, queue.options, reason, entry)
        if self._letter is not None and entry.message is self._letter:
            # It died on arrival. Following it depth first keeps a cycle that multiplies messages,
            # as through a fanout, from holding a whole generation of them.
            self._waiting[self._turns[0]].appendleft(discarded)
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
        self._start()

    def would_lose_some(self) -> bool:
        """Whether any come from a queue that will not be there after a restart."""
        return any(queue.deleted or not queue.survives_restart for queue in self._waiting)

    def _start(self) -> None:
        if self._turns and not self._working:
            self._working = True
            self._services.scheduler.start(self._work())

    def _work(self) -> Task:
        try:
            while self._turns:
                queue = self._turns[0]
                waiting = self._waiting[queue]
                first = waiting[0]
                if isinstance(first, _Shelved) or first.entry.message is None:
                    self._to_read.append(self._turns.popleft())
                    self._readers.discard(queue)
                    self._read_on()
                elif not self._may_move(first, first.entry.message):
                    self._turns.rotate(-1)
                    yield BLOCKED
                else:
                    waiting.popleft()
                    try:
                        yield from self._move(first, first.entry.message)
                    finally:
                        self._end_turn(queue)
                if self._turns:
                    yield None
        finally:
            self._working = False

    def _may_move(self, discarded: _Discarded, message: Message) -> bool:
        if discarded.options.dead_letter_exchange is None:
            return True
        on_disk = message.persistent or discarded.entry.stored
        size = len(message.body) + len(message.header) if on_disk else 0
        return self._services.store.has_room_for(size)

    def _end_turn(self, queue: Queue) -> None:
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
        else:
            del self._waiting[queue]
        self._readers.discard(queue)
        self._read_on()

    def _end_rest(self) -> None:
        self._turns += self._resting
        self._resting = []
        self._start()

    def _move(self, discarded: _Discarded, message: Message) -> Task:
        queue, options, services = discarded.queue, discarded.options, self._services
        services.scheduler.spend(_STEPS)
        letter, targets = message, []
        if queue.spec.delays_for:
            letter, copies = released(message, services.timers.clock())
            more_keys = [key for each in copies for key in routing_keys(each)]
            find = partial(self._router.find_from, queue.spec.delays_for, letter, more_keys)
            targets = yield from as_task(find, services.scheduler)
        elif options.dead_letter_exchange is not None:
            letter, more_keys, deaths = make_dead_letter(
                message, queue.spec.name, options, discarded.reason, services.timers.clock()
            )
            if route := self._router.route(letter.address):
                find = partial(self._router.find, route, letter, more_keys)
                found, cycle = (yield from as_task(find, services.scheduler)), cycle_of(deaths)
                targets = [target for target in found if target.spec.name not in cycle]
        queue.count_discard(bool(targets))
        if services.events.active and not queue.spec.delays_for:
            if discarded.reason == "expired":
                self._report(Kind.MESSAGE_EXPIRED, queue, message, None)
            kind = Kind.MESSAGE_DEAD_LETTERED if targets else Kind.MESSAGE_DROPPED
            self._report(kind, queue, message, discarded.reason)
        offering = self._offer(discarded, letter, targets)
        yield from offering if len(targets) <= OFFERS_AT_ONCE else services.atomically(offering)

    def _offer(self, discarded: _Discarded, letter: Message, targets: list[Queue]) -> Task:
        discarded.entry.subqueue.forget(discarded.entry)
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
            batch = _take_batch(self._waiting[queue])
            unread = [each for each in batch if isinstance(each, _Shelved)]
            read: dict[int, list[Entry]] = {}
            for shelved in unread:
                done = partial(self._on_read, batch, read, len(unread), shelved)
                shelved.subqueue.recall(shelved.start, shelved.stop, done)

    def _on_read(
        self,
        batch: list[_Discarded | _Shelved],
        read: dict[int, list[Entry]],
        reads: int,
        shelved: _Shelved,
        entries: list[Entry],
    ) -> None:
        """After the last of its reads, the batch goes back to the front."""
        read[id(shelved)] = entries
        if len(read) < reads:
            return
        waiting = self._waiting[shelved.queue]
        for each in reversed(batch):
            if isinstance(each, _Discarded):
                waiting.appendleft(each)
                continue
            entries = read[id(each)]
            each.start += len(entries)
            each.size -= sum(entry.size for entry in entries)
            if each.start < each.stop:
                waiting.appendleft(each)
            cause = each.queue, each.options, each.reason
            waiting.extendleft(_Discarded(*cause, entry) for entry in reversed(entries))
        self._turns.append(shelved.queue)
        self._start()

    def _report(self, kind: Kind, queue: Queue, message: Message, reason: str | None) -> None:
        self._services.report(kind, queue.spec.vhost, message, queue=queue.spec.name, reason=reason)


def _shelve(discarded: _Discarded) -> _Shelved:
    cause, entry = (discarded.queue, discarded.options, discarded.reason), discarded.entry
    entry.subqueue.shelve(entry)
    return _Shelved(*cause, entry.subqueue, entry.position, entry.position + 1, entry.size)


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
