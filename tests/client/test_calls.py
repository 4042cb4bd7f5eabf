import gevent
import pytest
from gevent.event import Event

import amqpg


def test_many_calls_in_flight_each_get_their_own_reply(proxied, channel, queue, eventually):
    requests = []
    channel.consume(queue, requests.append, prefetch=100)
    callers = [gevent.spawn(proxied.call, "", queue, json=number) for number in range(100)]
    eventually(lambda: len(requests) == 100)
    for request in reversed(requests):
        request.reply(json=-request.json(), headers={"by": "us"})
    replies = [each.get() for each in callers]
    assert [each.json() for each in replies] == [-number for number in range(100)]
    assert replies[0].headers == {"by": "us"} and not replies[0].ack()
    assert requests[0].reply_to.startswith("amq.rabbitmq.reply-to.")


def test_the_request_expires_with_the_call(channel, queue, ready, eventually):
    channel.publish("", queue, expiration=0)  # connects
    with pytest.raises(amqpg.Timeout):
        channel.call("", queue, timeout=0.2)
    eventually(lambda: ready(queue) == 0)


def test_a_late_reply_is_discarded(channel, queue, eventually):
    requests = []

    def serve(request):
        requests.append(request)
        if request.text == "second":
            requests[0].reply("late")
            request.reply("in time")

    channel.consume(queue, serve)
    caller = gevent.spawn(channel.call, "", queue, "first", timeout=77)
    eventually(lambda: requests)
    caller.kill()
    assert requests[0].expiration == "77000"
    assert channel.call("", queue, "second").text == "in time"


def test_a_request_that_goes_nowhere_fails_at_once(channel, name):
    with gevent.Timeout(10):
        with pytest.raises(amqpg.Unroutable):
            channel.call("", name(), timeout=600)
        with pytest.raises(amqpg.NotFound):
            channel.call(name(), "", timeout=600)


def test_a_drop_fails_the_call_at_once_and_the_next_works(proxy, connect, channel, queue):
    caller, asked = connect(proxy.url, republish_unconfirmed=True).channel(), Event()
    channel.consume(queue, lambda each: each.reply("yes") if each.body else asked.set())
    call = gevent.spawn(pytest.raises, amqpg.ConnectionLost, caller.call, "", queue, timeout=600)
    asked.wait()
    proxy.cut()
    call.get(timeout=10)
    assert caller.call("", queue, "again").text == "yes"


def test_a_close_fails_the_call(channel, queue, ready, eventually):
    caller = channel.connection.channel()
    call = gevent.spawn(pytest.raises, amqpg.Closed, caller.call, "", queue, timeout=600)
    eventually(lambda: ready(queue))
    caller.close()
    call.get(timeout=10)


@pytest.mark.parametrize("error", [amqpg.Timeout, amqpg.ConnectionLost, amqpg.Closed])
def test_a_call_fails_the_same_way_before_its_confirm(
    proxy, proxied, queue, ready, eventually, error
):
    with pytest.raises(amqpg.Unroutable):
        proxied.call("", "nowhere")  # connects
    proxy.hold("down")
    timeout = 0.2 if error is amqpg.Timeout else 600
    call = gevent.spawn(pytest.raises, error, proxied.call, "", queue, timeout=timeout)
    eventually(lambda: call.ready() or ready(queue))
    if error is amqpg.ConnectionLost:
        proxy.cut()
    elif error is amqpg.Closed:
        proxied.close(timeout=0)
    call.get(timeout=10)


def test_a_reply_goes_to_any_reply_queue_and_is_never_mandatory(channel, queue, name):
    replies = channel.declare_queue()
    for reply_to in (replies.name, name(), None):
        channel.publish("", queue, reply_to=reply_to, correlation_id="7")
    channel.get(queue).reply("here")
    reply = channel.get(replies)
    assert (reply.text, reply.correlation_id) == ("here", "7")
    channel.get(queue).reply("to a caller that has gone")
    with pytest.raises(amqpg.EncodeError, match="no reply_to"):
        channel.get(queue).reply("to nobody")


@pytest.mark.parametrize("name", ["reply_to", "correlation_id", "expiration"])
def test_the_calls_own_properties_cannot_be_given(channel, name):
    with pytest.raises(ValueError, match=name):
        channel.call("", "prices", **{name: "1"})
