import itertools
import time

import gevent
import pytest
from gevent.event import Event

import amqpg
from amqpg.codec.methods import BasicNack, BasicReject, QueueDeclare


class Gate:
    """A handler that holds each delivery until it is opened."""

    def __init__(self):
        self.started, self.opened = [], Event()

    def __call__(self, delivery):
        self.started.append(delivery)
        self.opened.wait()


def test_a_handler_that_returns_has_acked(channel, queue, fill, ready, eventually):
    fill(queue, range(100))
    seen = []
    with channel.consume(queue, lambda each: seen.append(int(each.text))) as consumer:
        assert consumer.is_active and consumer.queue == queue
        eventually(lambda: len(seen) == 100)
    channel.connection.close()
    channel.connection.reset()
    assert sorted(seen) == list(range(100)) and ready(queue) == 0


@pytest.mark.parametrize(
    ("options", "running", "held"),
    [({}, 10, 40), ({"concurrency": 2}, 2, 8), ({"concurrency": 50, "prefetch": 3}, 3, 3)],
    ids=str,
)
def test_concurrency_and_prefetch(channel, queue, fill, ready, eventually, options, running, held):
    fill(queue, range(50))
    channel.consume(queue, gate := Gate(), **options)
    eventually(lambda: ready(queue) == 50 - held and len(gate.started) >= running)
    assert (ready(queue), len(gate.started)) == (50 - held, running)
    gate.opened.set()
    eventually(lambda: len(gate.started) == 50)


def test_qos_sets_the_prefetch_of_later_consumers(channel, queue, fill, ready, eventually):
    fill(queue, range(9))
    channel.qos(2)
    channel.consume(queue, lambda delivery: None, ack="manual")
    stream = channel.deliveries(queue)
    next(stream)
    eventually(lambda: ready(queue) == 5)


def test_workers_are_reused(channel, queue, fill, eventually):
    workers = []
    channel.consume(queue, lambda delivery: workers.append(gevent.getcurrent()), concurrency=3)
    for batch in range(1, 4):
        fill(queue, range(50))
        eventually(lambda batch=batch: len(workers) == 50 * batch)
    assert len(set(workers)) <= 3


def test_a_handler_that_never_yields_does_not_starve_the_hub(channel, queue, fill, eventually):
    fill(queue, range(20))
    events = []

    def compute(delivery):
        if not events:
            gevent.spawn_later(0.001, events.append, "timer")
        events.append("message")
        until = time.monotonic() + 0.01
        while time.monotonic() < until:
            pass

    channel.consume(queue, compute, concurrency=1, prefetch=20)
    eventually(lambda: len(events) == 21)
    assert events.index("timer") < 4


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"key": lambda each: each.text[0]}])
def test_order_is_kept(channel, queue, fill, eventually, options):
    bodies = [f"{key}{number:02}" for number in range(20) for key in "abc"]
    fill(queue, bodies)
    running, overlaps, seen = set(), [], []

    def handle(delivery):
        overlaps.append(set(running))
        running.add(key := delivery.text[0])
        gevent.sleep(0.002 if int(delivery.text[1:]) % 4 == 0 else 0)
        running.remove(key)
        seen.append(delivery.text)

    channel.consume(queue, handle, **options)
    eventually(lambda: len(seen) == 60)
    assert sorted(seen, key=lambda body: body[0]) == sorted(bodies)
    assert any(overlaps) == ("key" in options)


def test_a_key_of_none_waits_for_nothing_and_a_busy_key_holds_up_no_other(
    channel, queue, fill, eventually
):
    fill(queue, ["a", "a", "a", "", "", "b"])
    channel.consume(queue, gate := Gate(), key=lambda each: each.text or None, concurrency=4)
    eventually(lambda: len(gate.started) == 4)
    assert [each.text for each in gate.started] == ["a", "", "", "b"]


def test_manual_deliveries_are_settled_once_later_from_anywhere(
    channel, queue, fill, take, eventually
):
    fill(queue, ["acked", "requeued", "dropped", "rejected"])
    held = []
    consumer = channel.consume(queue, held.append, ack="manual", concurrency=1)
    eventually(lambda: len(held) == 4)
    assert consumer.cancel()
    assert gevent.get_hub().threadpool.apply(held[0].ack)
    assert held[1].nack() and held[2].nack(requeue=False) and held[3].reject()
    assert not any(each.ack() or each.nack() or each.is_pending for each in held)
    assert eventually(lambda: take(queue)) == ["requeued"]


def test_only_a_reject_tells_the_broker_that_a_delivery_failed(
    proxy, proxied, queue, fill, ready, eventually
):
    fill(queue, ["rejected", "nacked", "never started"])
    deliveries = proxied.deliveries(queue)
    rejected, nacked = next(deliveries), next(deliveries)
    eventually(lambda: b"never started" in proxy.received)
    proxied.declare_queue(queue)
    proxied.connection.drain()
    assert rejected.reject(requeue=True) and nacked.nack()
    eventually(lambda: ready(queue) == 3)
    said = [BasicReject(1, True), BasicNack(2, False, True), BasicNack(3, False, True)]
    assert all(method.encode() in proxy.sent for method in said)


def test_a_handler_may_settle_for_itself(channel, queue, fill, eventually):
    seen = []
    consumer = channel.consume(queue, lambda each: seen.append(each.reject()), concurrency=1)
    fill(queue, range(10))
    eventually(lambda: len(seen) == 10)
    assert all(seen) and consumer.last_error is None


@pytest.mark.parametrize("key", [None, lambda delivery: "one key"])
def test_cancel_requeues_the_unstarted_and_waits_for_the_running(
    channel, queue, fill, ready, take, eventually, key
):
    fill(queue, range(4))
    consumer = channel.consume(queue, gate := Gate(), concurrency=2 if key else 1, key=key)
    eventually(lambda: gate.started and ready(queue) == 0)
    assert not consumer.cancel(timeout=0.02) and not consumer.wait(0)
    eventually(lambda: ready(queue) == 3)
    gate.opened.set()
    assert consumer.wait(30) and not consumer.is_active
    assert take(queue) == ["1", "2", "3"] and len(gate.started) == 1


def test_a_handler_may_cancel_its_own_consumer(channel, queue, fill, take):
    consumer = channel.consume(queue, lambda delivery: consumer.cancel(), concurrency=1)
    fill(queue, range(3))
    assert consumer.wait(30)
    assert take(queue) == ["1", "2"]


def test_a_refused_consume_raises_and_leaves_nothing(channel, queue, name):
    with pytest.raises(amqpg.NotFound):
        channel.consume(name(), print)
    channel.consume(queue, print, exclusive=True)
    with pytest.raises(amqpg.AccessRefused):
        channel.consume(queue, print)
    assert channel.declare_queue(queue).consumer_count == 1


def test_consumer_arguments_reach_the_broker(channel, queue, fill, eventually):
    low, high = [], []
    channel.consume(queue, low.append)
    channel.consume(queue, high.append, arguments={"x-priority": 5})
    fill(queue, range(10))
    eventually(lambda: len(high) == 10)


def test_a_no_ack_consumer_pauses_reading_and_drops_nothing(
    proxy, proxied, channel, queue, eventually
):
    count, size = 600, 100_000
    for number in range(count):
        channel.publish_nowait("", queue, f"{number:04}" * (size // 4), persistent=False)
    channel.wait_for_confirms()
    consumer = proxied.consume(queue, gate := Gate(), ack="none", concurrency=1)
    readings = []

    def stalled():
        readings.append(len(proxy.received))
        return len(readings) > 4 and len(set(readings[-4:])) == 1

    eventually(stalled, interval=0.05)
    assert 2**20 < readings[-1] < count * size / 2  # the rest of it fills sockets and the proxy
    assert proxied.declare_queue(queue).name == queue  # the reply gets through all the same
    assert not consumer.cancel(timeout=0)
    gate.opened.set()
    assert consumer.wait(60)
    numbers = [int(each.body[:4]) for each in gate.started]
    assert numbers == list(range(count - channel.purge_queue(queue)))
    assert not gate.started[0].ack()


def test_get_on_a_missing_queue_redelivers_nobody_elses_message(channel, queue, name, fill):
    assert channel.get(queue) is None
    fill(queue, ["held"])
    held = channel.get(queue)
    with pytest.raises(amqpg.NotFound):
        channel.get(name())
    assert channel.get(queue) is None and held.ack()
    with pytest.raises(amqpg.NotFound):
        channel.get(name())
    assert channel.get(queue) is None


def test_get_needs_no_permission_to_look_at_the_queue(channel, queue, fill, monkeypatch):
    # RabbitMQ 4.3.0 refuses a passive declare to a user who may only read. Any version refuses
    # this declare with the same code.
    fill(queue, ["held", "next"])
    frame, refused = QueueDeclare.frame, QueueDeclare(queue="amq.reserved")
    with monkeypatch.context() as patch:
        patch.setattr(QueueDeclare, "frame", lambda method, number: frame(refused, number))
        held = channel.get(queue)
        assert channel.get(queue).text == "next" and held.ack()


def test_deliveries_end_when_idle_and_can_still_be_settled(channel, queue, fill, take):
    fill(queue, range(5))
    deliveries = list(channel.deliveries(queue, idle_timeout=0.3))
    assert [each.text for each in deliveries] == list("01234")
    assert all(each.ack() for each in deliveries)
    assert channel.declare_queue(queue).consumer_count == 0 and take(queue) == []


def test_break_cancels_and_requeues(channel, queue, fill, take):
    fill(queue, range(5))
    for delivery in channel.deliveries(queue):
        if delivery.text == "2":
            break
        delivery.ack()
    assert take(queue) == ["2", "3", "4"]
    assert not delivery.ack() and channel.declare_queue(queue).consumer_count == 0


def test_a_timeout_in_a_loop_over_deliveries_cancels_it(channel, queue):
    with pytest.raises(gevent.Timeout), gevent.Timeout(0.1):
        next(channel.deliveries(queue))
    assert channel.declare_queue(queue).consumer_count == 0


def test_a_stop_request_ends_consumers_and_loops_but_not_publishing(
    channel, queue, name, fill, take, eventually
):
    fill(queue, range(3))
    consumer = channel.consume(queue, gate := Gate(), concurrency=1)
    idle = channel.declare_queue(name())
    loop = gevent.spawn(list, channel.deliveries(idle))
    eventually(lambda: gate.started and channel.declare_queue(idle).consumer_count)
    assert not channel.connection.drain(timeout=0.02)
    assert loop.get() == []
    gate.opened.set()
    assert channel.connection.drain() and consumer.wait(0)
    assert channel.consume(queue, gate).wait(30)
    channel.publish("", queue, "3")
    assert take(queue) == ["1", "2", "3"]


@pytest.mark.parametrize("options", [{}, {"key": lambda each: int(each.text) % 7}])
def test_native_threads_publish_and_settle_through_a_private_hub(
    connect, queue, ready, eventually, options
):
    channel, seen, pool = connect(io_thread=True).channel(), [], gevent.get_hub().threadpool
    consumer = channel.consume(queue, lambda each: seen.append(int(each.text)), **options)
    numbers = itertools.count()

    def publish():
        for _ in range(100):
            channel.publish_nowait("", queue, str(next(numbers)))
            channel.publish("", queue, str(next(numbers)), persistent=False)

    for thread in [pool.spawn(publish) for _ in range(4)]:
        thread.get()
    eventually(lambda: len(seen) == 800)
    assert consumer.cancel() and sorted(seen) == list(range(800)) and ready(queue) == 0
