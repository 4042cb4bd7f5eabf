"""The kinds of result, each of which is a line in a Markdown table of its own."""

import math
from dataclasses import dataclass
from statistics import median

from tests.benchmarks.rig import US


@dataclass(frozen=True)
class Comparison:
    """Ours beside the best peer. `target` is the least ratio, or for a `cost` the greatest."""

    work: str
    samples: dict
    unit: str
    target: float | None
    cost: bool = False

    TITLE = "Beside the peers"
    COLUMNS = ("Work", "Unit", "amqpg", "Peer", "Ratio", "Target", "Met")

    def summary(self):
        medians = {name: median(values) for name, values in self.samples.items()}
        best = (min if self.cost else max)(
            (name for name in medians if name != US), key=medians.get
        )
        ratio = medians[US] / medians[best]
        met = self.target and (ratio <= self.target if self.cost else ratio >= self.target)
        return {"medians": medians, "best_peer": best, "ratio": ratio, "met": met}

    def cells(self):
        summary = self.summary()
        peers = (
            f"{name}: {_spread(values)}" for name, values in self.samples.items() if name != US
        )
        return (
            *(self.work, self.unit, _spread(self.samples[US]), "<br>".join(peers)),
            f"{summary['ratio']:.2f}",
            *_verdict("≤" if self.cost else "≥", self.target, summary["met"]),
        )


@dataclass(frozen=True)
class Limit:
    """A figure with no peer. `target` is the most that its median may be."""

    work: str
    samples: list
    unit: str
    target: float | None

    TITLE = "With no peer"
    COLUMNS = ("Work", "Unit", "amqpg", "Target", "Met")

    def summary(self):
        middle = median(self.samples)
        return {"median": middle, "met": self.target and middle <= self.target}

    def cells(self):
        verdict = _verdict("≤", self.target, self.summary()["met"])
        return self.work, self.unit, _spread(self.samples), *verdict


@dataclass(frozen=True)
class Growth:
    """Seconds for each `piece` of work, at two sizes. They are equal if cost is linear."""

    work: str
    piece: str
    samples: dict

    TITLE = "Ten times larger"
    COLUMNS = ("Work", "Sizes", "µs for each", "Smaller", "Larger", "Ratio")

    def summary(self):
        small, large = map(median, self.samples.values())
        return {"smaller": small, "larger": large, "ratio": large / small}

    def cells(self):
        summary = self.summary()
        return (
            *(self.work, " and ".join(f"{size:,}" for size in self.samples), self.piece),
            *(_figure(summary[size] * 1e6) for size in ("smaller", "larger")),
            f"{summary['ratio']:.2f}",
        )


@dataclass(frozen=True)
class Delay:
    """Percentiles of many waits, in seconds."""

    work: str
    broker: str
    waits: int
    median: float
    p99: float
    longest: float

    TITLE = "Delays"
    COLUMNS = ("Wait", "Broker", "Samples", "Median, ms", "p99, ms", "Longest, ms")

    @classmethod
    def of(cls, work, broker, rounds):
        waits = sorted(wait for waits in rounds for wait in waits)
        p99 = waits[math.ceil(0.99 * len(waits)) - 1]
        return cls(work, broker, len(waits), median(waits), p99, waits[-1])

    def summary(self):
        return {}

    def cells(self):
        milliseconds = (f"{wait * 1e3:.2f}" for wait in (self.median, self.p99, self.longest))
        return (self.work, self.broker, f"{self.waits:,}", *milliseconds)


@dataclass(frozen=True)
class Cost:
    """One run: its length, and the CPU seconds that each of the named processes used."""

    work: str
    messages: int
    seconds: float
    cpu: dict

    TITLE = "Alone"
    COLUMNS = ("Work", "Messages/s", "µs of CPU for each")

    @property
    def per_second(self):
        return self.messages / self.seconds

    def summary(self):
        return {"per_second": self.per_second}

    def cells(self):
        each = (f"{name}: {_figure(used / self.messages * 1e6)}" for name, used in self.cpu.items())
        return self.work, _figure(self.per_second), ", ".join(each)


def as_data(result):
    return {"kind": type(result).__name__.lower(), **vars(result), **result.summary()}


def as_markdown(results):
    sections = []
    for kind in (Comparison, Limit, Growth, Delay, Cost):
        if lines := [result.cells() for result in results if isinstance(result, kind)]:
            sections.append(f"### {kind.TITLE}\n\n{table(kind.COLUMNS, lines)}")
    return "\n\n".join(sections)


def table(columns, lines):
    head = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    return "\n".join(head + [f"| {' | '.join(line)} |" for line in lines])


def _verdict(sign, target, met):
    return (f"{sign} {target:g}", "yes" if met else "**no**") if target else ("", "")


def _spread(values):
    ends = f" ({_figure(min(values))} to {_figure(max(values))})" if len(values) > 1 else ""
    return _figure(median(values)) + ends


def _figure(value):
    """Three significant digits, which is more than a benchmark repeats."""
    return f"{float(f'{value:.3g}'):,.12g}"
