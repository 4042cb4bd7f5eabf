"""A transactional channel's uncommitted publishes and settlements."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from amqpg.broker.model.budget import ENTRY_COST
from amqpg.broker.model.events import Kind
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.queue import BEHIND, REFUSED, UNSYNCED, Queue
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.router import Route
from amqpg.broker.model.scheduler import Task
from amqpg.broker.protocol.client import Client, Interrupted
from amqpg.broker.protocol.deliveries import Batch, Deliveries, WireConsumer, in_batches
from amqpg.broker.protocol.publisher import Publisher
from amqpg.codec.replies import Reply

#: What a waiting publish costs beyond its bytes, so that empty ones are bounded too.
_OVERHEAD = 256
#: A transaction this small is not refused for what the others hold.
_ALWAYS_ALLOWED = 256 << 10
_NO_QUEUES: list[Queue] = []


@dataclass(slots=True)
class _Publish:
    message: Message
    route: Route
    more_keys: list[str]
    queues: list[Queue]
    mandatory: bool


@dataclass(slots=True)
class _Settlements:
    """So many of the settled deliveries in a row are settled in this way."""

    kind: Kind
    requeue: bool
    count: int = 0


@dataclass(slots=True)
class _Work:
    """All since the last commit or rollback."""

    publishes: list[_Publish] = field(default_factory=list)
    settled: dict[int, Entry] = field(default_factory=dict)
    settlements: list[_Settlements] = field(default_factory=list)
    #: The publishes' bytes, and the memory that committing them will take.
    size: int = 0
    cost: int = 0

    # What committing it came to.
    outcome: int = 0
    rejected_from: set[Queue] = field(default_factory=set)
    behind: set[Queue] = field(default_factory=set)


class Transaction:
    def __init__(self, client: Client, publisher: Publisher, deliveries: Deliveries) -> None:
        self._client = client
        self._publisher = publisher
        self._deliveries = deliveries
        self._work = _Work()

    def publish(
        self,
        message: Message,
        route: Route,
        more_keys: list[str],
        queues: list[Queue],
        mandatory: bool,
    ) -> None:
        if self._deliveries.released:  # while the message was being routed
            raise Interrupted
        size = len(message.body) + len(message.header) + len(message.blind_keys) + _OVERHEAD
        limit = self._client.context.settings.max_transaction_bytes
        if self._client.uncommitted + size > limit:
            text = f"uncommitted publishes exceed max_transaction_bytes ({limit})"
            raise Refusal(Reply.PRECONDITION_FAILED, text)
        self._draw(size + ENTRY_COST * len(queues))
        self._work.size += size
        self._client.uncommitted += size
        self._client.services.budget.uncommitted_bytes += size
        self._work.publishes.append(_Publish(message, route, more_keys, queues, mandatory))

    def may_finish(self) -> bool:
        """Whether to go on in spite of an alarm. Only its end frees the memory that it holds."""
        return bool(self._work.publishes) and self._client.context.alarms.raised.keys() == {
            "memory"
        }

    def _draw(self, cost: int) -> None:
        budget, work = self._client.services.budget, self._work
        limit = budget.uncommitted_limit
        if budget.uncommitted + cost > limit and work.cost + cost > _ALWAYS_ALLOWED:
            raise Refusal(
                Reply.PRECONDITION_FAILED,
                f"uncommitted publishes would take more than a quarter of memory_limit ({limit}"
                " bytes); commit fewer at a time, or use publisher confirms",
            )
        work.cost += cost
        budget.uncommitted += cost

    def settle(self, entries: dict[int, Entry], kind: Kind, requeue: bool) -> None:
        work = self._work
        last = work.settlements[-1] if work.settlements else None
        if last is None or (last.kind, last.requeue) != (kind, requeue):
            last = _Settlements(kind, requeue)
            work.settlements.append(last)
        last.count += len(entries)
        work.settled.update(entries)

    def roll_back(self) -> None:
        work, self._work = self._work, _Work()
        self._deliveries.unsettle(work.settled)
        self._client.start(self._drop(work))

    def _drop(self, work: _Work) -> Task:
        self._give_back(work)
        while work.publishes:  # freeing them takes time too
            del work.publishes[-256:]
            yield None

    def _give_back(self, work: _Work) -> None:
        self._client.uncommitted -= work.size
        self._client.services.budget.uncommitted_bytes -= work.size
        self._client.services.budget.uncommitted -= work.cost

    # Committing

    def commit(self) -> None:
        client, work = self._client, self._work
        store = client.services.store
        self._route(work)
        self._work = _Work()
        client.complete(client.services.atomically(self._apply(work)))
        if work.rejected_from:  # whose dead letters may be too many for one commit
            client.complete(client.vhost.dead_letters.finishing(work.rejected_from))
        if work.outcome & UNSYNCED or (work.rejected_from and store.refusal is None):
            client.wait_for_sync()
        if work.outcome & REFUSED:
            raise Refusal(Reply.PRECONDITION_FAILED, "partial tx completion")
        self._publisher.wait_for(list(work.behind))

    def _route(self, work: _Work) -> None:
        """Route each message by the bindings of now, and see that the store will take it.

        As in RabbitMQ, it also goes to the queues that were bound when it was published, or to
        those that have their names now.
        """
        client, vhost = self._client, self._client.vhost
        before = now = both = None
        for publish in work.publishes:
            if publish.route.version != vhost.router.version:
                route, found = vhost.router.route(publish.message.address), _NO_QUEUES
                if route is not None and not route.exchange.spec.internal:
                    found = vhost.router.find(
                        route, publish.message, publish.more_keys, client.give_way
                    )
                if both is None or publish.queues is not before or found is not now:
                    before, now = publish.queues, found
                    named = [vhost.queues.get(queue.spec.name) for queue in before]
                    both = [queue for queue in dict.fromkeys([*named, *now]) if queue is not None]
                self._check_still_open(work)
                self._draw(ENTRY_COST * (len(both) - len(publish.queues)))
                publish.queues = both
            if self._publisher.store_refuses(publish.message, publish.queues):
                text = f"nothing was committed: {client.services.store.refusal}"
                raise Refusal(Reply.PRECONDITION_FAILED, text)
            client.give_way()
            self._check_still_open(work)

    def _check_still_open(self, work: _Work) -> None:
        if work is not self._work:  # the channel has closed, and so rolled back
            raise Interrupted

    def _apply(self, work: _Work) -> Task:
        clock = self._client.services.timers.clock
        work.publishes.reverse()
        try:
            while work.publishes:
                publish = work.publishes.pop()
                message, queues = publish.message, publish.queues
                message.arrived = clock()
                self._publisher.traffic.count_publish(publish.route.exchange.traffic, bool(queues))
                for outcome in self._publisher.enqueue_in_steps(message, queues, publish.mandatory):
                    work.outcome |= outcome
                    yield None
                if work.outcome & BEHIND:
                    work.outcome ^= BEHIND
                    work.behind.update(queues)
            yield from self._deliveries.settling(self._batches(work))
        finally:
            self._give_back(work)

    def _batches(self, work: _Work) -> Iterator[Batch]:
        tags = iter(list(work.settled))
        for alike in work.settlements:
            rejects = alike.kind is not Kind.MESSAGE_ACKED
            for entries in in_batches(work.settled, islice(tags, alike.count)):
                for entry in entries.values():
                    assert isinstance(entry.consumer, WireConsumer)
                    queue = entry.consumer.queue
                    if entry.recorded:
                        work.outcome |= UNSYNCED
                    dies = rejects and (queue.options.quorum or not alike.requeue)
                    if dies and queue.options.dead_letter_exchange is not None:
                        work.rejected_from.add(queue)
                yield entries, alike.kind, alike.requeue
