"""Read a whole data directory, changing nothing. Recovery, `check` and `repair` all start here.

The scan goes on past damage and lists it. What to do about it is for the caller to say.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from amqpg.broker.model.registry import Definition
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec, QueueSpec, Topology
from amqpg.broker.model.timetable import Timetable
from amqpg.broker.store import framing, manifest, records
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.errors import StoreDamaged, StoreTooNew
from amqpg.broker.store.framing import FILE_HEADER, Span
from amqpg.broker.store.log_state import LogState
from amqpg.broker.store.messages import read_times
from amqpg.broker.store.outline import Outline
from amqpg.broker.store.remainders import FoundRemainder
from amqpg.broker.store.segments import Segment
from amqpg.broker.store.window import Window

OnProgress = Callable[[int, int], None]

#: A file that says that the directory is a backup. One that was interrupted has segments beyond its
#: manifest, which are no damage there.
BACKUP_MARKER = "amqpg-backup"

_LIMITS = {"x-message-ttl", "x-max-length", "x-max-length-bytes"}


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
    outline: Outline | None = None
    #: Of delayed messages, in place of an outline.
    timetable: Timetable | None = None


class Scan:
    def __init__(self, directory: Directory, on_progress: OnProgress | None = None) -> None:
        self.specs: dict[int, records.Spec] = {}
        self.definitions: dict[int, Definition] = {}
        self.remainders: dict[int, FoundRemainder] = {}
        self.next_id = 1
        #: By queue and priority. After damage, the queue's definition may be missing.
        self.subqueues: dict[int, dict[int, FoundSubqueue]] = {}
        #: For subqueues of which nothing else is known, the position below which all is gone.
        self.floors: dict[int, dict[int, int]] = {}
        self.clock_lead = 0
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
        #: The live placements of the segment that is being read, and the subqueues that they fill.
        self._offsets, self._lengths = array("Q"), array("I")
        self._holders: set[LogState] = set()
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
        found = Topology(definitions=list(self.definitions.values()))
        found.remainders.extend(each.remainder for each in self.remainders.values())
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
        if BACKUP_MARKER in self._sizes:  # last, and no later backup may overwrite a broker's work
            self.leftovers.append(BACKUP_MARKER)

        # First what is gone, so that the index never holds more than the live messages.
        for name in stateful:
            if name in self._sizes:
                with self._opened(name) as data:
                    self._replay(data, name)
        self._cut_down_remainders()

        done, total = 0, sum(self._sizes.get(name, 0) for name in expected)
        for name, size in expected.items():
            on_progress(done, total)
            if name in self._sizes:
                with self._opened(name) as data:
                    self._index(data, name, done, size)
                self._weigh(self.segments[-1])
                done += self._sizes[name]
            else:
                self.damage.append(Damage(name, 0, "the file is missing"))
        on_progress(total, total)

    def _cut_down_remainders(self) -> None:
        for queue, remainder in self.remainders.items():
            listed = {}
            for priority, bounds in remainder.left_out().items():
                listed[priority] = self._subqueue(queue, priority)
                listed[priority].log_state.settle(bounds)
            self.subqueues[queue] = listed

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

    @contextmanager
    def _opened(self, name: str) -> Iterator[Window]:
        with self._directory.opened(name) as file:
            data = Window(file, self._sizes[name])
            version = framing.version_of(data)
            if version is not None and version > framing.VERSION:
                raise StoreTooNew(
                    f"{self._directory.path / name} has format version {version}, and this amqpg"
                    f" reads up to {framing.VERSION}; upgrade amqpg"
                )
            yield data

    def _read_manifest(self, logs: list[str]) -> manifest.Files | None:
        if manifest.NAME not in self._sizes:
            # A crash during the very first start leaves at most an empty first segment.
            if BACKUP_MARKER in self._sizes:
                self.damage.append(Damage(manifest.NAME, 0, "the first backup did not finish"))
            elif any(self._has_commits(name) or framing.number_of(name) > 1 for name in logs):
                self.damage.append(Damage(manifest.NAME, 0, "the file is missing"))
            return None
        with self._opened(manifest.NAME) as data:
            found, damaged_at = manifest.find_copies(data[0 : len(data)])
        if damaged_at is not None:
            self.damage.append(Damage(manifest.NAME, damaged_at, "a checksum is wrong"))
        if not found:
            return None
        files = manifest.decode_files(found[0][1])
        for kind, body in found[1:]:
            self._apply(kind, body)
        self.next_id = self._deleted_below = files.next_id
        # A segment is written to only once a manifest names it, so this is no leftover of a crash.
        for name in () if BACKUP_MARKER in self._sizes else logs:
            if framing.number_of(name) > framing.number_of(files.head) and self._has_commits(name):
                self.damage.append(Damage(manifest.NAME, 0, f"it is older than {name}"))
                return None
        return files

    def _has_commits(self, name: str) -> bool:
        return self._sizes[name] > len(FILE_HEADER)

    def _replay(self, data: Window, name: str) -> None:
        for span in framing.split_commits(data, framing.mark_of(name)):
            if not span.sound and span.end == len(data):
                break  # a torn commit counts for nothing
            self.stopped_cleanly = False
            for kind, body in framing.split_records(data, span):
                # Half of a commit may add things, but must not remove any: the other half of a
                # dead-letter move may be the part that was lost.
                if span.sound or not self._needs_whole_commit(kind, body):
                    self._apply(kind, body)

    def _needs_whole_commit(self, kind: int, body: bytes) -> bool:
        if kind == records.DELETION:
            return records.decode_id(body) in self.remainders
        return kind in (records.PROGRESS, records.STOP)

    def _apply(self, kind: int, body: bytes) -> None:
        if kind == records.PROGRESS:
            self._note_progress(records.decode_progress(body))
        elif kind in (records.EXCHANGE, records.QUEUE, records.BINDING):
            identity, spec = records.decode_definition(kind, body)
            self.specs[identity] = spec
            self.next_id = max(self.next_id, identity + 1)
        elif kind == records.ENTRY:
            identity, definition = records.decode_entry(body)
            self.definitions[identity] = definition
            self.next_id = max(self.next_id, identity + 1)
        elif kind == records.REMAINDER:
            identity = records.decode_id(body)
            self.specs.pop(identity, None)
            self.remainders[identity] = FoundRemainder(body)
            self.next_id = max(self.next_id, identity + 1)
        elif kind == records.DELETION:
            identity = records.decode_id(body)
            self.remainders.pop(identity, None)
            self.definitions.pop(identity, None)
            self.specs.pop(identity, None)
            self.subqueues.pop(identity, None)
            self.floors.pop(identity, None)
            self._deleted.add(identity)
        elif kind == records.CLOCK:
            self.clock_lead = records.decode_clock(body)
        elif kind == records.STOP:
            self.stopped_cleanly = True

    def _note_progress(self, progress: records.Progress) -> None:
        queue, priority, delivered_below, bounds, returns = progress
        if self._was_deleted(queue):
            return
        # Most priorities that were ever used are empty, and should cost next to nothing.
        floor = self._floor(queue, priority)
        if len(bounds) == 2 and bounds[0] <= floor and delivered_below <= bounds[1] and not returns:
            self.floors.setdefault(queue, {})[priority] = max(floor, bounds[1])
            self.next_id = max(self.next_id, queue + 1)
        else:
            self._subqueue(queue, priority).log_state.replay(progress)

    def _was_deleted(self, queue: int) -> bool:
        if queue in self.specs or queue in self.remainders:
            return False
        return queue < self._deleted_below or queue in self._deleted

    def _floor(self, queue: int, priority: int) -> int:
        """-1 if more than a floor is known."""
        if priority in self.subqueues.get(queue, ()):
            return -1
        return self.floors.get(queue, {}).get(priority, 0)

    def _subqueue(self, queue: int, priority: int) -> FoundSubqueue:
        self.next_id = max(self.next_id, queue + 1)
        subqueues = self.subqueues.setdefault(queue, {})
        if priority not in subqueues:
            log_state = LogState(queue, priority)
            log_state.settle([0, self.floors.get(queue, {}).pop(priority, 0)])
            subqueues[priority] = FoundSubqueue(log_state)
        return subqueues[priority]

    def _index(self, data: Window, name: str, start: int, sealed_size: int | None) -> None:
        """Verify one file, and add its live messages to their subqueues."""
        segment = Segment(name, start, len(data))
        self.segments.append(segment)
        self.last_commit = None
        if sealed_size is not None and len(data) != sealed_size:
            problem = f"the file has {len(data)} bytes, not {sealed_size}"
            self.damage.append(Damage(name, min(len(data), sealed_size), problem))
        elif not framing.version_of(data):
            if sealed_size is None and data.find(framing.mark_of(name), 0) < 0:
                self._note_cut(segment, 0)
                return
            self.damage.append(Damage(name, 0, "the file's header is wrong"))

        messages = data.another()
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
                    self._place(records.decode_placement(body), segment, messages)

    def _note_cut(self, segment: Segment, offset: int) -> None:
        if offset < segment.size:
            self.cut = Cut(segment.name, offset, segment.size - offset)
            self.stopped_cleanly = False
        segment.size = offset

    def _place(self, placement: records.Placement, segment: Segment, data: Window) -> None:
        queue, priority, positions, offsets, lengths, body_sizes = placement
        if self._was_deleted(queue) or positions[-1] < self._floor(queue, priority):
            return
        if queue in self.remainders and priority not in self.subqueues[queue]:
            return
        subqueue = self._subqueue(queue, priority)
        log_state = subqueue.log_state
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
        if not positions:
            return
        log_state.index.extend(positions, [segment.start + offset for offset in offsets], lengths)
        self._offsets.extend(offsets)
        self._lengths.extend(lengths)
        self._holders.add(log_state)

        spec = self.specs.get(queue)
        if isinstance(spec, QueueSpec) and spec.delays_for:
            timetable = subqueue.timetable = subqueue.timetable or Timetable()
            for position, offset in zip(positions, offsets, strict=True):
                timetable.add(read_times(data, offset)[0], position)
        elif queue not in self.remainders:
            # With its first message outlined, an idle queue need not be read at all.
            limited = spec is not None and not _LIMITS.isdisjoint(spec.arguments)
            outlined = len(positions) if limited or read_times(data, offsets[0])[1] >= 0 else 0
            for at in range(outlined or not subqueue.count):
                subqueue.outline = subqueue.outline or Outline()
                subqueue.outline.add(positions[at], body_sizes[at], *read_times(data, offsets[at]))
        subqueue.count += len(positions)
        subqueue.size += sum(body_sizes)

    def _weigh(self, segment: Segment) -> None:
        offsets, lengths = self._offsets, self._lengths
        if len(self._holders) < 2:
            segment.retain(sum(lengths), len(offsets), {})
        else:
            shares = {offset: count - 1 for offset, count in Counter(offsets).items() if count > 1}
            size = sum(dict(zip(offsets, lengths, strict=True)).values())
            segment.retain(size, len(offsets), shares)
        self._offsets, self._lengths, self._holders = array("Q"), array("I"), set()
