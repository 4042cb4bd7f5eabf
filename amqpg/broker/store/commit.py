"""One commit: gathered on the hub, which needs only its size, and encoded by the writer."""

from __future__ import annotations

from collections.abc import Callable

from amqpg.broker.model.message import Message
from amqpg.broker.store import framing
from amqpg.broker.store.messages import encode_message

_LARGE_BODY = 1 << 20


class Commit:
    __slots__ = ("offset", "messages", "messages_size", "first_message", "records", "waiters")

    def __init__(
        self, offset: int, records: list[bytes], waiters: list[Callable[[bool], None]]
    ) -> None:
        #: Where it goes in the head.
        self.offset = offset
        #: Each with its offset. A message is written once, however many queues take it.
        self.messages: dict[Message, int] = {}
        self.messages_size = 0
        self.first_message = offset + framing.COMMIT_HEADER_SIZE + framing.RECORD_HEADER_SIZE
        self.records = records
        self.waiters = waiters

    def place(self, message: Message, length: int) -> int:
        """Return the offset that the message will have."""
        end = self.first_message + self.messages_size
        offset = self.messages.setdefault(message, end)
        if offset == end:
            self.messages_size += length
        return offset

    def size(self) -> int:
        return self.first_message - self.offset + self.messages_size + sum(map(len, self.records))

    def payload(self) -> list[bytes]:
        """In few pieces, of which each large body is one, uncopied."""
        pieces = []
        parts = [framing.messages_header(self.messages_size)]
        for message in self.messages:
            encode_message(message, parts)
            if len(message.body) >= _LARGE_BODY:
                pieces += [b"".join(parts[:-1]), message.body]
                parts = []
        return [*pieces, b"".join(parts + self.records)]
