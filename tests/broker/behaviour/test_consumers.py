import pytest
from pika.spec import Basic

from tests.broker.behaviour.outcomes import closes_channel, closes_connection
from tests.support.peer import texts

SINGLE_ACTIVE = {"x-single-active-consumer": True}


def takers(messages):
    return "".join(message.method.consumer_tag for message in messages)


def test_a_consumer_gets_the_backlog_and_then_the_news_in_order(channel, queue):
    channel.fill(queue, "ab")
    consumer = channel.consume(queue)
    channel.fill(queue, "cd")
    messages = channel.take(4)
    assert consumer.startswith("amq.ctag-")
    assert [(m.tag, m.text) for m in messages] == [(1, "a"), (2, "b"), (3, "c"), (4, "d")]
    assert {(m.method.consumer_tag, m.method.redelivered) for m in messages} == {(consumer, False)}


def test_consume_ok_comes_before_the_first_delivery(channel, queue):
    channel.publish("", queue, "a")
    channel.consume(queue)
    assert not channel.inbox
    assert channel.receive().text == "a"


def test_consumers_take_turns(channel, queue):
    for tag in "xyz":
        channel.consume(queue, consumer_tag=tag)
    channel.fill(queue, "abcdef")
    assert takers(channel.take(6)) == "xyzxyz"


def test_a_cancelled_consumer_gets_no_more_and_keeps_what_it_has(channel, queue):
    consumer = channel.consume(queue)
    channel.publish("", queue, "a")
    held = channel.receive()
    assert channel.call(Basic.Cancel(consumer)).consumer_tag == consumer
    channel.publish("", queue, "b")
    assert channel.bodies(queue) == ["b"]
    channel.ack(held.tag)
    channel.sync()


def test_cancelling_an_unknown_consumer_succeeds(channel):
    assert channel.call(Basic.Cancel("nobody")).consumer_tag == "nobody"


def test_a_consumer_tag_is_unique_on_its_channel_while_in_use(peer, channel, queue):
    channel.cancel(channel.consume(queue, consumer_tag="mine"))
    channel.consume(queue, consumer_tag="mine")
    peer.channel().consume(queue, consumer_tag="mine")
    with closes_connection(530, "attempt to reuse consumer tag 'mine'"):
        channel.consume(queue, consumer_tag="mine")


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True), (True, True)])
def test_an_exclusive_consumer_is_alone(channel, stranger, queue, first, second):
    consumer = channel.consume(queue, exclusive=first)
    with closes_channel(403, f"queue '{queue}' in vhost '/' in exclusive use"):
        stranger.consume(queue, exclusive=second)
    channel.cancel(consumer)
    channel.consume(queue, exclusive=second)


def test_deleting_a_queue_cancels_its_consumers(channel, stranger, queue, new_queue):
    channel.consume(queue, consumer_tag="mine")
    stranger.delete(queue)
    cancel = channel.receive(Basic.Cancel)
    assert (cancel.consumer_tag, cancel.nowait) == ("mine", True)
    channel.consume(new_queue(), consumer_tag="mine")


def test_a_client_that_cannot_hear_a_cancel_gets_none(dial, channel, queue):
    old = dial().open(capabilities={}).channel()
    old.consume(queue)
    channel.delete(queue)
    old.sync()
    assert not old.inbox


def test_prefetch_is_per_consumer(channel, queue):
    channel.fill(queue, "abcdef")
    channel.qos(2)
    for tag in "xy":
        channel.consume(queue, consumer_tag=tag)
    assert takers(channel.take(4)) == "xxyy"
    assert channel.depth(queue) == 2
    channel.ack(3)
    assert takers(channel.take(1)) == "y"
    assert channel.depth(queue) == 1


@pytest.mark.parametrize(
    "settle", [Basic.Ack(1), Basic.Nack(1, requeue=False), Basic.Reject(1, requeue=False)]
)
@pytest.mark.parametrize("shared", [False, True])
def test_any_settlement_makes_room(channel, queue, settle, shared):
    channel.fill(queue, "abc")
    channel.qos(1, shared=shared)
    channel.consume(queue)
    channel.receive()
    channel.send(settle)
    assert channel.receive().text == "b"
    assert channel.depth(queue) == 1


def test_a_new_prefetch_leaves_running_consumers_alone(channel, queue):
    channel.fill(queue, "abcde")
    channel.qos(1)
    channel.consume(queue, consumer_tag="x")
    channel.qos(2)
    channel.consume(queue, consumer_tag="y")
    assert takers(channel.take(3)) == "xyy"
    assert channel.depth(queue) == 2


def test_a_shared_prefetch_spans_the_channel(channel, new_queue, rabbitmq_version):
    one, two = new_queue(), new_queue()
    channel.fill(one, "ab")
    channel.fill(two, "cdef")
    channel.qos(3, shared=True)
    channel.consume(one)
    assert texts(channel.take(2)) == ["a", "b"]
    channel.consume(two)
    if rabbitmq_version >= (4, 3):  # It takes the limit as each consumer's own.
        assert (texts(channel.take(3)), channel.depth(two)) == (["c", "d", "e"], 1)
        return
    assert channel.receive().text == "c"
    assert channel.depth(two) == 3
    channel.ack(1)
    assert channel.receive().text == "d"
    channel.qos(4, shared=True)
    assert channel.receive().text == "e"
    assert channel.depth(two) == 1
    channel.qos(0, shared=True)
    assert channel.receive().text == "f"


def test_a_shared_prefetch_combines_with_an_earlier_one_and_ends_with_a_later(
    channel, queue, rabbitmq_version
):
    channel.fill(queue, "abcde")
    channel.qos(2)
    channel.qos(3, shared=True)
    for tag in "xy":
        channel.consume(queue, consumer_tag=tag)
    if rabbitmq_version >= (4, 3):
        assert takers(channel.take(5)) == "xxxyy"
        return
    assert takers(channel.take(3)) == "xxy"
    assert channel.depth(queue) == 2
    channel.qos(2)
    assert takers(channel.take(1)) == "y"


def test_prefetch_limits_neither_gets_nor_no_ack_consumers(channel, queue):
    channel.fill(queue, "abcde")
    channel.qos(1)
    assert [channel.get(queue).text for _ in range(2)] == ["a", "b"]
    channel.consume(queue, no_ack=True)
    assert texts(channel.take(3)) == ["c", "d", "e"]


def test_a_full_consumer_loses_its_turn(channel, queue):
    channel.qos(1)
    channel.consume(queue, consumer_tag="x")
    channel.qos(0)
    channel.consume(queue, consumer_tag="y")
    channel.fill(queue, "abcd")
    assert takers(channel.take(4)) == "xyyy"


def test_a_lower_priority_gets_only_what_the_higher_cannot_take(channel, queue):
    channel.qos(2)
    for tag, priority in [("l", -1), ("m", None), ("h", 5), ("i", 5)]:
        channel.consume(queue, priority and {"x-priority": priority}, consumer_tag=tag)
    channel.fill(queue, "abcdefg")
    assert takers(channel.take(7)) == "hihimml"
    channel.ack(1)
    channel.publish("", queue, "h")
    assert takers(channel.take(1)) == "h"


def test_a_consumer_priority_must_be_a_number(channel, queue):
    with closes_channel(406, f"invalid arg 'x-priority' for queue '{queue}' in vhost '/': ..."):
        channel.consume(queue, {"x-priority": "high"})


def test_a_stream_offset_is_refused(channel, queue):
    subject = f"queue '{queue}' in vhost '/' of queue type rabbit_classic_queue"
    with closes_channel(406, f"invalid arg 'x-stream-offset' for {subject}"):
        channel.consume(queue, {"x-stream-offset": "first"})


def test_a_single_active_consumer_gets_all_until_it_leaves(channel, new_queue):
    queue = new_queue(SINGLE_ACTIVE)
    for tag in "xy":
        channel.consume(queue, consumer_tag=tag)
    channel.fill(queue, "abc")
    channel.cancel("x")
    channel.fill(queue, "de")
    assert takers(channel.take(5)) == "xxxyy"


@pytest.mark.parametrize(
    "kind", ["memory", "disk"]
)  # this cancel crashes the queue on RabbitMQ 3.10
def test_a_full_active_consumer_keeps_its_backlog_for_the_next(channel, new_queue):
    queue = new_queue(SINGLE_ACTIVE)
    channel.qos(2)
    for tag in "xy":
        channel.consume(queue, consumer_tag=tag)
    channel.fill(queue, "abc")
    assert takers(channel.take(2)) == "xx"
    assert channel.depth(queue) == 1
    channel.cancel("x")
    assert takers(channel.take(1)) == "y"


def test_the_next_active_consumer_starts_with_what_the_last_one_held(channel, stranger, new_queue):
    queue = new_queue(SINGLE_ACTIVE)
    stranger.qos(1)
    stranger.consume(queue)
    channel.consume(queue)
    channel.fill(queue, "ab")
    stranger.receive()
    stranger.peer.drop()
    assert texts(channel.take(2)) == ["a", "b"]


def test_a_single_active_consumer_cannot_be_exclusive(channel, new_queue):
    queue = new_queue(SINGLE_ACTIVE)
    with closes_channel(403, f"queue '{queue}' in vhost '/' in exclusive use"):
        channel.consume(queue, exclusive=True)


def test_a_consumer_that_stops_reading_holds_little_and_stalls_nobody(channel, stranger, queue):
    stranger.consume(queue, no_ack=True)
    count, body = 1000, bytes(64 * 1024)
    for _ in range(count):
        channel.publish("", queue, body, delivery_mode=1)
    left = len(channel.drain(queue))
    assert left > count / 2
    assert {message.body for message in stranger.take(count - left)} == {body}
    channel.publish("", queue, "reading again")
    assert stranger.receive().text == "reading again"
