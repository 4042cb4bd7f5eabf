"""Counts under RabbitMQ's names, each with its rate.

A count is read when it is asked for. Its rate compares it with a sample that is between one and two
intervals old. What is in no sample was at zero then, or did not exist yet.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from time import monotonic
from typing import Any

import gevent

from amqpg.broker.model.pausing import Pause, no_pause, paced
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.node import Node
from amqpg.broker.protocol.client import Client

INTERVAL = 5.0

_Counts = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Figures:
    """The counts of one kind of thing: their names, and how to read them."""

    names: tuple[str, ...]
    read: Callable[[Any], _Counts]


def _attributes(**paths: str) -> Figures:
    return Figures(tuple(paths), attrgetter(*paths.values()))


def _traffic(*names: str) -> dict[str, str]:
    return {name: f"traffic.{name}" for name in names}


def _queue_depth(queue: Queue) -> _Counts:
    """The total includes dead letters that have yet to leave, as a quorum queue's does."""
    return queue.count + queue.unacked + queue.dying, queue.count, queue.unacked


def _vhost_depth(vhost: VirtualHost) -> _Counts:
    ready = sum([queue.count for queue in vhost.queues.values()])
    unacked = sum([queue.unacked for queue in vhost.queues.values()])
    dying = sum([queue.dying for queue in [*vhost.queues.values(), *vhost.remainders]])
    return ready + unacked + dying, ready, unacked


def _bytes(client: Client) -> _Counts:
    transport = client.transport
    return transport.received, transport.written - transport.pending


_DEPTH = ("messages", "messages_ready", "messages_unacknowledged")
_IN = _traffic("publish", "confirm", "return_unroutable", "drop_unroutable")
_OUT = _traffic("deliver", "deliver_no_ack", "get", "get_no_ack", "get_empty")
_OUT |= _traffic("deliver_get", "redeliver", "ack")

QUEUE_DEPTH = Figures(_DEPTH, _queue_depth)
VHOST_DEPTH = Figures(_DEPTH, _vhost_depth)
QUEUE_TRAFFIC = _attributes(publish="published", **_OUT)
EXCHANGE_TRAFFIC = _attributes(publish_in="traffic.publish", publish_out="traffic.publish_out")
VHOST_TRAFFIC = _attributes(**_IN, **_OUT)
CHANNEL_TRAFFIC = _attributes(**{name: f"traffic.own.{name}" for name in _IN | _OUT})
BYTES = Figures(("recv_oct", "send_oct"), _bytes)


@dataclass
class _Sample:
    taken_at: float
    counts: dict[Figures, dict[object, _Counts]]


class Rates:
    def __init__(self, node: Node, pause: Pause) -> None:
        self._node = node
        self._samples = deque([self._sample(no_pause)], maxlen=2)
        self._sampler = gevent.spawn(self._keep_sampling, pause)

    def close(self) -> None:
        self._sampler.kill(block=False)

    def of(self, figures: Figures, subject: object) -> dict[str, Any]:
        return self._with_rates(figures, figures.read(subject), self._earlier(figures, subject))

    def total(self, figures: Figures, subjects: Iterable[object]) -> dict[str, Any]:
        now = before = (0,) * len(figures.names)
        for subject in subjects:
            now = _added(now, figures.read(subject))
            before = _added(before, self._earlier(figures, subject))
        return self._with_rates(figures, now, before)

    def _earlier(self, figures: Figures, subject: object) -> _Counts:
        return self._samples[0].counts.get(figures, {}).get(subject) or (0,) * len(figures.names)

    def _with_rates(self, figures: Figures, now: _Counts, before: _Counts) -> dict[str, Any]:
        seconds = max(monotonic() - self._samples[0].taken_at, INTERVAL)
        row: dict[str, Any] = {}
        for name, count, earlier in zip(figures.names, now, before, strict=True):
            row[name] = count
            rate = round((count - earlier) / seconds, 1) if count != earlier else 0.0
            row[f"{name}_details"] = {"rate": rate}
        return row

    def _keep_sampling(self, pause: Pause) -> None:
        while True:
            gevent.sleep(INTERVAL)
            self._samples.append(self._sample(pause))

    def _sample(self, pause: Pause) -> _Sample:
        sample = _Sample(monotonic(), {})
        for figures, subject in self._subjects(pause):
            if any(counts := figures.read(subject)):
                sample.counts.setdefault(figures, {})[subject] = counts
        return sample

    def _subjects(self, pause: Pause) -> Iterator[tuple[Figures, object]]:
        for vhost in paced(self._node.context.vhosts.values(), pause):
            yield from ((VHOST_DEPTH, vhost), (VHOST_TRAFFIC, vhost))
            for queue in paced(vhost.queues.values(), pause):
                yield from ((QUEUE_DEPTH, queue), (QUEUE_TRAFFIC, queue))
            for exchange in paced(vhost.exchanges.values(), pause):
                yield EXCHANGE_TRAFFIC, exchange
        for connection in paced(self._node.connections.values(), pause):
            yield BYTES, connection.client
            for channel in paced(connection.channels.values(), pause):
                yield CHANNEL_TRAFFIC, channel


def _added(left: _Counts, right: _Counts) -> _Counts:
    return tuple([one + other for one, other in zip(left, right, strict=True)])
