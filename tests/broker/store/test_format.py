"""Every later version must open what this one wrote. Add directories; never change one."""

import random
import shutil
from pathlib import Path

import pytest

from amqpg.broker import Broker
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec
from amqpg.broker.store import check, framing, repair, stored_topology
from tests.broker.store.driver import Driver, files, logs, write_files
from tests.support.peer import Peer, texts
from tests.support.waiting import eventually


@pytest.fixture
def version_1(path):
    """It has a compacted segment, a head, and every kind of record."""
    return shutil.copytree(Path(__file__).with_name("version-1"), path)


def test_version_1_definitions(version_1):
    assert check(version_1).stopped_cleanly
    found = stored_topology(version_1)
    assert found.exchanges == [
        ExchangeSpec("/", "shop", "topic", arguments={"alternate-exchange": "amq.fanout"}),
        ExchangeSpec("/", "audit", "headers", auto_delete=True, internal=True),
        ExchangeSpec("/", "late", "fanout"),
    ]
    assert found.queues == [
        QueueSpec("/", "orders", arguments={"x-max-priority": 5}),
        QueueSpec("/", "audit", arguments={"x-dead-letter-exchange": "amq.direct"}),
        QueueSpec("/", "jobs", arguments={"x-queue-type": "quorum"}),
        QueueSpec("other", "größe", auto_delete=True),
    ]
    assert found.bindings == [
        BindingSpec("/", "shop", "orders", routing_key="order.#"),
        BindingSpec("/", "shop", "audit", to_exchange=True, routing_key="#"),
        BindingSpec("/", "audit", "audit", arguments={"x-match": "any", "audited": True}),
        BindingSpec("/", "late", "jobs"),
    ]


def test_version_1_messages(version_1):
    with Broker(version_1, port=0) as broker, Peer(broker.url) as peer:
        assert [found.body for found in broker.peek("größe", "other")] == [bytes(range(256))]
        channel = peer.open().channel(confirm=True)

        orders = channel.drain("orders")
        assert texts(orders) == ["urgent", "first", "second"]
        first = orders[1]
        assert (first.method.exchange, first.method.routing_key) == ("shop", "order.created")
        assert (first.properties.message_id, first.headers) == ("1", {"audited": True})

        returned, waiting = channel.drain("jobs")  # one more has expired
        assert texts([returned, waiting]) == ["returned", "waiting"]
        assert (returned.method.redelivered, waiting.method.redelivered) == (True, False)
        assert returned.headers["x-delivery-count"] == 1

        channel.bind("jobs", "amq.direct", "hidden")  # the first order's BCC key
        channel.reject(channel.get("audit").tag, requeue=False)
        assert channel.bodies("jobs") == ["first"]


def contents(path):
    with Driver(path) as driver:
        messages = {
            (name, priority): [entry.message.body for entry in subqueue.browse()]
            for name, queue in driver.queues.items()
            for priority, subqueue in queue.subqueues.items()
        }
        return driver.store.topology(), messages


def test_a_crash_at_any_step_of_the_migration_loses_nothing(disk, version_1, tmp_path):
    original = files(version_1)
    disk.watch(version_1)
    expected = contents(version_1)
    disk.mark("the end")
    moments = disk.moments
    disk.watch(None)
    assert sum(map(len, expected[1].values())) == 8
    versions = set()
    for moment in moments:
        for image in moment.images(random.Random(0)):
            versions.add(version := framing.version_of(image["manifest"]))
            if version == 1:  # which 0.1.0 would open, so all that it names must be as it was
                assert original.items() <= image.items(), moment.call
            assert contents(write_files(tmp_path / "after", image)) == expected, moment.call
    assert versions == {1, 2}


def test_after_the_migration_the_manifest_turns_an_older_release_away(version_1):
    """It reads the manifest's version before anything else, and stops at one above its own."""
    before = files(version_1)
    check(version_1)
    assert files(version_1) == before
    Driver(version_1).store.close()
    assert framing.version_of(files(version_1)["manifest"]) == 2


@pytest.fixture
def version_2(path):
    """It has each section of definitions, and two delayed messages that are long due."""
    return shutil.copytree(Path(__file__).with_name("version-2"), path)


@pytest.mark.parametrize("repaired", [False, True])
def test_version_2(version_2, tmp_path, repaired):
    if repaired:
        repair(version_2, version_2 := tmp_path / "repaired")
    with Broker(version_2, port=0) as broker, Peer(broker.url) as peer:
        found = broker.export_definitions()
        channel = peer.open("shop", response=b"\0till\0secret").channel(confirm=True)
        eventually(lambda: channel.depth("jobs") == 2)
        assert channel.bodies("jobs") == ["first", "second"]
        channel.fill("jobs", "123")
        assert channel.bodies("jobs") == ["2", "3"]
    assert {"name": "shop", "metadata": {"default_queue_type": "quorum"}} in found["vhosts"]
    assert found["users"][0]["limits"] == {"max-channels": 4}
    assert found["topic_permissions"][0]["write"] == "^a"
    assert found["global_parameters"] == [{"name": "cluster_name", "value": "größe"}]
    limits, operator_policy = (parameter["value"] for parameter in found["parameters"])
    assert (limits, operator_policy["definition"]) == ({"max-queues": 3}, {"max-length": 5})


def test_repair_salvages_delayed_messages_whose_exchange_is_lost(version_2, tmp_path):
    (version_2 / "manifest").unlink()
    for log in logs(version_2)[:-1]:
        log.unlink()
    report = repair(version_2, tmp_path / "repaired")
    [queue] = report.queues
    assert (queue.name.partition(".")[0], queue.messages) == ("recovered", 2)
    with Broker(tmp_path / "repaired", port=0) as broker:
        assert [message.body for message in broker.peek(queue.name)] == [b"second", b"first"]
        assert broker.export_definitions()["policies"][0]["definition"] == {"max-length": 2}


def test_version_2_with_a_remainder(path):
    """The deleted queue had two priorities, an unacked message and a ready one."""
    shutil.copytree(Path(__file__).with_name("version-2-remainder"), path)
    with Broker(path, port=0) as broker, Peer(broker.url) as peer:
        eventually(lambda: not broker.stats()["remainders"])
        letters = peer.open().channel().drain("dead")
    assert texts(letters) == ["expired", "rejected high", "rejected low"]
    deaths = [letter.headers["x-death"][0] for letter in letters]
    assert [death["reason"] for death in deaths] == ["expired", "rejected", "rejected"]
    assert {death["queue"] for death in deaths} == {"größe"}


def test_version_1_after_a_kill(path):
    """Release 0.1.0 wrote it in two runs, with shared messages, gaps and emptied priorities."""
    shutil.copytree(Path(__file__).with_name("version-1-killed"), path)
    expected = {"gaps": "024567", "capped": "567", "aging": "01234567"}
    with Broker(path, port=0) as broker:
        with Peer(broker.url) as peer:
            channel = peer.open().channel(confirm=True)
            assert channel.get("aging").method.redelivered
            channel.publish("", "priorities", "new", priority=9)
        broker.restart()
        with Peer(broker.url) as peer:
            channel = peer.open().channel()
            assert {name: "".join(channel.bodies(name)) for name in expected} == expected
            assert channel.bodies("priorities") == ["new", "again", "1", "0"]
