"""Looking at a queue's ready messages, and taking chosen ones out from among the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gevent.event import AsyncResult, Event

from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.pausing import Pause
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.scheduler import Task
from amqpg.broker.model.storage import Store
from amqpg.broker.model.subqueue import Subqueue, pop_lowest
from amqpg.broker.operations.operator import Visit
from amqpg.codec.replies import Reply

_AT_ONCE = 64
#: How often a wait for the disk looks whether the store has failed.
_POLL = 1.0


def browse(queue: Queue, store: Store, pause: Pause) -> Iterator[tuple[Entry, Message]]:
    """What is ready at the start, front first. The queue does not notice, and goes on meanwhile."""
    for subqueue, end in [(each, each.next_position) for each in queue.subqueues()]:
        for batch in _batches(subqueue, end):
            read: dict[int, Message] = {}
            for at, entry in enumerate(batch):
                pause()
                if entry.message is None and entry.position not in read:
                    missing = [each.position for each in batch[at:] if each.message is None]
                    read = read_copies(queue, store, subqueue, missing)
                if message := entry.message or read.get(entry.position):  # or it has gone since
                    yield entry, message


def _batches(subqueue: Subqueue, end: int) -> Iterator[list[Entry]]:
    returned, position = list(subqueue.returned), 0
    while True:
        batch = [pop_lowest(returned) for _ in range(min(_AT_ONCE, len(returned)))]
        batch = batch or [e for e in subqueue.upcoming(position, _AT_ONCE) if e.position < end]
        if not batch:
            return
        position = batch[-1].position + 1
        yield batch


def read_copies(
    queue: Queue, store: Store, part: Subqueue, positions: list[int]
) -> dict[int, Message]:
    """The first one or more of these that are not gone. Only the caller waits for the disk."""
    result: AsyncResult[dict[int, Message]] = AsyncResult()
    part.read_copies(positions, result.set)
    while not result.ready():
        _check_readable(queue, store)
        result.wait(_POLL)
    return result.get() or {}


def _check_readable(queue: Queue, store: Store) -> None:
    if store.failure is not None:
        raise Refusal(Reply.INTERNAL_ERROR, f"cannot read {queue} from the disk: {store.failure}")


@contextmanager
def sifting(visit: Visit, queue: Queue) -> Iterator[tuple[Iterator[Entry], Callable[[], None]]]:
    """The entries in turn, each with its message, and a call that removes the latest for good.

    Entries leave a queue by its front only. So the others are held until the end of the block,
    without their bodies, and then go back to their places with no mark on them.
    """
    held: list[Entry] = []
    services = visit.vhost.services

    def entries() -> Iterator[Entry]:
        for _ in range(queue.count):
            visit.give_way()
            if held and held[-1].stored and held[-1].message is not None:
                held[-1].subqueue.evict(held[-1])
            if len(held) > _AT_ONCE and services.budget.taken > services.budget.taken_limit:
                text = f"there is no memory to pass over more than {len(held)} messages of {queue}"
                raise Refusal(Reply.INTERNAL_ERROR, f"{text}; deal with the earlier ones first")
            entry = _borrow(queue, services.store)
            if entry is None:
                return
            held.append(entry)
            yield entry

    try:
        yield entries(), lambda: queue.write_off(held.pop())
    finally:
        visit.complete(_giving_back(queue, held))


def _borrow(queue: Queue, store: Store) -> Entry | None:
    queue.getters += 1
    try:
        queue.advance()
        while queue.is_busy():
            _check_readable(queue, store)
            changed = Event()
            queue.watch(changed.set)
            changed.wait(_POLL)
        return queue.lend()
    finally:
        queue.getters -= 1


def _giving_back(queue: Queue, held: list[Entry]) -> Task:
    queue.paused += 1
    for entry in held:
        queue.take_back(entry)
        yield None
    queue.paused -= 1
    queue.advance()
