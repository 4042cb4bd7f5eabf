"""The broker's figures, in Prometheus's text format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from amqpg.broker.http.streaming import chunks
from amqpg.broker.stats import Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ROWS_AT_ONCE = 100
_OF_QUEUES = (
    ("ready", "queue_messages_ready", "Messages that wait for a consumer."),
    ("unacked", "queue_messages_unacked", "Messages delivered and not yet settled."),
    ("ready_bytes", "queue_ready_bytes", "Body bytes of the ready messages."),
    ("consumers", "queue_consumers", "Consumers of the queue."),
    ("published", "queue_messages_published_total", "Messages that entered the queue."),
    ("delivered", "queue_messages_delivered_total", "Deliveries from the queue."),
    ("acked", "queue_messages_acked_total", "Deliveries from the queue that were acked."),
)
_MISHAPS = {
    "expired": "Messages whose time ran out.",
    "dead_lettered": "Discarded messages that reached another queue.",
    "dropped": "Discarded messages that reached no other queue.",
    "refused": "Publishes that a full queue or a full store refused.",
    "redelivered": "Deliveries of messages that had been delivered before.",
    "unroutable": "Publishes that reached no queue.",
}


@dataclass
class _OneFamily:
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


def render(source: Stats) -> Iterator[bytes]:
    return chunks(_families(source))


def _families(source: Stats) -> Iterator[str]:
    stats = source.summary()
    figures = [
        ("uptime_seconds", "Time since the broker started.", stats["uptime"]),
        ("memory_used_bytes", "Resident memory of the process.", stats["memory"]["used"]),
        ("memory_limit_bytes", "Memory at which publishers pause.", stats["memory"]["limit"]),
        ("disk_free_bytes", "Free space for the data directory.", stats["disk"]["free"]),
        ("disk_limit_bytes", "Free space at which publishers pause.", stats["disk"]["limit"]),
        (
            "store_refusing",
            "1 while persistent publishes are refused.",
            int(stats["store_refusal"] is not None or stats["store_failed"]),
        ),
        ("store_bytes", "Size of the data directory's log.", stats["store"].get("bytes")),
        (
            "events_dropped_total",
            "Events that subscribers lost.",
            stats["events"].get("dropped"),
        ),
    ]
    for verb in ("published", "delivered", "acked") if source.is_whole else ():
        figures.append((f"messages_{verb}_total", f"Messages {verb}.", stats["messages"][verb]))
    for name, help, value in figures:
        if value is not None:
            yield from _family(name, help, (), [((), value)])

    alarms = dict.fromkeys(["memory", "disk", *stats["alarms"]])
    raised = [((name,), int(name in stats["alarms"])) for name in alarms]
    yield from _family("alarm", "1 while the alarm pauses publishers.", ("alarm",), raised)
    for kind in ("connections", "consumers", "queues"):
        counts = Counter(row["vhost"] for row in source.listings()[kind])
        rows = [((vhost,), counts[vhost]) for vhost in stats["vhosts"]]
        yield from _family(kind, f"Number of {kind}.", ("vhost",), rows)
    waiting = Counter[str]()
    for row in source.listings()["remainders"]:
        waiting[row["vhost"]] += row["messages"]
    rows = [((vhost,), waiting[vhost]) for vhost in stats["vhosts"]]
    help = "Messages that deleted queues have yet to dead-letter."
    yield from _family("remainder_messages", help, ("vhost",), rows)
    for key, help in _MISHAPS.items():
        rows = [((vhost,), each[key]) for vhost, each in stats["mishaps"].items()]
        yield from _family(f"messages_{key}_total", help, ("vhost",), rows)
    yield from _queue_families(source, stats["now"])


def _queue_families(source: Stats, now: float) -> Iterator[str]:
    mishaps = [
        (k, f"queue_messages_{k}_total", h) for k, h in _MISHAPS.items() if k != "unroutable"
    ]
    age = "age", "queue_oldest_message_age_seconds", "How long the oldest ready one has waited."
    families = [*_OF_QUEUES, *mishaps, age]
    table = []
    for queue in source.listings()["queues"]:
        if queue["oldest_at"] is not None or not queue["ready"]:  # or it is yet to be read
            queue["age"] = max(0, round(now - (queue["oldest_at"] or now), 3))
        table.append(((queue["vhost"], queue["name"]), [queue.get(key) for key, *_ in families]))
    for at, (_, name, help) in enumerate(families):
        rows = ((labels, row[at]) for labels, row in source.paced(table))
        known = ((labels, value) for labels, value in rows if value is not None)
        yield from _family(name, help, ("vhost", "queue"), known)


def _family(
    name: str, help: str, labels: Sequence[str], rows: Iterable[tuple[Sequence[str], float]]
) -> Iterator[str]:
    """The library renders a family whole, so it is given a few rows at a time."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily

    def text(batch: Iterable[tuple[Sequence[str], float]]) -> str:
        family = kind(f"amqpg_{name}", help, labels=labels)
        for values, figure in batch:
            # One name that is not UTF-8 would make Prometheus refuse the whole scrape.
            family.add_metric(
                [v.encode(errors="backslashreplace").decode() for v in values], figure
            )
        return generate_latest(_OneFamily(family)).decode()

    heading, remaining = text([]), iter(rows)
    yield heading
    while batch := list(islice(remaining, _ROWS_AT_ONCE)):
        yield text(batch).removeprefix(heading)
