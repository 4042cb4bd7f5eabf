"""The figures of a running broker, as plain data that JSON can hold."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from amqpg.broker.model.exchange import Exchange
from amqpg.broker.model.pausing import Pause, no_pause, paced
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.services import Services
from amqpg.broker.model.storage import BindingSpec
from amqpg.broker.model.traffic import Traffic
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.node import Node
from amqpg.broker.notifier import Notifier
from amqpg.broker.protocol.client import Client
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

    With `user`, they tell of no other user's connections. Its listings make each row when it is
    asked for, after a call of `pause`.
    """

    def __init__(
        self,
        node: Node,
        notifier: Notifier | None,
        only: set[str] | None = None,
        pause: Pause = no_pause,
        user: str | None = None,
    ) -> None:
        self._node = node
        self._notifier = notifier
        self._only = only
        self._user = user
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
        each = [vhost_counts(vhost) for vhost in self.paced(self._vhosts)]
        counts = broker_counts(services, each) if whole else summed(each)
        events = {n: getattr(notifier, n) for n in ("emitted", "dropped", "failed") if notifier}
        self._pause()
        return {
            "version": __version__,
            "now": services.timers.clock() / 1000,
            "uptime": time.time() - node.started_at,
            "listeners": [
                {"scheme": scheme, "host": node.context.settings.host, "port": port}
                for scheme, port in node.ports.items()
            ],
            "vhosts": [vhost.name for vhost in self._vhosts],
            "messages": dict(zip(COUNTS, counts, strict=True)),
            "mishaps": {host.name: _vhost_mishaps(host) for host in self.paced(self._vhosts)},
            "alarms": dict(node.alarms.raised),
            "memory": {"used": resources.memory, "limit": resources.memory_limit},
            "disk": {"free": resources.disk_free, "limit": resources.disk_free_limit},
            "store": services.store.stats() if whole else {},
            "store_failed": services.store.failure is not None,
            "store_refusal": services.store.refusal,
            "events": events if whole else {},
        }

    def listings(self) -> dict[str, Iterator[dict[str, Any]]]:
        each = self.paced
        return {
            "queues": (_queue(q) for vhost in self._vhosts for q in each(vhost.queues.values())),
            "remainders": (
                {"vhost": vhost.name, "name": queue.spec.name, "messages": queue.dying}
                for vhost in self._vhosts
                for queue in each(vhost.remainders)
            ),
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
            yield from self.paced(vhost.exchanges.values())

    def _connections(self) -> Iterator[Connection]:
        for connection in self.paced(self._node.connections.values()):
            client = connection.client
            if not client.opened or self._user not in (None, client.user):
                continue
            if self._only is None or client.vhost.name in self._only:
                yield connection

    def paced(self, items: Iterable[T]) -> Iterator[T]:
        return paced(items, self._pause)


def _binding(spec: BindingSpec) -> dict[str, Any]:
    return {
        "vhost": spec.vhost,
        "source": spec.source,
        "destination": spec.destination,
        "destination_type": "exchange" if spec.to_exchange else "queue",
        "routing_key": spec.routing_key,
    }


def _mishaps(traffic: Traffic) -> dict[str, int]:
    return {
        "expired": traffic.expired,
        "dead_lettered": traffic.dead_lettered,
        "dropped": traffic.dropped,
        "refused": traffic.refused,
        "redelivered": traffic.redeliver,
    }


def _vhost_mishaps(vhost: VirtualHost) -> dict[str, int]:
    traffic = vhost.traffic
    return _mishaps(traffic) | {"unroutable": traffic.drop_unroutable + traffic.return_unroutable}


def _plain(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: v if isinstance(v, (str, int)) else str(v) for key, v in table.items()}


def _queue(queue: Queue) -> dict[str, Any]:
    oldest = queue.oldest_arrival()
    return {
        "vhost": queue.spec.vhost,
        "name": queue.spec.name,
        "type": "quorum" if queue.options.quorum else "classic",
        "durable": queue.spec.durable,
        "exclusive": queue.spec.exclusive,
        "owner": queue.owner.id if isinstance(queue.owner, Client) else None,
        "auto_delete": queue.spec.auto_delete,
        "ready": queue.count,
        "ready_bytes": queue.size,
        "unacked": queue.unacked,
        "consumers": len(queue.consumers.all),
        "published": queue.published,
        "delivered": queue.delivered,
        "acked": queue.acked,
        **_mishaps(queue.traffic),
        "oldest_at": None if oldest is None else oldest / 1000,
        "arguments": _plain(queue.spec.arguments),
        "policy": queue.policy.name,
        "operator_policy": queue.policy.operator_name,
        "policy_definition": _plain(queue.policy.definition),
    }


def _connection(connection: Connection) -> dict[str, Any]:
    client = connection.client
    host, port = client.local_address
    held: Counter[Queue] = Counter()
    for channel in connection.channels.values():
        held.update(channel.deliveries.unsettled_by_queue())
    return {
        "id": client.id,
        "vhost": client.vhost.name,
        "user": client.user,
        "peer": client.peer,
        "local": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        "connected_at": client.connected_at / 1000,
        "name": client.name,
        "product": client.product,
        "tls": client.transport.cipher is not None,
        "blocked": client.blocked,
        "channels": len(connection.channels),
        "unacked": held.total(),
        "unacked_by_queue": {queue.spec.name: n for queue, n in held.items() if not queue.deleted},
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
