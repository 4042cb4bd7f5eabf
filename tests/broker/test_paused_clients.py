"""Clients that the broker has stopped reading: in an alarm, or because a caller is slow."""

import socket
import ssl

import gevent
import pytest
import trustme
from pika.spec import Basic, Connection

from amqpg.broker import BrokerTLS
from amqpg.broker.protocol import client
from tests.support.peer import Peer, method_frame

REPLY_TO = "amq.rabbitmq.reply-to"
GOODBYE = method_frame(0, Connection.Close(200, "bye", 0, 0))


@pytest.fixture(autouse=True)
def frequent_looks(monkeypatch):
    monkeypatch.setattr(client, "_POLL", 0.02)


def bodies(broker, queue):
    return [message.body.decode() for message in broker.peek(queue)]


def leave_while_blocked(broker, peer, eventually):
    """Its unread connection.blocked makes the close a reset."""
    channel = peer.channel()
    channel.declare("jobs", durable=True)
    broker.raise_alarm()
    channel.fill("jobs", "a")
    eventually(lambda: broker.stats()["connections"][-1]["blocked"])
    channel.fill("jobs", "bc")
    peer.write(GOODBYE)
    peer.drop()


def test_a_publisher_that_left_waits_for_the_alarm_though_writes_to_it_fail(
    start, connect, eventually
):
    broker = start()
    leave_while_blocked(broker, connect(broker).open(heartbeat=1), eventually)
    witness = connect(broker).open(heartbeat=1)
    assert [witness.read_frame()[0] for _ in range(2)] == [8, 8]  # so the other was sent one too
    assert bodies(broker, "jobs") == []
    broker.clear_alarm()
    eventually(lambda: bodies(broker, "jobs") == ["a", "b", "c"])


def test_the_same_holds_over_tls(start, tmp_path, eventually):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    broker = start(tls=BrokerTLS(tmp_path / "pem", port=0))
    with Peer(broker.tls_url, tls=context) as peer:
        leave_while_blocked(broker, peer.open(), eventually)
    broker.clear_alarm()
    eventually(lambda: bodies(broker, "jobs") == ["a", "b", "c"])


def test_a_stop_during_the_alarm_keeps_what_it_sent(start, connect, tmp_path, eventually):
    broker = start(tmp_path / "data")
    leave_while_blocked(broker, connect(broker).open(), eventually)
    broker.restart()
    assert bodies(broker, "jobs") == ["a", "b", "c"]


def test_it_does_not_keep_the_last_place_from_a_consumer(start, connect, eventually):
    broker = start(max_connections=1)
    leave_while_blocked(broker, connect(broker).open(), eventually)
    eventually(lambda: not broker.stats()["connections"])
    assert connect(broker).open().channel().bodies("jobs") == ["a", "b", "c"]


@pytest.fixture
def blocked_worker(start, connect):
    """It holds "a" and "b", and is blocked on the result for "a", with its ack behind that."""

    def blocked_worker(**options):
        broker = start()
        channel = connect(broker).open(**options).channel()
        channel.declare("results")
        channel.fill(channel.declare("jobs"), "ab")
        channel.consume("jobs")
        first, _ = channel.take(2)
        broker.raise_alarm()
        channel.publish("", "results", "A")
        assert isinstance(channel.peer.read_method(), Connection.Blocked)
        channel.ack(first.tag)
        return broker, channel

    return blocked_worker


@pytest.mark.parametrize("death", ["closes", "closes behind full buffers", "falls silent"])
def test_a_blocked_worker_that_dies_gives_back_what_it_had_not_acked(
    blocked_worker, eventually, death
):
    broker, channel = blocked_worker(heartbeat=1 if death == "falls silent" else 0)
    if death == "closes behind full buffers":
        filler = channel.encode("", "nowhere", bytes(100_000))
        with gevent.Timeout(0.2, False):
            while True:
                channel.peer.write(filler)
        # Unread bytes would turn the close into a reset, which is easier to notice.
        channel.peer.socket.recv(1000)
    if death != "falls silent":
        channel.peer.drop()
    eventually(lambda: not broker.stats()["connections"])
    assert (bodies(broker, "jobs"), bodies(broker, "results")) == (["b"], ["A"])
    assert broker.stats()["alarms"]


def test_a_blocked_worker_that_sends_heartbeats_stays(blocked_worker):
    broker, channel = blocked_worker(heartbeat=1)
    for _ in range(6):  # three periods
        channel.peer.read_frame()
        channel.peer.write(b"\x08\0\0\0\0\0\0\xce")
    assert bodies(broker, "jobs") == bodies(broker, "results") == []
    broker.clear_alarm()
    assert channel.depth("results") == 1


@pytest.fixture
def flooded_caller(start, connect, eventually):
    """A caller that reads nothing, and the greenlet that sends it 40 MB of replies."""
    broker = start()
    caller, responder = (connect(broker).open().channel(confirm=True) for _ in range(2))
    caller.peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    caller.consume(REPLY_TO, no_ack=True)
    caller.publish("", caller.declare("rpc"), reply_to=REPLY_TO)
    address = responder.get("rpc", no_ack=True).properties.reply_to
    return broker, caller, gevent.spawn(responder.fill, address, [bytes(10**6)] * 40)


def test_a_responder_waits_for_its_caller(flooded_caller, eventually):
    broker, caller, responding = flooded_caller

    def buffered():
        return broker.stats()["connections"][0]["write_buffer"]

    eventually(lambda: buffered() > client.REPLY_BUFFER)
    responding.join(0.2)
    assert not responding.ready() and buffered() < client.REPLY_BUFFER + 3 * 10**6
    assert isinstance(caller.take(40)[-1].method, Basic.Deliver)
    assert all(responding.get())


def test_a_caller_that_dies_frees_its_responder(flooded_caller, eventually):
    broker, caller, responding = flooded_caller
    eventually(lambda: broker.stats()["connections"][0]["write_buffer"] > client.REPLY_BUFFER)
    caller.peer.drop()
    assert len(responding.get(timeout=20)) == 40


def test_a_caller_that_never_reads_is_dropped_and_logged(flooded_caller, monkeypatch, caplog):
    monkeypatch.setattr(client, "CALLER_PATIENCE", 0.1)
    broker, _, responding = flooded_caller
    assert len(responding.get(timeout=60)) == 40
    assert len(broker.stats()["connections"]) == 1
    assert "has read nothing for 0.1 s" in caplog.text
