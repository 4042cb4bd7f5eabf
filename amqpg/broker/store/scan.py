"""Read a whole data directory, changing nothing. Recovery, `check` and `repair` all start here.

The scan goes on past damage and lists it. What to do about it is for the caller to say.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec, Topology
from amqpg.broker.store import framing, manifest, records
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.errors import StoreDamaged, StoreTooNew
from amqpg.broker.store.framing import FILE_HEADER, Span
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.segments import Segment, weigh

OnProgress = Callable[[int, int], None]


@dataclass(frozen=True, slots=True)
class Damage:
    file: str
    offset: int
    problem: str


@dataclass(frozen=True, slots=True)
class Cut:
    """The end of the head, where a commit was being written."""

    file: str
    offset: int
    size: int


@dataclass(slots=True)
class FoundSubqueue:
    log_state: LogState
    count: int = 0
    size: int = 0


class Scan:
    def __init__(self, directory: Directory, on_progress: OnProgress | None = None) -> None:
        self.specs: dict[int, records.Spec] = {}
        self.next_id = 1
        #: By queue and priority. After damage, the queue's definition may be missing.
        self.subqueues: dict[int, dict[int, FoundSubqueue]] = {}
        self.segments: list[Segment] = []
        #: Segments that a crash left behind and the manifest does not name.
        self.leftovers: list[str] = []
        self.damage: list[Damage] = []
        self.cut: Cut | None = None
        #: The last sound commit of the head.
        self.last_commit: Span | None = None
        self.stopped_cleanly = False

        self._directory = directory
        self._sizes = directory.sizes()
        self._deleted: set[int] = set()
        self._deleted_below = 0
        self._read_all(on_progress or (lambda done, total: None))
        self._drop_dead_bindings()

    @property
    def is_new(self) -> bool:
        return manifest.NAME not in self._sizes and not self.damage

    def refuse_damage(self) -> None:
        if self.damage:
            first = self.damage[0]
            raise StoreDamaged(
                f"{self._directory.path / first.file} is damaged at offset {first.offset}:"
                f" {first.problem}; nothing was changed;"
                " see `amqpg store check` and `amqpg store repair`"
            )

    def topology(self) -> Topology:
        found = Topology()
        for spec in self.specs.values():
            if isinstance(spec, ExchangeSpec):
                found.exchanges.append(spec)
            elif isinstance(spec, QueueSpec):
                found.queues.append(spec)
            else:
                found.bindings.append(spec)
        return found

    def _read_all(self, on_progress: OnProgress) -> None:
        logs = sorted(name for name in self._sizes if framing.SEGMENT_NAME.fullmatch(name))
        files = self._read_manifest(logs)
        expected: dict[str, int | None] = {}  # the head has no size to expect
        stateful = []
        if files is not None:
            expected = {**files.sealed, files.head: None}
            stateful = [files.head]
        elif self.damage and logs:  # with no manifest, any file may hold definitions and acks
            expected = {name: self._sizes[name] for name in logs} | {logs[-1]: None}
            stateful = logs
        self.leftovers = [name for name in logs if name not in expected]

        # First what is gone, so that the index never holds more than the live messages.
        for name in stateful:
            if name in self._sizes:
                self._replay(self._read(name), name)

        done, total = 0, sum(self._sizes.get(name, 0) for name in expected)
        for name, size in expected.items():
            on_progress(done, total)
            if name in self._sizes:
                self._index(name, done, size)
                done += self._sizes[name]
            else:
                self.damage.append(Damage(name, 0, "the file is missing"))
        on_progress(total, total)

    def _drop_dead_bindings(self) -> None:
        """A binding may be deleted later than its queue or exchange, or a stop may come first.

        It is dead if either end is missing, or has been declared again since, with a higher id.
        """
        ids = {
            (isinstance(spec, ExchangeSpec), spec.vhost, spec.name): identity
            for identity, spec in self.specs.items()
            if not isinstance(spec, BindingSpec)
        }
        for identity, spec in list(self.specs.items()):
            if isinstance(spec, BindingSpec):
                for is_exchange, name in (True, spec.source), (spec.to_exchange, spec.destination):
                    predeclared = is_exchange and name.startswith("amq.")
                    end = ids.get((is_exchange, spec.vhost, name), identity)
                    if not predeclared and end >= identity:
                        self.specs.pop(identity, None)

    def _read(self, name: str) -> bytes:
        data = self._directory.read(name, self._sizes[name])
        version = framing.version_of(data)
        if version is not None and version > framing.VERSION:
            raise StoreTooNew(
                f"{self._directory.path / name} has format version {version}, and this amqpg"
                f" reads up to {framing.VERSION}; upgrade amqpg"
            )
        return data

    def _read_manifest(self, logs: list[str]) -> manifest.Files | None:
        if manifest.NAME not in self._sizes:
            # A crash during the very first start leaves at most an empty first segment.
            if any(self._has_commits(name) or framing.number_of(name) > 1 for name in logs):
                self.damage.append(Damage(manifest.NAME, 0, "the file is missing"))
            return None
        found, damaged_at = manifest.find_copies(self._read(manifest.NAME))
        if damaged_at is not None:
            self.damage.append(Damage(manifest.NAME, damaged_at, "a checksum is wrong"))
        if not found:
            return None
        files = manifest.decode_files(found[0][1])
        for kind, body in found[1:]:
            self._apply(kind, body)
        self.next_id = self._deleted_below = files.next_id
        # A segment is written to only once a manifest names it, so this is no leftover of a crash.
        for name in logs:
            if framing.number_of(name) > framing.number_of(files.head) and self._has_commits(name):
                self.damage.append(Damage(manifest.NAME, 0, f"it is older than {name}"))
                return None
        return files

    def _has_commits(self, name: str) -> bool:
        return self._sizes[name] > len(FILE_HEADER)

    def _replay(self, data: bytes, name: str) -> None:
        for span in framing.split_commits(data, framing.mark_of(name)):
            if not span.sound and span.end == len(data):
                break  # a torn commit counts for nothing
            self.stopped_cleanly = False
            for kind, body in framing.split_records(data, span):
                # Half of a commit may add things, but must not remove any: the other half of a
                # dead-letter move may be the part that was lost.
                if span.sound or kind not in (records.PROGRESS, records.STOP):
                    self._apply(kind, body)

    def _apply(self, kind: int, body: bytes) -> None:
        if kind == records.PROGRESS:
            progress = records.decode_progress(body)
            if subqueue := self._subqueue(progress.queue, progress.priority):
                subqueue.log_state.replay(progress)
        elif kind in (records.EXCHANGE, records.QUEUE, records.BINDING):
            identity, spec = records.decode_definition(kind, body)
            self.specs[identity] = spec
            self.next_id = max(self.next_id, identity + 1)
        elif kind == records.DELETION:
            identity = records.decode_id(body)
            self.specs.pop(identity, None)
            self.subqueues.pop(identity, None)
            self._deleted.add(identity)
        elif kind == records.STOP:
            self.stopped_cleanly = True

    def _subqueue(self, queue: int, priority: int) -> FoundSubqueue | None:
        if queue not in self.specs and (queue < self._deleted_below or queue in self._deleted):
            return None
        self.next_id = max(self.next_id, queue + 1)
        subqueues = self.subqueues.setdefault(queue, {})
        if priority not in subqueues:
            subqueues[priority] = FoundSubqueue(LogState(queue, priority))
        return subqueues[priority]

    def _index(self, name: str, start: int, sealed_size: int | None) -> None:
        """Verify one file, and add its live messages to their subqueues."""
        data = self._read(name)
        segment = Segment(name, start, len(data))
        self.segments.append(segment)
        self.last_commit = None
        if sealed_size is not None and len(data) != sealed_size:
            problem = f"the file has {len(data)} bytes, not {sealed_size}"
            self.damage.append(Damage(name, min(len(data), sealed_size), problem))
        elif not framing.version_of(data):
            if sealed_size is None and framing.mark_of(name) not in data:
                self._note_cut(segment, 0)
                return
            self.damage.append(Damage(name, 0, "the file's header is wrong"))

        for span in framing.split_commits(data, framing.mark_of(name)):
            if span.sound:
                self.last_commit = span
            elif sealed_size is None and span.end == len(data):
                self._note_cut(segment, span.start)
                return
            else:
                self.damage.append(Damage(name, span.start, "a commit fails its checksum"))
            for kind, body in framing.split_records(data, span):
                if kind == records.PLACEMENT:
                    self._place(records.decode_placement(body), segment)

    def _note_cut(self, segment: Segment, offset: int) -> None:
        if offset < segment.size:
            self.cut = Cut(segment.name, offset, segment.size - offset)
            self.stopped_cleanly = False
        segment.size = offset

    def _place(self, placement: records.Placement, segment: Segment) -> None:
        subqueue = self._subqueue(placement.queue, placement.priority)
        if subqueue is None:
            return
        log_state = subqueue.log_state
        _, _, positions, offsets, lengths, body_sizes = placement
        # Only without a manifest can a position come twice: in a file and in its compacted copy.
        first, stop, seen = positions[0], positions[-1] + 1, log_state.placed_below
        log_state.placed_below = max(seen, stop)
        if log_state.gone.covers(first, stop):
            return
        if first < seen or not log_state.gone.avoids(first, stop):
            live = [at for at, p in enumerate(positions) if p >= seen and p not in log_state.gone]
            positions, offsets, lengths, body_sizes = (
                [column[at] for at in live] for column in (positions, offsets, lengths, body_sizes)
            )
        log_state.index.extend(positions, [segment.start + offset for offset in offsets], lengths)
        segment.live += weigh(lengths)
        subqueue.count += len(positions)
        subqueue.size += sum(body_sizes)
