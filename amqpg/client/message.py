"""A message from the broker. Nothing in it is decoded until someone asks."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any, Final

from amqpg.codec.content import read_headers, read_property, read_short_string
from amqpg.codec.properties import FLAGS, Properties, decode_header


def _shortcut(name: str) -> Any:
    flag = FLAGS[name]

    def get(message: Message) -> Any:
        if message._properties is None:
            return read_property(message._header, flag)
        return getattr(message._properties, name)

    return property(get, doc=f"The same as `properties.{name}`.")


class Message:
    __slots__ = ("body", "_method", "_route_at", "_header", "_headers", "_properties")

    content_type: Final[str | None] = _shortcut("content_type")
    content_encoding: Final[str | None] = _shortcut("content_encoding")
    delivery_mode: Final[int | None] = _shortcut("delivery_mode")
    priority: Final[int | None] = _shortcut("priority")
    correlation_id: Final[str | None] = _shortcut("correlation_id")
    reply_to: Final[str | None] = _shortcut("reply_to")
    expiration: Final[str | None] = _shortcut("expiration")
    message_id: Final[str | None] = _shortcut("message_id")
    timestamp: Final[datetime | int | None] = _shortcut("timestamp")
    type: Final[str | None] = _shortcut("type")
    user_id: Final[str | None] = _shortcut("user_id")
    app_id: Final[str | None] = _shortcut("app_id")
    cluster_id: Final[str | None] = _shortcut("cluster_id")

    def __init__(self, method: bytes, route_at: int, header: bytes, body: bytes) -> None:
        """`route_at` is where the exchange and the routing key stand in the method's payload."""
        self.body = body
        self._method = method
        self._route_at = route_at
        self._header = header
        self._headers: dict[str, Any] | None = None
        self._properties: Properties | None = None

    @property
    def text(self) -> str:
        """The body as UTF-8."""
        return self.body.decode()

    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def exchange(self) -> str:
        return read_short_string(self._method, self._route_at)

    @property
    def routing_key(self) -> str:
        return read_short_string(self._method, self._route_at + 1 + self._method[self._route_at])

    @property
    def headers(self) -> dict[str, Any]:
        """Empty if the message has none."""
        if self._headers is None:
            self._headers = read_headers(self._header)
        return self._headers

    @property
    def properties(self) -> Properties:
        if self._properties is None:
            self._properties = decode_header(self._header)[1]
        return self._properties

    def exact_properties(self) -> Properties:
        """A fresh copy of the properties, whose header values keep their wire form."""
        return decode_header(self._header, exact=True)[1]

    @property
    def persistent(self) -> bool:
        return self.delivery_mode == 2

    def pack(self) -> bytes:
        """All of it, for storing. This is a format: the exchange and the routing key as short
        strings, the content header's payload after its 32-bit length, and the body."""
        method, start = self._method, self._route_at
        key_at = start + 1 + method[start]
        route = method[start : key_at + 1 + method[key_at]]
        return b"".join((route, len(self._header).to_bytes(4, "big"), self._header, self.body))

    @staticmethod
    def unpack(data: bytes) -> Message:
        size_at = data[0] + 2 + data[data[0] + 1]
        body_at = size_at + 4 + int.from_bytes(data[size_at : size_at + 4], "big")
        return Message(data[:size_at], 0, data[size_at + 4 : body_at], data[body_at:])

    def __repr__(self) -> str:
        route = f"exchange {self.exchange!r}, routing key {self.routing_key!r}"
        return f"<{self.__class__.__name__}: {route}, {len(self.body)} bytes>"


class Returned(Message):
    """A mandatory message that no queue took."""

    __slots__ = ("reply_code", "reply_text")

    def __init__(self, method: bytes, header: bytes, body: bytes) -> None:
        Message.__init__(self, method, 7 + method[6], header, body)
        self.reply_code = int.from_bytes(method[4:6], "big")
        self.reply_text = read_short_string(method, 6)
