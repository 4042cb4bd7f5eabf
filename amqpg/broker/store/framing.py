"""The outer layers of the format: a file holds commits, and a commit holds records.

docs/storage.md describes every byte. Users' data is in this format, so it changes only together
with VERSION, and the reader of each earlier version stays.
"""

from __future__ import annotations

import re
import secrets
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from zlib_ng.zlib_ng import crc32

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

#: How much of a file is handled at a time.
PIECE_SIZE = 256 << 10


class Content(Protocol):
    """A file's bytes, or a `Window` on them. Slices have both bounds."""

    def __len__(self) -> int: ...

    def __getitem__(self, bounds: slice, /) -> bytes: ...

    def find(self, wanted: bytes, start: int, /) -> int: ...


def in_pieces(data: Content, start: int, stop: int) -> Iterator[bytes]:
    for at in range(start, stop, PIECE_SIZE):
        yield data[at : min(at + PIECE_SIZE, stop)]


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


def version_of(content: Content) -> int | None:
    """The version in a file's header, or None if there is no sound header."""
    data = content[0 : len(FILE_HEADER)]
    if len(data) < len(FILE_HEADER):
        return None
    magic, version = _FILE.unpack_from(data)
    sound = CHECKSUM.unpack_from(data, _FILE.size)[0] == crc32(data[: _FILE.size])
    return version if sound and magic == _MAGIC else None


def commit_header(mark: bytes, offset: int, *payload: bytes) -> bytes:
    return header_of(mark, offset, sum(map(len, payload)), payload)


def commit_fields(mark: bytes, offset: int, size: int) -> bytes:
    """A commit's header up to its checksum, which covers these and the payload."""
    return _COMMIT.pack(mark, offset, size)


def header_of(mark: bytes, offset: int, size: int, payload: Iterable[bytes]) -> bytes:
    """The header of a commit whose payload need not be in memory all at once."""
    fields = commit_fields(mark, offset, size)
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


def split_commits(data: Content, mark: bytes) -> Iterator[Span]:
    start, file_size = len(FILE_HEADER), len(data)
    while start < file_size:
        payload = start + COMMIT_HEADER_SIZE
        if payload <= file_size:
            header = data[start:payload]
            found, offset, size = _COMMIT.unpack_from(header)
            end = payload + size
            is_whole = found == mark and offset == start and end <= file_size
            if is_whole and header == header_of(mark, start, size, in_pieces(data, payload, end)):
                yield Span(start, end, True)
                start = end
                continue
        end = _next_commit(data, mark, start)
        yield Span(start, end, False)
        start = end


def _next_commit(data: Content, mark: bytes, at: int) -> int:
    while (at := data.find(mark, at + 1)) >= 0:
        if at + _COMMIT.size <= len(data) and _COMMIT.unpack(data[at : at + _COMMIT.size])[1] == at:
            return at
    return len(data)


def split_records(data: Content, span: Span) -> Iterator[tuple[int, bytes]]:
    """The kind and body of each record but the messages. Of a bad span, those still sound."""
    at = span.start + COMMIT_HEADER_SIZE
    while at + RECORD_HEADER_SIZE <= span.end:
        kind, size, checksum = _RECORD.unpack(data[at : at + RECORD_HEADER_SIZE])
        at += RECORD_HEADER_SIZE
        if size > span.end - at or not kind:
            return
        if kind != MESSAGES:
            body = data[at : at + size]
            if span.sound or crc32(body, kind) == checksum:
                yield kind, body
        at += size
