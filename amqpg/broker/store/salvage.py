"""Examine a stopped broker's data directory, and salvage a damaged one into a new directory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec, Topology
from amqpg.broker.store import framing, manifest
from amqpg.broker.store.compaction import Compaction
from amqpg.broker.store.directory import Directory, make_directory
from amqpg.broker.store.errors import StoreError
from amqpg.broker.store.records import encode_spec
from amqpg.broker.store.recovery import catalog_of
from amqpg.broker.store.segments import Segment
from amqpg.broker.store.survey import Cut, Damage, OnProgress, Survey


@dataclass(frozen=True, slots=True)
class QueueReport:
    vhost: str
    name: str
    messages: int


@dataclass(frozen=True, slots=True)
class Report:
    #: What stops a broker from starting.
    damage: list[Damage]
    #: An incomplete last commit. That is normal after a crash, and a start sets it aside.
    cut: Cut | None
    stopped_cleanly: bool
    exchanges: int
    bindings: int
    queues: list[QueueReport]


def check(path: Path, on_progress: OnProgress | None = None) -> Report:
    """Verify every checksum, changing nothing."""
    with _surveyed(path, on_progress) as (_, survey):
        counts = Counter[int]()
        for queue, lanes in survey.lanes.items():
            counts[queue] = sum(lane.count for lane in lanes.values())
        return _report(survey, counts)


def stored_topology(path: Path, on_progress: OnProgress | None = None) -> Topology:
    """The durable definitions that a broker would start with, changing nothing."""
    with _surveyed(path, on_progress) as (_, survey):
        survey.refuse_damage()
        return survey.topology()


def repair(path: Path, new_path: Path, on_progress: OnProgress | None = None) -> Report:
    """Copy all that is sound to `new_path`, and report what it holds. `path` is not changed."""

    def report(half: int, done: int, total: int) -> None:
        if on_progress is not None:
            on_progress(half * total + done, 2 * total)

    if new_path.exists() and not (new_path.is_dir() and not any(new_path.iterdir())):
        raise StoreError(f"{new_path} is not an empty directory; give repair a new one")
    with _surveyed(path, lambda done, total: report(0, done, total)) as (source, survey):
        survey.stopped_cleanly &= not survey.damage
        catalog = catalog_of(survey)
        make_directory(new_path)
        with closing(Directory(new_path)) as target:
            counts = Counter[int]()
            sealed: list[Segment] = []
            done, total = 0, sum(segment.size for segment in survey.segments)
            for segment in survey.segments:
                if segment.live:
                    compaction = Compaction([segment], catalog.ledgers)
                    compaction.output.name = framing.name_segment(len(sealed) + 1)
                    compaction.copy(source, target, skip_damaged=True)
                    sealed.append(compaction.output)
                    counts += compaction.copied
                done += segment.size
                report(1, done, total)
            head = framing.name_segment(len(sealed) + 1)
            manifest.install(target, head, catalog.manifest(sealed, head))
        return _report(survey, counts)


@contextmanager
def _surveyed(path: Path, on_progress: OnProgress | None) -> Iterator[tuple[Directory, Survey]]:
    try:
        with closing(Directory(path)) as directory:
            survey = Survey(directory, on_progress)
            if survey.is_new:
                raise StoreError(f"{path} is not a data directory: it has no manifest and no log")
            if survey.damage:
                _mend_topology(survey)
            yield directory, survey
    except OSError as error:
        raise StoreError(f"cannot work on {path}: {error}") from error


def _mend_topology(survey: Survey) -> None:
    """Make the definitions agree with each other, whichever records were lost."""
    # Of two with one name, the deletion of the earlier was lost.
    named: dict[tuple[type, str, str], int] = {}
    for identity, spec in sorted(survey.specs.items()):
        if not isinstance(spec, BindingSpec):
            earlier = named.get((type(spec), spec.vhost, spec.name))
            if earlier is not None:
                del survey.specs[earlier]
                survey.lanes.pop(earlier, None)
            named[type(spec), spec.vhost, spec.name] = identity

    def exists(kind: type, vhost: str, name: str) -> bool:
        return (kind, vhost, name) in named or (kind is ExchangeSpec and name.startswith("amq."))

    bound = set()
    for identity, spec in list(survey.specs.items()):
        if isinstance(spec, BindingSpec):
            destination = ExchangeSpec if spec.to_exchange else QueueSpec
            if (
                encode_spec(spec) in bound
                or not exists(ExchangeSpec, spec.vhost, spec.source)
                or not exists(destination, spec.vhost, spec.destination)
            ):
                del survey.specs[identity]
            bound.add(encode_spec(spec))

    for queue in sorted(survey.lanes.keys() - survey.specs.keys()):
        name = f"recovered.{queue}"
        while exists(QueueSpec, "/", name):
            name += ".again"
        top = max(survey.lanes[queue])
        survey.specs[queue] = QueueSpec("/", name, arguments={"x-max-priority": top} if top else {})


def _report(survey: Survey, counts: Counter[int]) -> Report:
    specs = survey.specs
    return Report(
        damage=survey.damage,
        cut=survey.cut,
        stopped_cleanly=survey.stopped_cleanly,
        exchanges=sum(isinstance(spec, ExchangeSpec) for spec in specs.values()),
        bindings=sum(isinstance(spec, BindingSpec) for spec in specs.values()),
        queues=[
            QueueReport(spec.vhost, spec.name, counts[identity])
            for identity, spec in specs.items()
            if isinstance(spec, QueueSpec)
        ],
    )
