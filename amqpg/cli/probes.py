"""The port of `amqpg run`: /healthz, /readyz, and OpenTelemetry's metrics in Prometheus's form."""

from __future__ import annotations

import itertools
import re
import socket
from collections.abc import Iterator
from typing import Any

import prometheus_client
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import Histogram, InMemoryMetricReader, Sum
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

import amqpg
from amqpg.cli.terminal import Failure, printable
from amqpg.supervisor import Supervisor


class _Quiet(WSGIRequestHandler):
    timeout = 10

    def log(self, type: str, message: str, *args: Any) -> None:
        """Probes come every few seconds."""


def serve_probes(supervisor: Supervisor, host: str, port: int) -> str:
    """Answer in the background from now on, and return the URL."""
    reader = InMemoryMetricReader()
    if isinstance(provider := metrics.get_meter_provider(), MeterProvider):  # the application's
        provider.add_metric_reader(reader)
    else:
        metrics.set_meter_provider(MeterProvider([reader], shutdown_on_exit=False))
    prometheus_client.REGISTRY.register(_Figures(supervisor, reader))
    exposition = prometheus_client.make_wsgi_app()

    @Request.application
    def answer(request: Request) -> Any:
        if request.path == "/metrics":
            return exposition
        if request.path not in ("/healthz", "/readyz"):
            return Response("there are /healthz, /readyz and /metrics\n", 404)
        reasons = [
            printable(f"{name}: {reason}")
            for name, health in supervisor.health().items()
            for reason in health.reasons
        ]
        # A restart mends neither an outage nor a held key, so those do not fail /healthz.
        status = 503 if reasons and request.path == "/readyz" else 200
        return Response("\n".join(reasons or ["ok"]) + "\n", status)

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise Failure(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    with listener:
        port = listener.getsockname()[1]
        server = make_server(
            host, port, answer, threaded=True, request_handler=_Quiet, fd=listener.fileno()
        )
    amqpg.spawn_worker(server.serve_forever)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Figures(Collector):
    def __init__(self, supervisor: Supervisor, reader: InMemoryMetricReader) -> None:
        self._supervisor, self._reader = supervisor, reader

    def describe(self) -> list[Metric]:
        """Or the registry would collect once, to learn the names."""
        return []

    def collect(self) -> Iterator[Metric]:
        healthy = GaugeMetricFamily(
            "amqpg_service_healthy", "1 if nothing keeps it from its work.", labels=["service"]
        )
        for name, health in self._supervisor.health().items():
            healthy.add_metric([name], health.ok)
        yield healthy
        data = self._reader.get_metrics_data()
        families: dict[str, Metric] = {}
        for resource in data.resource_metrics if data else ():
            for scope in resource.scope_metrics:
                for metric in scope.metrics:
                    _add(families, metric)
        yield from families.values()


def _add(families: dict[str, Metric], metric: Any) -> None:
    data = metric.data
    name = _plain(metric.name).removesuffix("_total") + ("_seconds" if metric.unit == "s" else "")
    is_counter = isinstance(data, Sum) and data.is_monotonic
    kind = "histogram" if isinstance(data, Histogram) else "counter" if is_counter else "gauge"
    family = families.setdefault(name, Metric(name, metric.description or "", kind))
    for point in data.data_points:
        labels = {_plain(key): str(value) for key, value in (point.attributes or {}).items()}
        if kind != "histogram":
            family.add_sample(f"{name}_total" if is_counter else name, labels, point.value)
            continue
        bounds = [*map(floatToGoString, point.explicit_bounds), "+Inf"]
        for bound, count in zip(bounds, itertools.accumulate(point.bucket_counts), strict=True):
            family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
        family.add_sample(f"{name}_count", labels, point.count)
        family.add_sample(f"{name}_sum", labels, point.sum)


def _plain(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_]", "_", name)
