"""Examine a stopped broker's data directory, and repair a damaged one into a new directory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from amqpg.broker.model.arguments import DELAYED
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec, Topology
from amqpg.broker.store import framing, manifest
from amqpg.broker.store.compaction import Compaction
from amqpg.broker.store.directory import Directory, make_directory
from amqpg.broker.store.errors import StoreError
from amqpg.broker.store.records import encode_spec
from amqpg.broker.store.recovery import catalog_of
from amqpg.broker.store.scan import Cut, Damage, OnProgress, Scan
from amqpg.broker.store.segments import Segment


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
    #: How many vhosts, users, policies and so on are stored, by section.
    definitions: dict[str, int]
    #: Deleted queues, with the messages that they have yet to dead-letter.
    remainders: list[QueueReport]


def check(path: Path, on_progress: OnProgress | None = None) -> Report:
    """Verify every checksum, changing nothing."""
    with _scanned(path, on_progress) as (_, scan):
        counts = Counter[int]()
        for queue, subqueues in scan.subqueues.items():
            counts[queue] = sum(subqueue.count for subqueue in subqueues.values())
        return _report(scan, counts)


def stored_topology(path: Path, on_progress: OnProgress | None = None) -> Topology:
    """The durable definitions that a broker would start with, changing nothing."""
    with _scanned(path, on_progress) as (_, scan):
        scan.refuse_damage()
        return scan.topology()


def repair(path: Path, new_path: Path, on_progress: OnProgress | None = None) -> Report:
    """Copy all that is sound to `new_path`, and report what it holds. `path` is not changed."""

    def report(half: int, done: int, total: int) -> None:
        if on_progress is not None:
            on_progress(half * total + done, 2 * total)

    if new_path.exists() and not (new_path.is_dir() and not any(new_path.iterdir())):
        raise StoreError(f"{new_path} is not an empty directory; give repair a new one")
    with _scanned(path, lambda done, total: report(0, done, total)) as (source, scan):
        scan.stopped_cleanly &= not scan.damage
        catalog = catalog_of(scan)
        make_directory(new_path)
        with closing(Directory(new_path)) as target:
            counts = Counter[int]()
            sealed: list[Segment] = []
            done, total = 0, sum(segment.size for segment in scan.segments)
            for segment in scan.segments:
                if segment.live:
                    compaction = Compaction([segment])
                    for _ in compaction.plan(list(catalog.log_states)):
                        pass
                    compaction.output.name = framing.name_segment(len(sealed) + 1)
                    compaction.copy(source, target, skip_damaged=True)
                    sealed.append(compaction.output)
                    counts += compaction.copied
                done += segment.size
                report(1, done, total)
            head = framing.name_segment(len(sealed) + 1)
            manifest.install(target, head, catalog.manifest(sealed, head))
        return _report(scan, counts)


@contextmanager
def _scanned(path: Path, on_progress: OnProgress | None) -> Iterator[tuple[Directory, Scan]]:
    try:
        with closing(Directory(path)) as directory:
            scan = Scan(directory, on_progress)
            if scan.is_new:
                raise StoreError(f"{path} is not a data directory: it has no manifest and no log")
            if scan.damage:
                _mend_topology(scan)
            yield directory, scan
    except OSError as error:
        raise StoreError(f"cannot work on {path}: {error}") from error


def _mend_topology(scan: Scan) -> None:
    """Make the definitions agree with each other, whichever records were lost."""
    # Of two with one name, the deletion of the earlier was lost.
    named: dict[tuple[type, str, str], int] = {}
    for identity, spec in sorted(scan.specs.items()):
        if not isinstance(spec, BindingSpec):
            earlier = named.get((type(spec), spec.vhost, spec.name))
            if earlier is not None:
                del scan.specs[earlier]
                scan.subqueues.pop(earlier, None)
            named[type(spec), spec.vhost, spec.name] = identity

    latest = {(each.section, each.key): at for at, each in sorted(scan.definitions.items())}
    scan.definitions = {identity: scan.definitions[identity] for identity in latest.values()}

    # Delayed messages whose exchange is lost go into a queue, as if their own definition were.
    for identity, spec in list(scan.specs.items()):
        if isinstance(spec, QueueSpec) and spec.delays_for:
            exchange = scan.specs.get(named.get((ExchangeSpec, spec.vhost, spec.delays_for), 0))
            if not isinstance(exchange, ExchangeSpec) or exchange.type != DELAYED:
                del scan.specs[identity]

    bound = set()
    for identity, spec in list(scan.specs.items()):
        if isinstance(spec, BindingSpec):
            if encode_spec(spec) in bound:
                del scan.specs[identity]
            bound.add(encode_spec(spec))

    for queue in sorted(scan.subqueues.keys() - scan.specs.keys() - scan.remainders.keys()):
        name = f"recovered.{queue}"
        while (QueueSpec, "/", name) in named:
            name += ".again"
        top = max(scan.subqueues[queue])
        scan.specs[queue] = QueueSpec("/", name, arguments={"x-max-priority": top} if top else {})


def _report(scan: Scan, counts: Counter[int]) -> Report:
    specs = scan.specs
    return Report(
        damage=scan.damage,
        cut=scan.cut,
        stopped_cleanly=scan.stopped_cleanly,
        exchanges=sum(isinstance(spec, ExchangeSpec) for spec in specs.values()),
        bindings=sum(isinstance(spec, BindingSpec) for spec in specs.values()),
        queues=[
            QueueReport(spec.vhost, spec.name, counts[identity])
            for identity, spec in specs.items()
            if isinstance(spec, QueueSpec)
        ],
        definitions=dict(Counter(each.section for each in scan.definitions.values())),
        remainders=[
            QueueReport(each.remainder.vhost, each.remainder.name, counts[identity])
            for identity, each in scan.remainders.items()
        ],
    )
