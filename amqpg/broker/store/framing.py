"""The outer layers of the format: a file holds commits, and a commit holds records.

docs/storage.md describes every byte. Users' data is in this format, so it changes only together
with VERSION, and the reader of each earlier version stays.
"""

from __future__ import annotations

import re
import secrets
import struct
from collections.abc import Iterator
from typing import NamedTuple
from zlib import crc32

VERSION = 2

_MAGIC = b"amqpglog"
_FILE = struct.Struct("<8sI")  # magic, version; a checksum follows
_COMMIT = struct.Struct("<8sQQ")  # mark, own offset, payload size; a checksum follows
_RECORD = struct.Struct("<BQI")  # kind, body size, checksum
CHECKSUM = struct.Struct("<I")

FILE_HEADER = _FILE.pack(_MAGIC, VERSION) + CHECKSUM.pack(crc32(_FILE.pack(_MAGIC, VERSION)))
COMMIT_HEADER_SIZE = _COMMIT.size + CHECKSUM.size
RECORD_HEADER_SIZE = _RECORD.size

#: The kind of record that holds messages. Each has a checksum of its own, so the record has none.
MESSAGES = 1

SEGMENT_NAME = re.compile(r"[0-9]{12}-[0-9a-f]{16}\.log")


def name_segment(number: int) -> str:
    """Every commit in a segment opens with the random mark in its name.

    No publisher knows the mark, so no message body can pass for a commit when we search past
    damage. Neither can what an earlier file left in the same blocks of the disk.
    """
    return f"{number:012d}-{secrets.token_hex(8)}.log"


def number_of(name: str) -> int:
    return int(name[:12])


def mark_of(name: str) -> bytes:
    return bytes.fromhex(name[13:29])


def version_of(data: bytes) -> int | None:
    """The version in a file's header, or None if there is no sound header."""
    if len(data) < len(FILE_HEADER):
        return None
    magic, version = _FILE.unpack_from(data)
    sound = CHECKSUM.unpack_from(data, _FILE.size)[0] == crc32(data[: _FILE.size])
    return version if sound and magic == _MAGIC else None


def commit_header(mark: bytes, offset: int, *payload: bytes) -> bytes:
    fields = _COMMIT.pack(mark, offset, sum(map(len, payload)))
    checksum = crc32(fields)
    for piece in payload:
        checksum = crc32(piece, checksum)
    return fields + CHECKSUM.pack(checksum)


def record(kind: int, body: bytes) -> bytes:
    return _RECORD.pack(kind, len(body), crc32(body, kind)) + body


def messages_header(size: int) -> bytes:
    return _RECORD.pack(MESSAGES, size, 0)


class Span(NamedTuple):
    """A whole commit, or the bytes from a bad one up to where the next begins."""

    start: int
    end: int
    sound: bool


def split_commits(data: bytes, mark: bytes) -> Iterator[Span]:
    view = memoryview(data)
    start = len(FILE_HEADER)
    while start < len(data):
        payload = start + COMMIT_HEADER_SIZE
        if payload <= len(data):
            found, offset, size = _COMMIT.unpack_from(data, start)
            end = payload + size
            if found == mark and offset == start and end <= len(data):
                checksum = crc32(view[payload:end], crc32(view[start : start + _COMMIT.size]))
                if checksum == CHECKSUM.unpack_from(data, start + _COMMIT.size)[0]:
                    yield Span(start, end, True)
                    start = end
                    continue
        end = _next_commit(data, mark, start)
        yield Span(start, end, False)
        start = end


def _next_commit(data: bytes, mark: bytes, at: int) -> int:
    while (at := data.find(mark, at + 1)) >= 0:
        if at + _COMMIT.size <= len(data) and _COMMIT.unpack_from(data, at)[1] == at:
            return at
    return len(data)


def split_records(data: bytes, span: Span) -> Iterator[tuple[int, bytes]]:
    """The kind and body of each record but the messages. Of a bad span, those still sound."""
    at = span.start + COMMIT_HEADER_SIZE
    while at + RECORD_HEADER_SIZE <= span.end:
        kind, size, checksum = _RECORD.unpack_from(data, at)
        at += RECORD_HEADER_SIZE
        if size > span.end - at or not kind:
            return
        if kind != MESSAGES:
            body = data[at : at + size]
            if span.sound or crc32(body, kind) == checksum:
                yield kind, body
        at += size
