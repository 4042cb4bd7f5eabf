"""The little that the broker reads of a content header. The rest passes through as bytes."""

from __future__ import annotations

import re

from amqpg.broker.model.arguments import MAX_TTL
from amqpg.broker.model.message import NO_TTL
from amqpg.broker.model.refusal import Refusal
from amqpg.codec.replies import Reply
from amqpg.codec.tables import check_table, short_string_end
from amqpg.errors import DecodeError

DIRECT_REPLY = "amq.rabbitmq.reply-to"
_DIRECT_REPLY = DIRECT_REPLY.encode()


class HeaderSummary:
    """The fields that matter, of the header read last."""

    __slots__ = (
        "_max_depth",
        "body_size",
        "header",
        "may_have_copies",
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
        self.body_size: int = int.from_bytes(header[4:12], "big")
        self.persistent: bool = False
        self.priority: int = 0
        self.ttl: int = NO_TTL
        self.user_id: bytes | None = None
        self.may_have_copies: bool = False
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
            end = check_table(header, at, self._max_depth)
            # A hint only, but it spares nearly every message the decoding of its headers.
            self.may_have_copies = header.find(b"CC", at, end) >= 0
            return end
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
            self.wants_direct_reply = header[at + 1 : end] == _DIRECT_REPLY
        elif flag == 0x0100:
            self.ttl = _parse_expiration(header[at + 1 : end].decode("utf-8", "replace"))
        elif flag == 0x0010:
            self.user_id = header[at + 1 : end]
        return end


def _parse_expiration(text: str) -> int:
    if re.fullmatch(r"[+-]?[0-9]+", text) and 0 <= int(text) <= MAX_TTL:
        return int(text)
    why = f"expected whole milliseconds from 0 to {MAX_TTL}"
    raise Refusal(Reply.PRECONDITION_FAILED, f"invalid expiration '{text}': {why}")
