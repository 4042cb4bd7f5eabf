"""Long work lets others in, and is none the less orderly or atomic for it."""

import itertools
import random

import gevent
import pytest
from pika.spec import Basic, Channel, Tx

from amqpg.broker import Broker
from amqpg.broker.model.queue import OFFERS_AT_ONCE
from amqpg.broker.model.refusal import Refusal
from amqpg.codec.replies import Reply
from tests.broker.store.bursts import TO_DEAD, burst, flush, numbered, subscribe, take_all
from tests.broker.store.driver import disk_use, files, write_files
from tests.broker.store.test_power_cuts import assert_recovers, has_compacted, run
from tests.support.peer import ChannelClosed, method_frame

pytestmark = pytest.mark.usefixtures("disk", "thin_slices")

WIDE = numbered(6 * OFFERS_AT_ONCE)


@pytest.fixture
def broker(start, path):
    return start(path)


@pytest.fixture
def channel(broker, connect):
    return connect(broker).open().channel()


@pytest.fixture
def bystander(broker, connect):
    return connect(broker).open().channel()


@pytest.fixture
def slow_moves(monkeypatch):
    """Each dead letter finds no room at first, and waits some milliseconds to be tried again."""
    room = itertools.cycle([False, True])
    monkeypatch.setattr("amqpg.broker.store.disk.DiskStore.has_room_for", lambda *_: next(room))


def sees_it_half_done(look, done):
    """Whether a bystander is answered after the work has begun and before it ends."""
    while not (seen := look()):
        pass
    return seen != done


@pytest.mark.parametrize("way", ["publish", "dead letter"])
def test_a_wide_fan_out_lets_others_in_and_is_written_once(channel, bystander, path, way):
    subscribe(channel, WIDE)
    channel.declare("q", {"x-message-ttl": 0, "x-dead-letter-exchange": "amq.fanout"})
    before = disk_use(path)
    channel.publish("amq.fanout" if way == "publish" else "", "q", bytes(200_000))
    assert sees_it_half_done(lambda: bystander.depth(WIDE[0]) + bystander.depth(WIDE[-1]), 2)
    channel.sync()
    flush(channel)
    assert bystander.depth(WIDE[-1]) == 1
    assert disk_use(path) - before < 300_000


@pytest.mark.parametrize(
    "method",
    [Basic.Nack(0, True, True), Basic.Recover(True), Channel.Close(200, "bye", 0, 0)],
    ids=lambda method: method.NAME,
)
def test_a_large_requeue_lets_others_in_and_keeps_its_order(channel, bystander, method):
    bodies = numbered(1500)
    channel.declare("q", durable=True)
    burst(channel, "q", [*bodies, "last"])
    channel.qos(1500)
    tag = channel.consume("q")
    channel.take(1500)
    channel.cancel(tag)
    channel.send(method)
    assert sees_it_half_done(lambda: bystander.depth("q") - 1, 1500)
    assert take_all(bystander, "q", 1501) == [*bodies, "last"]


@pytest.mark.parametrize("method", [Basic.Ack(0, True), Basic.Nack(0, True, False)], ids=str)
def test_a_large_settlement_lets_others_in(broker, channel, method):
    channel.declare("q", durable=True)
    burst(channel, "q", numbered(2000))
    channel.consume("q")
    channel.take(2000)
    channel.send(method)
    assert sees_it_half_done(lambda: 2000 - broker.stats()["messages"]["unacked"], 2000)


def test_a_large_commit_lets_others_in_and_is_whole_or_absent(disk, path, tmp_path, start, connect):
    disk.watch(path)
    broker = start(path)
    channel, bystander = (connect(broker).open().channel() for _ in range(2))
    for name in ("in", "out", "other"):
        channel.declare(name, durable=True)
    burst(channel, "in", "a")
    flush(channel)
    channel.call(Tx.Select())
    channel.ack(channel.get("in").tag)
    burst(channel, "out", numbered(300))
    images = []
    disk.before = lambda call, role: call == "sync" and images.append(files(path))
    channel.send(Tx.Commit())
    assert sees_it_half_done(lambda: bystander.depth("out"), 300)
    bystander.publish("", "other", "asks for a commit")
    channel.reply()
    channel.peer.drop(), bystander.peer.drop()
    broker.stop()
    disk.watch(None)
    states = set()
    for image in images:
        with Broker(write_files(tmp_path / "after", image), port=0) as after:
            states.add((len(after.peek("in")), len(after.peek("out"))))
    assert (0, 300) in states <= {(1, 0), (0, 300)}


def test_a_stop_does_not_split_a_commit(start, path, connect):
    broker = start(path, close_timeout=0.01)
    channel, bystander = (connect(broker).open().channel() for _ in range(2))
    channel.declare("q", durable=True)
    channel.call(Tx.Select())
    burst(channel, "q", numbered(600))
    channel.send(Tx.Commit())
    assert sees_it_half_done(lambda: bystander.depth("q"), 600)
    broker.restart()
    assert len(broker.peek("q")) == 600


@pytest.mark.parametrize("ttl", [0, 1])
def test_a_cycle_through_a_fanout_holds_up_neither_clients_nor_other_dead_letters(
    broker, channel, bystander, eventually, ttl
):
    subscribe(channel, numbered(12), {"x-message-ttl": ttl, "x-dead-letter-exchange": "amq.fanout"})
    subscribe(channel, ["audit"])
    channel.declare("dead")
    channel.declare("q", {"x-message-ttl": 0, **TO_DEAD})
    channel.publish("amq.fanout", "", "x")
    eventually(lambda: bystander.depth("audit") > 50)
    bystander.publish("", "q", "another")
    assert take_all(bystander, "dead", 1) == ["another"]


def test_a_dead_letter_that_is_costly_to_route_lets_others_in(channel, bystander, eventually):
    channel.declare("q", {"x-message-ttl": 0, "x-dead-letter-exchange": "amq.topic"})
    channel.bind(channel.declare("dead"), "amq.topic", "*.499")
    channel.publish("", "q", "x", headers={"CC": [f"key.{n}" for n in range(500)]})
    channel.sync()
    assert bystander.depth("dead") == 0
    assert take_all(bystander, "dead", 1) == ["x"]


@pytest.mark.parametrize("flags", [{"durable": False}, {"exclusive": True}], ids=str)
def test_a_stop_finishes_the_dead_letters_that_are_in_no_log(
    start, path, connect, flags, slow_moves
):
    broker = start(path, close_timeout=30)
    channel = connect(broker).open().channel()
    channel.declare("dead", durable=True)
    channel.declare("q", TO_DEAD, **flags)
    burst(channel, "q", numbered(50))
    tag = channel.consume("q")
    channel.take(50)
    channel.nack(0, requeue=False, multiple=True)
    channel.cancel(tag)
    channel.peer.drop()
    broker.restart()
    assert [found.body.decode() for found in broker.peek("dead")] == numbered(50)


def test_a_transaction_that_is_closed_while_it_routes_keeps_nothing(broker, channel, monkeypatch):
    def close_meanwhile():
        if connection.client.has_published and not connection.channels[1].closing:
            connection.channels[1].close(Refusal(Reply.PRECONDITION_FAILED, "timed out"))

    channel.call(Tx.Select())
    (connection,) = broker._node.connections.values()
    monkeypatch.setattr("amqpg.broker.protocol.client.let_others_run", close_meanwhile)
    with pytest.raises(ChannelClosed, match="timed out"):
        burst(channel, "", "x", "amq.topic", headers={"CC": ["another"]})
    channel.peer.channel()
    assert broker._node.services.budget.uncommitted == 0


@pytest.mark.parametrize(
    "limit", [{"x-max-length": 50}, {"x-message-ttl": 30}], ids=["length", "ttl"]
)
@pytest.mark.parametrize("more", [{}, TO_DEAD], ids=["dropped", "dead-lettered"])
def test_under_a_flood_the_limit_holds_and_the_consumer_is_served(
    small, channel, bystander, limit, more
):
    channel.declare("dead")
    channel.declare("q", limit | more, durable=True)
    bystander.qos(1)
    bystander.consume("q")
    data, going = channel.encode("", "q", "x" * 1000, delivery_mode=1) * 20, [True]

    def flood():
        while going:
            channel.peer.write(data)
            channel.sync()

    flooding = gevent.spawn(flood)
    for _ in range(10):
        gevent.sleep(0.04)  # so slow that the front is gone every time
        bystander.ack(bystander.receive().tag)
        assert bystander.depth("q") <= limit.get("x-max-length", 10_000) + 1
    going.clear()
    flooding.get()


def test_a_publisher_waits_for_dead_lettering(channel, bystander, monkeypatch, eventually):
    channel.declare("dead", durable=True)
    channel.declare("q", {"x-max-length": 5, **TO_DEAD}, durable=True)
    bodies = numbered(1500)
    with monkeypatch.context() as patch:
        patch.setattr("amqpg.broker.store.disk.DiskStore.has_room_for", lambda *_: False)
        publishing = gevent.spawn(burst, channel, "q", bodies)
        eventually(lambda: (front := bystander.get("q")) and int(front.text) > 1000)
        for _ in range(5):
            flush(bystander)
        assert not publishing.ready() and bystander.depth("q") <= 5
    publishing.get()
    bystander.close()  # which gives back what it has looked at
    eventually(lambda: channel.depth("dead") == 1495)
    assert sorted(take_all(channel, "dead", 1495) + channel.bodies("q"), key=int) == bodies


def test_a_worker_that_dies_while_it_waits_for_dead_lettering_is_noticed(
    channel, bystander, monkeypatch, eventually
):
    monkeypatch.setattr("amqpg.broker.protocol.client._POLL", 0.02)
    monkeypatch.setattr("amqpg.broker.store.disk.DiskStore.has_room_for", lambda *_: False)
    channel.declare("dead", durable=True)
    channel.declare("results", {"x-max-length": 1, **TO_DEAD}, durable=True)
    channel.fill(channel.declare("jobs"), "a")
    assert channel.get("jobs").text == "a"
    channel.fill("results", numbered(1100))
    channel.peer.drop()
    eventually(lambda: bystander.depth("jobs") == 1)


def test_a_seal_in_slices_splits_no_turn(small, disk, path, tmp_path):
    workload, moments = run(disk, path, 3, has_compacted(1))
    assert_recovers(moments[::9], workload.history, tmp_path / "after")


@pytest.mark.parametrize("seed", range(2))
def test_random_traffic_loses_nothing_and_gives_all_its_memory_back(
    small, broker, channel, eventually, seed
):
    chance, sent, seen = random.Random(seed), [], {name: [] for name in "abc"}
    kinds = [{"x-max-length": 20}, {"x-message-ttl": 20, "x-max-priority": 2}, {}]
    for name, kind in zip(seen, kinds, strict=True):
        channel.declare(f"dead.{name}", durable=True)
        subscribe(channel, name, {**TO_DEAD, "x-dead-letter-routing-key": f"dead.{name}", **kind})
    held = []
    for _ in range(150):
        action, name = chance.random(), chance.choice("abc")
        if action < 0.3:
            bodies = [f"{len(sent) + n}".ljust(chance.choice([1, 600])) for n in range(4)]
            options = {"delivery_mode": chance.choice([1, 2]), "priority": chance.randrange(3)}
            burst(channel, "", bodies, "amq.fanout", **options)
            sent += bodies
        elif action < 0.7:
            held += [(name, got) for _ in range(4) if (got := channel.get(name))]
        elif held:
            name, got = held.pop(chance.randrange(len(held)))
            if action < 0.8:
                channel.ack(got.tag)
                seen[name].append(got.text)
            else:
                channel.reject(got.tag, requeue=action < 0.9)
    channel.peer.write(method_frame(channel.number, Basic.RecoverAsync(requeue=True)))

    def has_all(name):
        seen[name] += channel.bodies(name) + channel.bodies(f"dead.{name}")
        return len(seen[name]) >= len(sent)

    for name in seen:
        eventually(lambda name=name: has_all(name))
        assert sorted(seen[name], key=int) == sent
    flush(channel)
    services = broker._node.services
    assert (services.budget.ready, services.budget.taken) == (0, 0)
    assert broker.stats()["store"]["paged_messages"] == 0
    eventually(lambda: broker.stats()["store"]["bytes"] < 20_000)
