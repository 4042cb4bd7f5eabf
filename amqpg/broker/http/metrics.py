"""A snapshot, in Prometheus's text format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from amqpg.net.hub import let_others_run

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OF_QUEUES = (
    ("ready", "queue_messages_ready", "Messages that wait for a consumer."),
    ("unacked", "queue_messages_unacked", "Messages delivered and not yet settled."),
    ("ready_bytes", "queue_ready_bytes", "Body bytes of the ready messages."),
    ("consumers", "queue_consumers", "Consumers of the queue."),
    ("published", "queue_messages_published_total", "Messages that entered the queue."),
    ("delivered", "queue_messages_delivered_total", "Deliveries from the queue."),
    ("acked", "queue_messages_acked_total", "Deliveries from the queue that were acked."),
)


@dataclass
class _OneFamily:
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


def render(stats: Mapping[str, Any], whole: bool) -> bytes:
    """`whole` says that the snapshot covers every virtual host, so that its totals only grow."""
    parts = []
    for family in _families(stats, whole):
        parts.append(generate_latest(_OneFamily(family)))
        let_others_run()  # with thousands of queues, clients would notice the pause
    return b"".join(parts)


def _families(stats: Mapping[str, Any], whole: bool) -> Iterator[Metric]:
    figures = [
        ("uptime_seconds", "Time since the broker started.", stats["uptime"]),
        ("memory_used_bytes", "Resident memory of the process.", stats["memory"]["used"]),
        ("memory_limit_bytes", "Memory at which publishers pause.", stats["memory"]["limit"]),
        ("disk_free_bytes", "Free space for the data directory.", stats["disk"]["free"]),
        ("disk_limit_bytes", "Free space at which publishers pause.", stats["disk"]["limit"]),
        ("store_bytes", "Size of the data directory's log.", stats["store"].get("bytes")),
        (
            "events_dropped_total",
            "Events that subscribers lost.",
            stats["events"].get("dropped"),
        ),
    ]
    for verb in ("published", "delivered", "acked") if whole else ():
        figures.append((f"messages_{verb}_total", f"Messages {verb}.", stats["messages"][verb]))
    for name, help, value in figures:
        if value is not None:
            yield _family(name, help, (), [((), value)])

    alarms = dict.fromkeys(["memory", "disk", *stats["alarms"]])
    raised = [((name,), int(name in stats["alarms"])) for name in alarms]
    yield _family("alarm", "1 while the alarm pauses publishers.", ("alarm",), raised)
    for kind in ("connections", "consumers", "queues"):
        counts = Counter(row["vhost"] for row in stats[kind])
        rows = [((vhost,), counts[vhost]) for vhost in stats["vhosts"]]
        yield _family(kind, f"Number of {kind}.", ("vhost",), rows)
    for key, name, help in _OF_QUEUES:
        of_queues = [((queue["vhost"], queue["name"]), queue[key]) for queue in stats["queues"]]
        yield _family(name, help, ("vhost", "queue"), of_queues)


def _family(
    name: str, help: str, labels: Sequence[str], rows: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"amqpg_{name}", help, labels=labels)
    for values, figure in rows:
        # One name that is not UTF-8 would make Prometheus refuse the whole scrape.
        family.add_metric([v.encode(errors="backslashreplace").decode() for v in values], figure)
    return family
