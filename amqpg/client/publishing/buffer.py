"""The one place where callers and the I/O hub meet on a publish: a queue with a bound in bytes."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable

from amqpg.client.publishing.confirmation import Publish
from amqpg.client.waiting import FOREVER
from amqpg.errors import Closed
from amqpg.net.hub import Signal, native_rlock, seconds_until


class PublishBuffer:
    """Any thread adds at the tail; only the I/O hub takes from the head.

    A message counts against the bound until it is `free`d, so unconfirmed ones count too.
    """

    __slots__ = (
        "messages",
        "sequence",
        "first_deadline",
        "_on_added",
        "_lock",
        "_spare",
        "_waiting",
        "_closed",
    )

    def __init__(self, limit: int, on_added: Callable[[], None]) -> None:
        self.messages: deque[Publish] = deque()
        #: The number of the latest message.
        self.sequence = 0
        #: No message's deadline comes before this.
        self.first_deadline = FOREVER
        self._on_added = on_added
        self._lock = native_rlock()
        self._spare = limit
        # Room goes to these in turn, or one caller's flood would starve all the others.
        self._waiting: OrderedDict[Publish, Signal] = OrderedDict()
        self._closed: str | None = None

    def add(self, message: Publish) -> bool:
        """Number and append the message; False if there is no room before its deadline.

        Any room admits any message, so a large one neither starves nor is refused.
        """
        with self._lock:
            if self._closed is not None:
                raise Closed(self._closed)
            if self._spare > 0:
                self._admit(message)
                return True
            admitted = self._waiting[message] = Signal()
        try:
            admitted.wait(seconds_until(message.deadline))
        finally:
            with self._lock:
                self._waiting.pop(message, None)
        if not message.sequence and self._closed is not None:
            raise Closed(self._closed)
        return message.sequence > 0

    def _admit(self, message: Publish) -> None:
        self._spare -= message.size
        self.sequence = message.sequence = self.sequence + 1
        if message.deadline < self.first_deadline:
            self.first_deadline = message.deadline
        self.messages.append(message)
        self._on_added()

    def free(self, size: int) -> None:
        if size:
            with self._lock:
                self._spare += size
                while self._waiting and self._spare > 0:
                    message, admitted = self._waiting.popitem(last=False)
                    self._admit(message)
                    admitted.set()

    def put_back(self, messages: list[Publish]) -> None:
        self.messages.extendleft(reversed(messages))

    def drop_finished(self) -> None:
        with self._lock:
            messages = list(self.messages)
            self.messages.clear()
            self.messages.extend([each for each in messages if not each.done])
        self.free(sum([each.empty() for each in messages if each.done]))

    def forget_deadlines(self) -> None:
        self.first_deadline = FOREVER

    def note_deadline(self, deadline: float) -> None:
        with self._lock:
            self.first_deadline = min(self.first_deadline, deadline)

    def close(self, reason: str) -> None:
        """Refuse all further messages."""
        with self._lock:
            self._closed = self._closed or reason
            while self._waiting:
                self._waiting.popitem()[1].set()

    def abandon(self, reason: str) -> None:
        self._lock = native_rlock()
        self.close(reason)
        self.messages.clear()
