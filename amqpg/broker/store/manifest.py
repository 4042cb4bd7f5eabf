"""The manifest: which files make up the log, and the state at the start of the last of them.

It is small and everything hangs on it, so its file holds the same commit twice.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import NamedTuple

from amqpg.broker.store import framing
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.framing import FILE_HEADER, Span
from amqpg.broker.store.records import FILES

NAME = "manifest"
_DRAFT = "manifest.new"
_MARK = b"manifest"
_NEXT_ID = struct.Struct("<Q")
_FILE = struct.Struct("<33sQ")  # name, size


class Files(NamedTuple):
    #: Name and size, oldest first.
    sealed: dict[str, int]
    #: The segment that commits are appended to.
    head: str
    #: Every lower id that the manifest does not define was deleted.
    next_id: int


def encode(files: Files, state: Iterable[bytes]) -> bytes:
    """`state` is the definitions and each subqueue's progress, as records."""
    sizes = {**files.sealed, files.head: 0}
    listing = b"".join(_FILE.pack(name.encode(), size) for name, size in sizes.items())
    return b"".join([framing.record(FILES, _NEXT_ID.pack(files.next_id) + listing), *state])


def decode_files(body: bytes) -> Files:
    sizes = {name.decode(): size for name, size in _FILE.iter_unpack(body[_NEXT_ID.size :])}
    head, _ = sizes.popitem()
    return Files(sizes, head, _NEXT_ID.unpack_from(body)[0])


def install(directory: Directory, head: str, payload: bytes) -> None:
    """Create the empty head and put the manifest in force. A crash leaves the old or the new."""
    header = framing.commit_header(_MARK, len(FILE_HEADER), payload)
    directory.create(head, FILE_HEADER)
    replace(directory, FILE_HEADER, header, payload, header, payload)


def replace(directory: Directory, *parts: bytes) -> None:
    directory.create(_DRAFT, *parts)
    directory.sync()  # the files that it names must exist before it does
    directory.rename(_DRAFT, NAME)
    directory.sync()  # and it must exist before a file that it dropped is removed


def find_copies(data: bytes) -> tuple[list[tuple[int, bytes]], int | None]:
    """The records of a sound copy if there is one, and the offset of the first damage if any."""
    start = len(FILE_HEADER)
    middle = start + max(0, len(data) - start) // 2
    damage = None if framing.version_of(data) else 0
    found: list[tuple[int, bytes]] = []
    for offset, copy in ((start, data), (middle, FILE_HEADER + data[middle:])):
        span = next(framing.split_commits(copy, _MARK), Span(start, start, False))
        if span.sound:
            found = list(framing.split_records(copy, span))
        elif damage is None:
            damage = offset
    return found, damage
