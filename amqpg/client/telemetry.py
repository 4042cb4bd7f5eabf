"""OpenTelemetry spans and metrics, by the messaging semantic conventions.

The rest of the client asks `instruments()` once per message. It is None until the application
sets a provider, and then nothing else here runs. Each operation is a context manager, entered
and left in the caller's or the handler's own greenlet; an exception that leaves it marks the
span and the metrics. `peer` is a function that returns the broker's `Address`, or None.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from time import perf_counter
from types import TracebackType
from typing import TYPE_CHECKING, Any

from opentelemetry import context, metrics, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from amqpg.client.message import Message
from amqpg.client.url import Address

if TYPE_CHECKING:
    from contextvars import Token

log = logging.getLogger(__name__)

_SCHEMA = "https://opentelemetry.io/schemas/1.45.0"
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0)

_Attributes = dict[str, str | int | bool]
_Peer = Callable[[], Address | None]


class Instruments:
    """The tracer and the four metrics of the providers in force."""

    def __init__(self, tracer: trace.Tracer | None, meter: metrics.Meter) -> None:
        self.tracer = tracer
        self.sent = meter.create_counter(
            "messaging.client.sent.messages", "{message}", "Messages offered to the broker."
        )
        self.consumed = meter.create_counter(
            "messaging.client.consumed.messages", "{message}", "Messages given to the application."
        )
        self.operation_duration = meter.create_histogram(
            "messaging.client.operation.duration",
            "s",
            "Time taken to publish or to receive.",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )
        self.process_duration = meter.create_histogram(
            "messaging.process.duration",
            "s",
            "Time taken to handle and settle a delivery.",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )

    def publish(
        self, peer: _Peer, exchange: str, routing_key: str, size: int, properties: Mapping[str, Any]
    ) -> Operation:
        operation = Operation(peer, "publish", "send", self.operation_duration, self.sent)
        operation.labels["messaging.destination.name"] = name = _text(exchange or "amq.default")
        if self.tracer is not None:
            ids = properties.get("message_id"), properties.get("correlation_id")
            attributes = operation.labels | _describe(routing_key, size, *ids)
            name = f"publish {name}"
            operation.span = self.tracer.start_span(name, None, SpanKind.PRODUCER, attributes)
        return operation

    def process(
        self, peer: _Peer, queue: str, delivery: Message, *, counted: bool = False
    ) -> Operation:
        """`counted` says that a `receive` has already counted this delivery as consumed."""
        counter = None if counted else self.consumed
        operation = Operation(peer, "process", "process", self.process_duration, counter)
        name, attributes = _name_queue(operation, "process", queue)
        if self.tracer is not None:
            ambient = trace.get_current_span()
            operation.parent = _extract(delivery.headers, context.get_current())
            displaced = trace.get_current_span(operation.parent) is not ambient
            link = ambient.get_span_context()
            operation.span = self.tracer.start_span(
                name,
                operation.parent,
                SpanKind.CONSUMER,
                attributes | _describe_delivery(delivery),
                links=[Link(link)] if displaced and link.is_valid else None,
            )
        return operation

    def receive(self, peer: _Peer, queue: str) -> Operation:
        operation = Operation(peer, "receive", "receive", self.operation_duration, self.consumed)
        operation.messages = 0
        name, attributes = _name_queue(operation, "receive", queue)
        if self.tracer is not None:
            operation.span = self.tracer.start_span(name, None, SpanKind.CLIENT, attributes)
        return operation


class Operation:
    """One publish, process or receive. Its span, if there is a tracer, is current inside it."""

    def __init__(
        self,
        peer: _Peer,
        name: str,
        kind: str,
        duration: metrics.Histogram,
        counter: metrics.Counter | None,
    ) -> None:
        self.labels: _Attributes = {
            "messaging.system.name": "rabbitmq",
            "messaging.system": "rabbitmq",  # The name before 1.45, which backends still look for.
            "messaging.operation.name": name,
            "messaging.operation.type": kind,
            **_locate(peer()),
        }
        """What spans and metrics share. Nothing in here may vary from message to message."""
        self.span: Span | None = None
        self.parent: context.Context | None = None
        self.messages = 1
        self._peer = peer
        self._duration = duration
        self._counter = counter
        self._token: Token[context.Context] | None = None
        self._started = perf_counter()

    def __enter__(self) -> Operation:
        if self.span is not None:
            self._token = context.attach(trace.set_span_in_context(self.span, self.parent))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # Not only Exception: a gevent.Timeout or a kill also leaves the work undone.
        if error is not None and not isinstance(error, GeneratorExit):
            self.fail(error)
        server = _locate(self._peer())  # The operation may have connected, or moved on.
        self.labels.update(server)
        self._duration.record(perf_counter() - self._started, self.labels)
        if self._counter is not None and self.messages:
            self._counter.add(self.messages, self.labels)
        if self.span is not None and self._token is not None:
            context.detach(self._token)
            self.span.set_attributes(server)
            self.span.end()

    def fail(self, error: BaseException) -> None:
        """Mark the operation as failed. The first error is the one that names the failure."""
        if self.span is not None:
            self.span.record_exception(error)
        if "error.type" in self.labels:
            return
        self.labels["error.type"] = name = _name_error(error)
        if self.span is not None:
            self.span.set_attribute("error.type", name)
            self.span.set_status(StatusCode.ERROR, _text(f"{name}: {error}"))

    def inject(self, headers: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """Return `headers` with the trace context, leaving the caller's mapping as it is."""
        if self.span is None or not isinstance(headers, Mapping | None):
            return headers  # Headers of a wrong type are the encoder's to report.
        if headers and "traceparent" in headers:
            # Add nothing: our tracestate and baggage belong to another trace than theirs.
            self._link(headers)
            return headers
        from opentelemetry import propagate  # See _extract.

        carrier: dict[str, str] = {}
        propagate.inject(carrier)
        return {**carrier, **(headers or {})} if carrier else headers

    def sent(self, sequence: int) -> None:
        if self.span is not None:
            self.span.set_attribute("amqpg.publish.sequence", sequence)

    def received(self, delivery: Message | None) -> None:
        if delivery is None:
            return
        self.messages = 1
        if self.span is not None:
            self.span.set_attributes(_describe_delivery(delivery))
            self._link(delivery.headers)

    def _link(self, headers: Mapping[Any, Any] | None) -> None:
        origin = trace.get_current_span(_extract(headers, context.Context())).get_span_context()
        if self.span is not None and origin.is_valid:
            self.span.add_link(origin)


@contextmanager
def traced(peer: _Peer, queue: str, delivery: Message) -> Iterator[Span]:
    """Process a fetched delivery in its producer's trace."""
    telemetry = instruments()
    if telemetry is None:
        yield trace.INVALID_SPAN
        return
    with telemetry.process(peer, queue, delivery, counted=True) as operation:
        yield operation.span or trace.INVALID_SPAN


# While no provider is set, the public getters search os.environ on every call, which costs a
# good part of a publish. So watch the two variables that they read, and call them on a change.
# The variables are private: without them every message pays for the getters, and that is all.
_TRACE_STATE = trace.get_tracer_provider.__globals__
_METRICS_STATE = metrics.get_meter_provider.__globals__
_UNKNOWN = object()
_seen: tuple[object, object, Instruments | None] = (object(), object(), None)


def instruments() -> Instruments | None:
    """Return what records an operation, or None while no provider is set."""
    tracers, meters, current = _seen
    if (
        _TRACE_STATE.get("_TRACER_PROVIDER", _UNKNOWN) is tracers
        and _METRICS_STATE.get("_METER_PROVIDER", _UNKNOWN) is meters
    ):
        return current
    return _adopt_providers()


def _adopt_providers() -> Instruments | None:
    global _seen
    # Read before the getters, so that a provider set meanwhile shows as another change.
    tracers, meters = _TRACE_STATE.get("_TRACER_PROVIDER"), _METRICS_STATE.get("_METER_PROVIDER")
    current = _instruments_of(trace.get_tracer_provider(), metrics.get_meter_provider())
    _seen = (tracers, meters, current)
    return current


@lru_cache(maxsize=1)
def _instruments_of(
    tracers: trace.TracerProvider, meters: metrics.MeterProvider
) -> Instruments | None:
    tracer = tracers.get_tracer("amqpg", schema_url=_SCHEMA)
    meter: metrics.Meter = metrics.NoOpMeter("amqpg")
    if not type(meters).__module__.startswith(metrics.__name__):  # the API's own record nothing
        meter = meters.get_meter("amqpg", schema_url=_SCHEMA)
    tracing = not isinstance(tracer, trace.ProxyTracer | trace.NoOpTracer)
    if tracing or not isinstance(meter, metrics.NoOpMeter):
        return Instruments(tracer if tracing else None, meter)
    return None


def _extract(headers: Mapping[Any, Any] | None, into: context.Context) -> context.Context:
    # Imported late: it loads whatever OTEL_PROPAGATORS names, and raises if that is missing,
    # which must not break a program that does not trace.
    from opentelemetry import propagate

    carrier = {
        name: _text(value)
        for name, value in (headers or {}).items()
        if isinstance(name, str) and isinstance(value, str | bytes)
    }
    try:
        return propagate.extract(carrier, into)
    except Exception:  # One odd header must not keep a message from its handler.
        log.exception("the propagator could not read a message's trace context")
        return into


def _name_queue(operation: Operation, verb: str, queue: str) -> tuple[str, _Attributes]:
    """Label `operation` with its queue, and return the span's name and attributes."""
    queue = _text(queue)
    # Only the broker may name a queue amq.*, and it never gives a name twice. In span names and
    # metrics, such names would grow the backend's indexes without bound.
    if queue.startswith("amq."):
        operation.labels["messaging.destination.anonymous"] = True
        return verb, operation.labels | {"messaging.destination.name": queue}
    operation.labels["messaging.destination.name"] = queue
    return f"{verb} {queue}", dict(operation.labels)


def _describe(
    routing_key: str | bytes,
    size: int,
    message_id: str | bytes | None,
    correlation_id: str | bytes | None,
) -> _Attributes:
    attributes: _Attributes = {"messaging.message.body.size": size}
    if routing_key:
        attributes["rabbitmq.destination.routing_key"] = _text(routing_key)
    if message_id:
        attributes["messaging.message.id"] = _text(message_id)
    if correlation_id:
        attributes["messaging.message.conversation_id"] = _text(correlation_id)
    return attributes


def _describe_delivery(delivery: Message) -> _Attributes:
    attributes = _describe(
        delivery.routing_key, len(delivery.body), delivery.message_id, delivery.correlation_id
    )
    if tag := getattr(delivery, "tag", None):  # a stored message has none
        attributes["rabbitmq.message.delivery_tag"] = tag
    return attributes


def _locate(address: Address | None) -> _Attributes:
    return {} if address is None else {"server.address": address.host, "server.port": address.port}


def _name_error(error: BaseException) -> str:
    kind = type(error)
    module = "amqpg" if kind.__module__ == "amqpg.errors" else kind.__module__
    return kind.__qualname__ if module == "builtins" else f"{module}.{kind.__qualname__}"


def _text(value: object) -> str:
    """Return valid UTF-8 text: an exporter drops its whole batch over one string that is not."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    text = str(value)
    return text if text.isascii() else text.encode(errors="replace").decode()
