"""The publishes on one wire that await the broker's word, and what that word means for each.

A return carries no tag, but it comes before its message's confirm. So returns wait here, and each
confirm asks for one with the same exchange, routing key, body and properties. Messages that are
alike in all four are interchangeable, and the count of failures among them is exact.
"""

from __future__ import annotations

from collections import Counter

from amqpg.client.confirmation import Publish
from amqpg.codec.content import encode_route
from amqpg.codec.properties import decode_header, encode_header
from amqpg.errors import Nacked, Unroutable


class Confirms:
    __slots__ = ("messages", "_next_tag", "_oldest_tag", "_returns")

    def __init__(self) -> None:
        self.messages: dict[int, Publish] = {}
        self._next_tag = 1
        # No lower tag is open, so cumulative confirms visit each tag once between them.
        self._oldest_tag = 1
        self._returns: dict[tuple[bytes, bytes], Counter[bytes]] = {}

    def add(self, message: Publish) -> None:
        self.messages[self._next_tag] = message
        self._next_tag += 1

    def add_return(self, exchange: str, routing_key: str, header: bytes, body: bytes) -> None:
        route = encode_route(exchange, routing_key, True)
        self._returns.setdefault((route, body), Counter())[_comparable(header)] += 1

    def settle(self, tag: int, multiple: bool, acked: bool) -> int:
        """End the publishes that a confirm covers, and return the buffer room that this frees."""
        if not multiple:
            freed = self._settle_one(tag, acked)
            if not self.messages:
                self._oldest_tag = self._next_tag
            return freed
        freed = 0
        last = tag if 0 < tag < self._next_tag else self._next_tag - 1
        while self._oldest_tag <= last:
            freed += self._settle_one(self._oldest_tag, acked)
            self._oldest_tag += 1
        return freed

    def _settle_one(self, tag: int, acked: bool) -> int:
        message = self.messages.pop(tag, None)
        if message is None:
            return 0
        if not acked:
            message.end(Nacked(f"the broker refused {message.describe()}; a queue may be full"))
        elif self._returns and self._claim_return(message):
            mend = "bind a queue for it, or pass mandatory=False"
            message.end(Unroutable(f"no queue took {message.describe()}; {mend}"))
        else:
            message.end(None)
        return message.empty()

    def _claim_return(self, message: Publish) -> bool:
        candidates = self._returns.get((message.route, message.body))
        if candidates is None or (header := _comparable(message.header)) not in candidates:
            return False
        candidates[header] -= 1
        if not candidates[header]:
            del candidates[header]
        if not candidates:
            del self._returns[message.route, message.body]
        return True


def _comparable(header: bytes) -> bytes:
    """The broker strips BCC, and may encode the remaining headers afresh when it does."""
    size, properties = decode_header(header)
    headers = properties.headers or {}
    properties.headers = {name: headers[name] for name in sorted(headers) if name != "BCC"}
    return encode_header(size, properties)
