"""The bindings of a deleted queue or exchange go in slices, and nobody can tell."""

from itertools import pairwise

import pytest
from pika.spec import Exchange, Queue

from amqpg.broker.model import vhost
from amqpg.broker.store import stored_topology
from tests.support.peer import ChannelClosed, method_frame

KEYS = [str(number) for number in range(20)]


@pytest.fixture
def broker(start, tmp_path, monkeypatch):
    monkeypatch.setattr(vhost, "_UNBINDS_AT_ONCE", 2)
    return start(tmp_path / "data", close_timeout=0.01)


@pytest.fixture
def channel(broker, connect):
    channel = connect(broker).open().channel(confirm=True)
    declare(channel)
    for key in KEYS:
        channel.bind("jobs", "shop", key)
    return channel


def declare(channel):
    channel.declare_exchange("shop", durable=True)
    channel.declare("jobs", durable=True)


@pytest.mark.parametrize("delete", [Queue.Delete(0, "jobs"), Exchange.Delete(0, "shop")], ids=repr)
@pytest.mark.parametrize("sequel", ["stop", "finish"])
def test_lingering_bindings_count_for_nothing(broker, channel, monkeypatch, delete, sequel):
    with monkeypatch.context() as patch:
        patch.setattr(vhost.VirtualHost, "unbind_deleted", lambda self: False)
        channel.call(delete)
        declare(channel)
        channel.bind("jobs", "shop", "3")
        channel.unbind("jobs", "shop", "4")
        for key in KEYS:
            channel.publish("shop", key, key)
        assert channel.bodies("jobs") == ["3"]
        for listing in broker.stats(), broker.export_definitions():
            assert [binding["routing_key"] for binding in listing["bindings"]] == ["3"]
    if sequel == "finish":
        channel.delete(channel.declare("any other"))
    broker.stop()
    assert [b.routing_key for b in stored_topology(broker.data_dir).bindings] == ["3"]


def test_a_stop_right_after_the_deletion_leaves_a_store_that_opens(broker, channel, monkeypatch):
    monkeypatch.setattr(vhost.VirtualHost, "unbind_deleted", lambda self: False)
    channel.delete("jobs")
    broker.restart()
    assert broker.stats()["bindings"] == []


@pytest.fixture
def chain(channel):
    """Auto-delete exchanges, each bound to the next, and the last to an auto-delete queue."""
    for key in KEYS:
        channel.declare_exchange(key, auto_delete=True)
    for source, destination in pairwise(KEYS):
        channel.bind_exchange(destination, source)
    channel.bind(channel.declare("end", auto_delete=True), KEYS[-1])


def test_a_chain_of_auto_delete_exchanges_is_gone_before_the_answer(channel, chain):
    requests = Queue.Delete(0, "end", nowait=True), Exchange.Declare(0, KEYS[0], passive=True)
    channel.peer.write(b"".join(method_frame(channel.number, each) for each in requests))
    with pytest.raises(ChannelClosed, match="404"):
        channel.reply()


def test_it_also_goes_when_no_client_waits_for_it(broker, channel, chain, eventually):
    channel.cancel(channel.consume("end"))
    eventually(lambda: not any(each["name"] in KEYS for each in broker.stats()["exchanges"]))
