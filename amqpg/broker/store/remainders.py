"""What the log keeps of a deleted queue: the messages that it has yet to dead-letter.

One record takes the place of the queue's definition, under the same id, and lists those messages.
Every position that it leaves out counts as gone. So one commit deletes all else, however much of
that is still unacked or being freed. Moves are recorded as progress, as in a living queue.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from zlib_ng import zlib_ng

from amqpg.broker.model.arguments import UNLIMITED
from amqpg.broker.model.storage import Cause, Remainder
from amqpg.broker.store.framing import record
from amqpg.broker.store.ranges import merged
from amqpg.broker.store.records import REMAINDER, decode_names, encode_names

_HEAD = struct.Struct("<QI")  # id, causes
_RUN = struct.Struct("<IBqQ")  # cause, priority, distance from that priority's last run, length
_STEP = 256


class Run(NamedTuple):
    """Consecutive positions of one subqueue, discarded for one cause."""

    priority: int
    start: int
    stop: int
    cause: Cause


class FoundRemainder:
    def __init__(self, body: bytes) -> None:
        self._body = body
        identity, count = _HEAD.unpack_from(body)
        (vhost, name), at = decode_names(body, _HEAD.size, 2)
        self.remainder = Remainder(identity, vhost, name)
        self._causes = []
        for _ in range(count):
            has_key = body[at]
            (reason, exchange, key), at = decode_names(body, at + 1, 3)
            self._causes.append(Cause(reason, exchange, key if has_key else None))
        self._runs_at = at

    def record(self) -> bytes:
        return record(REMAINDER, self._body)

    def runs(self) -> Iterator[Run]:
        """In the order of their moves. They include what has moved since, or was transient."""
        stops = defaultdict[int, int](int)
        rows = zlib_ng.decompress(self._body[self._runs_at :])
        for cause, priority, distance, length in _RUN.iter_unpack(rows):
            start = stops[priority] + distance
            stops[priority] = start + length
            yield Run(priority, start, start + length, self._causes[cause])

    def left_out(self) -> dict[int, list[int]]:
        """For each priority that it lists at all, the bounds of the positions that it does not."""
        listed = defaultdict[int, list[int]](list)
        for run in self.runs():
            listed[run.priority] += run.start, run.stop
        return {priority: [0, *merged(bounds), UNLIMITED] for priority, bounds in listed.items()}


def encode(remainder: Remainder, runs: Iterable[Run | None]) -> Generator[None, None, bytes]:
    """Make its record, in steps. The runs are compressed, since a full disk must have room."""
    causes: dict[Cause, int] = {}
    stops = defaultdict[int, int](int)
    compressor, compressed, remaining = zlib_ng.compressobj(), [], _joined(runs)
    while some := list(islice(remaining, _STEP)):
        rows = []
        for priority, start, stop, cause in filter(None, some):
            number = causes.setdefault(cause, len(causes))
            rows.append(_RUN.pack(number, priority, start - stops[priority], stop - start))
            stops[priority] = stop
        compressed.append(compressor.compress(b"".join(rows)))
        yield None
    parts = [_HEAD.pack(remainder.id, len(causes)), encode_names([remainder.vhost, remainder.name])]
    for reason, exchange, key in causes:
        parts += bytes([key is not None]), encode_names([reason, exchange or "", key or ""])
    return record(REMAINDER, b"".join([*parts, *compressed, compressor.flush()]))


def _joined(runs: Iterable[Run | None]) -> Iterator[Run | None]:
    """Join each run that meets or overlaps the one before it. None only marks a step."""
    last = None
    for run in runs:
        if run is None:
            yield None
        elif (
            last is not None
            and (last.priority, last.cause) == (run.priority, run.cause)
            and last.start <= run.start <= last.stop
        ):
            last = last._replace(stop=max(last.stop, run.stop))
            yield None
        else:
            yield last
            last = run
    yield last
