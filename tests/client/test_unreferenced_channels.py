"""A channel that nothing refers to closes itself, and not before its work is done."""

import gc
import weakref

import pytest

import amqpg


def test_a_channel_for_each_request_never_runs_out(connect, url, queue, ready):
    connection = connect(url + "?channel_max=4")
    for _ in range(20):
        connection.channel().publish("", queue)
        connection.channel().declare_queue(queue)
        assert connection.channel().get(queue).ack()
    assert ready(queue) == 0


@pytest.mark.parametrize(
    "refused",
    [
        lambda channel: channel.declare_queue("missing", passive=True),
        lambda channel: channel.get("missing"),
        lambda channel: channel.consume("missing", print),
        lambda channel: channel.publish("missing", ""),
        lambda channel: channel.call("", "missing"),
    ],
    ids=["declare", "get", "consume", "publish", "call"],
)
@pytest.mark.parametrize("kind", ["memory"])
def test_a_refusal_does_not_keep_it(connect, eventually, refused):
    channel = connect().channel()
    with pytest.raises((amqpg.NotFound, amqpg.Unroutable)):
        refused(channel)
    reference = weakref.ref(channel)
    del channel
    eventually(lambda: gc.collect() >= 0 and reference() is None)


def test_its_publishes_wait_out_an_outage_and_their_failures_are_raised(
    proxy, connect, queue, take, eventually
):
    connection = connect(proxy.url)
    connection.channel().publish("", queue, "before")
    proxy.refuse()
    proxy.cut()
    eventually(lambda: not connection.is_ready)
    connection.channel().publish_nowait("", "nowhere")
    confirmation = connection.channel().publish_nowait("", queue, "during")
    attempt = connection.last_error
    eventually(lambda: connection.last_error is not attempt)
    proxy.restore()
    confirmation.wait()
    assert take(queue) == ["before", "during"]
    eventually(lambda: not connection._state.channels)
    with pytest.raises(amqpg.Unroutable, match="nowhere"):
        connection.close()


def test_what_came_from_it_keeps_it_open(connect, queue, name, fill, take):
    connection = connect()
    served = connection.channel().declare_queue(name())
    connection.channel().consume(served, lambda request: request.reply("pong", reply_to=queue))
    fill(queue, ["fetched", "streamed"])
    delivery = connection.channel().get(queue)
    deliveries = connection.channel().deliveries(queue)
    transaction = connection.channel().transaction()
    gc.collect()
    reply = connection.channel().call("", served.name)
    connection.channel().declare_queue(served)  # a round trip, in which any close would have run
    assert delivery.ack() and next(deliveries).ack()
    with transaction:
        transaction.publish("", queue, "committed")
    reply.reply("answered")
    assert [next(deliveries).text for _ in range(2)] == ["committed", "answered"]


def test_a_delivery_that_nobody_can_settle_goes_back(connect, queue, fill, ready, eventually):
    fill(queue, ["dropped"])
    assert connect().channel().get(queue).text == "dropped"
    eventually(lambda: ready(queue) == 1)


def test_a_close_without_confirms_still_hears_of_returns(connect, name):
    returned = []
    with connect().channel(confirm=False, on_return=returned.append) as channel:
        for text in ("first", "last"):
            channel.publish("", name(), text)
    assert [each.text for each in returned] == ["first", "last"]
