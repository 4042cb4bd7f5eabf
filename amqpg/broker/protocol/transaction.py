"""A transactional channel's uncommitted publishes and settlements."""

from __future__ import annotations

from amqpg.broker.model.events import Kind
from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.queue import REFUSED, UNSYNCED, Queue
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.protocol.client import Client
from amqpg.broker.protocol.deliveries import Deliveries, WireConsumer
from amqpg.broker.protocol.publisher import Publisher
from amqpg.codec.replies import Reply

#: What a waiting publish costs beyond its bytes, so that empty ones are bounded too.
_OVERHEAD = 256


class Transaction:
    def __init__(self, client: Client, publisher: Publisher, deliveries: Deliveries) -> None:
        self._client = client
        self._publisher = publisher
        self._deliveries = deliveries
        self._publishes: list[tuple[Message, list[Queue], bool]] = []
        self._settlements: list[tuple[dict[int, Entry], Kind, bool]] = []
        self._size = 0

    def publish(self, message: Message, queues: list[Queue], mandatory: bool) -> None:
        size = len(message.body) + len(message.header) + len(message.blind_keys) + _OVERHEAD
        limit = self._client.context.settings.max_transaction_bytes
        if self._client.uncommitted + size > limit:
            text = f"uncommitted publishes exceed max_transaction_bytes ({limit})"
            raise Refusal(Reply.PRECONDITION_FAILED, text)
        self._size += size
        self._client.uncommitted += size
        self._publishes.append((message, queues, mandatory))

    def settle(self, entries: dict[int, Entry], kind: Kind, requeue: bool) -> None:
        if entries:
            self._settlements.append((entries, kind, requeue))

    def commit(self) -> None:
        """Apply everything without yielding, which makes it one commit of the store."""
        client, publisher = self._client, self._publisher
        if any(m.persistent and publisher.store_refuses(q) for m, q, _ in self._publishes):
            text = f"nothing was committed: {client.services.store.refusal}"
            raise Refusal(Reply.PRECONDITION_FAILED, text)
        publishes, settlements = self._publishes, self._settlements
        self._clear()
        outcome = 0
        for message, queues, mandatory in publishes:
            message.arrived = client.now
            alive = [queue for queue in queues if not queue.deleted]
            outcome |= publisher.enqueue(message, alive, mandatory)
        for entries, kind, requeue in settlements:
            for entry in entries.values():
                assert isinstance(entry.consumer, WireConsumer)
                queue = entry.consumer.queue
                may_move = queue.options.dead_letter_exchange is not None  # to a durable queue
                if entry.message.persistent and (queue.survives_restart or may_move):
                    outcome |= UNSYNCED
            self._deliveries.apply(entries, kind, requeue)
        if outcome & UNSYNCED:
            client.wait_for_sync()
        if outcome & REFUSED:
            raise Refusal(Reply.PRECONDITION_FAILED, "partial tx completion")

    def roll_back(self) -> None:
        self._deliveries.unsettle([entries for entries, _, _ in self._settlements])
        self._clear()

    def _clear(self) -> None:
        self._client.uncommitted -= self._size
        self._publishes, self._settlements, self._size = [], [], 0
