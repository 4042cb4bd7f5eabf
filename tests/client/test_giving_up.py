"""A caller that stops waiting, by gevent.Timeout, a kill or its own deadline, damages nothing."""

import contextlib
import random

import gevent
import pytest

import amqpg


def swallowing_timeouts(call):
    with contextlib.suppress(gevent.Timeout):
        call(None)


@pytest.fixture(params=["gevent.Timeout", "kill", "timeout="])
def give_up(request, proxy, eventually):
    """Make `call(timeout)` stop waiting once the broker has answered it, but before it hears."""

    def give_up(call):
        proxy.hold("down")
        answered = len(proxy.received)
        if request.param == "timeout=":
            with pytest.raises((amqpg.Timeout, amqpg.Unconfirmed)):
                call(0.1)
        else:
            caller = gevent.spawn(swallowing_timeouts, call)
            eventually(lambda: len(proxy.received) > answered)
            caller.kill(gevent.GreenletExit if request.param == "kill" else gevent.Timeout())
        eventually(lambda: len(proxy.received) > answered)
        proxy.restore()

    return give_up


def test_the_next_publish_gets_its_own_confirm(give_up, proxied, channel, name):
    arguments = {"x-max-length": 2, "x-overflow": "reject-publish"}
    queue = channel.declare_queue(name(), arguments=arguments).name
    proxied.publish("", queue)
    give_up(lambda timeout: proxied.publish("", queue, timeout=timeout))
    with pytest.raises(amqpg.Nacked):
        proxied.publish("", queue)
    proxied.wait_for_confirms()


def test_an_abandoned_return_is_not_pinned_on_the_next_publish(give_up, proxied, channel, name):
    proxied.publish("", queue := name(), mandatory=False)
    give_up(lambda timeout: proxied.publish("", queue, timeout=timeout))
    channel.declare_queue(queue)
    proxied.publish("", queue)


def test_the_next_declare_gets_its_own_reply(give_up, proxied, queue, name):
    proxied.declare_queue(queue)
    give_up(lambda timeout: proxied.declare_queue(name("abandoned"), timeout=timeout))
    assert proxied.declare_queue(queue).name == queue


def test_an_abandoned_server_named_queue_is_deleted(give_up, proxy, proxied, queue, eventually):
    proxied.declare_queue(queue)
    give_up(lambda timeout: proxied.declare_queue(timeout=timeout))
    eventually(lambda: b"amq.gen-" in proxy.sent)


def test_an_abandoned_get_strands_no_message(give_up, proxied, queue, fill, take, eventually):
    assert proxied.get(queue) is None
    fill(queue, ["one"])
    give_up(lambda timeout: proxied.get(queue, timeout=timeout))
    assert eventually(lambda: take(queue)) == ["one"]


@pytest.mark.parametrize(
    "after", [b"\x00\x14\x00\x0a", b"\x00\x3c\x00\x14"], ids=["open", "consume"]
)
def test_an_abandoned_consume_strands_no_message(
    proxy, proxied, channel, queue, fill, after, eventually
):
    proxied.connection.open()
    fill(queue, range(3))
    proxy.delay(0.05, "down")
    handled = []
    caller = gevent.spawn(proxied.consume, queue, handled.append)
    eventually(lambda: after in proxy.sent, interval=0.001)
    caller.kill()
    eventually(lambda: b"\x00\x14\x00\x29" in proxy.received)  # channel.close-ok

    def all_is_back():
        counts = channel.declare_queue(queue)
        return (counts.message_count, counts.consumer_count) == (3 - len(handled), 0)

    eventually(all_is_back)


def test_a_publish_that_was_still_queued_is_withdrawn(proxy, proxied, queue, take):
    proxy.hold()
    with pytest.raises(gevent.Timeout), gevent.Timeout(0.02):
        proxied.publish("", queue, "withdrawn")
    proxy.restore()
    proxied.publish("", queue, "sent")
    assert take(queue) == ["sent"]


def test_messages_are_whole_or_absent_under_a_storm_of_kills(channel, queue, take):
    chance, confirmed = random.Random(1), set()

    def publish(number):
        channel.publish("", queue, f"{number:04}" * 50_000)
        confirmed.add(number)

    for batch in range(10):
        callers = [gevent.spawn(publish, batch * 10 + number) for number in range(10)]
        for caller in chance.sample(callers, 5):
            gevent.sleep(chance.choice([0, 0, 0.001]))
            caller.kill()
        gevent.joinall(callers, raise_error=True)
    publish(100)
    bodies = take(queue)
    assert all(body == body[:4] * 50_000 for body in bodies)
    numbers = [int(body[:4]) for body in bodies]
    assert numbers == sorted(set(numbers)) and confirmed <= set(numbers)
