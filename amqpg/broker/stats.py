"""The figures of a running broker, as plain data that JSON can hold."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeVar

from amqpg.broker.model.exchange import Exchange
from amqpg.broker.model.pausing import Pause, no_pause, paced
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.services import Services
from amqpg.broker.model.storage import BindingSpec
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.node import Node
from amqpg.broker.notifier import Notifier
from amqpg.broker.protocol.connection import Connection
from amqpg.broker.protocol.deliveries import WireConsumer
from amqpg.version import __version__

T = TypeVar("T")

COUNTS = ("ready", "unacked", "published", "delivered", "acked")


def vhost_counts(vhost: VirtualHost) -> list[int]:
    """The `COUNTS`, summed over the queues that exist now."""
    ready = unacked = published = delivered = acked = 0
    for queue in vhost.queues.values():
        ready += queue.count
        unacked += queue.unacked
        published += queue.published
        delivered += queue.delivered
        acked += queue.acked
    return [ready, unacked, published, delivered, acked]


def summed(counts: Collection[list[int]]) -> list[int]:
    return [sum(row[at] for row in counts) for at in range(len(COUNTS))]


def broker_counts(services: Services, of_vhosts: Collection[list[int]]) -> list[int]:
    """The `COUNTS` of the whole broker. Here a publish counts once, however it was routed."""
    ready, unacked, *_ = summed(of_vhosts)
    return [ready, unacked, services.published, services.delivered, services.acked]


class Stats:
    """The figures of a broker. With `only`, nothing in them tells of other virtual hosts.

    Its listings make each row when it is asked for, after a call of `pause`.
    """

    def __init__(
        self, node: Node, notifier: Notifier, only: set[str] | None = None, pause: Pause = no_pause
    ) -> None:
        self._node = node
        self._notifier = notifier
        self._only = only
        self._pause = pause
        everything = node.context.vhosts
        self._vhosts = [host for name, host in everything.items() if only is None or name in only]
        #: Whether it covers every virtual host, so that its totals only grow.
        self.is_whole = len(self._vhosts) == len(everything)

    def snapshot(self) -> dict[str, Any]:
        return self.summary() | {name: list(rows) for name, rows in self.listings().items()}

    def summary(self) -> dict[str, Any]:
        node, notifier, whole = self._node, self._notifier, self.is_whole
        services, resources = node.services, node.resources
        each = [vhost_counts(vhost) for vhost in self._paced(self._vhosts)]
        counts = broker_counts(services, each) if whole else summed(each)
        events = {name: getattr(notifier, name) for name in ("emitted", "dropped", "failed")}
        self._pause()
        return {
            "version": __version__,
            "uptime": time.time() - node.started_at,
            "vhosts": [vhost.name for vhost in self._vhosts],
            "messages": dict(zip(COUNTS, counts, strict=True)),
            "alarms": dict(node.alarms.raised),
            "memory": {"used": resources.memory, "limit": resources.memory_limit},
            "disk": {"free": resources.disk_free, "limit": resources.disk_free_limit},
            "store": services.store.stats() if whole else {},
            "store_failed": services.store.failure is not None,
            "events": events if whole else {},
        }

    def listings(self) -> dict[str, Iterator[dict[str, Any]]]:
        each = self._paced
        return {
            "queues": (_queue(q) for vhost in self._vhosts for q in each(vhost.queues.values())),
            "exchanges": (
                {"vhost": e.spec.vhost, "name": e.spec.name, "type": e.spec.type}
                for e in self._exchanges()
            ),
            "bindings": (
                _binding(binding.spec)
                for exchange in self._exchanges()
                for binding in each(exchange.bindings.values())
                if not binding.destination.deleted
            ),
            "connections": map(_connection, self._connections()),
            "consumers": (
                _consumer(connection, channel.number, consumer)
                for connection in self._connections()
                for channel in each(connection.channels.values())
                for consumer in each(channel.deliveries.consumers.values())
            ),
        }

    def _exchanges(self) -> Iterator[Exchange]:
        for vhost in self._vhosts:
            yield from self._paced(vhost.exchanges.values())

    def _connections(self) -> Iterator[Connection]:
        for connection in self._paced(self._node.connections.values()):
            client = connection.client
            if client.opened and (self._only is None or client.vhost.name in self._only):
                yield connection

    def _paced(self, items: Iterable[T]) -> Iterator[T]:
        return paced(items, self._pause)


def _binding(spec: BindingSpec) -> dict[str, Any]:
    return {
        "vhost": spec.vhost,
        "source": spec.source,
        "destination": spec.destination,
        "destination_type": "exchange" if spec.to_exchange else "queue",
        "routing_key": spec.routing_key,
    }


def _queue(queue: Queue) -> dict[str, Any]:
    return {
        "vhost": queue.spec.vhost,
        "name": queue.spec.name,
        "type": "quorum" if queue.options.quorum else "classic",
        "durable": queue.spec.durable,
        "exclusive": queue.spec.exclusive,
        "auto_delete": queue.spec.auto_delete,
        "ready": queue.count,
        "ready_bytes": queue.size,
        "unacked": queue.unacked,
        "consumers": len(queue.consumers.all),
        "published": queue.published,
        "delivered": queue.delivered,
        "acked": queue.acked,
    }


def _connection(connection: Connection) -> dict[str, Any]:
    client = connection.client
    return {
        "id": client.id,
        "vhost": client.vhost.name,
        "user": client.user,
        "peer": client.peer,
        "name": client.name,
        "product": client.product,
        "tls": client.transport.cipher is not None,
        "blocked": client.blocked,
        "channels": len(connection.channels),
        "write_buffer": client.transport.pending,
    }


def _consumer(connection: Connection, channel: int, consumer: WireConsumer) -> dict[str, Any]:
    return {
        "vhost": connection.client.vhost.name,
        "queue": consumer.queue.spec.name,
        "tag": consumer.tag,
        "connection": connection.client.id,
        "channel": channel,
        "prefetch": consumer.prefetch,
        "no_ack": consumer.no_ack,
        "unacked": consumer.held,
    }
