"""A queue's rules hold for the part of it that is on disk only."""

import pytest
from pika.spec import Queue

from amqpg.broker import Broker
from tests.support.peer import Peer

pytestmark = pytest.mark.usefixtures("small", "disk")

TEXTS = [str(number) for number in range(200)]
TO_DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}


@pytest.fixture
def broker(path):
    with Broker(path, port=0) as broker:
        yield broker


@pytest.fixture
def channel(broker):
    with Peer(broker.url) as peer:
        channel = peer.open().channel(confirm=True)
        channel.declare("dead", durable=True)
        yield channel


def is_paged(broker):
    return broker.stats()["store"]["paged_messages"] > 50


def test_drop_head_drops_the_oldest(broker, channel):
    channel.declare("q", {"x-max-length": 100, **TO_DEAD}, durable=True)
    channel.fill("q", TEXTS[:100])
    assert is_paged(broker)
    channel.fill("q", TEXTS[100:])
    assert channel.bodies("q") == TEXTS[100:]
    assert channel.bodies("dead") == TEXTS[:100]


def test_messages_expire_in_order_with_nobody_asking(broker, channel, eventually):
    channel.declare("q", TO_DEAD, durable=True)
    channel.publish("", "q", "holds the others back")
    channel.fill("q", TEXTS, expiration="1")
    assert is_paged(broker)
    channel.get("q", no_ack=True)
    eventually(lambda: channel.depth("dead") == len(TEXTS))
    assert channel.bodies("dead") == TEXTS


def test_a_lower_priority_in_memory_waits_for_a_higher_one_on_disk(broker, channel):
    channel.declare("q", {"x-max-priority": 5}, durable=True)
    channel.publish("", "q", "low", priority=1)
    channel.fill("q", TEXTS, priority=5)
    assert is_paged(broker)
    assert channel.bodies("q") == [*TEXTS, "low"]


def test_a_purge_counts_and_removes_all(broker, channel):
    channel.declare("q", durable=True)
    channel.fill("q", TEXTS)
    assert is_paged(broker)
    assert channel.call(Queue.Purge(queue="q")).message_count == len(TEXTS)
    channel.publish("", "q", "later")
    assert channel.bodies("q") == ["later"]
