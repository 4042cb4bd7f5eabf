"""A message whose handler fails is neither lost nor blamed for an outage."""

import asyncio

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
