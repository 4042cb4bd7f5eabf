"""A channel or connection that nothing refers to closes itself, once its work is done."""

import gc
import weakref

import pytest

import amqpg
from amqpg.codec.methods import ConnectionClose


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


def test_a_connection_for_each_request_leaves_no_socket(proxy, queue, ready, eventually):
    for _ in range(5):
        amqpg.Connection(proxy.url).open()
        amqpg.Connection(proxy.url).channel().declare_queue(queue)
        amqpg.Connection(proxy.url).channel().publish_nowait("", queue)
        amqpg.Connection(proxy.url).channel(confirm=False).publish("", queue)
    eventually(lambda: ready(queue) == 10 and proxy.open_connections == 0)
    assert proxy.connections == 20
    assert all(ConnectionClose.ID in link.sent for link in proxy.links)


def test_its_own_callbacks_do_not_keep_a_connection(proxy, queue, eventually):
    class Client:
        def __init__(self):
            self.connection = amqpg.Connection(proxy.url, on_disconnect=self.complain)

        def complain(self, error):
            pass

    Client().connection.channel().publish("", queue)
    gc.collect()
    eventually(lambda: proxy.open_connections == 0)


def test_a_dropped_connection_waits_out_an_outage_and_logs_a_failure(
    proxy, queue, take, eventually, caplog
):
    proxy.refuse()
    channel = amqpg.Connection(proxy.url, reconnect=amqpg.Backoff(initial=0.01)).channel()
    channel.publish_nowait("", queue, "patient")
    channel.publish_nowait("", "nowhere")
    del channel
    eventually(lambda: proxy.refused >= 2)
    proxy.restore()
    eventually(lambda: "never closed" in caplog.text and proxy.open_connections == 0)
    assert take(queue) == ["patient"] and "nowhere" in caplog.text


def test_a_consumer_or_a_delivery_keeps_its_connection(proxy, queue, fill, take, eventually):
    fill(queue, ["fetched"])
    seen = []
    delivery = amqpg.Connection(proxy.url).channel().get(queue)
    consumer = weakref.ref(amqpg.Connection(proxy.url).channel().consume(queue, seen.append))
    gc.collect()
    fill(queue, ["consumed"])
    eventually(lambda: seen)
    assert delivery.ack() and consumer().cancel()
    seen.clear()
    del delivery
    eventually(lambda: gc.collect() >= 0 and proxy.open_connections == 0)
    assert take(queue) == []
