"""The little that the broker reads of a content header. The rest passes through as bytes."""

from __future__ import annotations

import re

from amqpg.broker.model.arguments import MAX_TTL
from amqpg.broker.model.message import NO_TTL
from amqpg.broker.model.refusal import Refusal
from amqpg.codec.replies import Reply
from amqpg.codec.tables import (
    check_value,
    encode_short_string,
    read_long_long,
    short_string_end,
    sized_end,
)
from amqpg.errors import DecodeError

DIRECT_REPLY = "amq.rabbitmq.reply-to"
_DIRECT_REPLY = encode_short_string(DIRECT_REPLY, "reply_to")
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]+")


class HeaderSummary:
    """The fields that matter, of the header read last."""

    __slots__ = (
        "_max_depth",
        "body_size",
        "has_copies",
        "header",
        "persistent",
        "priority",
        "ttl",
        "user_id",
        "wants_direct_reply",
    )

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self.header: bytes | None = None

    def read(self, header: bytes) -> None:
        """Check the whole header too, since a malformed one would poison its consumers."""
        if header == self.header:
            return
        self.header = None
        end = len(header)
        if end < 14 or header[0] != 0 or header[1] != 60 or header[13] & 3:
            raise DecodeError("a content header is cut short, or not of the basic class")
        self.body_size: int = read_long_long(header, 4)
        self.persistent: bool = False
        self.priority: int = 0
        self.ttl: int = NO_TTL
        self.user_id: bytes | None = None
        #: Whether its headers hold CC or BCC.
        self.has_copies: bool = False
        self.wants_direct_reply: bool = False

        flags = header[12] << 8 | header[13]
        at = 14
        flag = 0x8000
        while flags:
            if flags & flag:
                flags ^= flag
                at = self._read_property(flag, header, at, end)
            flag >>= 1
        if at != end:
            raise DecodeError("a content header does not end with its last property")
        self.header = header

    def _read_property(self, flag: int, header: bytes, at: int, limit: int) -> int:
        if flag == 0x2000:  # headers
            return self._read_table(header, at, limit)
        if flag == 0x0040:  # timestamp
            return at + 8
        if at >= limit:
            raise DecodeError("a content header is cut short")
        if flag == 0x1000:  # delivery mode
            self.persistent = header[at] == 2
            return at + 1
        if flag == 0x0800:
            self.priority = header[at]
            return at + 1
        end = short_string_end(header, at, limit)
        if flag == 0x0200:  # reply-to
            self.wants_direct_reply = header.startswith(_DIRECT_REPLY, at)
        elif flag == 0x0100:
            self.ttl = _parse_expiration(header[at + 1 : end].decode("utf-8", "replace"))
        elif flag == 0x0010:
            self.user_id = header[at + 1 : end]
        return end

    def _read_table(self, header: bytes, at: int, limit: int) -> int:
        end = sized_end(header, at, limit)
        at += 4
        while at < end:
            value_at = short_string_end(header, at, end)
            if value_at - at <= 4 and header.startswith((b"\x02CC", b"\x03BCC"), at):
                self.has_copies = True
            at = check_value(header, value_at, end, self._max_depth - 1)
        return end


def _parse_expiration(text: str) -> int:
    if _WHOLE_NUMBER.fullmatch(text) and 0 <= int(text) <= MAX_TTL:
        return int(text)
    why = f"expected whole milliseconds from 0 to {MAX_TTL}"
    raise Refusal(Reply.PRECONDITION_FAILED, f"invalid expiration '{text}': {why}")
