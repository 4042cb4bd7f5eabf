"""What a client finds after the broker has stopped, cleanly or not."""

import contextlib
import random
import time
from datetime import timezone
from decimal import Decimal

import pytest
from pika.spec import Exchange, Queue, Tx

from amqpg.broker import Broker
from tests.broker.store.driver import files, write_files
from tests.support.peer import ChannelClosed, Peer, texts
from tests.support.processes import is_listening, reserved_port


class Restartable:
    def __init__(self, path, cleanly, cleanup):
        self.path, self.cleanly, self._cleanup = path, cleanly, cleanup
        self.broker = cleanup.enter_context(Broker(path, port=0))

    def channel(self, confirm=True):
        self.peer = self._cleanup.enter_context(Peer(self.broker.url)).open()
        return self.peer.channel(confirm=confirm)

    def stop(self):
        channel = self.peer.channel()
        channel.declare(f"flush-{time.monotonic_ns()}", durable=True)  # acks have no reply
        crashed = files(self.path)
        self.peer.drop()
        self.broker.stop()
        if not self.cleanly:
            write_files(self.path, crashed)

    def restart(self):
        self.stop()
        self.broker.start()
        return self.channel()


@pytest.fixture(params=["stopped", "crashed"])
def node(request, path):
    with contextlib.ExitStack() as cleanup:
        yield Restartable(path, request.param == "stopped", cleanup)


def exists(node, method):
    try:
        return bool(node.peer.channel().call(method))
    except ChannelClosed as closed:
        assert closed.code == 404
        return False


def test_durable_topology_comes_back_as_it_was_declared(node):
    arguments = {"x-max-length": 9, "own": {"list": [1, "é", None, Decimal("1.5"), b"\xff"]}}
    match = {"x-match": "all", "kind": "order"}
    channel = node.channel()
    channel.declare_exchange("front", "topic", {"alternate-exchange": "spare"}, durable=True)
    channel.declare_exchange("back", "headers", durable=True, internal=True, auto_delete=True)
    channel.declare("qé", arguments, durable=True, auto_delete=True)
    channel.bind_exchange("back", "front", "a.#")
    channel.bind("qé", "back", arguments=match)
    channel.bind("qé", "amq.direct", "direct")
    for _ in range(2):  # from the log, then from the manifest
        channel = node.restart()
        channel.publish("front", "a.b", "routed", headers={"kind": "order"})
        channel.publish("front", "a.b", "not routed", headers={"kind": "other"})
        channel.publish("amq.direct", "direct", "direct")
        assert channel.bodies("qé") == ["routed", "direct"]
        channel.declare_exchange("front", "topic", {"alternate-exchange": "spare"}, durable=True)
        channel.declare_exchange("back", "headers", durable=True, internal=True, auto_delete=True)
        channel.declare("qé", arguments, durable=True, auto_delete=True)
        with pytest.raises(ChannelClosed, match="x-max-length"):
            channel.declare("qé", durable=True, auto_delete=True)
    node.peer.channel().unbind("qé", "amq.direct", "direct")
    channel = node.restart()
    channel.publish("amq.direct", "direct", "unbound")
    assert channel.depth("qé") == 0


def test_transient_exclusive_and_deleted_things_do_not_come_back(node):
    channel = node.channel()
    channel.declare("transient")
    channel.declare("exclusive", durable=True, exclusive=True)
    channel.declare_exchange("transient")
    channel.declare_exchange("deleted", durable=True)
    for queue in ("deleted", "reborn", "kept"):
        channel.declare(queue, durable=True)
        channel.bind(queue, "amq.fanout")
        channel.bind(queue, "transient")
        channel.bind(queue, "deleted")
    channel.publish("amq.fanout", "", "persistent")
    channel.publish("amq.fanout", "", "transient", delivery_mode=1)
    channel.get("reborn")
    channel.delete("deleted")
    channel.delete("reborn")
    channel.call(Exchange.Delete(exchange="deleted"))
    channel.declare("reborn", durable=True)

    channel = node.restart()
    for name in ("transient", "exclusive", "deleted"):
        assert not exists(node, Queue.Declare(queue=name, passive=True))
        assert not exists(node, Exchange.Declare(exchange=name, passive=True))
    for name in ("transient", "deleted"):
        channel.declare_exchange(name)
        channel.publish(name, "", "by a stale binding")
    channel.publish("amq.fanout", "", "new")
    assert channel.bodies("kept") == ["persistent", "new"]
    assert channel.bodies("reborn") == []


def test_messages_keep_order_priority_and_properties(node):
    channel = node.channel()
    channel.declare("q", {"x-max-priority": 5}, durable=True)
    channel.bind("q", "amq.topic", "#")
    for number, priority in enumerate([0, 5, 2, 9, 0, 2]):
        channel.publish("amq.topic", "a.b", str(number), priority=priority, headers={"n": number})
    got = node.restart().drain("q")
    assert texts(got) == list("132504")
    assert [message.headers["n"] for message in got] == [1, 3, 2, 5, 0, 4]
    assert {(m.method.exchange, m.method.routing_key) for m in got} == {("amq.topic", "a.b")}


def test_what_may_have_been_delivered_is_redelivered(node):
    channel = node.channel()
    channel.declare("q", durable=True)
    channel.fill("q", ["unacked", "acked", "requeued", "waiting"])
    _, acked, requeued = (channel.get("q") for _ in range(3))
    channel.ack(acked.tag)
    channel.reject(requeued.tag, requeue=True)
    node.restart()
    channel = node.restart()
    channel.publish("", "q", "new")
    assert [(got.text, got.method.redelivered) for got in channel.drain("q")] == [
        ("unacked", True),
        ("requeued", True),
        ("waiting", not node.cleanly),
        ("new", False),
    ]


def test_purged_messages_stay_away_even_if_requeued(node):
    channel = node.channel()
    channel.declare("q", durable=True)
    channel.fill("q", ["requeued", "unacked", "waiting"])
    requeued, _ = channel.get("q"), channel.get("q")
    channel.reject(requeued.tag, requeue=True)
    assert channel.purge("q") == 2
    channel = node.restart()
    assert [message.body for message in node.broker.peek("q")] == [b"unacked"]
    assert channel.purge("q") == 1
    assert node.restart().depth("q") == 0


def test_downtime_counts_against_a_ttl(node, monkeypatch, eventually):
    hour = 3_600_000
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    channel = node.channel()
    channel.declare("dead", durable=True)
    channel.declare("by-queue", {"x-message-ttl": hour, **to_dead}, durable=True)
    channel.declare("by-message", to_dead, durable=True)
    channel.publish("", "by-queue", "a")
    channel.publish("", "by-message", "b", expiration=str(hour))
    channel.publish("", "by-message", "lasts", expiration=str(2**33))
    node.stop()
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3601)
    node.broker.start()
    channel = node.channel()
    eventually(lambda: channel.depth("dead") == 2)
    channel = node.restart()
    assert sorted(channel.bodies("dead")) == ["a", "b"]
    assert (channel.bodies("by-queue"), channel.bodies("by-message")) == ([], ["lasts"])


@pytest.mark.parametrize("step", [7200, -7200])
def test_a_corrected_clock_ages_no_message_and_misdates_no_death(node, monkeypatch, step):
    hour, now = 3_600_000, time.time
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    channel = node.channel()
    channel.declare("q", {"x-message-ttl": hour}, durable=True)
    channel.declare("dead")
    channel.declare("dying", {"x-message-ttl": 0, **to_dead})
    channel.publish("", "q", "before")
    monkeypatch.setattr(time, "time", lambda: now() + step)
    channel.publish("", "q", "after")
    channel.publish("", "dying", "x")
    died = channel.get("dead").headers["x-death"][0]["time"].replace(tzinfo=timezone.utc)
    assert abs(died.timestamp() - time.time()) < 60
    for _ in range(2):  # from the log, then from the manifest
        assert node.restart().depth("q") == 2
    node.stop()
    monkeypatch.setattr(time, "time", lambda: now() + step + 3601)
    node.broker.start()
    assert node.channel().depth("q") == 0


def test_a_quorum_queue_keeps_transient_messages_through_compaction(small, node, eventually):
    channel = node.channel()
    for name, kind in [("quorum", "quorum"), ("classic", "classic")]:
        channel.declare(name, {"x-queue-type": kind}, durable=True)
        channel.bind(name, "amq.fanout")
    channel.declare("latest", {"x-max-length": 1}, durable=True)
    for number in range(12):
        channel.publish("amq.fanout", "", str(number), delivery_mode=1)
        channel.publish("", "latest", bytes(3000))
    eventually(lambda: node.broker.stats()["store"]["compactions"])
    channel.ack(channel.get("quorum").tag)
    channel.peer.close()
    node.broker.restart()
    channel = node.channel()
    assert channel.bodies("quorum") == [str(number) for number in range(1, 12)]
    assert channel.bodies("classic") == []


def test_a_quorum_queue_keeps_a_message_without_a_delivery_mode(node):
    channel = node.channel()
    channel.declare("q", {"x-queue-type": "quorum"}, durable=True)
    assert channel.publish("", "q", "kept", delivery_mode=None)
    kept = node.restart().get("q")
    assert (kept.text, kept.properties.delivery_mode) == ("kept", None)


def test_a_delivery_count_survives(node):
    channel = node.channel()
    channel.declare("q", {"x-queue-type": "quorum"}, durable=True)
    channel.publish("", "q", "poison")
    for _ in range(2):
        channel.reject(channel.get("q").tag, requeue=True)
    node.restart()
    assert node.restart().get("q").headers["x-delivery-count"] == 2


def test_blind_keys_survive_for_dead_lettering(node):
    channel = node.channel()
    channel.declare("q", {"x-dead-letter-exchange": "amq.direct"}, durable=True)
    channel.declare("dead", durable=True)
    channel.bind("dead", "amq.direct", "secret")
    channel.publish("", "q", "letter", headers={"BCC": ["secret"]})
    channel = node.restart()
    channel.reject(channel.get("q").tag, requeue=False)
    assert channel.bodies("dead") == ["letter"]


def test_a_dead_letter_move_and_a_transaction_are_each_whole_or_absent(disk, path, tmp_path):
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    disk.watch(path)
    with Broker(path, port=0) as broker, Peer(broker.url) as peer:
        channel = peer.open().channel(confirm=True)
        for queue in ("q", "dead", "out"):
            channel.declare(queue, to_dead if queue == "q" else None, durable=True)
        channel.fill("q", ["rejected", "input"])
        disk.moments.clear()
        channel.reject(channel.get("q").tag, requeue=False)
        channel.declare("flush", durable=True)
        tx = peer.channel()
        tx.call(Tx.Select())
        tx.ack(tx.get("q").tag)
        tx.fill("out", ["one", "two"])
        tx.call(Tx.Commit())
        disk.mark("committed")
        moments = list(disk.moments)
    disk.watch(None)

    states = []
    for image in (image for moment in moments for image in moment.images(random.Random(0))):
        with Broker(write_files(tmp_path / "after", image), port=0) as broker:
            states.append(tuple(len(broker.peek(queue)) for queue in ("q", "dead", "out")))
    assert set(states) == {(2, 0, 0), (1, 1, 0), (0, 1, 2)}
    assert set(states[-4:]) == {(0, 1, 2)}


def test_recovery_finishes_before_the_port_opens(path):
    with Broker(path, port=0) as broker, Peer(broker.url) as peer:
        channel = peer.open().channel(confirm=True)
        channel.declare("q", durable=True)
        channel.publish("", "q", "waiting")
    seen = []

    def watch(done, total):
        seen.append((done == total, is_listening(port)))

    with reserved_port() as port, Broker(path, port=port, on_recovery=watch):
        assert seen == [(False, False), (True, False)]


def test_an_emptied_priority_reuses_no_position_of_a_transient_message(node, eventually):
    channel = node.channel()
    channel.declare("q", {"x-max-priority": 5}, durable=True)
    channel.publish("", "q", "stays")
    channel.publish("", "q", "persistent", priority=5)
    channel.fill("q", "abc", priority=5, delivery_mode=1)
    channel.ack([channel.get("q") for _ in range(4)][-1].tag, multiple=True)
    subqueues = node.broker._node.services.store._subqueues
    eventually(lambda: len(subqueues) == 1)
    assert all(channel.fill("q", "12345", priority=5))
    assert node.restart().bodies("q") == [*"12345", "stays"]
