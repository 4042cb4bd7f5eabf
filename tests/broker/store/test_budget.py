"""What the log holds is only a cache, and what cannot be paged has a limit."""

import gc
import socket

import pytest
from pika.spec import Connection, Tx

from amqpg.broker import Broker, node
from amqpg.broker.model import budget, dead_letters
from amqpg.broker.model.message import Message
from amqpg.broker.model.subqueue import Subqueue
from amqpg.broker.store.reader import Reader
from tests.broker.store.bursts import TO_DEAD, burst, flush, numbered, subscribe, take_all
from tests.broker.store.driver import Driver, disk_use, message
from tests.support.peer import ChannelClosed, Peer, texts

pytestmark = pytest.mark.usefixtures("disk")

LIMIT = 1_600_000
SIZE = 20_011


@pytest.fixture
def broker(path, monkeypatch):
    """Its budget is that of a tiny `memory_limit`, without the alarm that would go with it."""
    monkeypatch.setattr(node, "Budget", lambda _: budget.Budget(LIMIT))
    with Broker(path, port=0) as broker:
        yield broker


@pytest.fixture
def channel(broker, connect):
    return connect(broker).open().channel()


@pytest.fixture
def reads(monkeypatch):
    """The number of messages in each read from the log."""
    counts, load = [], Reader.load

    def counting(reader, slots, parts):
        counts.append(len(slots.lengths))
        return load(reader, slots, parts)

    monkeypatch.setattr(Reader, "load", counting)
    return counts


@pytest.fixture
def bodies_in_memory():
    """Counts the bytes in bodies of SIZE, but for those that earlier tests have left behind."""

    def bodies():  # compiled messages are found through what refers to them
        found = gc.get_referents(*gc.get_objects())
        return {id(m.body): m.body for m in found if type(m) is Message and len(m.body) == SIZE}

    earlier = bodies()
    return lambda: SIZE * len(bodies().keys() - earlier.keys())


@pytest.mark.parametrize("backlog", [True, False], ids=["backlog", "live"])
@pytest.mark.parametrize("mode", [1, 2], ids=["transient", "persistent"])
def test_unacked_and_requeued_bodies_give_way(
    broker, channel, connect, bodies_in_memory, mode, backlog
):
    bodies, greedy = numbered(150, SIZE), connect(broker).open().channel()
    channel.declare("q", durable=True)
    if not backlog:
        greedy.consume("q")
    for body in bodies:
        burst(channel, "q", [body], delivery_mode=mode)
        assert backlog or greedy.receive().text == body
    if backlog:
        greedy.consume("q")
        assert texts(greedy.take(150)) == bodies
    flush(channel)
    assert 0 < bodies_in_memory() < LIMIT // 3
    greedy.close()
    assert bodies_in_memory() < LIMIT // 3
    assert take_all(channel, "q", 150) == bodies


def test_a_paged_out_delivery_is_dead_lettered_and_reported_whole(broker, channel, eventually):
    acked, bodies = [], numbered(60, SIZE)
    broker.subscribe(acked.append, "message.acked")
    channel.declare("dead", durable=True)
    channel.declare("q", TO_DEAD, durable=True)
    burst(channel, "q", bodies, message_id="id")
    flush(channel)
    channel.consume("q")
    channel.take(60)
    channel.ack(60)
    channel.reject(58, requeue=False)
    channel.nack(59, requeue=False, multiple=True)
    assert take_all(channel, "dead", 59) == [bodies[57], *bodies[:57], bodies[58]]
    [event] = eventually(lambda: acked)
    assert (event.routing_key, event.message_id, event.size) == ("q", "id", SIZE)


@pytest.mark.parametrize("auto_delete", [False, True])
def test_rejected_messages_are_dead_lettered_though_their_queue_goes(channel, auto_delete):
    bodies = numbered(60, SIZE)
    channel.declare("dead", durable=True)
    channel.declare("q", TO_DEAD, durable=True, auto_delete=auto_delete)
    burst(channel, "q", bodies)
    flush(channel)
    tag = channel.consume("q")
    channel.take(60)
    channel.nack(0, requeue=False, multiple=True)
    if auto_delete:
        channel.cancel(tag)
    else:
        channel.delete("q")
    assert take_all(channel, "dead", 60) == bodies


@pytest.mark.parametrize("step", [1, 2], ids=["neighbours", "with gaps"])
def test_dead_letters_that_are_paged_out_while_they_wait_are_read_in_batches(
    channel, monkeypatch, step
):
    room, batches, take_batch = [], [], dead_letters._take_batch
    monkeypatch.setattr("amqpg.broker.store.disk.DiskStore.has_room_for", lambda *_: bool(room))
    monkeypatch.setattr(dead_letters, "_take_batch", lambda w: batches.append(1) or take_batch(w))
    channel.declare("dead", durable=True)
    channel.declare("q", TO_DEAD | {"x-max-length": 0}, durable=True)
    bodies = numbered(100, SIZE)
    for body in bodies:
        channel.publish("", "q", body)
        if step == 2:
            tag = channel.consume("q", no_ack=True)
            channel.publish("", "q", "leaves a gap")
            channel.receive()
            channel.cancel(tag)
    flush(channel)
    room.append(True)
    assert take_all(channel, "dead", 100) == bodies
    assert 0 < len(batches) < 15


def test_a_consumer_without_prefetch_is_given_one_when_its_share_is_spent(channel):
    channel.declare("q", durable=True)
    burst(channel, "q", numbered(2500))
    flush(channel)
    channel.consume("q")
    channel.take(1000)
    waiting = 0
    while waiting != (waiting := channel.depth("q")):
        flush(channel)
    assert 900 < waiting <= 1500
    for tag in range(1000, 2500, 500):
        channel.ack(tag, multiple=True)
        assert channel.take(500)[-1].text == str(tag + 499)


def test_a_blocked_connection_gets_no_more_to_acknowledge(broker, channel, connect):
    worker = connect(broker).open().channel()
    channel.declare("q")
    burst(channel, "q", "a")
    held = channel.get("q")
    worker.consume("q")
    broker.raise_alarm()
    worker.publish("", "nowhere")
    assert isinstance(worker.peer.read_method(), Connection.Blocked)
    channel.reject(held.tag, requeue=True)
    assert channel.depth("q") == 1
    broker.clear_alarm()
    assert worker.receive().text == "a"


def test_idle_queues_keep_no_bodies_and_are_not_read_at_a_start(
    broker, channel, connect, reads, bodies_in_memory
):
    names = numbered(100)
    for name in names:
        channel.declare(name, durable=True)
        burst(channel, name, numbered(2, SIZE), expiration="3600000")
    flush(channel)
    assert bodies_in_memory() <= LIMIT // 8
    channel.peer.drop()
    broker.restart()
    channel = connect(broker).open().channel()
    assert [channel.depth(name) for name in names] == [2] * 100
    assert not reads
    assert {channel.get(name, no_ack=True).text.strip() for name in names} == {"0"}
    assert bodies_in_memory() <= LIMIT // 8 + SIZE


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("limit", [{"x-max-length": 600}, {"x-max-length-bytes": 600 * 500}])
def test_a_cap_drops_by_index(broker, channel, connect, reads, limit, restarted):
    bodies = numbered(1500, 500)
    channel.declare("q", limit, durable=True)
    for low in range(0, 1500, 300):
        burst(channel, "q", bodies[low : low + 300])
        assert channel.depth("q") == min(low + 300, 600)
        flush(channel)
        if restarted and low == 300:
            channel.peer.drop()
            broker.restart()
            channel = connect(broker).open().channel()
    assert not reads
    assert take_all(channel, "q", 600) == bodies[900:]


def test_messages_expire_by_index(channel, reads, eventually):
    channel.declare("q", durable=True)
    burst(channel, "q", ["holds the others back"])
    burst(channel, "q", numbered(1500, 500), expiration="1")
    burst(channel, "q", ["lasts"], expiration="3600000")
    flush(channel)
    channel.get("q", no_ack=True)
    eventually(lambda: channel.depth("q") == 1)
    assert not reads
    assert channel.bodies("q") == ["lasts"]


def test_consumers_that_read_nothing_share_an_eighth_of_the_limit(
    broker, channel, connect, eventually
):
    consumers = [connect(broker).open().channel() for _ in range(3)]
    burst(channel, channel.declare("q", durable=True), numbered(1000, SIZE))
    eventually(lambda: broker._node.services.budget.delivery_buffer == LIMIT // 8 // 4)
    for consumer in consumers:
        consumer.peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        consumer.consume("q")

    def buffered():
        return [each["write_buffer"] for each in broker.stats()["connections"][1:]]

    eventually(lambda: all(buffered()))
    flush(channel)
    assert sum(buffered()) < LIMIT // 8 + 3 * SIZE


def test_transactions_share_a_quarter_of_the_limit(broker, channel, connect):
    other = connect(broker).open().channel()
    channel.declare("q", durable=True)
    for each in (channel, other):
        each.call(Tx.Select())
    burst(channel, "q", numbered(15, SIZE))
    burst(other, "q", numbered(10, SIZE))  # a small one is never refused for the others' sake
    with pytest.raises(ChannelClosed, match=r"406.*a quarter of memory_limit \(400000 bytes\)"):
        burst(other, "q", numbered(5, SIZE))
    for _ in range(2):
        channel.call(Tx.Commit())
        burst(channel, "q", numbered(15, SIZE))
    assert channel.depth("q") == 30


@pytest.mark.parametrize("bound", ["before", "after"])
def test_a_transaction_is_weighed_by_the_queues_that_it_reaches(channel, bound):
    subscribe(channel, numbered(100 * (bound == "before")))
    channel.call(Tx.Select())
    with pytest.raises(ChannelClosed, match="memory_limit"):
        burst(channel, "", numbered(20), "amq.fanout")
        subscribe(channel, numbered(100))
        channel.call(Tx.Commit())
    assert channel.peer.channel().depth("0") == 0


@pytest.mark.parametrize("in_memory", [False, True])
def test_emptied_priorities_are_forgotten_but_not_their_acks(path, eventually, request, in_memory):
    def subqueues():
        return sum(isinstance(found, Subqueue) for found in gc.get_objects())

    gc.disable()  # `amqpg serve` may have frozen them, so they must not need the collector
    request.addfinalizer(gc.enable)
    with Broker(None if in_memory else path, port=0) as broker:
        for life in range(2):
            gc.collect()
            before = subqueues()
            with Peer(broker.url) as peer:
                channel = peer.open().channel()
                channel.declare("q", {"x-max-priority": 99}, durable=True)
                burst(channel, "q", ["stays"])
                for priority in range(1, 100):
                    channel.publish("", "q", f"{life}.{priority}", priority=priority)
                for priority in range(99, 0, -1):
                    assert channel.get("q", no_ack=True).text == f"{life}.{priority}"
                eventually(lambda most=before + 1: subqueues() <= most, interval=0.1)
                burst(channel, "q", ["again"], priority=50)
            if not in_memory:
                broker.restart()
            with Peer(broker.url) as peer:
                assert peer.open().channel().get("q", no_ack=True).text == "again"
        assert [found.body for found in broker.peek("q")] == [b"stays"] * 2


@pytest.mark.parametrize("restarted", [False, True])
def test_a_shared_message_is_weighed_once(path, eventually, restarted):
    def fill(driver, count):
        for _ in range(count):
            event = message(bytes(1000))
            for name in numbered(20):
                driver.subqueue(name).append(event)
            driver.publish(bytes(20_000))
            driver.drain()

    driver = Driver(path, max_bytes=800_000)
    fill(driver, 15)
    if restarted:
        driver.store.close()
        driver = Driver(path, max_bytes=800_000)
    with driver:
        fill(driver, 45)
        driver.sync()
        eventually(lambda: disk_use(path) < 600_000 and driver.store.refusal is None)
        for name in numbered(20):
            assert len(driver.drain(name)) == 60
        driver.sync()
        eventually(lambda: disk_use(path) < 120_000)


def test_a_get_is_answered_when_the_cache_is_smaller_than_the_message(channel):
    channel.declare("q", durable=True)
    burst(channel, "q", numbered(3, LIMIT // 2))
    flush(channel)
    channel.reject(channel.get("q").tag, requeue=True)
    assert channel.bodies("q") == numbered(3, LIMIT // 2)
