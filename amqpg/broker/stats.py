"""A snapshot of a running broker, as plain data that JSON can hold."""

from __future__ import annotations

import time
from typing import Any

from amqpg.broker.model.queue import Queue
from amqpg.broker.node import Node
from amqpg.broker.notifier import Notifier
from amqpg.broker.protocol.connection import Connection


def snapshot(node: Node, notifier: Notifier) -> dict[str, Any]:
    vhosts = node.context.vhosts.values()
    services, resources = node.services, node.resources
    connections = [c for c in node.context.connections.values() if c.link.opened]
    exchanges = [exchange for vhost in vhosts for exchange in vhost.exchanges.values()]
    queues = [_queue(queue) for vhost in vhosts for queue in vhost.queues.values()]
    return {
        "uptime": time.time() - node.started_at,
        "vhosts": [vhost.name for vhost in vhosts],
        "messages": {
            "ready": sum(queue["ready"] for queue in queues),
            "unacked": sum(queue["unacked"] for queue in queues),
            "published": services.published,
            "delivered": services.delivered,
            "acked": services.acked,
        },
        "queues": queues,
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
            for spec in (b.spec for exchange in exchanges for b in exchange.bindings.values())
        ],
        "connections": [_connection(connection) for connection in connections],
        "consumers": [row for connection in connections for row in _consumers(connection)],
        "alarms": dict(node.alarms.raised),
        "memory": {"used": resources.memory, "limit": resources.memory_limit},
        "disk": {"free": resources.disk_free, "limit": resources.disk_free_limit},
        "store": services.store.stats(),
        "events": {
            "emitted": notifier.emitted,
            "dropped": notifier.dropped,
            "failed": notifier.failed,
        },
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
    link = connection.link
    return {
        "id": link.id,
        "vhost": link.vhost.name,
        "user": link.user,
        "peer": link.peer,
        "name": link.name,
        "product": link.product,
        "tls": link.transport.cipher is not None,
        "blocked": link.blocked,
        "channels": len(connection.channels),
        "write_buffer": link.transport.pending,
    }


def _consumers(connection: Connection) -> list[dict[str, Any]]:
    return [
        {
            "vhost": connection.link.vhost.name,
            "queue": consumer.queue.spec.name,
            "tag": consumer.tag,
            "connection": connection.link.id,
            "channel": number,
            "prefetch": consumer.prefetch,
            "no_ack": consumer.no_ack,
            "unacked": consumer.held,
        }
        for number, channel in connection.channels.items()
        for consumer in channel.deliveries.consumers.values()
    ]
