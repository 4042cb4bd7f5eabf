"""Connections, their channels and their consumers. Without `monitoring`, users see their own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

from amqpg.broker.http.api.endpoint import NODE_NAME, Answer, Call, Routes, Row
from amqpg.broker.http.api.errors import not_allowed, not_found
from amqpg.broker.http.api.listing import in_order, listing, one
from amqpg.broker.http.api.rates import BYTES, CHANNEL_TRAFFIC
from amqpg.broker.http.api.tables import to_json
from amqpg.broker.model.consumers import Consumer
from amqpg.broker.model.pausing import paced
from amqpg.broker.protocol.channel import Channel
from amqpg.broker.protocol.client import Client
from amqpg.broker.protocol.connection import Connection
from amqpg.broker.protocol.deliveries import WireConsumer
from amqpg.codec.tables import decode_table

routes = Routes()

# Finding them


def _open_connections(call: Call) -> Iterator[Connection]:
    for connection in paced(call.node.connections.values(), call.pause):
        if connection.client.opened and not connection.client.closing:
            yield connection


def visible_connections(call: Call, vhost: str | None = None) -> Iterator[Connection]:
    sees_all = call.operator.has_tag("monitoring")
    for connection in _open_connections(call):
        client = connection.client
        if (sees_all or client.user == call.user) and vhost in (None, client.vhost.name):
            yield connection


def _sorted_connections(call: Call, vhost: str | None = None) -> Iterator[Connection]:
    def key(connection: Connection) -> tuple[str, str]:
        return connection.client.vhost.name, _name(connection.client)

    if vhost is not None:
        call.vhost(vhost)
    return in_order(visible_connections(call, vhost), key, call.pause)


def _named_connection(call: Call, name: str, tag: str = "monitoring") -> Connection:
    """Only a user with `tag` gets another's connection."""
    for connection in _open_connections(call):
        if _name(connection.client) == name:
            _check_owner(call, connection.client.user, tag)
            return connection
    raise not_found()


def _check_owner(call: Call, user: str | None, tag: str) -> None:
    if user != call.user and not call.operator.has_tag(tag):
        raise not_allowed()


def channels_of(call: Call, connections: Iterable[Connection]) -> Iterator[Channel]:
    for connection in connections:
        for _, channel in paced(sorted(connection.channels.items()), call.pause):
            if not channel.closing:
                yield channel


# Connections


@routes.add("GET", "connections", "vhosts/<vhost>/connections")
def list_connections(call: Call, vhost: str | None = None) -> Answer:
    found = _sorted_connections(call, vhost)
    return listing(call, found, partial(_connection, call), lambda each: _name(each.client))


@routes.add("GET", "connections/<name>")
def show_connection(call: Call, name: str) -> Answer:
    return _connection(call, _named_connection(call, name))


@routes.add("DELETE", "connections/<name>")
def close_connection(call: Call, name: str) -> Answer:
    connection = _named_connection(call, name, "administrator")
    call.operator.close_connections(_reason(call), id=connection.client.id)
    return None


@routes.add("GET", "connections/username/<user>")
def list_connections_of(call: Call, user: str) -> Answer:
    _check_owner(call, user, "monitoring")
    found = (each for each in _sorted_connections(call) if each.client.user == user)
    return listing(call, found, partial(_connection, call))


@routes.add("DELETE", "connections/username/<user>")
def close_connections_of(call: Call, user: str) -> Answer:
    _check_owner(call, user, "administrator")
    call.operator.close_connections(_reason(call), user=user)
    return None


def _reason(call: Call) -> str:
    reason = call.request.headers.get("X-Reason", "Closed via management plugin")
    return reason.encode("latin-1").decode(errors="replace")


def _name(client: Client) -> str:
    host, port = client.local_address
    return f"{client.peer} -> {f'[{host}]' if ':' in host else host}:{port}"


def _peer(client: Client) -> Row:
    return {"peer_host": client.host, "peer_port": int(client.peer.rpartition(":")[2])}


def connection_details(client: Client) -> Row:
    return {"name": _name(client), **_peer(client)}


def _connection(call: Call, connection: Connection) -> Row:
    client = connection.client
    row = {
        **connection_details(client),
        "vhost": client.vhost.name,
        "user": client.user,
        "node": NODE_NAME,
        "type": "network",
        "protocol": "AMQP 0-9-1",
        "state": "blocked" if client.blocked else "blocking" if client.alarmed else "running",
        "host": client.local_address[0],
        "port": client.local_address[1],
        "ssl": client.transport.cipher is not None,
        "auth_mechanism": client.mechanism,
        "client_properties": to_json(decode_table(client.properties)[0]),
        "connected_at": client.connected_at,
        "timeout": client.heartbeat,
        "frame_max": client.frame_max,
        "channel_max": client.channel_max,
        "channels": len(connection.channels),
        "send_pend": client.transport.pending,
        **call.rates.of(BYTES, client),
    }
    if client.name is not None:
        row["user_provided_name"] = to_json(client.name)
    return row


# Channels


@routes.add("GET", "channels", "vhosts/<vhost>/channels")
def list_channels(call: Call, vhost: str | None = None) -> Answer:
    found = channels_of(call, _sorted_connections(call, vhost))
    return listing(
        call, found, partial(_channel, call), lambda c: _channel_name(c.client, c.number)
    )


@routes.add("GET", "connections/<name>/channels")
def list_channels_of(call: Call, name: str) -> Answer:
    found = channels_of(call, [_named_connection(call, name)])
    return listing(call, found, partial(_channel, call))


@routes.add("GET", "channels/<name>")
def show_channel(call: Call, name: str) -> Answer:
    for channel in channels_of(call, [_named_connection(call, name.rpartition(" (")[0])]):
        if _channel_name(channel.client, channel.number) == name:
            consumers = consumer_rows(call, channel.deliveries.consumers.values())
            return one(call, _channel(call, channel) | {"consumer_details": consumers})
    raise not_found()


def _channel_name(client: Client, number: int) -> str:
    return f"{_name(client)} ({number})"


def _channel(call: Call, channel: Channel) -> Row:
    client, deliveries, publisher = channel.client, channel.deliveries, channel.publisher
    return {
        "name": _channel_name(client, channel.number),
        "number": channel.number,
        "vhost": client.vhost.name,
        "user": client.user,
        "node": NODE_NAME,
        "state": "running",
        "connection_details": connection_details(client),
        "confirm": publisher.confirms is not None,
        "transactional": publisher.transaction is not None,
        "consumer_count": len(deliveries.consumers),
        "prefetch_count": deliveries.prefetch,
        "global_prefetch_count": deliveries.shared_prefetch,
        "messages_unacknowledged": deliveries.unsettled_count(),
        "messages_unconfirmed": publisher.confirms.unanswered() if publisher.confirms else 0,
        "message_stats": call.rates.of(CHANNEL_TRAFFIC, channel),
    }


# Consumers


@routes.add("GET", "consumers", "consumers/<vhost>")
def list_consumers(call: Call, vhost: str | None = None) -> Answer:
    found = (
        consumer
        for channel in channels_of(call, _sorted_connections(call, vhost))
        for consumer in paced(channel.deliveries.consumers.values(), call.pause)
    )
    return listing(call, found, _consumer)


def consumer_rows(call: Call, consumers: Iterable[Consumer]) -> Iterator[Row]:
    return (_consumer(c) for c in paced(consumers, call.pause) if isinstance(c, WireConsumer))


def _consumer(consumer: WireConsumer) -> Row:
    queue, client, number = consumer.queue, consumer.deliveries.client, consumer.deliveries.number
    status = "up"
    if queue.options.single_active_consumer:
        status = "single_active" if queue.consumers.oldest() is consumer else "waiting"
    return {
        "consumer_tag": consumer.tag,
        "queue": {"name": queue.spec.name, "vhost": queue.spec.vhost},
        "channel_details": {
            "name": _channel_name(client, number),
            "number": number,
            "connection_name": _name(client),
            "user": client.user,
            "node": NODE_NAME,
            **_peer(client),
        },
        "ack_required": not consumer.no_ack,
        "exclusive": consumer.exclusive,
        "prefetch_count": consumer.prefetch,
        "active": status != "waiting",
        "activity_status": status,
        "arguments": to_json(consumer.arguments or {}),
    }
