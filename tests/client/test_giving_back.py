"""What a consumer has not settled goes back whole, uncounted, and in order where that matters."""

import contextlib

import gevent
import pytest
from gevent.event import Event

import amqpg
from amqpg.broker import Broker
from amqpg.codec.methods import BasicCancel, BasicNack, ChannelClose
from tests.support.scripts import Script

QUORUM = {"x-queue-type": "quorum"}
SINGLE = {"x-single-active-consumer": True}
on_rabbitmq_4_3 = pytest.mark.rabbitmq(since=(4, 3))


def by_break(channel, queue, is_held):
    for _ in channel.deliveries(queue, prefetch=200):
        is_held()
        break


def by_exception(channel, queue, is_held):
    with contextlib.suppress(KeyError):
        for _ in channel.deliveries(queue, prefetch=200):
            is_held()
            raise KeyError


def by_cancel(channel, queue, is_held):
    go = Event()
    consumer = channel.consume(queue, lambda each: (go.wait(), each.nack()), prefetch=200)
    is_held()
    consumer.request_stop()
    gevent.spawn(go.set)
    assert consumer.wait(30)


def by_channel_close(channel, queue, is_held):
    channel.consume(queue, lambda delivery: None, ack="manual", prefetch=200)
    is_held()
    channel.close()


def by_a_close_that_times_out(channel, queue, is_held):
    go = Event()
    channel.consume(queue, lambda delivery: go.wait(), concurrency=1, prefetch=200)
    is_held()
    channel.connection.close(timeout=0)
    go.set()


def by_a_close_after_get(channel, queue, is_held):
    assert channel.get(queue) and channel.get(queue)
    channel.connection.close()


WAYS = [
    by_break,
    by_exception,
    by_cancel,
    by_channel_close,
    by_a_close_that_times_out,
    by_a_close_after_get,
]


@pytest.mark.parametrize("leave", WAYS)
@pytest.mark.parametrize("kind", ["memory"])
def test_a_nack_of_everything_comes_between_the_cancel_and_the_close(
    leave, proxy, proxied, queue, fill, ready, eventually
):
    fill(queue, range(20))
    leave(proxied, queue, lambda: eventually(lambda: ready(queue) == 0))
    eventually(lambda: ready(queue) == 20)
    sent = proxy.sent
    nack = sent.index(BasicNack(0, True, True).encode())
    assert ChannelClose.ID in sent[nack:] and BasicCancel.ID not in sent[nack:]
    assert (BasicCancel.ID in sent) == (leave is not by_a_close_after_get)


def counts(channel, queue, number):
    deliveries = channel.deliveries(queue, prefetch=number)
    return [next(deliveries).headers.get("x-delivery-count", 0) for _ in range(number)]


@on_rabbitmq_4_3
@pytest.mark.parametrize("leave", WAYS)
@pytest.mark.parametrize("kind", ["rabbitmq"])
def test_no_way_of_leaving_counts_against_the_delivery_limit(
    leave, connect, channel, name, fill, ready, eventually
):
    queue = channel.declare_queue(name(), arguments=QUORUM).name
    fill(queue, range(200))
    leave(connect().channel(), queue, lambda: eventually(lambda: ready(queue) == 0))
    eventually(lambda: ready(queue) == 200)
    assert counts(channel, queue, 200) == [0] * 200


@on_rabbitmq_4_3
@pytest.mark.parametrize("mode", ["patched", "unpatched"])
@pytest.mark.parametrize("kind", ["rabbitmq"])
def test_nor_does_the_programs_exit(mode, tmp_path, url, channel, name, fill, ready, eventually):
    queue = channel.declare_queue(name(), arguments=QUORUM).name
    fill(queue, range(20))
    source = """
        fetched, started = channel.get(QUEUE), []
        channel.consume(QUEUE, lambda each: (started.append(1), time.sleep(600)), concurrency=1)
        until(lambda: started)
    """
    with Script(tmp_path, source, mode=mode, url=url, queue=queue) as script:
        script.finish()
    eventually(lambda: ready(queue) == 20)
    assert counts(channel, queue, 20) == [0] * 20


# Handing a single-active-consumer queue over


class Log:
    """A handler that holds message 0 until `go` is set."""

    def __init__(self):
        self.started, self.go = [], Event()

    def __call__(self, delivery):
        self.started.append(int(delivery.text))
        if delivery.text == "0":
            self.go.wait()


STOPS = {
    "cancel": lambda consumer, channel: consumer.cancel(),
    "drain": lambda consumer, channel: channel.connection.drain(),
    "channel": lambda consumer, channel: channel.close(),
    "connection": lambda consumer, channel: channel.connection.close(),
}


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize(
    ("options", "arguments", "is_standby_late"),
    [
        ({"concurrency": 1}, SINGLE, False),
        ({"key": lambda delivery: "one", "prefetch": 4}, SINGLE, True),
        ({"concurrency": 1}, SINGLE | QUORUM, True),
    ],
    ids=["serial", "keyed", "quorum"],
)
def test_the_standby_starts_after_the_last_handler_and_in_order(
    stop, options, arguments, is_standby_late, connect, channel, name, fill, ready, eventually
):
    queue = channel.declare_queue(name(), arguments=arguments).name
    active, log = connect().channel(), Log()
    consumer = active.consume(queue, log, **options)
    if not is_standby_late:
        channel.consume(queue, log, concurrency=1)
    fill(queue, range(10))
    eventually(lambda: log.started and ready(queue) == 6)
    stopping = gevent.spawn(STOPS[stop], consumer, active)
    eventually(lambda: not consumer.is_active)
    active.declare_queue(queue, passive=True)  # behind whatever the stop has sent
    if is_standby_late:
        channel.consume(queue, log, concurrency=1)
    assert ready(queue) == 6 and log.started == [0]
    log.go.set()
    stopping.get()
    eventually(lambda: len(log.started) >= 10)
    assert log.started == list(range(10))


@pytest.mark.parametrize("how", ["break", "request_stop"])
@pytest.mark.parametrize("arguments", [SINGLE, SINGLE | QUORUM], ids=["classic", "quorum"])
def test_a_loop_over_deliveries_hands_over_in_order(
    how, arguments, connect, channel, name, fill, eventually
):
    queue = channel.declare_queue(name(), arguments=arguments).name
    fill(queue, range(10))
    active, log = connect().channel(), Log()
    for delivery in active.deliveries(queue, prefetch=4):
        channel.consume(queue, log, concurrency=1)
        if how == "request_stop":
            assert active.connection.drain() and not log.started
        assert delivery.ack()
        if how == "break":
            break
    eventually(lambda: len(log.started) >= 9)
    assert log.started == list(range(1, 10))


def test_a_message_that_waits_for_its_next_try_is_handed_over_first(
    connect, channel, name, fill, eventually
):
    queue = channel.declare_queue(name(), arguments=SINGLE | QUORUM).name
    failures, log = [], Log()
    log.go.set()
    options = {"concurrency": 1, "on_error": amqpg.OnError.REQUEUE}
    consumer = connect().channel().consume(queue, lambda _: failures.append(1) or 1 / 0, **options)
    channel.consume(queue, log, concurrency=1)
    fill(queue, range(10))
    eventually(lambda: len(failures) >= 2)
    assert consumer.cancel()
    eventually(lambda: len(log.started) >= 10)
    assert log.started == list(range(10))


@on_rabbitmq_4_3
@pytest.mark.parametrize("kind", ["rabbitmq"])
def test_hand_overs_never_use_up_the_delivery_limit(channel, name, fill, ready, eventually):
    queue = channel.declare_queue(name(), arguments=SINGLE | QUORUM | {"x-delivery-limit": 3}).name
    fill(queue, range(4))
    logs = [[] for _ in range(7)]
    consumers = [channel.consume(queue, log.append, ack="manual", concurrency=1) for log in logs]
    for consumer, log in zip(consumers, logs, strict=True):
        eventually(lambda log=log: len(log) == 4)
        consumer.cancel()
        for delivery in log:
            delivery.nack()
    eventually(lambda: ready(queue) == 4)
    assert counts(channel, queue, 4) == [2] * 4


@on_rabbitmq_4_3
@pytest.mark.parametrize("kind", ["rabbitmq"])
def test_a_competitor_is_not_taken_for_a_standby_until_messages_are_dropped(
    connect, channel, name, fill, ready, eventually
):
    queue = channel.declare_queue(name(), arguments=QUORUM | {"x-delivery-limit": 1}).name
    fill(queue, range(10))
    channel.consume(queue, lambda delivery: None, ack="manual", prefetch=1)
    for _ in range(4):
        by_break(connect().channel(), queue, lambda: eventually(lambda: ready(queue) == 0))
        eventually(lambda: ready(queue) == 9)


# Deliveries that the broker takes back


@on_rabbitmq_4_3
@pytest.mark.parametrize("kind", ["rabbitmq"])
def test_after_a_consumer_timeout_stale_deliveries_are_dropped(
    connect, name, fill, ready, eventually
):
    errors, runs, acks = [], [], []
    channel = connect(on_consumer_error=lambda consumer, error: errors.append(error)).channel()
    queue = channel.declare_queue(name(), arguments=QUORUM | {"x-consumer-timeout": 1000}).name
    fill(queue, range(6))

    def handle(delivery):
        runs.append((delivery.text, delivery.headers.get("x-delivery-count", 0)))
        eventually(lambda: errors)
        acks.append(delivery.ack())

    with channel.consume(queue, handle, concurrency=1):
        eventually(lambda: acks.count(True) == 6)
    assert acks == [False] + [True] * 6 and ready(queue) == 0
    assert runs == [(text, 0) for text in "0012345"]
    [error] = errors
    assert isinstance(error, amqpg.PreconditionFailed) and "consumer timeout" in str(error)


def test_a_cancel_that_leaves_the_queue_standing_counts_as_a_timeout(
    proxy, proxied, queue, fill, eventually
):
    fill(queue, range(3))
    runs, acks = [], []

    def handle(delivery):
        runs.append(delivery)
        eventually(lambda: "consumer timeout" in str(proxied.connection.last_error))
        acks.append(delivery.ack())

    proxied.consume(queue, handle, concurrency=1)
    eventually(lambda: runs and proxy.received.count(queue.encode()) == 3)
    proxy.links[0]._client.sendall(BasicCancel("amqpg", True).frame(1))
    eventually(lambda: len(acks) == 4)
    assert [each.text for each in runs] == list("0012") and acks == [False, True, True, True]


def test_the_deliveries_of_a_deleted_queue_are_still_handled(
    channel, queue, fill, ready, eventually
):
    fill(queue, range(3))
    consumer = channel.consume(queue, log := Log(), concurrency=1)
    eventually(lambda: log.started and ready(queue) == 0)
    channel.delete_queue(queue)
    eventually(lambda: "no queue" in str(consumer.last_error))
    log.go.set()
    eventually(lambda: log.started == [0, 1, 2])
    assert not consumer.is_active


def test_the_prefetch_shrinks_while_deliveries_time_out_in_the_buffer(eventually):
    errors, go, ready = [], Event(), []
    with (
        Broker.in_memory(port=0, consumer_timeout=0.05) as broker,
        amqpg.Connection(
            broker.url,
            reconnect=amqpg.Backoff(initial=0.01),
            on_consumer_error=lambda consumer, error: errors.append(error),
        ) as connection,
    ):
        channel = connection.channel()
        queue = channel.declare_queue("slow")
        for _ in range(10):
            channel.publish("", "slow")
        channel.consume(queue, lambda delivery: go.wait(), concurrency=2)

        def note_ready():
            count = len(broker.peek("slow"))
            if count < 10 and count not in ready:
                ready.append(count)
            return len(errors) >= 4

        eventually(note_ready, interval=0.005)
        go.set()
    assert ready == sorted(ready) and ready[-1] == 8
