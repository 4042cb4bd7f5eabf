"""Copies of a subqueue's stored messages, for those who only look. The subqueue is not changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from amqpg.broker.model.message import Message
from amqpg.broker.model.subqueue import Subqueue
from amqpg.broker.store.cache import Cache
from amqpg.broker.store.index import Index

OnCopies = Callable[[dict[int, Message]], None]

_READ_BYTES = 256 << 10


def read_copies(
    cache: Cache, index: Index, subqueue: Subqueue, positions: list[int], done: OnCopies
) -> None:
    """Read the first one or more of these rising positions that are not gone."""

    def read() -> None:
        alive = [each for each in positions if subqueue.count and index.holds(each)]
        if alive:
            cache.read(index.look_up(alive, _READ_BYTES), partial(on_read, alive))
        else:
            done({})

    def on_read(alive: list[int], messages: list[Message]) -> None:
        done(dict(zip(alive, messages, strict=False)))

    cache.when_steady(read)


def copies_now(
    cache: Cache, index: Index, position: int, count: int
) -> Iterator[tuple[int, Message]]:
    """That many messages from `position` on, each with its own. This blocks the hub."""
    while count:
        slots = index.starting_at(position, count, _READ_BYTES)
        yield from zip(slots.positions, cache.read_now(slots), strict=True)
        position, count = slots.positions[-1] + 1, count - len(slots.positions)
