"""A disk that is slow, full or failing, as clients see it."""

import errno

import pytest
from pika.spec import Basic, Connection, Exchange, Queue, Tx

from amqpg.broker import Broker
from amqpg.broker.model import budget
from amqpg.broker.store import records
from tests.broker.store.driver import Driver, disk_use, message
from tests.broker.store.holding import HeldSync, is_silent
from tests.support.peer import ChannelClosed, Closed, Peer, method_frame


def fill_disk(disk):
    def before(call, role):
        if call in ("write", "create"):
            raise OSError(errno.ENOSPC, "No space left on device")

    disk.before = before


def test_confirms_wait_for_the_sync_in_order_and_share_it(disk, channel, stranger, eventually):
    with HeldSync(disk) as held:
        channel.peer.write(channel.encode("", "q", "first"))
        assert held.reached.wait(30)
        syncs = len([call for call, _ in disk.calls if call == "sync"])
        for mode in [1, 2, 2, 1]:
            channel.peer.write(channel.encode("", "q", "later", delivery_mode=mode))
        eventually(lambda: stranger.depth("q") == 5)
        assert stranger.publish("", "q", "of another channel", delivery_mode=1)
        assert is_silent(channel, stranger)
    tags = [channel.receive(Basic.Ack).delivery_tag]
    while tags[-1] < 5:
        tags.append(channel.receive(Basic.Ack).delivery_tag)
    assert tags == sorted(tags) and len(tags) < 5
    assert len([call for call, _ in disk.calls if call == "sync"]) == syncs + 1


@pytest.mark.parametrize(
    "method",
    [
        Queue.Declare(queue="new", durable=True),
        Queue.Bind(queue="q", exchange="amq.topic", routing_key="new"),
        Queue.Unbind(queue="q", exchange="amq.topic", routing_key="old"),
        Queue.Purge(queue="q"),
        Queue.Delete(queue="q"),
        Exchange.Declare(exchange="new", durable=True),
        Exchange.Bind(destination="old", source="amq.topic"),
        Exchange.Delete(exchange="old"),
        Tx.Commit(),
    ],
    ids=lambda method: method.NAME,
)
def test_a_durable_reply_waits_for_the_sync(disk, channel, stranger, method):
    channel.declare_exchange("old", durable=True)
    channel.bind("q", "amq.topic", "old")
    channel.publish("", "q", "waiting")
    other = channel.peer.channel()
    other.call(Tx.Select())
    other.publish("", "q", "uncommitted")
    with HeldSync(disk) as held:
        other.send(method)
        assert held.reached.wait(30)
        assert is_silent(other, stranger)
    assert other.reply().NAME == method.NAME + "Ok"


def test_a_close_waits_for_the_sync_and_takes_no_deliveries_meanwhile(disk, channel, stranger):
    channel.consume(stranger.declare("news"), no_ack=True)
    with HeldSync(disk) as held:
        close = method_frame(0, Connection.Close(200, "bye", 0, 0))
        channel.peer.write(channel.encode("", "q", "last") + close)
        assert held.reached.wait(30)
        stranger.publish("", "news", "for the next consumer", delivery_mode=1)
        assert is_silent(channel, stranger)
    assert channel.receive(Basic.Ack).delivery_tag == 1
    assert isinstance(channel.peer.read_method(), Connection.CloseOk)
    assert stranger.bodies("news") == ["for the next consumer"]


def test_a_slow_disk_holds_publishers_back(disk, path, monkeypatch):
    monkeypatch.setattr(budget, "MOST_UNWRITTEN", 3 << 20)
    disk.watch(path)
    with Driver(path) as driver:
        with HeldSync(disk) as held:
            driver.subqueue().append(message(bytes(2 << 20)))
            assert held.reached.wait(30)
            assert not driver.store.congested
            driver.subqueue().append(message(bytes(2 << 20), persistent=False))
            assert driver.store.congested
        assert driver.sync() and driver.sync()
        assert not driver.store.congested


def test_a_full_disk_nacks_and_the_broker_resumes_when_there_is_room(
    disk, broker, channel, eventually
):
    assert channel.publish("", "q", "before")
    fill_disk(disk)
    assert channel.fill("q", ["in doubt", "refused"]) == [False, False]
    assert channel.publish("", "q", "transient", delivery_mode=1)
    assert channel.get("q", no_ack=True).text == "before"
    disk.before = lambda call, role: None
    eventually(lambda: channel.publish("", "q", "after"))
    channel.peer.drop()
    broker.restart()
    assert [message.body for message in broker.peek("q")] == [b"in doubt", b"after"]


def test_a_broker_stops_on_a_full_disk(disk, broker, channel):
    assert channel.publish("", "q", "confirmed")
    fill_disk(disk)
    assert not channel.publish("", "q", "nacked")
    channel.peer.drop()
    broker.stop()
    disk.before = lambda call, role: None
    broker.start()
    assert [message.body for message in broker.peek("q")] == [b"confirmed"]


def test_the_last_of_the_disk_is_kept_for_acks(disk, path, eventually):
    disk.free = 33 << 20
    with Driver(path) as driver:
        assert driver.store.refusal is None
        disk.free = 31 << 20
        assert driver.publish(bytes(2 << 20))
        assert driver.store.refusal == "the disk is nearly full"
        assert driver.publish(bytes(8 << 20), persistent=False)
        assert disk_use(path) < 3 << 20
        assert [len(body) for body in driver.drain()] == [2 << 20, 8 << 20]
        assert driver.sync()
        disk.free = 1 << 30
        eventually(lambda: driver.store.refusal is None)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_failed_sync_is_never_retried_into_a_confirm(disk, broker, channel, code, caplog):
    assert channel.publish("", "q", "before")
    disk.fail("sync", "log", code)
    assert not channel.publish("", "q", "lost")
    calls = len(disk.calls)
    assert not channel.publish("", "q", "after")
    assert channel.get("q", no_ack=True).text == "before"
    with pytest.raises(Closed, match="the store has failed: cannot sync"):
        channel.declare("new", durable=True)
    channel.peer.drop()
    broker.stop()
    assert len(disk.calls) == calls
    assert "restart the broker" in caplog.text


def test_a_publisher_without_confirms_is_told_of_a_refusal(disk, channel):
    assert channel.publish("", "q", "job")
    worker = channel.peer.channel()
    job = worker.get("q")
    fill_disk(disk)
    assert not channel.publish("", "q", "in doubt")
    worker.publish("", "q", "result")
    worker.ack(job.tag)
    with pytest.raises(ChannelClosed, match="not stored: the store cannot write"):
        worker.sync()
    assert channel.bodies("q") == ["job", "in doubt"]


def test_a_publisher_without_confirms_is_told_that_the_store_has_failed(disk, channel):
    disk.fail("sync", "log", errno.EIO)
    assert not channel.publish("", "q", "in doubt")
    unconfirmed = channel.peer.channel()
    unconfirmed.publish("", "q", "would be lost")
    with pytest.raises(ChannelClosed, match="not stored: the store has failed"):
        unconfirmed.sync()
    assert not channel.publish("", "q", "nacked")
    assert channel.bodies("q") == ["in doubt"]


def test_a_checkpoint_waits_for_a_free_descriptor(small, disk, path, eventually):
    disk.watch(path)
    with Driver(path) as driver:
        disk.fail("create", "log", errno.EMFILE)
        assert driver.publish(bytes(3000))
        eventually(lambda: driver.store.stats()["checkpoints"] and not driver.store.refusal)
        assert disk.failed and driver.publish(b"after")


def test_an_interrupted_seal_commits_nothing_more(path, monkeypatch):
    def interrupt(*_):
        raise MemoryError

    with Driver(path) as driver:
        driver.publish(b"original")
        driver.subqueue().forget(driver.take(driver.subqueue()))
        monkeypatch.setattr(records, "encode_placement", interrupt)
        assert not driver.publish(b"its dead letter", queue="dead")
        monkeypatch.undo()
    with Driver(path) as driver:
        assert driver.bodies() == [b"original"]


@pytest.mark.parametrize("limit", [20_000, 1_000_000])
def test_past_max_store_bytes_publishes_are_nacked_until_consumers_make_room(
    path, limit, eventually
):
    body = bytes(limit // 100)
    with Broker(path, port=0, max_store_bytes=limit) as broker, Peer(broker.url) as peer:
        channel = peer.open().channel(confirm=True)
        channel.declare("q", durable=True)
        for _ in range(2):
            outcomes = channel.fill("q", [b"%3d" % n + body for n in range(120)])
            accepted = [n for n, outcome in enumerate(outcomes) if outcome]
            assert 35 < len(accepted) < 102
            assert disk_use(path) < 1.1 * limit
            assert channel.publish("", "q", "-1 ", delivery_mode=1)
            assert [int(got.body[:3]) for got in channel.drain("q")] == [*accepted, -1]
            eventually(lambda: disk_use(path) < limit / 4)
