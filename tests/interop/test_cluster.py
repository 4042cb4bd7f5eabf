"""Scaling out: the same code on a RabbitMQ cluster survives the loss of its node."""

import itertools

import gevent
import pytest

import amqpg
from tests.support.rabbitmq import cluster

pytestmark = [pytest.mark.rabbitmq, pytest.mark.timeout(400)]


def test_no_confirmed_message_is_lost_when_the_node_in_use_is_killed(eventually):
    numbers, confirmed, handled, drops, enough = itertools.count(), set(), set(), [], []

    def publish(channel):
        while not enough:
            number = next(numbers)
            try:
                channel.publish("", "orders", json=number)
            except amqpg.PublishError:  # cut off by the kill, or refused during the election
                gevent.sleep(0.05)
            else:
                confirmed.add(number)

    def handle(delivery):
        handled.add(delivery.json())
        gevent.sleep(0.01)  # slower than the publishers, so the queue holds a backlog

    def let_traffic_flow():
        published, consumed = len(confirmed) + 500, len(handled) + 100
        eventually(lambda: len(confirmed) > published and len(handled) > consumed, 100)

    with (
        cluster(3) as nodes,
        amqpg.Connection([node.url for node in nodes], on_disconnect=drops.append) as connection,
    ):
        channel = connection.channel()
        channel.declare_queue("orders", arguments={"x-queue-type": "quorum"})
        consumer = channel.consume("orders", handle)
        publishers = [gevent.spawn(publish, channel) for _ in range(20)]
        try:
            let_traffic_flow()
            # The queue's leader is on the node that declared it, so this loses the leader too.
            consuming = nodes[0].ctl("list_consumers", "channel_pid", "--no-table-headers")
            (victim,) = [node for node in nodes if node.node in consuming]
            assert not drops
            victim.kill()
            eventually(lambda: drops)
            let_traffic_flow()
            enough.append(True)
            gevent.joinall(publishers, raise_error=True)
        finally:
            gevent.killall(publishers)

        eventually(lambda: not confirmed - handled, 100)
        assert connection.is_ready
        assert consumer.is_active
