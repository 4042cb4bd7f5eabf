"""What is left of the wait of each message in a delay queue of amqpg's broker.

AMQP does not tell how long a message has waited, and the API does. So the queue's front is looked
at a page at a time, and a fetched message is recognised by its key, its properties and its size.
One that is not recognised beyond doubt waits in full again, since none may fire early.
"""

from __future__ import annotations

import base64
import math
import time
from collections.abc import Iterator

import amqpg
from amqpg.cli.api import API
from amqpg.client.consuming.copies import QUORUM_COUNTS
from amqpg.codec.properties import decode_header, encode_header

_PAGE = 1000

_Features = tuple[str, bytes]


class Waits:
    """`target` is the queue's path in the API, and `ttls` are those that the queue itself sets."""

    def __init__(self, api: API, target: str, ttls: list[int]) -> None:
        self._api, self._target, self._ttls = api, target, ttls
        #: When each of the page's messages is due, by `time.monotonic`.
        self._due: dict[_Features, float] = {}
        self._fetched_at = 0.0

    def follow(self, deliveries: Iterator[amqpg.Delivery]) -> Iterator[amqpg.Delivery]:
        """The same deliveries, each looked at before it is fetched."""
        while True:
            self._look()
            for _ in range(_PAGE // 2):  # the other half is for those that expire meanwhile
                self._fetched_at = time.monotonic()
                if (delivery := next(deliveries, None)) is None:
                    return
                yield delivery

    def left(self, delivery: amqpg.Delivery) -> int | None:
        """The milliseconds until the latest delivery is due, if that is known."""
        key = _features(delivery.routing_key, len(delivery.body), delivery.exact_properties())
        due = self._due.get(key, math.inf)
        if not self._fetched_at < due < math.inf:  # if it was due by then, this is a later twin
            return None
        return max(0, math.ceil((due - time.monotonic()) * 1000))

    def _look(self) -> None:
        rows = self._api.get(f"{self._target}/messages?encoding=base64&truncate=0&count={_PAGE}")
        now, self._due = time.monotonic(), {}
        for row in rows:
            size, properties = decode_header(base64.b64decode(row["content_header"]), exact=True)
            own = [] if properties.expiration is None else [int(properties.expiration)]
            due = now + (min(self._ttls + own, default=math.inf) - row["age"]) / 1000
            key = _features(row["routing_key"], size, properties)
            # The last of several twins speaks for all, unless more may lie beyond the page.
            self._due[key] = math.inf if key in self._due and len(rows) == _PAGE else due


def _features(routing_key: str, size: int, properties: amqpg.Properties) -> _Features:
    headers = (properties.headers or {}).items()
    properties.headers = {name: value for name, value in headers if name not in QUORUM_COUNTS}
    return routing_key, encode_header(size, properties)
