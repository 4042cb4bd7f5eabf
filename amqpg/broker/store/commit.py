"""One commit: gathered on the hub, which needs only its size, and encoded by the writer."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from zlib_ng.zlib_ng import crc32, crc32_combine

from amqpg.broker.model.message import Entry, Message
from amqpg.broker.store import framing
from amqpg.broker.store.messages import encode_message
from amqpg.broker.store.steps import Steps

#: From here on, a copy costs more than a piece of its own, above all for the new pages.
_LARGE_BODY = 16 << 10
_MESSAGES_AT_ONCE = 4096


class Commit:
    __slots__ = (
        "first_message",
        "messages",
        "messages_size",
        "offset",
        "placed",
        "records",
        "references",
        "shares",
        "waiters",
    )

    def __init__(self, offset: int) -> None:
        #: Where it goes in the head.
        self.offset = offset
        #: Each with its offset. A message is written once, however many queues take it.
        self.messages: dict[Message, int] = {}
        self.messages_size = 0
        self.first_message = offset + framing.COMMIT_HEADER_SIZE + framing.RECORD_HEADER_SIZE
        self.references = 0
        #: By offset, how many more queues than one hold a message.
        self.shares: dict[int, int] = {}
        self.records: list[bytes] = []
        #: Who is told once it is on the disk: subqueues of their entries, and waiters.
        self.placed: deque[tuple[Callable[[list[Entry]], None], list[Entry]]] = deque()
        self.waiters: list[Callable[[bool], None]] = []

    def place(self, message: Message, length: int) -> int:
        """Return the offset that the message will have."""
        end = self.first_message + self.messages_size
        offset = self.messages.setdefault(message, end)
        self.references += 1
        if offset == end:
            self.messages_size += length
        else:
            self.shares[offset] = self.shares.get(offset, 0) + 1
        return offset

    def size(self) -> int:
        return self.first_message - self.offset + self.messages_size + sum(map(len, self.records))

    def encode(self, mark: bytes) -> Iterator[list[bytes]]:
        """The payload in few pieces, of which each large body is one, uncopied; last the header."""
        size = self.size() - framing.COMMIT_HEADER_SIZE
        fields = framing.commit_fields(mark, self.offset, size)
        parts, checksum = [framing.messages_header(self.messages_size)], crc32(fields)
        messages = iter(self.messages)
        for _ in range(len(self.messages) // _MESSAGES_AT_ONCE):
            pieces, checksum = _join(parts, list(islice(messages, _MESSAGES_AT_ONCE)), [], checksum)
            yield pieces
            parts = []
        pieces, checksum = _join(parts, list(messages), self.records, checksum)
        yield [*pieces, fields + framing.CHECKSUM.pack(checksum)]

    def let_go(self) -> Steps:
        """It is on the disk, so its messages need no longer be in memory."""
        while self.placed:
            on_written, entries = self.placed.popleft()
            on_written(entries)
            yield None
        while len(self.messages) > _MESSAGES_AT_ONCE:  # freeing them takes time too
            for _ in range(_MESSAGES_AT_ONCE):
                self.messages.popitem()
            yield None


def _join(
    parts: list[bytes], messages: list[Message], records: list[bytes], checksum: int
) -> tuple[list[bytes], int]:
    pieces = []
    for message in messages:
        its_own = encode_message(message, parts)
        if len(message.body) >= _LARGE_BODY:
            body, front = parts.pop(), parts.pop()
            before = b"".join(parts)
            pieces += [before + front, body]
            # This equals a second pass over the front and the body.
            checksum = crc32_combine(crc32(before, checksum), its_own, len(front) + len(body))
            parts = []
    rest = b"".join(parts + records)
    return [*pieces, rest], crc32(rest, checksum)
