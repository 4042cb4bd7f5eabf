"""The calls for a program that stores messages before it handles them."""

import pytest

import amqpg


@pytest.fixture
def jobs(channel, name):
    queue = channel.declare_queue(name("jobs")).name
    yield queue
    channel.delete_queue(queue)


def take(batches, count, eventually):
    taken = []
    eventually(lambda: taken.extend(batches.take(count - len(taken))) or len(taken) == count)
    return [delivery.json() for delivery in taken]


def test_what_is_not_acked_goes_back_to_its_place(channel, jobs, eventually):
    for number in range(10):
        channel.publish("", jobs, json=number)
    batches = channel.batches(jobs, prefetch=6, on_arrival=lambda: None)
    assert take(batches, 5, eventually) == [0, 1, 2, 3, 4]
    batches.ack(2)
    batches.ack(1)
    batches.end()
    with pytest.raises(amqpg.Error):
        batches.take(1)
    assert take(channel.batches(jobs, prefetch=9, on_arrival=list), 7, eventually) == [
        *range(3, 10)
    ]


@pytest.mark.rabbitmq(since=(4, 3))
@pytest.mark.parametrize("may_be_limited", [True, False])
@pytest.mark.parametrize("kind", ["rabbitmq"])
def test_many_ends_drop_nothing_and_keep_the_order_where_they_can(
    channel, name, eventually, may_be_limited
):
    limit = {} if may_be_limited else {"x-delivery-limit": -1}
    jobs = channel.declare_queue(name(), arguments={"x-queue-type": "quorum", **limit}).name
    for number in range(50):
        channel.publish("", jobs, json=number)
    for ends in range(25):
        batches = channel.batches(jobs, prefetch=50, on_arrival=list, may_be_limited=may_be_limited)
        taken = take(batches, 50, eventually)
        assert (sorted(taken) if may_be_limited and ends > 10 else taken) == list(range(50))
        batches.end()


def test_a_deleted_queue_ends_it(channel, jobs):
    told = amqpg.Signal()
    batches = channel.batches(jobs, prefetch=1, on_arrival=told.set)
    channel.delete_queue(jobs)
    assert told.wait(30)
    with pytest.raises(amqpg.NotFound, match="cancelled the consumer"):
        batches.take(1)


def test_a_packed_message_is_whole(channel, jobs):
    channel.publish("", jobs, b"\0\xff", message_id="é", headers={"a": [1, {"b": b"\xff"}]})
    delivery = channel.get(jobs)
    stored = amqpg.Message.unpack(delivery.pack())
    assert (stored.exchange, stored.routing_key, stored.body) == ("", jobs, b"\0\xff")
    assert stored.properties == delivery.properties
    assert amqpg.Message.unpack(stored.pack()).pack() == delivery.pack()


def test_a_clone_is_another_connection_that_does_not_come_back(proxy, name, eventually):
    drops = []
    with amqpg.Connection(proxy.url, on_disconnect=drops.append).clone(heartbeat=1) as clone:
        proxy.cut()
        eventually(lambda: clone.last_error)
        with pytest.raises(amqpg.ConnectionLost):
            clone.channel().declare_queue(name())
    assert drops == []
