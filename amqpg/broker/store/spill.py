"""The requeued messages of one subqueue that are on disk only, in 8 bytes each."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from itertools import compress

from amqpg.broker.model.message import Entry
from amqpg.broker.store.index import Slots
from amqpg.broker.store.log_state import LogState


class Spill:
    __slots__ = ("_log_state", "_negated")

    def __init__(self, log_state: LogState) -> None:
        self._log_state = log_state
        #: Positions, negated and sorted. That puts the front at the end, where changes are cheap.
        self._negated = array("q")

    def __len__(self) -> int:
        return len(self._negated)

    def positions(self) -> list[int]:
        return [-negated for negated in reversed(self._negated)]

    def precedes(self, returned: list[tuple[int, Entry]]) -> bool:
        """Whether the subqueue's front is here, and not in its heap of returned entries."""
        return not returned or -self._negated[-1] < returned[0][0]

    def absorb(self, returned: list[tuple[int, Entry]]) -> list[tuple[int, Entry]]:
        """Take the entries that the log can give back as they are. Return a heap of the rest."""
        log_state = self._log_state
        kept, taken = [], []
        for item in returned:
            position, entry = item
            if log_state.durable and entry.message.persistent:
                restorable = position < log_state.placed_below
            else:  # it may never have been written, and nothing records its count of returns
                restorable = not entry.returns and position in log_state.index
            if restorable:
                taken.append(-position)
            else:
                kept.append(item)
        if taken:
            at = bisect_left(self._negated, min(taken))
            taken += self._negated[at:]
            self._negated[at:] = array("q", sorted(taken))
        return sorted(kept)

    def front(self, count: int, size: int) -> Slots:
        """The first messages, within these limits, but at least one."""
        nearby = self._log_state.index.starting_at(-self._negated[-1], count, size)
        wanted = set(self._negated[-len(nearby.lengths) :])
        # The others are with consumers, or in memory.
        chosen = [-position in wanted for position in nearby.positions]
        found = Slots()
        found.extend(
            list(compress(nearby.positions, chosen)),
            list(compress(nearby.addresses, chosen)),
            list(compress(nearby.lengths, chosen)),
        )
        return found

    def drop_front(self, count: int) -> None:
        del self._negated[-count:]
