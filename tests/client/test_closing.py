import gc

import gevent
import psutil
import pytest
from gevent.event import Event

import amqpg


@pytest.fixture(params=["channel", "connection"])
def close(request, proxied):
    return proxied.close if request.param == "channel" else proxied.connection.close


def test_running_handlers_finish_and_the_rest_goes_back(
    close, proxied, queue, fill, ready, take, eventually
):
    proxied.declare_queue(queue)  # which shows that it has no single active consumer
    fill(queue, range(4))
    started, go = Event(), Event()

    def handle(delivery):
        started.set()
        go.wait()
        proxied.publish("", queue, "from the handler")

    consumer = proxied.consume(queue, handle, concurrency=1)
    started.wait()
    closers = [gevent.spawn(close) for _ in range(2)]
    eventually(lambda: not consumer.is_active and ready(queue) == 3)
    assert proxied.is_closed and not any(each.ready() for each in closers)
    with pytest.raises(amqpg.Closed):
        proxied.consume(queue, print)
    go.set()
    gevent.joinall(closers, raise_error=True)
    assert consumer.wait(0) and take(queue) == ["1", "2", "3", "from the handler"]


def test_a_closed_channel_refuses_work_and_a_late_ack_sends_nothing(
    close, proxy, proxied, queue, fill, take
):
    fill(queue, ["held"])
    held = proxied.get(queue)
    close()
    close()
    assert not held.ack() and take(queue) == ["held"]
    assert b"\x00\x3c\x00\x50" not in proxy.sent  # basic.ack
    for call in (proxied.publish, proxied.publish_nowait, proxied.call, proxied.bind_queue):
        with pytest.raises(amqpg.Closed):
            call("amq.direct", queue)
    with pytest.raises(amqpg.Closed), proxied.transaction() as tx:
        tx.publish("", queue)


def test_pending_publishes_go_out_even_if_it_has_yet_to_connect(close, proxied, queue, ready):
    confirmations = [proxied.publish_nowait("", queue) for _ in range(100)]
    close()
    assert all(each.done and not each.error for each in confirmations) and ready(queue) == 100


def test_handlers_may_close_and_their_acks_count(
    close, proxy, proxied, queue, fill, take, eventually
):
    fill(queue, range(2))
    started = []

    def handle(delivery):
        started.append(delivery)
        eventually(lambda: len(started) == 2)
        close(timeout=600)

    assert proxied.consume(queue, handle).wait(30)
    close()
    assert take(queue) == []


def test_close_keeps_its_deadline_under_a_stuck_handler(
    close, proxied, queue, fill, take, eventually
):
    fill(queue, ["stuck"])
    held, go = [], Event()
    consumer = proxied.consume(queue, lambda each: (held.append(each), go.wait()))
    eventually(lambda: held)
    with gevent.Timeout(10):
        close(timeout=0.05)
    assert eventually(lambda: take(queue)) == ["stuck"] and not held[0].ack()
    go.set()
    assert consumer.wait(30)


def test_close_keeps_its_deadline_in_a_black_hole(close, proxy, proxied, queue):
    proxied.consume(queue, print)
    proxied.publish("", queue, mandatory=False)
    proxy.black_hole()
    proxied.publish_nowait("", queue)
    with gevent.Timeout(10), pytest.raises(amqpg.Unconfirmed):
        close(timeout=0.05)


def test_close_is_prompt_during_an_outage(close, proxy, proxied, queue, name, eventually):
    proxied.publish("", name(), mandatory=False)
    consumer = proxied.consume(queue, print)
    proxy.refuse()
    proxy.cut()
    eventually(lambda: proxy.refused)
    proxied.publish_nowait("", queue, timeout=600)
    with gevent.Timeout(10), pytest.raises(amqpg.NotSent, match="last attempt"):
        close(timeout=600)
    assert consumer.wait(0)


@pytest.mark.parametrize("callback", ["on_disconnect", "on_attempt_failed", "on_reconnect"])
def test_close_works_inside_a_callback(proxy, connect, queue, eventually, callback):
    closed = Event()
    connection = connect(
        proxy.url, **{callback: lambda *_: (connection.close(timeout=600), closed.set())}
    )
    connection.channel().consume(queue, print)
    if callback != "on_reconnect":
        proxy.refuse()
    proxy.cut()
    assert closed.wait(10)
    eventually(lambda: proxy.open_connections == 0)


def test_close_ends_an_attempt_and_those_who_wait_for_it(proxy, proxied, eventually):
    proxy.black_hole()
    caller = gevent.spawn(pytest.raises, amqpg.Closed, proxied.declare_queue, timeout=600)
    eventually(lambda: proxy.sent)
    with gevent.Timeout(5):
        proxied.connection.close(timeout=600)
        caller.get()
    eventually(lambda: proxy.open_connections == 0)


def test_closing_one_channel_leaves_the_others(channel, queue, eventually):
    seen = []
    channel.consume(queue, seen.append)
    with channel.connection.channel() as other:
        other.publish("", queue)
    channel.publish("", queue)
    eventually(lambda: len(seen) == 2)
    assert other.is_closed and not channel.is_closed


def test_nothing_is_left_behind(url, name, eventually):
    def census():
        gc.collect()
        objects = gc.get_objects()
        return (
            psutil.Process().num_fds(),
            sum(isinstance(each, gevent.Greenlet) and not each.dead for each in objects),
            sum(isinstance(each, amqpg.Channel) for each in objects),
        )

    def use():
        with amqpg.Connection(url) as connection:
            channel = connection.channel()
            queue = channel.declare_queue()
            channel.consume(queue, lambda each: each.reply("pong"), key=lambda each: 1)
            channel.publish_nowait("", name()).add_callback(lambda confirmation: None)
            assert channel.call("", queue.name).text == "pong"

    before = census()
    use()
    eventually(lambda: all(now <= then for now, then in zip(census(), before, strict=True)))


@pytest.mark.parametrize("was_closed", [False, True])
def test_reset_starts_afresh_at_another_url(proxy, proxied, url, queue, eventually, was_closed):
    connection = proxied.connection
    old = proxied.declare_queue()
    consumer = proxied.consume(queue, print)
    connection.request_stop()
    if was_closed:
        proxied.close()
        connection.close()
    connection.reset(url)
    assert consumer.wait(30) and not connection.is_closed and not proxied.is_closed
    eventually(lambda: proxy.open_connections == 0)

    seen = []
    proxied.consume(queue, seen.append)
    proxied.publish("", queue)
    eventually(lambda: seen)
    assert proxy.connections == 1
    with pytest.raises((amqpg.NotFound, amqpg.ResourceLocked)):
        proxied.get(old)


def test_a_handler_that_publishes_does_not_delay_a_close_during_an_outage(
    close, proxy, proxied, queue, fill, eventually
):
    started, go = Event(), Event()
    fill(queue, ["one"])
    proxied.consume(
        queue, lambda _: (started.set(), go.wait(), proxied.publish("", queue, timeout=600))
    )
    started.wait()
    proxy.refuse()
    proxy.cut()
    go.set()
    eventually(lambda: proxy.refused)
    with gevent.Timeout(10):
        close(timeout=600)
