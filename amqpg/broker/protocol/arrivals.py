"""Bodies that have partly arrived, which can be neither paged nor refused.

Once they outgrow their share of memory, their publishers take turns to finish one. A turn is short,
so that a client which stops in the middle of a body keeps nobody waiting for long.
"""

from __future__ import annotations

from collections import OrderedDict
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from amqpg.broker.model.budget import Budget

if TYPE_CHECKING:
    from amqpg.broker.protocol.client import Client

_TURN_SECONDS = 1.0


class Arrivals:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        #: Their bytes so far.
        self._held: dict[Client, int] = {}
        self._total = 0
        #: It is the first one's turn.
        self._line: OrderedDict[Client, None] = OrderedDict()
        self._turn_ends = 0.0

    def add(self, client: Client, size: int) -> None:
        """Count a frame that does not end its body, and wait until the client may send more."""
        self._held[client] = self._held.get(client, 0) + size
        self._total += size
        if self._total > self._budget.arriving_limit:
            if not self._line:
                self._turn_ends = monotonic() + _TURN_SECONDS
            self._line[client] = None
            if not self._may_go_on(client):
                client.wait_while_open(partial(self._may_go_on, client))
            if client.services.store.congested:
                client.wait_out_congestion()

    def remove(self, client: Client, size: int) -> None:
        """A body of which `size` bytes were added is whole, or given up."""
        self._total -= size
        if left := self._held.pop(client, 0) - size:
            self._held[client] = left
        self._leave_line(client)

    def _may_go_on(self, client: Client) -> bool:
        if client in self._line and monotonic() > self._turn_ends:
            self._leave_line(next(iter(self._line)))
        if client not in self._line:
            return True
        first = next(iter(self._line))
        # One huge body holds up no others that fit the share by themselves.
        return first is client or self._total - self._held[first] <= self._budget.arriving_limit

    def _leave_line(self, client: Client) -> None:
        if client in self._line:
            had_turn = client is next(iter(self._line))
            del self._line[client]
            if had_turn and self._line:
                self._turn_ends = monotonic() + _TURN_SECONDS
                next(iter(self._line)).wake()
