"""Dead-lettering takes time, but what a client takes down next finds it done, as in RabbitMQ."""

import pytest
from pika.spec import Basic, Exchange, Queue, Tx

from amqpg.broker.store.cache import Cache
from tests.broker.store.bursts import TO_DEAD, burst, flush, numbered
from tests.support.management import API
from tests.support.waiting import eventually

COUNT = 300


@pytest.fixture
def broker(small, thin_slices, disk, start, path):
    return start(path, management_port=0)


@pytest.fixture
def channel(broker, connect):
    channel = connect(broker).open().channel()
    channel.declare("dead", durable=True)
    return channel


def reject_paged(channel, exchange="dlx"):
    """They must be read back before they can move."""
    channel.declare("q", {"x-dead-letter-exchange": exchange}, durable=True)
    burst(channel, "q", numbered(COUNT, 1000))
    flush(channel)
    tag = channel.consume("q")
    channel.take(COUNT)
    channel.cancel(tag)
    channel.nack(0, requeue=False, multiple=True)


@pytest.mark.parametrize("route", ["direct", "bound", "alternate"])
@pytest.mark.parametrize("way", ["delete", "unbind"])
def test_a_route_is_taken_down_only_behind_its_dead_letters(channel, route, way):
    last = "dlx" if route == "direct" else "last"
    channel.declare_exchange(
        "dlx", "fanout", {"alternate-exchange": last} if route == "alternate" else None
    )
    channel.declare_exchange(last, "fanout")
    if route == "bound":
        channel.bind_exchange(last, "dlx")
    channel.bind("dead", last)
    reject_paged(channel)
    if way == "delete":
        channel.call(Exchange.Delete(0, last))
    else:
        channel.unbind("dead", last)
    assert channel.depth("dead") == COUNT


def test_a_store_that_refuses_publishers_does_not_end_that_wait(small, disk, start, connect, path):
    channel = connect(start(path, max_store_bytes=500_000)).open().channel()
    channel.declare_exchange("dlx", "fanout")
    channel.bind(channel.declare("dead", durable=True), "dlx")
    channel.declare("ballast", durable=True)
    reject_paged(channel)
    channel.publish("", "ballast", bytes(500_000))
    channel.call(Exchange.Delete(0, "dlx"))
    assert channel.depth("dead") == COUNT


@pytest.mark.parametrize("way", ["amqp", "http"])
def test_none_of_a_deleted_queue_reaches_a_target_that_is_declared_later(broker, channel, way):
    channel.bind("dead", "amq.fanout")
    reject_paged(channel, "amq.fanout")
    if way == "amqp":
        channel.delete("q")
    else:
        channel.sync()
        API(broker.management_url).delete("queues/{v}/q")
    assert channel.delete("dead") == COUNT


@pytest.mark.parametrize("way", ["delete", "purge", "cancel", "close", "exclusive"])
def test_what_is_overdue_is_dead_lettered_before_the_rest_goes(broker, channel, connect, way):
    """All expire at once, when the message in front of them is taken."""
    owner = connect(broker).open().channel()
    flags = {"auto_delete": way in ("cancel", "close"), "exclusive": way == "exclusive"}
    owner.declare("q", TO_DEAD, durable=True, **flags)
    burst(owner, "q", ["first"])
    burst(owner, "q", numbered(1500), expiration="0", delivery_mode=1)
    burst(owner, "q", ["last"])
    owner.qos(1)
    tag = owner.consume("q")
    owner.receive()
    if way == "delete":
        assert owner.delete("q") == 1
    elif way == "purge":
        assert owner.purge("q") == 1
    elif way == "cancel":
        owner.cancel(tag)
    elif way == "close":
        owner.close()
    else:
        owner.peer.close()
    names = [each["name"] for each in broker.stats()["queues"]]
    assert ("q" in names) == (way == "purge")
    eventually(lambda: channel.depth("dead") == 1500, 30)


def test_an_auto_delete_queue_that_is_declared_while_it_catches_up_stays(
    broker, channel, connect, monkeypatch
):
    """Its front is on disk, so it cannot tell yet whether any are overdue."""
    channel.declare("q", TO_DEAD, durable=True, auto_delete=True)
    burst(channel, "q", ["in memory", *numbered(5, 10_000)])
    flush(channel)
    leaving = connect(broker).open().channel()
    with monkeypatch.context() as patch:
        for gate in "admits", "is_open":
            patch.setattr(Cache, gate, lambda *_: False)
        leaving.send(Basic.Cancel(leaving.consume("q")))
        eventually(lambda: not channel.call(Queue.Declare(queue="q", passive=True)).consumer_count)
        channel.declare("q", TO_DEAD, durable=True, auto_delete=True)
    leaving.reply()
    assert channel.depth("q") == 5


@pytest.mark.parametrize("request_", ["queue", "exchange", "unbind", "commit"])
def test_no_request_waits_for_a_cycle_that_multiplies_dead_letters(start, connect, request_):
    broker = start(management_port=0)
    channel = connect(broker).open().channel()
    channel.declare_exchange("storm", "fanout")
    to_storm = {"x-dead-letter-exchange": "storm"}
    for number in range(12):
        channel.bind(channel.declare(f"q{number}", to_storm | {"x-message-ttl": 0}), "storm")
    channel.fill(channel.declare("jobs", to_storm), "ab")
    if request_ == "commit":
        channel.call(Tx.Select())
    for _ in "ab":
        channel.reject(channel.get("jobs").tag, requeue=False)
    if request_ == "commit":
        channel.call(Tx.Commit())
    elif request_ == "queue":
        assert channel.delete("jobs") == 0
    elif request_ == "unbind":
        channel.unbind("q0", "storm")
    channel.call(Exchange.Delete(0, "storm"))
    eventually(lambda: API(broker.management_url).get("vhosts/{v}")["messages"] == 0)
