import time

import pytest

import amqpg
from amqpg import OnError
from amqpg.broker import Broker

QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture
def runs():
    return []


@pytest.fixture
def fail(runs):
    def fail(delivery):
        runs.append(delivery)
        if delivery.text != "good":
            raise ValueError(f"no good: {delivery.text}")

    return fail


def test_each_delay_passes_and_then_the_message_is_parked(channel, queue, name, fail, runs, parked):
    channel.declare_exchange(exchange := name(), "topic")
    channel.bind_queue(queue, exchange, "#")
    channel.bind_queue(bystander := channel.declare_queue(name()), exchange, "#")
    channel.consume(queue, fail, retry_delays=[0.1, 0.02, 0.02])
    started = time.monotonic()
    channel.publish(exchange, "mail.sent", "bad")
    copy = parked(f"{queue}.dead")
    assert time.monotonic() - started > 0.13
    assert [(each.exchange, each.routing_key) for each in runs] == [(exchange, "mail.sent")] * 4
    assert [each.headers.get("x-failed-attempts") for each in runs] == [None, 1, 2, 3]
    assert copy.headers["x-failed-attempts"] == 4
    assert copy.headers["x-original-routing-key"] == "mail.sent"
    assert channel.purge_queue(bystander) == 1


def test_a_waiting_message_holds_up_nothing(channel, queue, fill, fail, runs, ready, eventually):
    fill(queue, ["bad", "good"])
    consumer = channel.consume(queue, fail, retry_delays=[1000], prefetch=1)
    eventually(lambda: len(runs) == 2)
    assert consumer.stop() and (ready(queue), ready(f"{queue}.retry.1000000")) == (0, 1)


def test_a_key_keeps_its_order_through_retries(
    channel, queue, fill, fail, runs, parked, eventually
):
    fill(queue, ["bad", "good"])
    channel.consume(queue, fail, retry_delays=[0.02, 0.02], key=lambda _: "k")
    eventually(lambda: len(runs) == 4)
    assert [each.text for each in runs] == ["bad", "bad", "bad", "good"]
    assert parked(f"{queue}.dead").headers["x-failed-attempts"] == 3


def test_a_stop_gives_back_a_key_that_waits(channel, queue, fill, take, fail, runs, eventually):
    fill(queue, ["bad", "good"])
    consumer = channel.consume(queue, fail, retry_delays=[1000], key=lambda _: "k")
    eventually(lambda: runs)
    assert consumer.stop() and sorted(take(queue)) == ["bad", "good"] and len(runs) == 1


def test_a_wait_in_the_worker_goes_on_after_the_consumer_timeout(fail, runs, eventually):
    with (
        Broker.in_memory(port=0, consumer_timeout=0.2) as broker,
        amqpg.Connection(broker.url) as connection,
    ):
        channel = connection.channel()
        channel.declare_queue("jobs.dead")
        channel.publish("", channel.declare_queue("jobs").name, "bad")
        consumer = channel.consume("jobs", fail, retry_delays=[1.5], key=lambda _: "k")
        eventually(lambda: broker.peek("jobs.dead"))
        assert isinstance(consumer.last_error, amqpg.PreconditionFailed) and len(runs) == 2


def test_a_full_queue_cannot_refuse_a_retry(channel, name, fill, runs, eventually):
    arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    queue = channel.declare_queue(name(), arguments=arguments).name

    def handle(delivery):
        runs.append(delivery.text)
        if runs == ["bad"]:
            channel.publish("", queue, "slow")
            raise ValueError
        if delivery.text == "slow":  # it keeps the queue full while the delay runs out
            channel.publish("", queue, "last")
            time.sleep(0.6)

    fill(queue, ["bad"])
    channel.consume(queue, handle, prefetch=1, retry_delays=[0.3])
    eventually(lambda: sorted(runs) == ["bad", "bad", "last", "slow"])


@pytest.mark.parametrize("is_forwarded", [True, False], ids=["forwarded", "moved back"])
def test_earlier_retries_change_neither_count_nor_route(
    channel, queue, name, fail, runs, parked, eventually, is_forwarded
):
    def handle(delivery):
        if is_forwarded and "x-failed-attempts" in delivery.headers:
            channel.publish_copy(delivery, exchange, "second")
        else:
            raise ValueError

    channel.declare_exchange(exchange := name())
    second = channel.declare_queue(name()).name if is_forwarded else queue
    channel.bind_queue(queue, exchange, "first")
    channel.bind_queue(second, exchange, "second")
    channel.publish(exchange, "first", "bad")
    with channel.consume(queue, handle, retry_delays=[0.01]):
        if is_forwarded:
            eventually(lambda: channel.declare_queue(second).message_count)
        else:
            copy = parked(f"{queue}.dead")
    if not is_forwarded:
        channel.publish_copy(copy, exchange, "second")
    channel.consume(second, fail, retry_delays=[0.01])
    parked(f"{second}.dead")
    assert [each.routing_key for each in runs] == ["second", "second"]


def test_a_fixed_choice_follows_the_retries(channel, queue, fill, fail, runs, eventually):
    fill(queue, ["bad"])
    consumer = channel.consume(queue, fail, retry_delays=[0.01], on_error=OnError.LEAVE)
    eventually(lambda: len(runs) == 2)
    assert consumer.stop() and [each.is_pending for each in runs] == [False, True]


def test_a_functions_choice_skips_the_retries(channel, queue, fill, fail, runs, parked):
    fill(queue, ["bad"])
    channel.consume(queue, fail, retry_delays=[1000], on_error=lambda *_: OnError.PARK)
    assert parked(f"{queue}.dead").text == "bad" and len(runs) == 1


def test_a_retry_queue_that_exists_is_used_as_it_is(channel, queue, fill, fail, parked):
    channel.declare_queue(f"{queue}.retry.1000", arguments={"x-max-length": 5})
    fill(queue, ["bad"])
    channel.consume(queue, fail, retry_delays=[1])
    assert parked(f"{queue}.retry.1000").headers["x-error"] == "ValueError: no good: bad"


def test_a_quorum_queue_gets_quorum_queues_beside_it(channel, name, fill, fail, parked):
    queue = channel.declare_queue(name(), arguments=QUORUM).name
    fill(queue, ["bad"])
    channel.consume(queue, fail, retry_delays=[0.01])
    parked(f"{queue}.dead")
    channel.declare_queue(f"{queue}.dead", arguments=QUORUM | {"x-delivery-limit": 2**31 - 1})
    with pytest.raises(amqpg.PreconditionFailed):
        channel.declare_queue(f"{queue}.dead", arguments={"x-queue-type": "classic"})


def test_a_long_traceback_keeps_its_end_and_its_cause(channel, queue, fill, parked):
    def ping(depth):
        return pong(depth - 1) if depth else {}["é" * 100]

    def pong(depth):
        return ping(depth)

    def handle(delivery):
        try:
            ping(200)
        except KeyError as error:
            raise ValueError("at last") from error

    fill(queue, ["bad"])
    channel.consume(queue, handle)
    trace = parked(f"{queue}.dead").headers["x-traceback"]
    assert 3990 < len(trace.encode()) <= 4000
    assert "KeyError: 'éé" in trace and trace.endswith("ValueError: at last")


@pytest.mark.parametrize("delays", [[0], [float("nan")], ["1"], [float("inf")]])
def test_senseless_delays_are_refused(channel, queue, fail, delays):
    with pytest.raises(ValueError, match="retry_delays"):
        channel.consume(queue, fail, retry_delays=delays)


def test_a_consumer_has_the_life_cycle_of_a_service(channel, queue, fill, fail, runs, eventually):
    consumer = channel.consume(queue, fail)
    consumer.start()
    assert isinstance(consumer, amqpg.Service) and consumer.health().ok
    assert channel.declare_queue(queue, passive=True).consumer_count == 1
    consumer.request_stop()
    assert consumer.wait(30)
    assert consumer.health().reasons == (f"not consuming from {queue!r}: it has stopped",)
    fill(queue, ["good"])
    consumer.start()
    eventually(lambda: runs)
    assert consumer.stop()


def test_a_consumers_health_names_a_stuck_handler(channel, queue, fill, eventually, monkeypatch):
    began, finish = amqpg.Signal(), amqpg.Signal()
    fill(queue, ["slow"])
    with channel.consume(queue, lambda _: (began.set(), finish.wait(30))) as consumer:
        assert began.wait(30) and consumer.health().ok
        monkeypatch.setattr("amqpg.client.consuming.consumer.LONG_RUN", 0.001)
        [reason] = eventually(lambda: consumer.health().reasons)
        assert reason.startswith(f"a handler of {queue!r} has run for")
        finish.set()
        eventually(lambda: consumer.health().ok)
