"""The publishes on one wire that await a confirm, and which of them a return belongs to.

A return carries no tag, but it comes before its message's confirm. So returns wait here, and each
confirm asks for one with the same exchange, routing key, body and properties. Messages that are
alike in all four are interchangeable, and the count of failures among them is exact.

A return has lost its BCC, and a broker's plugin may change the other properties. If it then fits
several messages that differ, all of them are `Unconfirmed`: a dropped message is never reported as
confirmed.
"""

from __future__ import annotations

from collections import Counter

from amqpg.client.publishing.confirmation import Publish
from amqpg.codec.content import encode_route
from amqpg.codec.properties import decode_header, encode_header
from amqpg.codec.tables import encode_table
from amqpg.errors import Error, Nacked, Unroutable

DIRECT_REPLY_TO = "amq.rabbitmq.reply-to"


class _Lookalikes:
    """The open publishes that share a route and a body, counted by their properties."""

    __slots__ = ("key", "open", "returned", "bcc", "in_doubt_below")

    def __init__(self, key: tuple[bytes, bytes]) -> None:
        self.key = key
        self.open: Counter[bytes] = Counter()
        self.returned: Counter[bytes] = Counter()
        #: The BCC that those with the same properties share; None if they differ in it.
        self.bcc: dict[bytes, bytes | None] = {}
        self.in_doubt_below = 0


class Confirms:
    __slots__ = ("messages", "_next_tag", "_oldest_tag", "_unsorted_tag", "_groups", "_sorted")

    def __init__(self) -> None:
        self.messages: dict[int, Publish] = {}
        self._next_tag = 1
        # No lower tag is open, so cumulative confirms visit each tag once between them.
        self._oldest_tag = 1
        # Only a return makes us sort the open publishes into groups, and each of them only once.
        self._unsorted_tag = 1
        self._groups: dict[tuple[bytes, bytes], _Lookalikes] = {}
        self._sorted: dict[int, tuple[_Lookalikes, bytes]] = {}

    def add(self, message: Publish) -> None:
        self.messages[self._next_tag] = message
        self._next_tag += 1

    def add_return(self, exchange: str, routing_key: str, header: bytes, body: bytes) -> None:
        self._sort()
        group = self._groups.get((encode_route(exchange, routing_key, True), body))
        if group is None:
            return
        properties = _comparable(header)[0] if len(group.open) > 1 else next(iter(group.open))
        if group.bcc.get(properties) is not None:
            group.returned[properties] += 1
        else:
            group.in_doubt_below = self._next_tag

    def _sort(self) -> None:
        for tag in range(max(self._unsorted_tag, self._oldest_tag), self._next_tag):
            if message := self.messages.get(tag):
                key = message.route, message.body
                properties, bcc = _comparable(message.header)
                group = self._groups.get(key) or self._groups.setdefault(key, _Lookalikes(key))
                group.open[properties] += 1
                if group.bcc.setdefault(properties, bcc) != bcc:
                    group.bcc[properties] = None
                self._sorted[tag] = group, properties
        self._unsorted_tag = self._next_tag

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
        message = self.messages.get(tag)
        if message is None:
            return 0
        error = self._claim_return(tag, message, acked) if tag in self._sorted else None
        if not acked:
            error = Nacked(f"the broker refused {message.describe()}; a queue may be full")
        message.end(error)
        del self.messages[tag]  # last, so that the drop after a Ctrl-C still finds it
        return message.empty()

    def _claim_return(self, tag: int, message: Publish, acked: bool) -> Error | None:
        group, properties = self._sorted.pop(tag)
        group.open[properties] -= 1
        if not group.open[properties]:
            del group.open[properties], group.bcc[properties]
        if not group.open:
            del self._groups[group.key]
        if acked and properties in group.returned:
            group.returned[properties] -= 1
            if not group.returned[properties]:
                del group.returned[properties]
            mend = "bind a queue for it, or pass mandatory=False"
            return Unroutable(f"no queue took {message.describe()}; {mend}")
        if tag < group.in_doubt_below:
            return message.failure("the broker returned it, or one just like it", None)
        return None


def _comparable(header: bytes) -> tuple[bytes, bytes]:
    """The properties without what every broker changes; and, apart, the BCC that it removes.

    It also changes the headers' encoding and a direct reply address.
    """
    size, properties = decode_header(header)
    headers = properties.headers or {}
    properties.headers = {name: headers[name] for name in sorted(headers) if name != "BCC"}
    if (properties.reply_to or "").startswith(DIRECT_REPLY_TO):
        properties.reply_to = DIRECT_REPLY_TO
    return encode_header(size, properties), encode_table({"BCC": headers.get("BCC")})
