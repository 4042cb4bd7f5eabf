"""A backlog that was delivered and given back goes back to the disk."""

import gc
import random

import pytest

from amqpg.broker import Broker
from amqpg.broker.model.message import Entry
from tests.broker.store.driver import Driver, peek, purge
from tests.support.peer import Peer

pytestmark = pytest.mark.usefixtures("small", "disk")

BODIES = [b"%d" % number for number in range(300)]


def in_memory(subqueue):
    entries = (found for found in gc.get_objects() if type(found) is Entry)
    return sum(entry.subqueue is subqueue and entry.message is not None for entry in entries)


def give_back(driver, count):
    subqueue = driver.subqueue()
    for entry in [driver.take(subqueue) for _ in range(count)]:
        entry.redelivered = True
        entry.returns += entry.recorded
        subqueue.put_back(entry)
    driver.sync()


@pytest.mark.parametrize("persistent", [True, False])
def test_requeued_messages_are_paged_out_and_come_back_first(path, persistent):
    with Driver(path) as driver:
        driver.publish(*BODIES, persistent=persistent)
        give_back(driver, 200)
        give_back(driver, 100)
        subqueue = driver.subqueue()
        assert in_memory(subqueue) < 20
        assert driver.bodies() == BODIES
        entries = []
        for body in BODIES:
            entries.append(driver.take(subqueue))
            assert entries[-1].message.body == body
        assert [entry.redelivered for entry in entries] == [True] * 200 + [False] * 100
        returns = [2] * 100 + [1] * 100 + [0] * 100 if persistent else [0] * 300
        assert [entry.returns for entry in entries] == returns
        assert (subqueue.count, subqueue.size) == (0, 0)


def test_a_queue_that_gets_everything_back_keeps_no_entry_for_it(path):
    with Driver(path) as driver:
        driver.publish(*BODIES)
        subqueue = driver.subqueue()
        held = [driver.take(subqueue) for _ in range(200)]
        subqueue.forget(held.pop(7))
        for entry in reversed(held):
            entry.redelivered = True
            subqueue.put_back(entry)
        driver.sync()
        assert (driver.budget.taken, driver.budget.ready) == (0, 0)
        assert driver.take(subqueue).redelivered
    with Driver(path) as driver:
        found = [(entry.message.body, entry.redelivered) for entry in driver.subqueue().browse()]
        assert found == [(body, at < 200) for at, body in enumerate(BODIES) if at != 7]


def test_a_purge_takes_the_requeued_and_leaves_the_unacknowledged(path):
    with Driver(path) as driver:
        driver.publish(*BODIES)
        subqueue = driver.subqueue()
        driver.take(subqueue)
        give_back(driver, 200)
        assert peek(subqueue) is None  # so the purge overtakes a read
        purge(subqueue)
        driver.publish(b"later")
        assert driver.drain() == [b"later"]
    with Driver(path) as driver:
        assert driver.bodies() == [BODIES[0]]


@pytest.mark.parametrize("seed", range(4))
def test_requeues_in_any_order_keep_the_order_of_the_queue(path, seed):
    chance = random.Random(seed)
    with Driver(path) as driver:
        subqueue, ready, held = driver.subqueue(), [], []
        for turn in range(60):
            for persistent in (True, False):
                bodies = [b"%02d.%d.%d" % (turn, not persistent, number) for number in range(5)]
                driver.publish(*bodies, persistent=persistent)
                ready += bodies
            for _ in range(chance.randint(0, min(len(ready), 60))):
                entry = driver.take(subqueue)
                assert entry.message.body == ready[0]
                held.append((entry, ready.pop(0)))
            peek(subqueue)  # the next requeues may overtake a read
            chance.shuffle(held)
            for _ in range(chance.randint(0, len(held))):
                entry, body = held.pop()
                if chance.random() < 0.1:
                    subqueue.forget(entry)
                else:
                    subqueue.put_back(entry)
                    ready.append(body)
            ready.sort()
        assert driver.drain() == ready


def test_a_consumer_that_dies_with_the_whole_backlog_leaves_it_on_the_disk(path, eventually):
    with Broker(path, port=0) as broker, Peer(broker.url) as peer:
        channel = peer.open().channel(confirm=True)
        channel.declare("q", durable=True)
        channel.fill("q", BODIES)
        with Peer(broker.url) as greedy:
            greedy.open().channel().consume("q")
            eventually(lambda: channel.depth("q") == 0)
            greedy.drop()
        eventually(lambda: channel.depth("q") == len(BODIES))
        assert broker.stats()["store"]["paged_messages"] > 250
        found = channel.drain("q")
        assert [got.body for got in found] == BODIES
        assert all(got.method.redelivered for got in found)
