"""The outbox's spans and metrics. Without an OpenTelemetry provider they record nothing."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

from opentelemetry import metrics, propagate, trace
from opentelemetry.metrics import CallbackOptions, Observation

from amqpg.errors import describe
from amqpg_outbox.event import Envelope

log = logging.getLogger("amqpg_outbox.relay")

T = TypeVar("T")

_tracer = trace.get_tracer("amqpg_outbox")
_meter = metrics.get_meter("amqpg_outbox")


class InboxFigures(NamedTuple):
    waiting: int
    #: For each cause that holds keys: how many, and the longest time in seconds.
    held: dict[str, tuple[int, float]]


# For each running relay: its outbox's name, and a call that measures that outbox's backlog.
backlogs: dict[object, tuple[str, Callable[[], tuple[int, float]]]] = {}

# For each running subscriber: its name, and a call that measures what waits in its inbox.
inboxes: dict[object, tuple[str, Callable[[], InboxFigures]]] = {}

# Long work tells this function how many more events it has finished.
Progress = Callable[[int], object]


def quietly(count: int) -> None:
    """The progress that nobody watches."""


def current_trace_context() -> dict[str, str]:
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return carrier


def trace_headers() -> set[str]:
    """The names that a trace context may have."""
    return propagate.get_global_textmap().fields


def start_relay_span(envelope: Envelope) -> tuple[Envelope, trace.Span]:
    """Continue the trace that added the event. The envelope returned carries the new span."""
    parent = propagate.extract(envelope.headers)
    attributes = {"messaging.message.id": envelope.id, "amqpg.outbox.event.type": envelope.type}
    span = _tracer.start_span("relay", parent, attributes=attributes)
    headers = dict(envelope.headers)
    propagate.inject(headers, trace.set_span_in_context(span, parent))
    return envelope._replace(headers=headers), span


def end_relay_span(span: trace.Span, verdict: Exception | None) -> None:
    if verdict is not None:
        _mark_failed(span, verdict)
    span.end()


def inside_trace(envelope: Envelope) -> AbstractContextManager[object]:
    """Makes the spans of a publish children of the event's own."""
    return trace.use_span(trace.get_current_span(propagate.extract(envelope.headers)))


def record_failure(error: BaseException) -> None:
    """Mark the delivery's span, which would otherwise see only a handler that returned."""
    span = trace.get_current_span()
    span.record_exception(error)
    _mark_failed(span, error)


def record_result(subscriber: str, result: str, count: int) -> None:
    trace.get_current_span().set_attribute("amqpg.subscriber.result", result)
    _handled.add(count, {"subscriber": subscriber, "result": result})


def record_duplicates(subscriber: str, count: int) -> None:
    if count:
        _handled.add(count, {"subscriber": subscriber, "result": "duplicate"})


def _mark_failed(span: trace.Span, error: BaseException) -> None:
    span.set_attribute("error.type", type(error).__name__)
    span.set_status(trace.StatusCode.ERROR, describe(error))


def _measured(
    running: dict[object, tuple[str, Callable[[], T]]], what: str
) -> Iterator[tuple[str, T]]:
    """Figures are counted only when somebody collects them, and also during an outage."""
    for name, measure in dict(list(running.values())).items():
        try:
            yield name, measure()
        except Exception as error:
            log.warning("cannot measure the %s of %r: %r", what, name, describe(error))


def _observe(field: int) -> Iterator[Observation]:
    for name, figures in _measured(backlogs, "backlog"):
        yield Observation(figures[field], {"outbox": name})


def _observe_waiting(options: CallbackOptions) -> Iterator[Observation]:
    for name, figures in _measured(inboxes, "inbox"):
        if figures.waiting:
            yield Observation(figures.waiting, {"subscriber": name})


def _observe_held(field: int) -> Iterator[Observation]:
    for name, figures in _measured(inboxes, "inbox"):
        for cause, values in figures.held.items():
            yield Observation(values[field], {"subscriber": name, "cause": cause})


delivered = _meter.create_counter(
    "amqpg.outbox.delivered", "{event}", "Events that the sink confirmed"
)
failed = _meter.create_counter(
    "amqpg.outbox.failed", "{event}", "Attempts that ended as refused or undeliverable"
)
_handled = _meter.create_counter(
    "amqpg.subscriber.events", "{event}", "Deliveries that ended done, duplicate, retried or parked"
)
_meter.create_observable_gauge(
    "amqpg.outbox.pending", [lambda _: _observe(0)], "{event}", "Events waiting in the outbox"
)
_meter.create_observable_gauge(
    "amqpg.outbox.oldest_age", [lambda _: _observe(1)], "s", "Age of the oldest waiting event"
)
_meter.create_observable_gauge(
    "amqpg.subscriber.waiting", [_observe_waiting], "{event}", "Events waiting in the inbox"
)
_meter.create_observable_gauge(
    "amqpg.subscriber.held_keys", [lambda _: _observe_held(0)], "{key}", "Keys that cannot move on"
)
_meter.create_observable_gauge(
    "amqpg.subscriber.held_age", [lambda _: _observe_held(1)], "s", "Age of the oldest held key"
)
