"""Each test makes things and ends them. The `broker` fixture then checks that they were freed."""

import contextlib
import json
import socket
import struct
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
from pika.spec import Basic, Connection, Tx

from tests.support.peer import ChannelClosed, ConnectionClosed, HungUp, Peer, frame, method_frame
from tests.support.waiting import eventually

REPLY_TO = "amq.rabbitmq.reply-to"
TO_DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), 60)


def read_to_the_end(connected):
    with contextlib.suppress(OSError):
        while connected.recv(65536):
            pass


def status(broker, path):
    api = replace(broker.api, url=broker.status_url)
    with contextlib.closing(api.connection()) as client:
        client.request("GET", path, headers=api.headers())
        return client.getresponse().read()


def reset(connected):
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def busy_channels(peer):
    """Between them, they hold all that a channel can."""
    consuming, transacting, calling = peer.channel(confirm=True), peer.channel(), peer.channel()
    queues = consuming.declare(exclusive=True), consuming.declare("jobs", durable=True)
    consuming.qos(2, shared=True)
    for queue in queues:
        consuming.fill(queue, "abcd")
        consuming.consume(queue)
    transacting.call(Tx.Select())
    transacting.ack(transacting.get("jobs").tag)
    transacting.publish("", "jobs")
    calling.consume(REPLY_TO, no_ack=True)
    calling.publish("", "jobs", reply_to=REPLY_TO)
    calling.sync()
    return consuming, transacting, calling


# Connections and channels


@pytest.mark.parametrize("how", ["close", "drop", "reset", "refusal", "junk", "forced", "tls"])
def test_a_connection(broker, dial, how):
    peer = dial(tls=how == "tls").open("test", heartbeat=600)
    consuming, _, _ = busy_channels(peer)
    peer.write(consuming.encode("", "jobs"))  # its confirm is still owed
    if how == "close":
        peer.close()
    elif how == "reset":
        reset(peer.socket)
    elif how in ("refusal", "junk", "forced"):
        if how == "forced":
            broker.report("close_connections")
        else:
            peer.write(method_frame(9, Basic.Qos()) if how == "refusal" else frame(1, 1, b"", b"?"))
        with pytest.raises(ConnectionClosed):
            peer.read_method()
        peer.send(Connection.CloseOk())


def test_a_connection_that_misses_its_heartbeats(dial):
    read_to_the_end(dial().open("test", heartbeat=1).socket)


def test_a_connection_that_leaves_while_it_is_blocked(broker, dial):
    peer = dial().open("test")
    _, _, calling = busy_channels(peer)
    broker.report("raise_alarm")
    calling.publish("", "jobs")
    assert isinstance(peer.read_method(), Connection.Blocked)
    peer.drop()
    broker.report("clear_alarm")


def test_a_connection_that_leaves_its_own_replies_and_deliveries_unread(dial):
    channel = dial().open("test").channel()
    channel.consume(REPLY_TO, no_ack=True)
    channel.publish("", channel.declare("jobs"), reply_to=REPLY_TO)
    key = channel.get("jobs").properties.reply_to
    channel.consume("jobs")
    channel.peer.write(channel.encode("", key, bytes(24 << 20)) + channel.encode("", "jobs"))
    channel.peer.read_frame()
    reset(channel.peer.socket)


def test_refused_handshakes(broker, dial):
    with pytest.raises(ConnectionClosed):
        dial().open(response=b"\0guest\0wrong")
    with pytest.raises(ConnectionClosed):
        dial().open("nowhere")
    with pytest.raises((ConnectionClosed, HungUp)):
        dial().open(mechanism="UNKNOWN")
    dial().greet()
    for url in broker.url, broker.tls_url:
        with connect(url) as connected:
            connected.sendall(b"GET / HTTP/1.1\r\n\r\n")
            read_to_the_end(connected)


@pytest.mark.parametrize("https", [False, True])
def test_handshakes_and_requests_that_take_too_long(watch, https):
    with watch(handshake_timeout=0.05, https=https) as broker:
        for url in broker.url, broker.tls_url, broker.status_url, broker.management_url:
            with connect(url) as connected:
                read_to_the_end(connected)
        with connect(broker.management_url) as connected:
            connected.sendall(b"PUT /api/vhosts/a HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
            read_to_the_end(connected)
        broker.check_all_is_freed()


@pytest.mark.parametrize("how", ["close", "refusal"])
def test_channels(dial, how):
    for channel in busy_channels(dial().open("test")):
        if how == "close":
            channel.close()
        else:
            with pytest.raises(ChannelClosed):
                channel.depth("missing")


def test_a_channel_whose_delivery_times_out(channel):
    channel.fill(channel.declare("jobs", {"x-consumer-timeout": 50}), "a")
    channel.get("jobs")
    with pytest.raises(ChannelClosed):
        channel.receive()


def test_consumers_and_transactions(channel):
    channel.fill(channel.declare("jobs", durable=True), "abc")
    channel = channel.peer.channel()
    channel.call(Tx.Select())
    channel.cancel(channel.consume(REPLY_TO, no_ack=True))
    channel.cancel(channel.consume("jobs"))
    for end in Tx.Rollback(), Tx.Commit():
        channel.ack(1)
        channel.reject(2, requeue=True)
        channel.publish("", "jobs")
        channel.call(end)


# Topology


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"x-queue-type": "quorum", "x-delivery-limit": 0, **TO_DEAD},
        {"x-max-priority": 5, "x-single-active-consumer": True},
        {"x-message-ttl": 3_600_000, "x-expires": 3_600_000},
        {"x-max-length": 3, **TO_DEAD},
        {"x-max-length": 3, "x-overflow": "reject-publish-dlx", **TO_DEAD},
    ],
    ids=["plain", "quorum", "priorities", "timers", "drop-head", "reject"],
)
def test_a_queue(channel, arguments):
    channel.declare("dead", durable=True)
    channel.bind(channel.declare("jobs", arguments, durable=True), "amq.fanout")
    for priority in range(5):
        channel.publish("amq.fanout", "", priority=priority)
    channel.reject(channel.get("jobs").tag, requeue=True)
    channel.qos(1)
    channel.consume("jobs")
    held = channel.receive()
    channel.delete("jobs")
    channel.reject(held.tag, requeue=True)
    channel.sync()


def test_queues_that_go_by_themselves(broker, channel):
    channel.declare("dead", durable=True)
    channel.declare("idle", {"x-expires": 50, "x-message-ttl": 1, **TO_DEAD}, durable=True)
    channel.fill("idle", "ab")
    channel.cancel(channel.consume(channel.declare("left", auto_delete=True)))
    eventually(lambda: len(broker.api.get("queues/{v}")) == 1)


def test_dead_letters_that_go_round(channel):
    arguments = {"x-message-ttl": 0, "x-dead-letter-exchange": "amq.fanout"}
    for number in range(4):
        channel.bind(channel.declare(f"retry.{number}", arguments, durable=True), "amq.fanout")
    channel.publish("amq.fanout", "")


@pytest.mark.parametrize(
    "kind", ["direct", "fanout", "topic", "headers", "x-consistent-hash", "x-modulus-hash"]
)
@pytest.mark.parametrize("is_delayed", [False, True])
def test_an_exchange_and_its_bindings(broker, channel, kind, is_delayed):
    declared = ("x-delayed-message", {"x-delayed-type": kind}) if is_delayed else (kind,)
    channel.declare_exchange("events", *declared, durable=True)
    channel.bind(channel.declare("jobs", durable=True), "events", "1")
    channel.bind("jobs", "events", "2", {"a": 1})
    channel.unbind("jobs", "events", "2", {"a": 1})
    channel.bind_exchange("events", "amq.fanout")
    channel.bind_exchange("amq.fanout", "events", "3")
    for delay in 1, 3_600_000:
        channel.publish("events", "1", headers={"x-delay": delay})
    broker.api.delete("exchanges/{v}/events")


def test_a_backlog_that_is_paged_out_read_back_and_compacted(watch, tmp_path):
    with watch(data_dir=str(tmp_path), max_store_bytes=64 << 20, handshake_timeout=60) as broker:
        with Peer(broker.url) as peer:
            channel = peer.open().channel(confirm=True)
            for queue in "jobs", "kept":
                channel.declare(queue, durable=True)

            def has_compacted():
                for _ in range(10):
                    channel.fill("jobs", [bytes(200_000)] * 4)
                    channel.fill("kept", "a")
                channel.drain("jobs")
                return json.loads(status(broker, "/stats.json"))["store"]["compactions"]

            eventually(has_compacted, 90)
            for queue in "jobs", "kept":
                channel.delete(queue)
        broker.check_all_is_freed()


# HTTP


def test_definitions(broker):
    api = broker.api
    queue = {"name": "jobs", "durable": True}
    binding = {"source": "amq.topic", "destination": "jobs", "destination_type": "queue"}
    api.post("definitions/{v}", {"queues": [queue], "bindings": [binding | {"routing_key": "#"}]})
    api.put("policies/{v}/p", {"pattern": "^j", "definition": {"expires": 3_600_000}})
    api.put("users/ann", {"password": "secret", "tags": "management"})
    api.put("permissions/{v}/ann", {"configure": "^a", "write": "^a", "read": "^a"})
    assert api.using("ann:secret").request("DELETE", "queues/{v}/jobs").status == 401
    api.delete("users/ann")
    api.delete("policies/{v}/p")
    broker.report("reload_definitions")
    broker.report("reload_certificates")


def test_requests(broker, channel):
    api = broker.api
    for queue in "jobs", "jobs.dead":
        api.declare(queue)
        api.publish(queue)
    channel.consume("jobs")
    api.fetch("jobs.dead", ackmode="ack_requeue_true")
    for path in "messages", "errors", "bindings":
        api.get(f"queues/{{v}}/jobs.dead/{path}")
    api.post("queues/{v}/jobs.dead/send-back", {"all": True})
    lists = "queues?sort=name", "exchanges", "bindings", "connections", "channels", "consumers"
    for path in (*lists, "overview", "nodes", "definitions", "aliveness-test/{v}"):
        api.get(path)
    for path in "/", "/stats.json", "/history.json", "/metrics", "/definitions.json", "/missing":
        assert status(broker, path)


def test_refused_requests(broker):
    api = broker.api
    for method, path, body, code in [
        ("GET", "missing", None, 404),
        ("POST", "overview", None, 405),
        ("GET", "queues/{v}/missing", None, 404),
        ("POST", "queues/{v}/missing/get", {"count": 1, "ackmode": "ack_requeue_true"}, 400),
        ("PUT", "queues/{v}/jobs", "{", 400),
        ("PUT", "queues/{v}/jobs", {"arguments": {"x-expires": "soon"}}, 400),
        ("PUT", "policies/{v}/p", {"pattern": "(", "definition": {"expires": 1}}, 400),
        ("POST", "definitions", "{", 400),
        ("POST", "definitions", {"queues": [{"name": 1}]}, 400),
    ]:
        assert api.request(method, path, body).status == code, path
    assert api.using("guest:wrong").request("GET", "overview").status == 401


@pytest.mark.parametrize("is_reset", [False, True])
def test_requests_that_break_off(broker, channel, is_reset):
    api = broker.api
    channel.publish("", channel.declare("jobs"), bytes(8 << 20))
    get = '{"count": 1, "ackmode": "ack_requeue_true", "encoding": "base64"}'
    for body in get[:9], get:
        with contextlib.closing(api.connection()) as client:
            headers = api.headers() | {"Content-Length": str(len(get))}
            client.request("POST", "/api/queues/test/jobs/get", body, headers)
            if body == get:
                client.sock.recv(1)
            if is_reset:
                reset(client.sock)
    with connect(api.url) as connected:
        connected.sendall(b"nonsense\r\n\r\n")
        read_to_the_end(connected)
