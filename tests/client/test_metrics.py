"""The four metrics of the messaging conventions."""

import pytest

import amqpg
from amqpg.client import telemetry
from tests.support.scripts import Script
from tests.support.telemetry import Metrics, Spans

SENT = "messaging.client.sent.messages"
CONSUMED = "messaging.client.consumed.messages"
OPERATION = "messaging.client.operation.duration"
PROCESS = "messaging.process.duration"


@pytest.fixture(params=[False, True], ids=["alone", "with tracing"])
def metrics(monkeypatch, request):
    if request.param:
        Spans(monkeypatch)
    return Metrics(monkeypatch)


@pytest.fixture
def channel(proxied):
    return proxied


def tally(metrics, name):
    """How many were counted or timed, by operation and error."""
    return {
        (point.attributes["messaging.operation.name"], point.attributes.get("error.type")): (
            point.count if name.endswith("duration") else point.value
        )
        for point in metrics.points(name)
    }


def test_each_message_is_counted_once_and_failures_apart(metrics, channel, queue, eventually):
    def handle(delivery):
        if delivery.text == "bad":
            raise ValueError

    assert channel.get(queue) is None
    for text in ("fetched", "good", "good", "bad"):
        channel.publish("", queue, text)
    with pytest.raises(amqpg.Unroutable):
        channel.publish("", "no such queue", b"")
    with channel.get(queue).traced():
        pass
    channel.consume(queue, handle, on_error=amqpg.OnError.REJECT)

    eventually(lambda: sum(tally(metrics, PROCESS).values()) == 4)
    published = {("publish", None): 4, ("publish", "amqpg.Unroutable"): 1}
    assert tally(metrics, SENT) == published
    assert tally(metrics, OPERATION) == published | {("receive", None): 2}
    assert tally(metrics, PROCESS) == {("process", None): 3, ("process", "ValueError"): 1}
    assert tally(metrics, CONSUMED) == {
        ("receive", None): 1,
        ("process", None): 2,
        ("process", "ValueError"): 1,
    }
    assert {name: metric.unit for name, metric in metrics.read().items()} == {
        SENT: "{message}",
        CONSUMED: "{message}",
        OPERATION: "s",
        PROCESS: "s",
    }


def test_durations_are_in_seconds_with_buckets_to_match(metrics, proxy, channel, queue):
    proxy.delay(0.02, "down")
    channel.publish("", queue, b"")
    (point,) = metrics.points(OPERATION)
    assert 0.015 < point.sum < 15
    assert (point.explicit_bounds[0], point.explicit_bounds[-1]) == (0.005, 10)


def test_keys_ids_and_server_named_queues_make_no_new_series(metrics, proxy, channel):
    for number in range(3):
        queue = channel.declare_queue()
        channel.publish("", queue.name, b"x" * number, message_id=str(number))
        channel.get(queue)

    (sent,), (consumed,) = metrics.points(SENT), metrics.points(CONSUMED)
    assert (sent.value, consumed.value) == (3, 3)
    assert consumed.attributes["messaging.destination.anonymous"] is True
    assert sent.attributes == {
        "messaging.system": "rabbitmq",
        "messaging.system.name": "rabbitmq",
        "messaging.operation.name": "publish",
        "messaging.operation.type": "send",
        "messaging.destination.name": "amq.default",
        "server.address": "127.0.0.1",
        "server.port": proxy.port,
    }


def test_a_meter_provider_set_after_connecting_is_picked_up_and_adds_no_header(
    tmp_path, url, channel, queue
):
    source = """
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider, export

        channel.publish("", QUEUE, b"before")
        reader = export.InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        channel.publish("", QUEUE, b"after")
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
            if metric.name.endswith("sent.messages"):
                say(metric.data.data_points[0].value)
    """
    with Script(tmp_path, source, mode="patched", url=url, queue=queue) as script:
        assert script.finish() == ["1"]
    assert [channel.get(queue).headers for _ in range(2)] == [{}, {}]


def test_while_off_it_asks_opentelemetry_nothing(monkeypatch):
    assert telemetry.instruments() is None
    monkeypatch.delattr("opentelemetry.trace.get_tracer_provider")
    assert telemetry.instruments() is None


def test_it_does_not_depend_on_opentelemetrys_private_names(monkeypatch):
    monkeypatch.setattr(telemetry, "_TRACE_STATE", {})
    monkeypatch.setattr(telemetry, "_METRICS_STATE", {})
    monkeypatch.setattr(telemetry, "_seen", telemetry._seen)
    assert telemetry.instruments() is None
    Metrics(monkeypatch)
    assert telemetry.instruments() is telemetry.instruments() is not None
