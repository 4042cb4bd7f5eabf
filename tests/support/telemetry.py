"""OpenTelemetry providers that last for one test. The public setters work once per process."""

from opentelemetry import trace
from opentelemetry.metrics import _internal as metrics_state
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support.waiting import eventually


class Spans:
    """Sets a tracer provider, and keeps the spans that end."""

    def __init__(self, monkeypatch, **options):
        self._exporter = InMemorySpanExporter()
        provider = TracerProvider(shutdown_on_exit=False, **options)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
        self.tracer = provider.get_tracer("tests")

    def __iter__(self):
        return iter(self._exporter.get_finished_spans())

    def named(self, name):
        return [span for span in self if span.name == name]

    def one(self, name):
        """Wait for the span of this name to end."""
        (span,) = eventually(lambda: self.named(name))
        return span


class Metrics:
    """Sets a meter provider, and reads its metrics."""

    def __init__(self, monkeypatch):
        self._reader = InMemoryMetricReader()
        provider = MeterProvider([self._reader], shutdown_on_exit=False)
        monkeypatch.setattr(metrics_state, "_METER_PROVIDER", provider)

    def read(self):
        data = self._reader.get_metrics_data()
        return {
            metric.name: metric
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
        }

    def points(self, name):
        metric = self.read().get(name)
        return list(metric.data.data_points) if metric else []
