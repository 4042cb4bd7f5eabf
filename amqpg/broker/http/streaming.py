"""Long answers, made a little at a time, so that they hold neither the hub nor much memory."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from time import monotonic
from typing import Any

from gevent.lock import Semaphore

from amqpg.net.hub import let_others_run

_SLICE = 0.004
_CHUNK = 64 * 1024
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Turns:
    """All of a port's requests share one slice of time in each turn of the hub."""

    def __init__(self) -> None:
        self._line = Semaphore()
        self._slice_ends = 0.0

    def give_way(self) -> None:
        if monotonic() > self._slice_ends:
            with self._line:
                let_others_run()
                self._slice_ends = monotonic() + _SLICE


def json_chunks(data: Mapping[str, Any] | Iterator[Any]) -> Iterator[bytes]:
    """`data` in JSON. An iterator, there or among its values, is written as an array."""
    return chunks(_array(data) if isinstance(data, Iterator) else _object(data))


def _object(data: Mapping[str, Any]) -> Iterator[str]:
    yield "{"
    for at, (key, value) in enumerate(data.items()):
        yield f"{',' if at else ''}{_encode(key)}:"
        yield from _array(value) if isinstance(value, Iterator) else [_encode(value)]
    yield "}"


def _array(rows: Iterator[Any]) -> Iterator[str]:
    yield "["
    for at, row in enumerate(rows):
        yield f"{',' if at else ''}{_encode(row)}"
    yield "]"


def chunks(pieces: Iterable[str]) -> Iterator[bytes]:
    """The pieces, joined into a size that is worth a write."""
    waiting, size = [], 0
    for piece in pieces:
        waiting.append(piece)
        size += len(piece)
        if size >= _CHUNK:
            yield "".join(waiting).encode()
            waiting, size = [], 0
    yield "".join(waiting).encode()
