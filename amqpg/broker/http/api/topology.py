"""Exchanges and queues."""

from __future__ import annotations

from functools import partial
from operator import attrgetter

from amqpg.broker.http.api.connections import connection_details, consumer_rows
from amqpg.broker.http.api.endpoint import NODE_NAME, Answer, Call, Routes, Row, put_answer
from amqpg.broker.http.api.errors import bad_request, not_found
from amqpg.broker.http.api.listing import in_order, listing
from amqpg.broker.http.api.rates import EXCHANGE_TRAFFIC, QUEUE_DEPTH, QUEUE_TRAFFIC
from amqpg.broker.http.api.tables import checked_table, to_json
from amqpg.broker.model.exchange import Exchange
from amqpg.broker.model.queue import Queue
from amqpg.broker.model.storage import ExchangeSpec, QueueSpec
from amqpg.broker.operations import topology
from amqpg.broker.protocol.client import Client

routes = Routes()

_name_of = attrgetter("spec.name")

# Exchanges


@routes.add("GET", "exchanges", "exchanges/<vhost>")
def list_exchanges(call: Call, vhost: str | None = None) -> Answer:
    found = (
        exchange
        for host in call.vhosts(vhost)
        for exchange in in_order(host.exchanges.values(), _name_of, call.pause)
    )
    return listing(call, found, partial(_exchange, call), _name_of)


@routes.add("GET", "exchanges/<vhost>/<exchange:name>")
def show_exchange(call: Call, vhost: str, name: str) -> Answer:
    return _exchange(call, call.vhost(vhost).exchange(name))


@routes.add("PUT", "exchanges/<vhost>/<exchange:name>")
def declare_exchange(call: Call, vhost: str, name: str) -> Answer:
    body = call.body()
    flags = body.flag("durable"), body.flag("auto_delete"), body.flag("internal")
    arguments = checked_table(body.get("arguments", {}), "arguments")
    spec = ExchangeSpec(vhost, name, body.get("type", "direct"), *flags, arguments)
    is_new = name not in call.vhost(vhost).exchanges
    topology.declare_exchange(call.operator.enter(vhost), spec)
    return put_answer(is_new)


@routes.add("DELETE", "exchanges/<vhost>/<exchange:name>")
def delete_exchange(call: Call, vhost: str, name: str) -> Answer:
    call.vhost(vhost).exchange(name)
    topology.delete_exchange(call.operator.enter(vhost), name, call.is_set("if-unused"))
    return None


def _exchange(call: Call, exchange: Exchange) -> Row:
    spec = exchange.spec
    row = {
        "name": spec.name,
        "vhost": spec.vhost,
        "type": spec.type,
        "durable": spec.durable,
        "auto_delete": spec.auto_delete,
        "internal": spec.internal,
        "arguments": to_json(spec.arguments),
        "message_stats": call.rates.of(EXCHANGE_TRAFFIC, exchange),
    }
    if exchange.policy.name is not None:
        row["policy"] = exchange.policy.name
    if exchange.waiting is not None:
        row["messages_delayed"] = exchange.waiting.count
    return row


# Queues


@routes.add("GET", "queues", "queues/detailed", "queues/<vhost>")
def list_queues(call: Call, vhost: str | None = None) -> Answer:
    found = (
        queue
        for host in call.vhosts(vhost)
        for queue in in_order(host.queues.values(), _name_of, call.pause)
    )
    return listing(call, found, partial(_queue, call), _name_of)


@routes.add("GET", "queues/<vhost>/<name>")
def show_queue(call: Call, vhost: str, name: str) -> Answer:
    queue = existing_queue(call, vhost, name)
    return _queue(call, queue) | {"consumer_details": consumer_rows(call, queue.consumers.all)}


@routes.add("PUT", "queues/<vhost>/<name>")
def declare_queue(call: Call, vhost: str, name: str) -> Answer:
    body = call.body()
    if body.flag("exclusive"):
        raise bad_request("an exclusive queue belongs to a connection, so declare it over AMQP")
    arguments = checked_table(body.get("arguments", {}), "arguments")
    spec = QueueSpec(vhost, name, body.flag("durable"), False, body.flag("auto_delete"), arguments)
    is_new = name not in call.vhost(vhost).queues
    topology.declare_queue(call.operator.enter(vhost), spec)
    return put_answer(is_new)


@routes.add("DELETE", "queues/<vhost>/<name>")
def delete_queue(call: Call, vhost: str, name: str) -> Answer:
    existing_queue(call, vhost, name)
    actor = call.operator.enter(vhost)
    topology.delete_queue(actor, name, call.is_set("if-unused"), call.is_set("if-empty"))
    return None


@routes.add("DELETE", "queues/<vhost>/<name>/contents")
def purge_queue(call: Call, vhost: str, name: str) -> Answer:
    existing_queue(call, vhost, name)
    topology.purge_queue(call.operator.enter(vhost), name)
    return None


def existing_queue(call: Call, vhost: str, name: str) -> Queue:
    queue = call.vhost(vhost).queues.get(name)
    if queue is None:
        raise not_found()
    return queue


def _queue(call: Call, queue: Queue) -> Row:
    spec, oldest = queue.spec, queue.consumers.oldest()
    is_single = queue.options.single_active_consumer
    row = {
        "name": spec.name,
        "vhost": spec.vhost,
        "node": NODE_NAME,
        "type": "quorum" if queue.options.quorum else "classic",
        "state": "running",
        "durable": spec.durable,
        "auto_delete": spec.auto_delete,
        "exclusive": spec.exclusive,
        "arguments": to_json(spec.arguments),
        "policy": queue.policy.name,
        "operator_policy": queue.policy.operator_name,
        "effective_policy_definition": queue.policy.definition,
        "consumers": len(queue.consumers.all),
        "exclusive_consumer_tag": oldest.tag if oldest and oldest.exclusive else None,
        "single_active_consumer_tag": oldest.tag if oldest and is_single else None,
        **call.rates.of(QUEUE_DEPTH, queue),
        "message_bytes_ready": queue.size,
        "message_stats": call.rates.of(QUEUE_TRAFFIC, queue),
    }
    if isinstance(queue.owner, Client):
        row["owner_pid_details"] = connection_details(queue.owner)
    return row
