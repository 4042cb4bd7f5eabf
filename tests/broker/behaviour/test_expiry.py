"""The sleeps here let a deadline pass. A slow machine makes them longer, which does no harm."""

import time

import pytest
from pika.spec import Queue

from tests.broker.behaviour.outcomes import queue_exists
from tests.support.peer import texts

HOUR = 3_600_000


@pytest.mark.parametrize(("ttl", "expiration"), [(80, None), (None, 80), (80, HOUR), (HOUR, 80)])
def test_a_message_expires_unprompted_at_the_lower_ttl(
    channel, new_queue, dead, to_dead, arrivals, ttl, expiration
):
    queue = new_queue(to_dead | ({"x-message-ttl": ttl} if ttl else {}))
    start = time.monotonic()
    channel.publish("", queue, "a", expiration=expiration and str(expiration))
    assert arrivals(dead, 1)[0].headers["x-first-death-reason"] == "expired"
    assert time.monotonic() - start > 0.075
    assert channel.get(queue) is None


def test_expired_messages_stop_counting(channel, new_queue, eventually):
    queue = new_queue({"x-message-ttl": 30})
    channel.fill(queue, "abc")
    assert eventually(lambda: channel.depth(queue) == 0)


def test_each_message_expires_in_its_turn(channel, new_queue, dead, to_dead, arrivals):
    queue = new_queue(to_dead)
    for body, expiration in [("a", 30), ("b", 60), ("c", 90), ("d", HOUR)]:
        channel.publish("", queue, body, expiration=str(expiration))
    assert texts(arrivals(dead, 3)) == ["a", "b", "c"]
    assert channel.bodies(queue) == ["d"]


@pytest.mark.parametrize("head", [None, str(HOUR)])
@pytest.mark.parametrize("taken_by", ["get", "consumer"])
def test_a_message_expires_once_a_lasting_head_is_taken(
    channel, new_queue, dead, to_dead, arrivals, head, taken_by
):
    queue = new_queue(to_dead)
    channel.publish("", queue, "head", expiration=head)
    channel.publish("", queue, "behind", expiration="100")
    if taken_by == "get":
        channel.get(queue)
    else:
        channel.qos(1)
        channel.consume(queue)
    assert texts(arrivals(dead, 1)) == ["behind"]


def test_a_message_that_expired_in_the_middle_is_never_delivered(channel, queue, arrivals):
    for body, expiration in [("a", None), ("b", "1"), ("c", None)]:
        channel.publish("", queue, body, expiration=expiration)
    time.sleep(0.01)
    assert texts(arrivals(queue, 2)) == ["a", "c"]


@pytest.mark.parametrize(("arguments", "expiration"), [({"x-message-ttl": 0}, None), ({}, "0")])
def test_ttl_zero_delivers_at_once_or_never(
    channel, new_queue, dead, to_dead, arrivals, arguments, expiration
):
    queue = new_queue(to_dead | arguments)
    channel.publish("", queue, "no consumer", expiration=expiration)
    assert texts(arrivals(dead, 1)) == ["no consumer"]
    channel.qos(1)
    channel.consume(queue)
    channel.fill(queue, ["taken", "no room"], expiration=expiration)
    assert channel.receive().text == "taken"
    assert texts(arrivals(dead, 1)) == ["no room"]


def test_a_requeue_keeps_the_deadline(channel, new_queue, dead, to_dead, arrivals):
    queue = new_queue(to_dead | {"x-message-ttl": 100})
    channel.consume(queue)
    channel.publish("", queue, "a")
    held = channel.receive()
    time.sleep(0.11)
    assert channel.get(dead) is None
    channel.nack(held.tag, requeue=True)
    assert texts(arrivals(dead, 1)) == ["a"]
    assert not channel.inbox


def test_a_message_requeued_in_time_still_expires(channel, new_queue, dead, to_dead, arrivals):
    queue = new_queue(to_dead | {"x-message-ttl": 100})
    consumer = channel.consume(queue)
    channel.publish("", queue, "a")
    channel.cancel(consumer)
    channel.nack(channel.receive().tag, requeue=True)
    assert texts(arrivals(dead, 1)) == ["a"]


def test_ttls_may_exceed_32_bits(channel, new_queue):
    just_over = 2**32 + 1
    queue = new_queue({"x-message-ttl": just_over, "x-expires": just_over})
    channel.publish("", queue, "a")
    channel.publish("", queue, "b", expiration=str(just_over))
    time.sleep(0.02)
    assert channel.bodies(queue) == ["a", "b"]


def is_gone(channel, queue):
    """Asks by publishing, since a declare would renew the queue."""
    channel.publish("", queue, mandatory=True, delivery_mode=1)
    channel.sync()
    return bool(channel.inbox)


def test_an_unused_queue_expires_whatever_is_published(
    peer, channel, new_queue, dead, to_dead, eventually
):
    queue = new_queue(to_dead | {"x-expires": 300})
    watcher = peer.channel()
    eventually(lambda: is_gone(watcher, queue))
    assert not queue_exists(peer, queue)
    assert channel.get(dead) is None


@pytest.mark.parametrize("use", ["get", "declare", "passive declare"])
def test_using_a_queue_renews_it(peer, channel, new_queue, eventually, use):
    arguments = {"x-expires": 800}
    queue = new_queue(arguments)
    time.sleep(0.1)
    renewed = time.monotonic()
    if use == "get":
        channel.get(queue)
    else:
        channel.declare(queue, arguments, durable=True, passive=use != "declare")
    watcher = peer.channel()
    eventually(lambda: is_gone(watcher, queue))
    assert time.monotonic() - renewed > 0.79


def test_a_queue_expires_only_after_its_last_consumer_left(peer, channel, name, eventually):
    queue = name()
    channel.send(Queue.Declare(queue=queue, nowait=True, arguments={"x-expires": 300}))
    channel.consume(queue, consumer_tag="mine")
    time.sleep(0.35)
    left = time.monotonic()
    channel.cancel("mine")
    watcher = peer.channel()
    eventually(lambda: is_gone(watcher, queue))
    assert time.monotonic() - left > 0.29
