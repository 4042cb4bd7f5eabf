"""A message whose handler fails is neither lost nor blamed for an outage."""

import asyncio
import time

import pytest

import amqpg
from amqpg import OnError


def fail(delivery):
    raise ValueError("no good")


@pytest.fixture
def route(channel, name):
    """A work queue, its dead-letter exchange, and a queue to bind to that."""

    def route(kind="direct", internal=False, **arguments):
        channel.declare_exchange(exchange := name(), kind, internal=internal)
        arguments["x-dead-letter-exchange"] = exchange
        work = channel.declare_queue(name(), arguments=arguments).name
        return work, exchange, channel.declare_queue(name()).name

    return route


@pytest.mark.parametrize("fault", ["another key", "unbound", "deleted", "full"])
def test_a_dead_letter_that_no_queue_takes_is_parked(connect, channel, route, parked, fault):
    work, exchange, failed = route()
    channel.bind_queue(failed, exchange, "other" if fault == "another key" else work)
    channel.consume(work, fail)
    operator = connect().channel()
    if fault == "unbound":
        operator.unbind_queue(failed, exchange, work)
    elif fault != "another key":
        operator.delete_queue(failed)
    if fault == "full":
        operator.declare_queue(
            failed, arguments={"x-max-length": 0, "x-overflow": "reject-publish"}
        )
        operator.bind_queue(failed, exchange, work)
    channel.publish("", work, "bad")
    assert parked(f"{work}.dead").headers["x-error"] == "ValueError: no good"


def test_a_dead_letter_has_the_history_of_a_rejection(connect, channel, route, parked):
    work, exchange, failed = route("topic", **{"x-dead-letter-routing-key": "a.b"})
    connect().channel().bind_queue(failed, exchange, "a.*")
    channel.publish("", work, "by the broker", expiration=600)
    channel.get(work).reject()
    expected = parked(failed)
    channel.publish("", work, "by the client", expiration=600)
    channel.consume(work, fail)
    letter = parked(failed)
    for each in (expected, letter):
        del each.headers["x-death"][0]["time"]
    assert (letter.exchange, letter.routing_key, letter.expiration) == (exchange, "a.b", None)
    assert {name: letter.headers[name] for name in expected.headers} == expected.headers


def test_a_retry_loop_counts_every_death(channel, name, eventually):
    def then(queue):
        return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}

    work, wait, counts = name(), name(), []
    channel.declare_queue(wait, arguments=then(work) | {"x-message-ttl": 10})
    channel.declare_queue(work, arguments=then(wait))

    def handle(delivery):
        counts.append([(d["reason"], d["count"]) for d in delivery.headers.get("x-death", [])])
        if len(counts) < 4:
            fail(delivery)

    channel.publish("", work, "bad")
    channel.consume(work, handle)
    eventually(lambda: len(counts) == 4)
    assert counts == [[], *([("expired", n), ("rejected", n)] for n in (1, 2, 3))]


def test_an_internal_dead_letter_exchange_gets_its_message_and_none_is_lost(channel, route, parked):
    work, exchange, failed = route("fanout", internal=True)
    channel.bind_queue(failed, exchange)
    channel.publish("", work, "bad")
    channel.consume(work, fail)
    assert parked(failed).text == parked(f"{work}.dead").text == "bad"


def test_a_forbidden_route_is_not_tried_for_each_message(channel, route, fill, ready, eventually):
    work, exchange, failed = route("fanout", internal=True)
    channel.bind_queue(failed, exchange)
    runs = []

    def handle(delivery):
        runs.append(delivery.text)
        time.sleep(int(delivery.text) % 7 * 0.003 if len(runs) > 10 else 0)
        fail(delivery)

    fill(work, range(60))
    with channel.consume(work, handle):
        eventually(lambda: ready(failed) == 60)
    assert len(runs) == ready(f"{work}.dead") == 60


def test_a_route_by_bcc_gets_its_message(channel, route, name, parked):
    work, exchange, failed = route()
    channel.declare_exchange(front := name())
    channel.bind_queue(work, front, "hidden")
    channel.bind_queue(failed, exchange, "hidden")
    channel.publish(front, "shown", "bad", headers={"BCC": ["hidden"]})
    channel.consume(work, fail)
    assert parked(failed).text == "bad"


@pytest.mark.parametrize("is_known", [True, False], ids=["declared here", "declared elsewhere"])
def test_a_rejection_after_a_retry_is_not_lost_for_want_of_its_key(
    connect, channel, route, name, parked, is_known
):
    work, exchange, failed = route()
    channel.declare_exchange(front := name())
    channel.bind_queue(work, front, "mail")
    channel.bind_queue(failed, exchange, "mail")
    channel.publish(front, "mail", "bad")
    consuming = channel if is_known else connect().channel()
    consuming.consume(work, fail, retry_delays=[0.01], on_error=OnError.REJECT)
    assert parked(failed if is_known else f"{work}.dead").text == "bad"


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"key": lambda _: "k"}])
def test_an_ordered_requeue_ends_at_the_delivery_limit(channel, route, fill, parked, options):
    work, exchange, failed = route("fanout", **{"x-queue-type": "quorum", "x-delivery-limit": 1})
    channel.bind_queue(failed, exchange)
    counts = []

    def handle(delivery):
        counts.append(delivery.headers.get("x-delivery-count", 0))
        fail(delivery)

    fill(work, ["bad"])
    channel.consume(work, handle, on_error=OnError.REQUEUE, **options)
    assert parked(failed).text == "bad" and counts == [0, 1]


def test_an_outage_does_not_use_up_the_refusals(channel, queue, fill, eventually, monkeypatch):
    monkeypatch.setattr("amqpg.client.consuming.on_error._OUTAGE", amqpg.Backoff(maximum=0.001))
    errors, done = [amqpg.Nacked(), *[amqpg.NotSent()] * 8], []

    def handle(delivery):
        if errors:
            raise errors.pop()
        done.append(delivery.text)

    fill(queue, ["good"])
    channel.consume(queue, handle)
    eventually(lambda: done)


def test_a_parked_traceback_leaves_out_a_suppressed_error(channel, queue, fill, parked):
    def handle(delivery):
        try:
            int(delivery.text)
        except ValueError:
            raise KeyError("no number") from None

    fill(queue, ["secret"])
    channel.consume(queue, handle)
    assert "secret" not in parked(f"{queue}.dead").headers["x-traceback"]


async def later():
    pass


async def stream():
    yield


class Awaitable:
    def __await__(self):
        yield


@pytest.mark.parametrize("ack", ["auto", "none"])
@pytest.mark.parametrize("make", [later, stream, Awaitable, lambda: (n for n in [1])])
def test_work_that_a_handler_only_returns_is_not_done(channel, queue, fill, parked, make, ack):
    fill(queue, ["one"])
    channel.consume(queue, lambda _: make(), ack=ack)
    assert "its work has not been done" in parked(f"{queue}.dead").headers["x-error"]


def test_a_task_may_settle_its_delivery_later(channel, queue, fill, eventually):
    seen, loop = [], asyncio.new_event_loop()
    fill(queue, ["one"])
    consumer = channel.consume(
        queue, lambda d: seen.append(d) or loop.create_future(), ack="manual"
    )
    eventually(lambda: seen)
    assert consumer.stop() and seen[0].ack()
    loop.close()


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_cut_publish_runs_the_handler_again(
    proxy, proxied, channel, queue, name, fill, parked, eventually, wrapped
):
    target, errors = channel.declare_queue(name()).name, []
    proxied.publish("", target, "first")
    assert parked(target).ack()
    proxy.hold("up")

    def forward(delivery):
        try:
            confirmation = proxied.publish_nowait("", target, delivery.text)
            if not delivery.redelivered:
                eventually(lambda: confirmation.wire)
                proxy.cut()
                proxy.restore()
            confirmation.wait()
        except amqpg.PublishError as error:
            errors.append(error)
            if wrapped:
                raise RuntimeError("cannot forward") from error
            raise

    fill(queue, ["good"])
    consumer = channel.consume(queue, forward, on_error=OnError.PARK)
    assert parked(target).text == "good" and consumer.stop()
    assert [type(error) for error in errors] == [amqpg.Unconfirmed]
    with pytest.raises(amqpg.NotFound):
        channel.get(f"{queue}.dead")


def test_a_publish_that_is_always_refused_is_the_messages_failure(channel, queue, fill, parked):
    runs = []

    def forge(delivery):
        runs.append(delivery.text)
        channel.publish("", queue, "x", user_id="somebody else")

    fill(queue, ["bad"])
    channel.consume(queue, forge)
    assert "Unconfirmed" in parked(f"{queue}.dead").headers["x-error"] and len(runs) == 6


@pytest.mark.parametrize(
    "options", [{"concurrency": 1}, {"key": lambda _: "k"}, {"concurrency": 1, "ack": "none"}]
)
def test_a_requeue_keeps_the_order(channel, queue, fill, eventually, options):
    done = []

    def handle(delivery):
        if delivery.text in "13" and not delivery.redelivered:
            fail(delivery)
        done.append(int(delivery.text))

    fill(queue, range(6))
    channel.consume(queue, handle, on_error=OnError.REQUEUE, **options)
    eventually(lambda: len(done) == 6)
    assert done == list(range(6))
