"""One channel's publisher confirms.

Publishes are answered a batch at a time and strictly in order. A batch that the store has recorded
waits until it is synced or consumed, and every later publish waits behind it. Within a batch, each
nack goes out before the `multiple` ack that reaches past it, so no ack covers a refused publish.
"""

from __future__ import annotations

import struct
from collections import deque

from amqpg.broker.model.queue import REFUSED, UNSYNCED
from amqpg.broker.model.traffic import ChannelTraffic
from amqpg.broker.protocol.client import Client
from amqpg.codec import methods

_ACK = methods.BasicAck.ID
_NACK = methods.BasicNack.ID
_pack_frame = struct.Struct(">BHI4sQBB").pack


class Confirms:
    def __init__(self, client: Client, number: int, traffic: ChannelTraffic) -> None:
        self._client = client
        self._traffic = traffic
        self._number = number
        self._published = 0
        self._answered = 0
        #: Unanswered tags that a queue or the store refused.
        self._refused: deque[int] = deque()
        #: The last tag of each batch that waits for a sync.
        self._waiting: deque[int] = deque()
        self._in_batch = False
        self._batch_is_recorded = False
        self.closed = False

    def add(self, outcome: int) -> None:
        """Count a publish, with the outcome that its queues gave."""
        self._published += 1
        if outcome & REFUSED:
            self._refused.append(self._published)
        if outcome & UNSYNCED:
            self._batch_is_recorded = True
        if not self._in_batch:
            self._in_batch = True
            self._client.owed_confirms.append(self)

    def unanswered(self) -> int:
        return self._published - self._answered

    def end_batch(self) -> None:
        store = self._client.services.store
        if self._batch_is_recorded and store.has_unsynced():
            self._waiting.append(self._published)
            store.when_safe(self._on_synced)
        elif self._waiting:
            self._waiting[-1] = self._published
        else:
            self._answer(self._published, not self._batch_is_recorded or store.failure is None)
        self._in_batch = self._batch_is_recorded = False

    def _on_synced(self, synced: bool) -> None:
        self._answer(self._waiting.popleft(), synced)

    def _answer(self, last: int, safe: bool) -> None:
        while self._refused and self._refused[0] <= last:
            tag = self._refused.popleft()
            if safe:
                self._send(_ACK, tag - 1)
                self._send(_NACK, tag)
        self._send(_ACK if safe else _NACK, last)

    def _send(self, method_id: bytes, tag: int) -> None:
        if tag > self._answered and not self.closed:
            multiple = tag > self._answered + 1
            self._client.reply(_pack_frame(1, self._number, 13, method_id, tag, multiple, 0xCE))
            if method_id is _ACK:
                self._traffic.count_confirms(tag - self._answered)
            self._answered = tag
