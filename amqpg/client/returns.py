"""Which publish a returned message was, given that a return carries no tag.

A return comes before its message's confirm. So returns wait here, and each confirm asks for one
with the same exchange, routing key, body and properties. Messages that are alike in all four are
interchangeable, and the count of failures among them is exact.
"""

from __future__ import annotations

from collections import Counter

from amqpg.codec.content import encode_route
from amqpg.codec.properties import decode_header, encode_header


class Returns:
    __slots__ = ("waiting",)

    def __init__(self) -> None:
        self.waiting: dict[tuple[bytes, bytes], Counter[bytes]] = {}

    def add(self, exchange: str, routing_key: str, header: bytes, body: bytes) -> None:
        route = encode_route(exchange, routing_key, True)
        self.waiting.setdefault((route, body), Counter())[_comparable(header)] += 1

    def claim(self, route: bytes, header: bytes, body: bytes) -> bool:
        """Whether this message was returned. Each return answers for one message."""
        candidates = self.waiting.get((route, body))
        if candidates is None or (header := _comparable(header)) not in candidates:
            return False
        candidates[header] -= 1
        if not candidates[header]:
            del candidates[header]
        if not candidates:
            del self.waiting[route, body]
        return True


def _comparable(header: bytes) -> bytes:
    """The broker strips BCC, and may encode the remaining headers afresh when it does."""
    size, properties = decode_header(header)
    headers = properties.headers or {}
    properties.headers = {name: headers[name] for name in sorted(headers) if name != "BCC"}
    return encode_header(size, properties)
