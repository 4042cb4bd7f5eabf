"""The broker's one memory budget: shares of `memory_limit`, and what is drawn on them.

A body that the log holds is only a cache, and gives way first. Then bodies are written so that
they can give way too. Only what cannot be paged at all slows or refuses a client. A broker without
a data directory has nowhere to page to, so only its transactions draw on the budget.
"""

from __future__ import annotations

#: About what an entry takes without its message, with the places that refer to it.
ENTRY_COST = 350

#: More cache than this makes nothing faster.
MOST_CACHE = 32 << 20
MOST_UNWRITTEN = 16 << 20
_MOST_UNWRITTEN_ENTRIES = 400_000
MOST_DELIVERY_BUFFER = 1 << 20
_LEAST_BUFFER = 16 << 10


class Budget:
    __slots__ = (
        "arriving_limit",
        "cache_limit",
        "delivery_buffer",
        "oversized",
        "oversized_limit",
        "read_size",
        "ready",
        "spill_limit",
        "taken",
        "taken_limit",
        "uncommitted",
        "uncommitted_bytes",
        "uncommitted_limit",
        "unparsed_limit",
        "unsent_limit",
        "unwritten_entries_limit",
        "unwritten_limit",
    )

    def __init__(self, memory_limit: int = 1 << 60) -> None:
        #: Bytes of the entries at the fronts of queues.
        self.ready = 0
        #: Bytes of the entries that have left a front: unacked, requeued, or to be dead-lettered.
        self.taken = 0
        #: What committing all transactions will take, and the part that their publishes take now.
        self.uncommitted = 0
        self.uncommitted_bytes = 0
        #: Bytes of unsent deliveries that are each larger than `delivery_buffer`.
        self.oversized = 0

        #: When `ready` or `taken` is above this, it drops bodies that the log holds.
        self.cache_limit = min(memory_limit // 8, MOST_CACHE)
        #: When `taken` is above this, even transient messages that are unacked are written.
        self.spill_limit = memory_limit // 8
        #: When it is above this, a consumer without a prefetch limit is given one.
        self.taken_limit = memory_limit // 3
        #: Publishers and dead letters wait while this much waits to be written.
        self.unwritten_limit = min(memory_limit // 16, MOST_UNWRITTEN)
        #: And while its entries take this much. A wide fan-out is cheaper in large commits.
        self.unwritten_entries_limit = min(memory_limit // 8, _MOST_UNWRITTEN_ENTRIES * ENTRY_COST)
        #: Past this, a transaction is refused.
        self.uncommitted_limit = memory_limit // 4
        #: For the write buffers of all connections.
        self.unsent_limit = memory_limit // 8
        #: Deliveries to a client stop while this many bytes wait for it to read them.
        self.delivery_buffer = MOST_DELIVERY_BUFFER
        #: When `oversized` is above this, a consumer of such messages gets one at a time.
        self.oversized_limit = memory_limit // 4
        #: For what all connections have read and not handled. An alarm cannot free it.
        self.unparsed_limit = memory_limit // 16
        #: The most that one of them reads at a time.
        self.read_size = self.unparsed_limit
        #: Past this, publishers whose bodies have partly arrived take turns.
        self.arriving_limit = memory_limit // 8

    def share_among(self, connections: int) -> None:
        """In equal parts, so that clients which read nothing cannot starve the others."""
        share = self.unsent_limit // max(connections, 1)
        self.delivery_buffer = max(_LEAST_BUFFER, min(share, MOST_DELIVERY_BUFFER))
        self.read_size = max(_LEAST_BUFFER, self.unparsed_limit // max(connections, 1))

    def held_by_transactions(self) -> int:
        """Only a commit frees this, and that may be behind a publish on which an alarm blocks."""
        return min(self.uncommitted_bytes, self.uncommitted_limit)

    def held_by_clients(self) -> int:
        """With what only an ack frees, of which the same is true."""
        return min(self.uncommitted_bytes + self.taken, self.uncommitted_limit)
