import errno
import socket
import struct
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
import trustme
from gevent.server import StreamServer
from pika.spec import Basic, Tx

from amqpg.broker.model.budget import MOST_DELIVERY_BUFFER
from amqpg.broker.protocol.client import REPLY_BUFFER
from tests.support.peer import (
    ChannelClosed,
    ConnectionClosed,
    HungUp,
    Peer,
    frame,
    header_frame,
    method_frame,
)


def nested(levels):
    """A table in wire form, since pika will not nest this deep."""
    fields = b"\2inF" + nested(levels - 1) if levels > 1 else b""
    return struct.pack(">I", len(fields)) + fields


def as_headers(table):
    header = struct.pack(">HHQH", 60, 0, 0, 0x2000) + table
    return method_frame(1, Basic.Publish()) + frame(2, 1, header)


def as_arguments(table):
    return frame(1, 1, struct.pack(">HHH", 50, 10, 0) + b"\4jobs\x10" + table)


@pytest.mark.parametrize("progress", [lambda p: None, Peer.greet, Peer.log_in])
def test_a_silent_handshake_is_cut_off(start, connect, progress):
    peer = connect(start(handshake_timeout=0.5))
    progress(peer)
    with pytest.raises(HungUp):
        peer.read_method()


def test_the_handshake_deadline_ends_with_the_handshake(start, connect):
    broker = start(handshake_timeout=0.5)
    opened = connect(broker).open()
    with pytest.raises(HungUp):
        connect(broker).read_method()
    assert opened.channel().declare("alive") == "alive"


def test_frames_before_login_are_small(start, connect):
    broker = start()
    connect(broker).open(padding="x" * 7000)
    with pytest.raises(ConnectionClosed, match="over frame-max 8192"):
        connect(broker).open(padding="x" * 9000)


def test_a_large_message_is_refused_at_its_header(start, connect):
    peer = connect(start()).open()
    channel = peer.channel()
    peer.write(method_frame(1, Basic.Publish()) + header_frame(1, 128 * 2**20 + 1))
    with pytest.raises(ChannelClosed, match="134217729 is larger than configured max size"):
        channel.reply()


def test_the_message_size_limit_is_exact_and_spares_the_connection(start, connect):
    peer = connect(start(max_message_size=300_000)).open()
    channel = peer.channel(confirm=True)
    assert channel.publish("", "nowhere", bytes(300_000))
    with pytest.raises(ChannelClosed, match="406"):
        channel.publish("", "nowhere", bytes(300_001))
    peer.channel().sync()


@pytest.mark.parametrize("frames", [as_headers, as_arguments])
@pytest.mark.parametrize(("options", "limit"), [({}, 64), ({"max_table_depth": 100}, 100)])
def test_tables_nest_up_to_the_limit(start, connect, frames, options, limit):
    channel = connect(start(**options)).open().channel()
    channel.peer.write(frames(nested(limit)))
    channel.sync()
    channel.peer.write(frames(nested(limit + 1)))
    with pytest.raises(ConnectionClosed, match="nested too deep"):
        channel.sync()


def test_connections_are_limited_until_one_leaves(start, connect, eventually):
    broker = start(max_connections=2)
    first, _ = connect(broker).open(), connect(broker).open()
    with pytest.raises(ConnectionClosed, match=r"connection limit \(2\) is reached"):
        connect(broker).open()
    first.close()
    eventually(lambda: len(broker.stats()["connections"]) == 1)
    connect(broker).open()


def test_channels_are_limited(start, connect):
    peer = connect(start(channel_max=2)).open(channel_max=2)
    peer.channel(), peer.channel()
    with pytest.raises(ConnectionClosed, match="530"):
        peer.channel()


def test_uncommitted_bytes_are_limited_for_each_connection(start, connect):
    peer = connect(start(max_transaction_bytes=25_000)).open()
    first, second = peer.channel(), peer.channel()
    queue = first.declare()
    for channel in (first, second):
        channel.call(Tx.Select())
    for end in (Tx.Commit(), Tx.Rollback(), Tx.Commit()):
        first.fill(queue, [bytes(10_000)] * 2)
        first.call(end)
    first.fill(queue, [bytes(10_000)] * 2)
    second.fill(queue, [bytes(10_000)])
    with pytest.raises(ChannelClosed, match="max_transaction_bytes"):
        second.call(Tx.Commit())
    first.call(Tx.Commit())
    assert first.depth(queue) == 6


def test_hidden_routing_keys_count_as_uncommitted_bytes(start, connect):
    channel = connect(start(max_transaction_bytes=25_000)).open().channel()
    channel.call(Tx.Select())
    channel.fill("nowhere", "abc", headers={"BCC": ["k" * 200] * 50})
    with pytest.raises(ChannelClosed, match="max_transaction_bytes"):
        channel.call(Tx.Commit())


@pytest.mark.parametrize(
    ("arguments", "outcomes", "kept"),
    [
        (None, [True] * 3, ["b", "c"]),
        ({"x-max-length": 1}, [True] * 3, ["c"]),
        ({"x-max-length": 9, "x-overflow": "reject-publish"}, [True, True, False], ["a", "b"]),
    ],
)
def test_the_brokers_queue_length_combines_with_the_queues(
    start, connect, arguments, outcomes, kept
):
    channel = connect(start(max_queue_length=2)).open().channel(confirm=True)
    assert channel.fill(channel.declare("jobs", arguments), "abc") == outcomes
    assert channel.bodies("jobs") == kept


def test_a_delivery_held_too_long_closes_its_channel_and_returns(start, connect):
    peer = connect(start(consumer_timeout=1)).open()
    prompt, late = peer.channel(confirm=True), peer.channel()
    prompt.fill(prompt.declare("jobs"), "ab")
    prompt.ack(prompt.get("jobs").tag)
    late.get("jobs")
    with pytest.raises(ChannelClosed, match="delivery acknowledgement on channel 2 timed out"):
        late.reply()
    assert prompt.get("jobs").text == "b"


def write_buffers(broker):
    return [connection["write_buffer"] for connection in broker.stats()["connections"]]


@pytest.mark.parametrize("no_ack", [False, True])
def test_a_consumer_that_stops_reading_holds_a_bounded_buffer(start, connect, no_ack):
    broker = start()
    stuck, other = (connect(broker).open().channel(confirm=True) for _ in range(2))
    stuck.peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    stuck.consume(stuck.declare("jobs"), no_ack=no_ack)
    other.fill("jobs", [str(number).ljust(100_000) for number in range(300)])
    assert 0 < max(write_buffers(broker)) < MOST_DELIVERY_BUFFER + 110_000
    waiting = other.depth("jobs")
    assert waiting > 100
    assert int(other.get("jobs").text) == 300 - waiting
    received = [int(message.text) for message in stuck.take(299)]
    assert received == [number for number in range(300) if number != 300 - waiting]


def test_a_client_that_reads_no_answers_is_not_read_either(start, connect, eventually):
    broker = start()
    peer = connect(broker).open()
    channel = peer.channel(confirm=True)
    channel.fill(channel.declare("jobs"), [bytes(1_000_000)] * 50)
    peer.write(method_frame(1, Basic.Get(queue="jobs", no_ack=True)) * 50)
    eventually(lambda: write_buffers(broker)[0])
    assert write_buffers(broker)[0] < REPLY_BUFFER + 1_100_000
    assert connect(broker).open().channel().depth("jobs") > 10
    assert [len(channel.reply().body) for _ in range(50)] == [1_000_000] * 50


def test_a_failing_accept_is_tried_again_after_a_pause(start, connect, monkeypatch, eventually):
    tries = []

    def fail(server):
        tries.append(time.monotonic())
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(StreamServer, "do_read", fail)
        peer = connect(start())
        eventually(lambda: len(tries) >= 3)
    assert tries[2] - tries[1] > 0.05
    peer.open()


def test_running_out_of_descriptors_does_not_end_the_accept_loop():
    script = """if True:
        import logging, resource, sys
        from amqpg.broker import Broker

        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        with Broker.in_memory(port=0) as broker:
            resource.setrlimit(resource.RLIMIT_NOFILE, (30, 30))
            print(broker.url, flush=True)
            sys.stdin.read()
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as server:
        url = server.stdout.readline().strip()
        crowd = [Peer(url) for _ in range(40)]
        assert "cannot accept connections for now" in server.stdout.readline()
        for peer in crowd:
            peer.drop()
        with Peer(url) as peer:
            assert peer.open().channel().declare("alive") == "alive"
        assert server.communicate("")[1] == ""


@pytest.mark.parametrize("no_ack", [False, True])
def test_a_dead_consumer_takes_no_more_than_was_on_its_way(start, connect, eventually, no_ack):
    broker = start()
    doomed, other = (connect(broker).open().channel(confirm=True) for _ in range(2))
    doomed.peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    doomed.consume(doomed.declare("jobs"), no_ack=no_ack)
    other.fill("jobs", [bytes(100_000)] * 200)
    waiting = other.depth("jobs")
    doomed.ack(0, multiple=True)  # something to read, so that a write meets the reset first
    doomed.peer.drop()
    eventually(lambda: len(broker.stats()["connections"]) == 1)
    untouched = [message for message in broker.peek("jobs") if not message.redelivered]
    assert len(untouched) > waiting / 2 > 25


@pytest.mark.parametrize("port", ["port", "tls_port", "status_port"])
def test_idle_sockets_leave_descriptors_to_the_store(tmp_path, port):
    script = """if True:
        import logging, resource, sys
        from amqpg.broker import Broker, BrokerTLS

        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        options = {"tls": BrokerTLS("pem", port=0), "status_port": 0, "handshake_timeout": 600}
        with Broker("data", port=0, **options) as broker:
            print(broker.url, getattr(broker, sys.argv[1]), flush=True)
            sys.stdin.read()
    """
    identity = trustme.CA().issue_cert("127.0.0.1")
    identity.private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    command = [sys.executable, "-c", script, port]
    with (
        subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as server,
        ExitStack() as open_,
    ):
        url, number = server.stdout.readline().split()
        channel = open_.enter_context(Peer(url)).open().channel(confirm=True)
        for _ in range(80):
            open_.enter_context(socket.create_connection(("127.0.0.1", int(number))))
        assert "cannot accept connections for now" in server.stdout.readline()
        # Enough for a new segment, and to be read back from the disk.
        assert all(channel.fill(channel.declare("jobs", durable=True), [bytes(10**6)] * 20))
        assert len(channel.drain("jobs")) == 20
