"""Every later version must open what this one wrote. Add directories; never change one."""

import shutil
from pathlib import Path

import pytest

from amqpg.broker import Broker
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec
from amqpg.broker.store import check, stored_topology
from tests.support.peer import Peer, texts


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
