import contextlib

import pytest
from pika.spec import Basic, Confirm, Tx

from tests.broker.behaviour.outcomes import closes_channel, closes_connection
from tests.support.peer import ChannelClosed, texts


@pytest.fixture
def tx(peer):
    channel = peer.channel()
    channel.call(Tx.Select())
    return channel


def test_publishes_appear_at_the_commit(tx, channel, queue):
    for bodies in ["ab", "cd"]:
        tx.fill(queue, bodies)
        assert tx.get(queue) is None
        assert isinstance(tx.call(Tx.Commit()), Tx.CommitOk)
        assert channel.bodies(queue) == list(bodies)
    assert not tx.inbox


def test_a_rollback_forgets_publishes(tx, channel, queue):
    tx.publish("", queue, "a")
    assert isinstance(tx.call(Tx.Rollback()), Tx.RollbackOk)
    tx.publish("", queue, "b")
    tx.call(Tx.Select())
    tx.call(Tx.Commit())
    assert channel.bodies(queue) == ["b"]


def test_closing_rolls_back_publishes_and_acks(tx, channel, queue, arrivals):
    channel.publish("", queue, "acked")
    tx.ack(tx.get(queue).tag)
    tx.publish("", queue, "published")
    tx.close()
    assert texts(arrivals(queue, 1)) == ["acked"]


def test_settlements_take_effect_at_the_commit(tx, channel, new_queue, dead, to_dead, arrivals):
    queue = new_queue(to_dead)
    channel.fill(queue, "abc")
    for _ in range(3):
        tx.get(queue)
    tx.ack(1)
    tx.nack(2, requeue=True)
    tx.reject(3, requeue=False)
    assert (tx.get(queue), tx.get(dead)) == (None, None)
    tx.call(Tx.Commit())
    tx.close()
    assert texts(arrivals(queue, 1)) == ["b"]
    assert texts(arrivals(dead, 1)) == ["c"]


def test_a_rolled_back_ack_leaves_the_delivery_held(tx, channel, queue):
    channel.fill(queue, "abc")
    for _ in range(3):
        tx.get(queue)
    tx.ack(1)
    tx.call(Tx.Rollback())
    assert tx.get(queue) is None
    tx.nack(2, multiple=True, requeue=True)
    tx.call(Tx.Commit())
    assert tx.bodies(queue) == ["a", "b"]


def test_an_ack_makes_room_only_at_the_commit(tx, channel, queue):
    channel.fill(queue, "ab")
    tx.qos(1)
    tx.consume(queue)
    tx.ack(tx.receive().tag)
    assert tx.depth(queue) == 1
    tx.call(Tx.Commit())
    assert tx.receive().text == "b"


def test_a_return_waits_for_the_commit(tx, name):
    tx.publish("", name(), "a", mandatory=True)
    tx.sync()
    assert not tx.inbox
    tx.call(Tx.Commit())
    assert tx.receive(Basic.Return).text == "a"


def test_a_message_is_routed_when_it_is_published(tx, channel, queue, new_exchange):
    exchange = new_exchange("fanout")
    tx.publish(exchange, "", "before")
    tx.bind(queue, exchange)
    tx.publish(exchange, "", "bound")
    tx.unbind(queue, exchange)
    tx.call(Tx.Commit())
    assert channel.bodies(queue) == ["bound"]


def test_a_queue_may_go_before_the_commit(tx, channel, queue, new_queue, rabbitmq_version):
    doomed = new_queue()
    tx.publish("", doomed, "a", headers={"CC": [queue]})
    tx.delete(doomed)
    if rabbitmq_version >= (4, 0):
        closes = closes_channel(406, "partial tx completion")
        if rabbitmq_version >= (4, 3):
            closes = closes_connection(506, "failed to deliver message: ...")
        with closes:
            tx.call(Tx.Commit())
        return
    tx.call(Tx.Commit())
    assert channel.bodies(queue) == ["a"]


@pytest.mark.parametrize("exchange", ["", "amq.direct"])
def test_a_queue_that_is_declared_again_gets_its_message(
    tx, channel, queue, exchange, rabbitmq_version
):
    channel.bind(queue, "amq.direct", queue)
    tx.publish(exchange, queue, "a")
    tx.delete(queue)
    tx.declare(queue, durable=True)
    if rabbitmq_version >= (4, 0):  # it chose the old queue, and may or may not say that it is gone
        with contextlib.suppress(ChannelClosed):
            tx.call(Tx.Commit())
        assert channel.bodies(queue) == []
        return
    tx.call(Tx.Commit())
    assert channel.bodies(queue) == ["a"]


def test_a_queue_that_is_first_declared_before_the_commit_gets_its_message(
    tx, channel, name, rabbitmq_version
):
    tx.publish("", queue := name("queue"), "a")
    tx.declare(queue, durable=True)
    tx.call(Tx.Commit())
    assert channel.bodies(queue) == ([] if rabbitmq_version >= (4, 0) else ["a"])


def test_a_missing_exchange_fails_the_transaction_at_once(tx, channel, queue, name):
    tx.publish("", queue, "a")
    tx.publish(name(), "", "b")
    with closes_channel(404):
        tx.sync()
    assert channel.get(queue) is None


def test_a_repeated_ack_fails_at_once(tx, channel, queue):
    channel.publish("", queue, "a")
    tx.ack(tx.get(queue).tag)
    tx.ack(1)
    with closes_channel(406, "unknown delivery tag 1"):
        tx.sync()


def test_a_commit_that_a_full_queue_refuses_says_so(tx, new_queue):
    tx.fill(new_queue({"x-max-length": 1, "x-overflow": "reject-publish"}), "ab")
    with closes_channel(406, "partial tx completion"):
        tx.call(Tx.Commit())


def test_transactions_and_confirms_do_not_mix(tx, channel):
    with closes_channel(406, "cannot switch from tx to confirm mode"):
        tx.call(Confirm.Select())
    with closes_channel(406, "cannot switch from confirm to tx mode"):
        channel.call(Tx.Select())


@pytest.mark.parametrize("method", [Tx.Commit(), Tx.Rollback()])
def test_a_transaction_must_be_selected_first(peer, method):
    with closes_channel(406, "channel is not transactional"):
        peer.channel().call(method)
