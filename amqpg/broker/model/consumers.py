"""A queue's consumers, and whose turn it is."""

from __future__ import annotations

from collections import deque

from amqpg.broker.model.message import Entry


class Consumer:
    """What a queue delivers to. The protocol layer supplies the three methods."""

    __slots__ = ("exclusive", "in_line", "priority", "registered", "tag")

    def __init__(self, tag: str, exclusive: bool) -> None:
        self.tag = tag
        self.priority = 0
        self.exclusive = exclusive
        self.registered = False
        self.in_line = False

    def has_room(self) -> bool:
        """After a False, it is passed over until it calls `Queue.wake`."""
        raise NotImplementedError

    def deliver(self, entry: Entry) -> None:
        raise NotImplementedError

    def on_queue_deleted(self) -> None:
        raise NotImplementedError


class Consumers:
    """Round robin within a priority, higher priorities first.

    Only consumers that may have room stand in line, so a turn costs the same however many are full.
    """

    __slots__ = ("_by_priority", "_lines", "_single_active", "all")

    def __init__(self, single_active: bool) -> None:
        #: Oldest first.
        self.all: dict[Consumer, None] = {}
        self._single_active = single_active
        self._by_priority: dict[int, deque[Consumer]] = {}
        self._lines: list[deque[Consumer]] = []

    def oldest(self) -> Consumer | None:
        return next(iter(self.all), None)

    def add(self, consumer: Consumer) -> None:
        self.all[consumer] = None
        consumer.registered = True
        self.line_up(consumer)

    def remove(self, consumer: Consumer) -> None:
        del self.all[consumer]
        consumer.registered = False
        if consumer.in_line:
            consumer.in_line = False
            self._by_priority[consumer.priority].remove(consumer)
        if not self._by_priority.get(consumer.priority, True):
            del self._by_priority[consumer.priority]
            self._sort_lines()
        if self._single_active and (successor := self.oldest()) is not None:
            self.line_up(successor)

    def remove_all(self) -> list[Consumer]:
        consumers, self.all = list(self.all), {}
        self._by_priority, self._lines = {}, []
        for consumer in consumers:
            consumer.registered = consumer.in_line = False
        return consumers

    def line_up(self, consumer: Consumer) -> None:
        if consumer.in_line or not consumer.registered:
            return
        if self._single_active and consumer is not self.oldest():
            return
        line = self._by_priority.get(consumer.priority)
        if line is None:
            line = self._by_priority[consumer.priority] = deque()
            self._sort_lines()
        line.append(consumer)
        consumer.in_line = True

    def _sort_lines(self) -> None:
        self._lines = [self._by_priority[p] for p in sorted(self._by_priority, reverse=True)]

    def any_has_room(self) -> bool:
        return self._line_with_room() is not None

    def take_turn(self) -> Consumer | None:
        """The next consumer with room, which goes to the back of its line."""
        line = self._line_with_room()
        if line is None:
            return None
        consumer = line[0]
        if len(line) > 1:
            line.rotate(-1)
        return consumer

    def _line_with_room(self) -> deque[Consumer] | None:
        for line in self._lines:
            while line:
                consumer = line[0]
                if consumer.has_room():
                    return line
                line.popleft()
                consumer.in_line = False
        return None
