"""The x-delayed-message exchange.

Its delayed messages wait in a queue that no client sees, ordered by when they are due. To that
queue a message that is due has expired. So it leaves as a dead letter does: in slices, as fast as
the disk allows, and in the same commit that puts it into its queues.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any

from amqpg.broker.model.message import Entry, Message
from amqpg.broker.model.subqueue import Subqueue
from amqpg.broker.model.timers import Timer, Timers
from amqpg.broker.model.timetable import Timetable
from amqpg.codec.properties import decode_header, encode_header
from amqpg.codec.tables import Encoded

#: Ten years, in milliseconds.
MAX_DELAY = 315_360_000_000


def delay_of(headers: Mapping[str, Any] | None) -> int:
    """The milliseconds in `x-delay`, which may be any kind of number, or text. 0 for no delay."""
    value = headers.get("x-delay") if headers else None
    if type(value) in (int, float, Decimal, str, bytes):
        with suppress(ValueError, ArithmeticError):
            return max(0, min(int(value), MAX_DELAY))  # type: ignore[arg-type]
    return 0


def released(waiting: Message, now: int) -> tuple[Message, list[Encoded | None]]:
    """The message as it goes on, and its CC and BCC. Its TTL counts from now.

    As in RabbitMQ's plugin its `x-delay` is negated, so that it is not delayed a second time.
    """
    size, properties = decode_header(waiting.header, exact=True)
    headers = properties.headers or {}
    headers["x-delay"] = -delay_of({"x-delay": headers["x-delay"].decode()})
    message = _copy(waiting, encode_header(size, properties), now)
    return message, [headers.get("CC"), Encoded(message.blind_keys) if message.blind_keys else None]


def _copy(message: Message, header: bytes, arrived: int) -> Message:
    fields = message.body, message.persistent, message.priority, message.ttl
    copy = Message(message.address, header, *fields, arrived)
    copy.blind_keys = message.blind_keys
    return copy


class Schedule(Subqueue):
    """A subqueue that has a front only when a message is due. The store's subclass pages it.

    A waiting message's `arrived` is the time at which it is due.
    """

    def __init__(self, timers: Timers, on_due: Callable[[], None]) -> None:
        super().__init__()
        #: Those that are not yet in `fresh`, and the entries of those among them in memory.
        self.timetable = Timetable()
        self.in_memory: dict[int, Entry] = {}
        self.on_loaded = on_due
        self.clock = timers.clock
        self.timer = Timer(timers, on_due)

    def append(self, message: Message) -> bool:
        self.file(message)
        return False

    def file(self, message: Message) -> Entry:
        # `arrived` is rounded down, and no message may come early.
        due = message.arrived + delay_of(decode_header(message.header)[1].headers) + 1
        entry = Entry(_copy(message, message.header, due), self, self.next_position)
        entry.ttl = 0
        self.in_memory[entry.position] = entry
        self.timetable.add(due, entry.position)
        self.next_position += 1
        self.count += 1
        self.size += entry.size
        return entry

    def front(self) -> Entry | None:
        if not self.fresh.count and (first := self.timetable.first()) is not None:
            due, position = first
            if due > self.clock():
                self.timer.set_by(due)
            elif position in self.in_memory:
                self.timetable.drop_first()
                self.fresh.append(self.in_memory.pop(position))
        return self.fresh.first() if self.fresh.count else None

    def load(self) -> None:
        """There is no front, since nothing is due. The timer is set."""

    def purge(self) -> Iterator[Entry]:
        waiting, self.in_memory, self.timetable = self.in_memory, {}, Timetable()
        self.timer.cancel()
        self.taken += len(waiting)
        return chain(super().purge(), (waiting.popitem()[1] for _ in range(len(waiting))))

    def browse(self) -> list[Entry]:
        return [*self.fresh.listed(), *(self.look_at(position) for _, position in self.timetable)]

    def look_at(self, position: int) -> Entry:
        return self.in_memory[position]

    def withdraw(self, due: int, position: int, message: Message) -> Entry:
        """Remove for good one that is in the timetable. `message` is a copy of its own."""
        entry = self.in_memory.pop(position, None) or self.entry_for(position, message)
        self.timetable.remove(due, position)
        self.count -= 1
        self.size -= entry.size
        self.taken += 1
        self.forget(entry)
        return entry

    def entry_for(self, position: int, message: Message) -> Entry:
        """For a message that was read from the disk."""
        raise NotImplementedError
