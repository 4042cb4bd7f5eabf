import time

import gevent
import pytest
from gevent.event import Event

import amqpg
from amqpg import OnError


def fail(delivery):
    if delivery.text != "good":
        raise ValueError(f"no good: {delivery.text}")


@pytest.mark.parametrize("confirm", [True, False])
def test_the_default_logs_and_parks_without_stalling_at_prefetch_one(
    connect, channel, queue, parked, ready, eventually, caplog, confirm
):
    channel.publish("", queue, "bad", headers={"a": 1}, message_id="m", persistent=False)
    channel.publish("", queue, "good")
    consumer = connect().channel(confirm=confirm).consume(queue, fail, prefetch=1)
    copy = parked(f"{queue}.dead")
    assert (copy.text, copy.message_id, copy.persistent) == ("bad", "m", True)
    assert abs(copy.headers.pop("x-failed-at").timestamp() - time.time()) < 60
    assert 'in fail\n    raise ValueError(f"no good' in copy.headers.pop("x-traceback")
    assert copy.headers == {
        "a": 1,
        "x-failed-attempts": 1,
        "x-error": "ValueError: no good: bad",
        "x-original-queue": queue,
        "x-original-exchange": "",
        "x-original-routing-key": queue,
    }
    eventually(lambda: ready(queue) == 0)
    assert "Traceback" in caplog.text and "no good: bad" in caplog.text
    assert channel.declare_queue(f"{queue}.dead", durable=True).message_count == 0
    assert consumer.is_active


def test_an_existing_dead_queue_is_used_as_it_is(channel, queue, fill, parked):
    channel.declare_queue(f"{queue}.dead", arguments={"x-max-length": 5})
    fill(queue, ["x" * 5000])
    channel.consume(queue, fail)
    assert len(parked(f"{queue}.dead").headers["x-error"]) == 1000


def test_a_message_whose_headers_fill_a_frame_is_parked_without_ours(channel, queue, parked):
    channel.publish("", queue, "bad", headers={"big": "x" * 131_000})
    channel.consume(queue, fail)
    assert list(parked(f"{queue}.dead").headers) == ["big"]


def test_the_ack_waits_for_the_copys_confirm(
    proxy, proxied, channel, queue, fill, ready, eventually
):
    channel.declare_queue(dead := f"{queue}.dead")
    consumer = proxied.consume(queue, fail)
    fill(queue, ["first"])
    eventually(lambda: b"\x00\x3c\x00\x50" in proxy.links[0].sent)  # basic.ack
    proxy.links[1].hold("down")
    fill(queue, ["second"])
    eventually(lambda: ready(dead) == 2)
    consumer.cancel(timeout=0)
    proxy.cut()
    eventually(lambda: ready(queue) == 1)


def test_if_parking_fails_the_message_goes_back_after_a_pause(
    channel, queue, fill, take, eventually
):
    channel.declare_queue(
        f"{queue}.dead", arguments={"x-max-length": 0, "x-overflow": "reject-publish"}
    )
    fill(queue, ["bad"])
    times = []
    consumer = channel.consume(queue, lambda each: (times.append(time.monotonic()), fail(each)))
    eventually(lambda: len(times) == 2)
    assert times[1] - times[0] > 0.9
    assert consumer.cancel() and take(queue) == ["bad"]


@pytest.mark.parametrize("exists", [True, False])
def test_our_dead_letter_exchange_takes_over_only_if_it_exists(
    channel, queue, name, fill, parked, exists
):
    source = channel.declare_queue(name(), arguments={"x-dead-letter-exchange": (dlx := name())})
    if exists:
        channel.declare_exchange(dlx, "fanout")
        channel.bind_queue(queue, dlx)
    fill(source.name, ["bad"])
    channel.consume(source, fail)
    headers = parked(queue if exists else f"{source.name}.dead").headers
    assert ("x-death" in headers, "x-error" in headers) == (exists, not exists)


@pytest.mark.parametrize("target", ["another queue", "a missing queue", "itself"])
def test_dead_lettering_by_the_default_exchange_must_lead_somewhere_else(
    channel, queue, name, fill, parked, target
):
    arguments = {"x-dead-letter-exchange": ""}
    if target != "itself":
        arguments["x-dead-letter-routing-key"] = queue if target == "another queue" else name()
    source = channel.declare_queue(name(), arguments=arguments).name
    fill(source, ["bad"])
    channel.consume(source, fail)
    assert parked(queue if target == "another queue" else f"{source}.dead").text == "bad"


def test_an_exclusive_queue_rejects(proxy, proxied, eventually):
    queue = proxied.declare_queue()
    proxied.publish("", queue.name, "bad")
    consumer = proxied.consume(queue, fail)
    eventually(lambda: b"\x00\x3c\x00\x5a" in proxy.sent)  # basic.reject
    assert consumer.cancel() and proxied.get(queue) is None and b".dead" not in proxy.sent


def test_on_error_chooses(channel, queue, fill, take, parked, eventually):
    fill(queue, [choice.value for choice in OnError])
    calls, left = [], []

    def choose(delivery, error):
        calls.append((delivery.text, str(error)))
        if delivery.redelivered:
            return OnError.REJECT
        if delivery.text == "leave":
            left.append(delivery)
        return OnError(delivery.text)

    consumer = channel.consume(queue, fail, on_error=choose)
    eventually(lambda: len(calls) == 5)
    assert consumer.cancel() and calls[-1] == ("requeue", "no good: requeue")
    assert take(f"{queue}.dead") == ["park"] and take(queue) == []
    assert left[0].nack() and parked(queue).text == "leave"


def test_requeueing_does_not_spin(channel, queue, fill, eventually):
    fill(queue, ["bad"])
    times = []

    def handle(delivery):
        times.append(time.monotonic())
        fail(delivery)

    channel.consume(queue, handle, on_error=OnError.REQUEUE)
    eventually(lambda: len(times) == 3)
    assert times[2] - times[1] > 0.9


def time_out(delivery):
    with gevent.Timeout(0.001):
        Event().wait()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"on_error": lambda delivery, error: 1 / 0}, "ValueError"),
        ({"on_error": lambda delivery, error: "reject"}, "ValueError"),
        ({"on_error": lambda delivery, error: None}, "ValueError"),
        ({"ack": "manual"}, "ValueError"),
        ({"ack": "none"}, "ValueError"),
        ({"handler": time_out}, "gevent.timeout.Timeout"),
        ({"key": lambda delivery: delivery.headers["missing"]}, "KeyError"),
        ({"key": lambda delivery: []}, "TypeError"),
    ],
)
def test_the_default_applies(channel, queue, fill, parked, options, error):
    fill(queue, ["bad"])
    channel.consume(queue, **{"handler": fail, **options})
    assert parked(f"{queue}.dead").headers["x-error"].startswith(error)


def test_a_delivery_that_the_handler_settled_is_not_parked(proxy, proxied, queue, fill, eventually):
    errors = []
    consumer = proxied.consume(
        queue,
        lambda each: each.ack() and fail(each),
        on_error=lambda _, error: errors.append(error),
    )
    fill(queue, ["bad"])
    eventually(lambda: errors)
    assert consumer.cancel() and consumer.last_error is None and b".dead" not in proxy.sent


@pytest.mark.parametrize("dies", ["before the error", "while the copy waits"])
def test_a_delivery_is_not_parked_after_its_wire_died(
    proxy, proxied, queue, fill, eventually, dies
):
    seen, go = [], Event()

    def handle(delivery):
        seen.append(delivery)
        if not delivery.redelivered:
            go.wait()
            fail(delivery)

    consumer = proxied.consume(queue, handle, concurrency=1)
    fill(queue, ["bad"])
    eventually(lambda: seen)
    if dies == "while the copy waits":
        proxy.refuse()
        go.set()
        eventually(lambda: proxy.refused)
    proxy.cut()
    eventually(lambda: not seen[0].is_pending)
    go.set()
    proxy.restore()
    eventually(lambda: len(seen) == 2)
    assert consumer.cancel() and b".dead" not in proxy.sent


def test_a_copy_keeps_the_message_and_renames_what_would_harm_it(connect, channel, name, parked):
    target, bystander = (channel.declare_queue(name()).name for _ in range(2))
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": (second := name())}
    first = channel.declare_queue(name(), arguments=arguments).name
    channel.declare_queue(second)
    channel.publish("", first, "died")
    channel.get(first).reject()
    headers = {"CC": [bystander], "keep": 2**40, "drop": 1, "x-delivery-count": 3}
    channel.publish("", first, "b", headers=headers, expiration=600, user_id="guest", priority=2)

    copier = connect().channel(confirm=False)
    copier.publish_copy(channel.get(first), "", target, headers={"n": 1}, drop_headers=["drop"])
    copy = channel.get(target)
    assert (copy.expiration, copy.user_id, copy.priority, copy.text) == (None, None, 2, "b")
    assert copy.headers == {
        "keep": 2**40,
        "n": 1,
        "x-original-cc": [bystander],
        "x-original-expiration": "600000",
        "x-original-user-id": "guest",
    }
    assert channel.purge_queue(bystander) == 1
    copier.publish_copy_nowait(copy, "", target).wait()
    assert channel.get(target).properties == copy.properties

    copier.publish_copy(dead := parked(second), "", target)
    headers = channel.get(target).headers
    assert headers["x-original-death"] == dead.headers["x-death"]
    assert headers["x-original-first-death-reason"] == "rejected"
    assert all(each.startswith("x-original-") for each in headers)
    with pytest.raises(amqpg.Unroutable):
        copier.publish_copy(dead, "", name())


def test_a_handler_that_is_killed_gives_its_message_back(proxy, proxied, queue, fill, eventually):
    workers = []

    def handle(delivery):
        workers.append(gevent.getcurrent())
        if not delivery.redelivered:
            Event().wait()

    consumer = proxied.consume(queue, handle, concurrency=1)
    fill(queue, ["one"])
    eventually(lambda: workers)[0].kill()
    eventually(lambda: len(workers) == 2)
    assert consumer.cancel() and b".dead" not in proxy.sent
