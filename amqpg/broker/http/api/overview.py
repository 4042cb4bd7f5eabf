"""The broker as a whole, which to RabbitMQ's tools is a cluster of one node."""

from __future__ import annotations

import os
import resource
import time

import psutil

from amqpg.broker.http.api.connections import channels_of, visible_connections
from amqpg.broker.http.api.endpoint import NODE_NAME, Answer, Call, Routes, Row
from amqpg.broker.http.api.errors import not_found
from amqpg.broker.http.api.listing import listing
from amqpg.broker.http.api.rates import VHOST_DEPTH, VHOST_TRAFFIC
from amqpg.broker.model.exchange import EXCHANGE_TYPES
from amqpg.broker.model.pausing import paced
from amqpg.version import __version__

routes = Routes()

#: The RabbitMQ whose API this follows. Tools choose their requests by it.
API_VERSION = "4.0.0"


@routes.add("GET", "overview")
def overview(call: Call) -> Answer:
    vhosts = call.monitored_vhosts()
    connections = list(visible_connections(call))
    consumers = [len(channel.deliveries.consumers) for channel in channels_of(call, connections)]
    row = {
        "product_name": "amqpg",
        "product_version": __version__,
        "rabbitmq_version": API_VERSION,
        "management_version": API_VERSION,
        "cluster_name": _cluster_name(call),
        "rates_mode": "basic",
        "exchange_types": [{"name": name, "enabled": True} for name in EXCHANGE_TYPES],
        "message_stats": call.rates.total(VHOST_TRAFFIC, paced(vhosts, call.pause)),
        "queue_totals": call.rates.total(VHOST_DEPTH, paced(vhosts, call.pause)),
        "object_totals": {
            "connections": len(connections),
            "channels": len(consumers),
            "consumers": sum(consumers),
            "exchanges": sum([len(vhost.exchanges) for vhost in vhosts]),
            "queues": sum([len(vhost.queues) for vhost in vhosts]),
        },
    }
    if call.operator.has_tag("monitoring"):
        row["node"] = NODE_NAME
        row["listeners"] = [
            {"node": NODE_NAME, "protocol": p.protocol, "ip_address": p.address, "port": p.number}
            for p in call.ports
        ]
        row["contexts"] = [
            {"node": NODE_NAME, "description": "Management", "path": "/", "port": str(p.number)}
            for p in call.ports
            if p.protocol.startswith("http")
        ]
    return row


@routes.add("GET", "whoami")
def whoami(call: Call) -> Answer:
    return {"name": call.user, "tags": list(call.operator.tags)}


@routes.add("GET", "cluster-name")
def show_cluster_name(call: Call) -> Answer:
    return {"name": _cluster_name(call)}


@routes.add("PUT", "cluster-name", tag="administrator")
def set_cluster_name(call: Call) -> Answer:
    name = call.body().require("name").get("name", "")
    call.operator.put("global_parameters", {"name": "cluster_name", "value": name})
    return None


def _cluster_name(call: Call) -> str:
    parameter = call.node.context.access.registry.entry("global_parameters", "cluster_name")
    return str(parameter.get("value", NODE_NAME))


@routes.add("GET", "nodes", tag="monitoring")
def list_nodes(call: Call) -> Answer:
    return listing(call, [call], _node)


@routes.add("GET", "nodes/<name>", tag="monitoring")
def show_node(call: Call, name: str) -> Answer:
    if name != NODE_NAME:
        raise not_found()
    return _node(call)


def _node(call: Call) -> Row:
    node, resources = call.node, call.node.resources
    row: Row = {
        "name": NODE_NAME,
        "type": "ram" if resources.disk_free is None else "disc",
        "running": True,
        "partitions": [],
        "os_pid": str(os.getpid()),
        "uptime": int((time.time() - node.started_at) * 1000),
        "processors": os.cpu_count(),
        "mem_used": resources.memory,
        "mem_limit": resources.memory_limit,
        "mem_alarm": "memory" in node.alarms.raised,
        "disk_free_alarm": "disk" in node.alarms.raised,
        "fd_used": psutil.Process().num_fds(),
        "fd_total": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    }
    if resources.disk_free is not None:
        row |= {"disk_free": resources.disk_free, "disk_free_limit": resources.disk_free_limit}
    return row
