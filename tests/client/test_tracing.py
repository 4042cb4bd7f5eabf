"""Spans, and the trace context that travels in a message's headers."""

import urllib.request

import gevent
import pika
import pytest
from gevent.event import Event
from gevent.pywsgi import WSGIServer
from opentelemetry import baggage, context, propagate, trace
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import SpanKind, StatusCode

import amqpg
from tests.support.scripts import Script
from tests.support.telemetry import Spans

TRACE, SPAN = 0x1234567890ABCDEF1234567890ABCDEF, 0x1122334455667788
TRACEPARENT = f"00-{TRACE:032x}-{SPAN:016x}-01"


@pytest.fixture
def spans(monkeypatch):
    return Spans(monkeypatch)


@pytest.fixture
def channel(proxied):
    return proxied


def current_id():
    return trace.get_current_span().get_span_context().span_id


def test_a_web_request_and_the_worker_of_its_message_form_one_trace(spans, channel, queue):
    def application(environ, start_response):
        incoming = propagate.extract({"traceparent": environ["HTTP_TRACEPARENT"]})
        with spans.tracer.start_as_current_span("POST /orders", incoming, SpanKind.SERVER):
            channel.publish("", queue, json={"id": 7})
        start_response("204 No Content", [])
        return []

    def handle(delivery):
        spans.tracer.start_span("send email").end()

    channel.consume(queue, handle)
    web = WSGIServer(("127.0.0.1", 0), application, log=None)
    web.start()
    try:
        request = urllib.request.Request(
            f"http://127.0.0.1:{web.server_port}/orders", b"", {"traceparent": TRACEPARENT}
        )
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
    finally:
        web.stop()

    names = ["POST /orders", "publish amq.default", f"process {queue}", "send email"]
    chain = [spans.one(name) for name in names]
    assert {span.context.trace_id for span in spans} == {TRACE}
    assert [span.parent.span_id for span in chain] == [
        SPAN,
        *(span.context.span_id for span in chain[:-1]),
    ]


def test_spans_carry_the_conventions_attributes(spans, proxy, channel, queue):
    channel.bind_queue(queue, "amq.topic", f"{queue}.#")
    key = f"{queue}.created"
    channel.publish("amq.topic", key, b"12345", message_id="m-1", correlation_id="c-1")
    with channel.get(queue).traced():
        pass

    shared = {
        "messaging.system": "rabbitmq",
        "messaging.system.name": "rabbitmq",
        "server.address": "127.0.0.1",
        "server.port": proxy.port,
        "rabbitmq.destination.routing_key": key,
        "messaging.message.id": "m-1",
        "messaging.message.conversation_id": "c-1",
        "messaging.message.body.size": 5,
    }
    for operation, type_, kind, destination, own in [
        ("publish", "send", SpanKind.PRODUCER, "amq.topic", "amqpg.publish.sequence"),
        ("receive", "receive", SpanKind.CLIENT, queue, "rabbitmq.message.delivery_tag"),
        ("process", "process", SpanKind.CONSUMER, queue, "rabbitmq.message.delivery_tag"),
    ]:
        span = spans.one(f"{operation} {destination}")
        assert (span.kind, span.status.status_code) == (kind, StatusCode.UNSET)
        assert span.instrumentation_scope.name == "amqpg"
        assert span.attributes == shared | {
            "messaging.operation.name": operation,
            "messaging.operation.type": type_,
            "messaging.destination.name": destination,
            own: 1,
        }


def test_a_blocking_publish_spans_its_confirm_and_nowait_only_its_send(
    spans, proxy, channel, queue, eventually
):
    channel.publish("", queue, b"connects")
    proxy.hold("down")
    blocking = gevent.spawn(channel.publish, "", queue, b"blocking")
    eventually(lambda: b"blocking" in proxy.sent)
    confirmation = channel.publish_nowait("", queue, b"nowait")

    def sequences():
        return [span.attributes["amqpg.publish.sequence"] for span in spans]

    assert sequences() == [1, confirmation.sequence] == [1, 3]
    proxy.restore()
    blocking.get()
    assert sequences() == [1, 3, 2]


@pytest.mark.parametrize(
    ("exchange", "headers", "error"),
    [
        ("amq.direct", None, amqpg.Unroutable),
        ("no-such-exchange", None, amqpg.NotFound),
        ("amq.direct", {"tags": {1, 2}}, amqpg.EncodeError),
    ],
)
def test_a_failed_publish_marks_its_span(spans, channel, exchange, headers, error):
    with pytest.raises(error):
        channel.publish(exchange, "nobody listens", b"", headers=headers)
    span = spans.one(f"publish {exchange}")
    assert span.status.status_code == StatusCode.ERROR
    assert span.attributes["error.type"] == f"amqpg.{error.__name__}"
    assert current_id() == 0


def test_a_publish_cut_short_by_gevent_timeout_ends_its_span(spans, proxy, channel, queue):
    proxy.hold("down")
    with gevent.Timeout(0.05, False):
        channel.publish("", queue, b"")
    proxy.restore()
    assert spans.one("publish amq.default").attributes["error.type"] == "gevent.timeout.Timeout"


def test_the_process_span_is_current_in_the_handler_and_on_error(spans, channel, queue):
    seen = []

    def handle(delivery):
        seen.append(current_id())
        raise KeyError("sku")

    def on_error(delivery, error):
        seen.append(current_id() if trace.get_current_span().is_recording() else "ended")
        return amqpg.OnError.REJECT

    channel.publish("", queue, b"")
    channel.consume(queue, handle, on_error=on_error)
    span = spans.one(f"process {queue}")
    assert seen == [span.context.span_id] * 2
    assert span.status.status_code == StatusCode.ERROR
    assert span.attributes["error.type"] == "KeyError"
    assert [event.name for event in span.events] == ["exception"]


def test_the_process_span_ends_only_once_its_message_is_parked(
    spans, proxy, channel, queue, eventually
):
    def handle(delivery):
        proxy.hold("down")
        failed.append(len(proxy.sent))
        raise RuntimeError

    failed = []
    channel.publish("", queue, b"")
    channel.consume(queue, handle)
    eventually(lambda: failed and len(proxy.sent) > failed[0])
    assert not spans.named(f"process {queue}")
    proxy.restore()
    process = spans.one(f"process {queue}")
    parked = channel.get(f"{queue}.dead")
    assert f"{process.context.trace_id:032x}" in parked.headers["traceparent"]


def test_concurrent_handlers_never_see_each_others_span(spans, channel, queue, eventually):
    seen, inside, all_inside = {}, [], Event()

    def handle(delivery):
        before = current_id(), baggage.get_baggage("order")
        inside.append(delivery)
        if len(inside) == 5:
            all_inside.set()
        all_inside.wait()
        seen[delivery.message_id] = {before, (current_id(), baggage.get_baggage("order"))}
        context.attach(baggage.set_baggage("order", "left behind for the worker's next message"))

    for number in range(20):
        token = context.attach(baggage.set_baggage("order", str(number)) if number < 5 else {})
        channel.publish("", queue, b"", message_id=str(number))
        context.detach(token)
    with spans.tracer.start_as_current_span("start-up"):
        channel.consume(queue, handle, concurrency=5)
    eventually(lambda: len(spans.named(f"process {queue}")) == 20)

    for number, publish in enumerate(spans.named("publish amq.default")):
        (process,) = [s for s in spans if s.parent and s.parent.span_id == publish.context.span_id]
        assert seen[str(number)] == {(process.context.span_id, str(number) if number < 5 else None)}


def test_a_fetched_delivery_is_processed_in_its_producers_trace(spans, channel, queue):
    channel.publish("", queue, b"")
    with spans.tracer.start_as_current_span("poll") as poll:
        delivery = channel.get(queue)
        with pytest.raises(ZeroDivisionError), delivery.traced() as inside:
            assert trace.get_current_span() is inside
            raise ZeroDivisionError
        assert trace.get_current_span() is poll

    publish = spans.one("publish amq.default").context
    receive, process = spans.one(f"receive {queue}"), spans.one(f"process {queue}")
    assert receive.parent.span_id == poll.context.span_id
    assert [link.context.span_id for link in receive.links] == [publish.span_id]
    assert (process.context.trace_id, process.parent.span_id) == (publish.trace_id, publish.span_id)
    assert [link.context.span_id for link in process.links] == [poll.context.span_id]
    assert process.attributes["error.type"] == "ZeroDivisionError"


def test_each_step_of_deliveries_is_a_receive_that_ends_before_the_loops_body(
    spans, channel, queue
):
    for number in "12":
        channel.publish("", queue, b"", message_id=number)
    for delivery in channel.deliveries(queue):
        assert current_id() == 0
        last = spans.named(f"receive {queue}")[-1]
        assert last.attributes["messaging.message.id"] == delivery.message_id
        if delivery.message_id == "2":
            break
    assert [span.status.is_ok for span in spans.named(f"receive {queue}")] == [True, True]


def test_a_receive_from_a_missing_queue_marks_its_span(spans, channel):
    with pytest.raises(amqpg.NotFound):
        channel.get("no-such-queue")
    assert spans.one("receive no-such-queue").attributes["error.type"] == "amqpg.NotFound"


def test_server_named_queues_stay_out_of_span_names(spans, channel):
    queue = channel.declare_queue()
    assert channel.get(queue) is None
    channel.consume(queue, lambda delivery: None)
    channel.publish("", queue.name, b"")
    process = spans.one("process")
    assert {span.name for span in spans} == {"receive", "publish amq.default", "process"}
    assert process.attributes["messaging.destination.anonymous"] is True
    assert process.attributes["messaging.destination.name"] == queue.name


def test_a_call_and_its_reply_are_one_trace(spans, channel, queue):
    channel.consume(queue, lambda delivery: delivery.reply(b"pong"))
    with spans.tracer.start_as_current_span("caller") as caller:
        channel.call("", queue, b"ping")
    spans.one(f"process {queue}")
    assert len(spans.named("publish amq.default")) == 2
    assert {span.context.trace_id for span in spans} == {caller.context.trace_id}


def test_a_publish_in_a_transaction_is_traced(spans, channel, queue):
    with channel.transaction() as transaction:
        transaction.publish("", queue, b"")
    span_id = spans.one("publish amq.default").context.span_id
    assert f"{span_id:016x}" in channel.get(queue).headers["traceparent"]


def test_the_context_survives_dead_lettering(spans, channel, queue, name):
    expiring = {
        "x-message-ttl": 0,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": queue,
    }
    channel.publish("", channel.declare_queue(name(), arguments=expiring).name, b"")
    channel.consume(queue, lambda delivery: None)
    publish = spans.one("publish amq.default")
    assert spans.one(f"process {queue}").parent.span_id == publish.context.span_id


def test_the_callers_headers_are_sent_and_not_changed(spans, channel, queue):
    headers = {"tenant": "acme"}
    channel.publish("", queue, b"", headers=headers)
    assert headers == {"tenant": "acme"}
    assert set(channel.get(queue).headers) == {"tenant", "traceparent"}


def test_the_callers_own_traceparent_wins(spans, channel, queue):
    ambient = propagate.extract({"traceparent": f"00-{1:032x}-{2:016x}-01", "tracestate": "a=1"})
    with spans.tracer.start_as_current_span("another trace", ambient):
        channel.publish("", queue, b"", headers={"traceparent": TRACEPARENT})
    assert channel.get(queue).headers == {"traceparent": TRACEPARENT}
    assert [link.context.span_id for link in spans.one("publish amq.default").links] == [SPAN]


def test_a_trace_that_is_not_sampled_says_so_downstream(monkeypatch, channel, queue):
    spans = Spans(monkeypatch, sampler=ALWAYS_OFF)
    channel.publish("", queue, b"")
    assert not int(channel.get(queue).headers["traceparent"][-2:], 16) & 1
    assert not list(spans)


class StrictPropagator(TextMapPropagator):
    fields = frozenset({"x-span"})

    def inject(self, carrier, context=None, setter=None):
        carrier["x-span"] = str(current_id())

    def extract(self, carrier, context=None, getter=None):
        parent = trace.SpanContext(TRACE, int(carrier["x-span"]), True, trace.TraceFlags(1))
        return trace.set_span_in_context(trace.NonRecordingSpan(parent), context)


def test_the_configured_propagator_is_used_and_cannot_stop_a_handler(
    spans, channel, queue, monkeypatch, eventually
):
    monkeypatch.setattr(propagate, "_HTTP_TEXT_FORMAT", StrictPropagator())
    handled = []
    channel.publish("", queue, b"")
    channel.publish("", queue, b"", headers={"x-span": "not a number"})
    channel.consume(queue, handled.append, concurrency=1)
    eventually(lambda: len(spans.named(f"process {queue}")) == 2)

    span_id = spans.named("publish amq.default")[0].context.span_id
    good, bad = spans.named(f"process {queue}")
    assert [d.headers for d in handled] == [{"x-span": str(span_id)}, {"x-span": "not a number"}]
    assert (good.parent.span_id, bad.parent) == (span_id, None)


@pytest.mark.parametrize(
    ("traceparent", "parent"),
    [(TRACEPARENT.encode(), SPAN), ("nonsense", None), (b"\xff", None), ([7, {}], None)],
)
def test_an_odd_traceparent_does_no_harm(spans, channel, queue, traceparent, parent, caplog):
    channel.publish("", queue, b"", headers={"traceparent": traceparent, "baggage": 7})
    channel.consume(queue, lambda delivery: None)
    process = spans.one(f"process {queue}")
    assert (process.parent and process.parent.span_id, process.status.is_ok) == (parent, True)
    assert not caplog.records


def test_attributes_are_valid_utf8_whatever_the_message_holds(spans, channel, queue):
    channel.publish("", queue, b"", message_id="caf\udce9")
    channel.get(queue)
    assert [span.attributes["messaging.message.id"] for span in spans] == ["caf?", "caf?"]


@pytest.mark.parametrize("provider", [None, trace.NoOpTracerProvider()], ids=["unset", "no-op"])
def test_without_a_provider_the_wire_carries_only_the_message(
    proxy, channel, queue, monkeypatch, provider
):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    channel.publish("", queue, b"connects", persistent=False)
    (link,) = [link for link in proxy.links if b"connects" in link.sent]
    already = len(link.sent)
    token = context.attach(propagate.extract({"traceparent": TRACEPARENT, "baggage": "a=1"}))
    channel.publish("", queue, b"hello")
    context.detach(token)

    frames = [
        pika.frame.Method(0, pika.spec.Basic.Publish(routing_key=queue, mandatory=True)),
        pika.frame.Header(0, 5, pika.BasicProperties(delivery_mode=2)),
        pika.frame.Body(0, b"hello"),
    ]
    for frame in frames:
        frame.channel_number = int.from_bytes(link.sent[already + 1 : already + 3], "big")
    assert link.sent[already:] == b"".join(frame.marshal() for frame in frames)
    with channel.get(queue).traced() as span:
        assert not span.is_recording()


@pytest.mark.parametrize("mode", ["patched", "unpatched"])
def test_a_provider_set_after_connecting_is_picked_up(tmp_path, url, queue, mode):
    source = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        handled = []
        consumer = channel.consume(QUEUE, lambda delivery: handled.append(list(delivery.headers)))
        channel.publish("", QUEUE, b"before")
        until(lambda: handled)

        provider, exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        channel.publish("", QUEUE, b"after")
        until(lambda: len(exporter.get_finished_spans()) == 2)
        process, publish = sorted(exporter.get_finished_spans(), key=lambda span: span.name)
        say(handled, process.parent.span_id == publish.context.span_id)
    """
    with Script(tmp_path, source, mode=mode, url=url, queue=queue) as script:
        assert script.finish() == ["[[], ['traceparent']] True"]
