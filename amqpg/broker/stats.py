"""A snapshot of a running broker, as plain data that JSON can hold."""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import Any

from amqpg.broker.model.queue import Queue
from amqpg.broker.model.services import Services
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.node import Node
from amqpg.broker.notifier import Notifier
from amqpg.broker.protocol.connection import Connection
from amqpg.version import __version__

COUNTS = ("ready", "unacked", "published", "delivered", "acked")


def vhost_counts(vhost: VirtualHost) -> list[int]:
    """The `COUNTS`, summed over the queues that exist now."""
    queues = vhost.queues.values()
    return [
        sum([queue.count for queue in queues]),
        sum([queue.unacked for queue in queues]),
        sum([queue.published for queue in queues]),
        sum([queue.delivered for queue in queues]),
        sum([queue.acked for queue in queues]),
    ]


def summed(counts: Collection[list[int]]) -> list[int]:
    return [sum(row[at] for row in counts) for at in range(len(COUNTS))]


def broker_counts(services: Services, of_vhosts: Collection[list[int]]) -> list[int]:
    """The `COUNTS` of the whole broker. Here a publish counts once, however it was routed."""
    ready, unacked, *_ = summed(of_vhosts)
    return [ready, unacked, services.published, services.delivered, services.acked]


def snapshot(node: Node, notifier: Notifier, only: set[str] | None = None) -> dict[str, Any]:
    """With `only`, it holds nothing that tells of other virtual hosts than those."""
    vhosts = [host for name, host in node.context.vhosts.items() if only is None or name in only]
    whole = len(vhosts) == len(node.context.vhosts)
    services, resources = node.services, node.resources
    connections = [
        connection
        for connection in node.connections.values()
        if connection.client.opened and (only is None or connection.client.vhost.name in only)
    ]
    exchanges = [exchange for vhost in vhosts for exchange in vhost.exchanges.values()]
    each = [vhost_counts(vhost) for vhost in vhosts]
    counts = broker_counts(services, each) if whole else summed(each)
    events = {"emitted": notifier.emitted, "dropped": notifier.dropped, "failed": notifier.failed}
    return {
        "version": __version__,
        "uptime": time.time() - node.started_at,
        "vhosts": [vhost.name for vhost in vhosts],
        "messages": dict(zip(COUNTS, counts, strict=True)),
        "queues": [_queue(queue) for vhost in vhosts for queue in vhost.queues.values()],
        "exchanges": [
            {"vhost": e.spec.vhost, "name": e.spec.name, "type": e.spec.type} for e in exchanges
        ],
        "bindings": [
            {
                "vhost": spec.vhost,
                "source": spec.source,
                "destination": spec.destination,
                "destination_type": "exchange" if spec.to_exchange else "queue",
                "routing_key": spec.routing_key,
            }
            for spec in (
                b.spec
                for exchange in exchanges
                for b in exchange.bindings.values()
                if not b.destination.deleted
            )
        ],
        "connections": [_connection(connection) for connection in connections],
        "consumers": [row for connection in connections for row in _consumers(connection)],
        "alarms": dict(node.alarms.raised),
        "memory": {"used": resources.memory, "limit": resources.memory_limit},
        "disk": {"free": resources.disk_free, "limit": resources.disk_free_limit},
        "store": services.store.stats() if whole else {},
        "store_failed": services.store.failure is not None,
        "events": events if whole else {},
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


def _consumers(connection: Connection) -> list[dict[str, Any]]:
    return [
        {
            "vhost": connection.client.vhost.name,
            "queue": consumer.queue.spec.name,
            "tag": consumer.tag,
            "connection": connection.client.id,
            "channel": number,
            "prefetch": consumer.prefetch,
            "no_ack": consumer.no_ack,
            "unacked": consumer.held,
        }
        for number, channel in connection.channels.items()
        for consumer in channel.deliveries.consumers.values()
    ]
