"""Reclaim space: checkpoints drop dead files, and compactions make sparse files dead."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from amqpg.broker.store.cache import Cache
from amqpg.broker.store.compaction import Compaction
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.recovery import Recovery
from amqpg.broker.store.segments import Segment
from amqpg.broker.store.steps import Sequencer, Steps
from amqpg.broker.store.worker import Workers, is_shortage

_SPARE_FILES = 16
_SECONDS_AFTER_SHORTAGE = 1.0
#: On a disk that is nearly full, a checkpoint is worth making for this much.
_SMALL_GAIN = 8 << 10


class Reclaimer:
    def __init__(
        self,
        directory: Directory,
        recovery: Recovery,
        workers: Workers,
        sequencer: Sequencer,
        cache: Cache,
        on_change: Callable[[], None],
    ) -> None:
        self._directory = directory
        self._catalog = recovery.catalog
        self._segments = recovery.segments
        self._space = recovery.space
        self._segment_size = recovery.space.segment_size
        self._writer = recovery.writer
        self._workers = workers
        self._sequencer = sequencer
        self._cache = cache
        self._on_change = on_change
        self._checkpointing = False
        self._compacting = False
        self._compact_after = 0.0
        self.checkpoints = 0
        self.compactions = 0

    def consider(self, pressed: bool) -> Steps:
        """Start what is due. Call it right after a seal, when the catalog is what the log says.

        `pressed` means that publishes are being refused for lack of room.
        """
        if self._checkpointing:  # until then, the last sealed segment may not be whole on disk
            return
        segments, head = self._segments, self._segments.head
        droppable = segments.dead + (0 if head.live else head.size)
        # It grows with the manifest, so that a large topology does not dominate what is written.
        every = max(self._segment_size, 2 * self._space.manifest_size)
        worthwhile = self._segment_size // 4
        if self._space.is_low:
            worthwhile = min(worthwhile, _SMALL_GAIN + self._space.manifest_size)
        if (
            max(head.size, droppable) >= every
            or segments.replaced
            or (pressed and droppable >= worthwhile)
        ):
            yield from self._catalog.prepare_manifest()
            self._checkpoint()
        elif not self._compacting and (pressed or self._is_wasteful()):
            yield from self._compact()

    def _is_wasteful(self) -> bool:
        """Only the whole log counts: a segment that is merely half drained will soon be dead."""
        segments, head = self._segments, self._segments.head
        size = segments.size - segments.dead - head.size
        return (
            size > 2 * (segments.live - head.live) + self._segment_size
            or len(segments.ordered) > 4 * size // self._segment_size + _SPARE_FILES
        )

    def _checkpoint(self) -> None:
        dropped = self._segments.roll()
        head = self._segments.head.name
        payload = self._catalog.manifest(self._segments.ordered[:-1], head)
        self._space.manifest_size = 2 * len(payload)
        self._checkpointing = True
        self._workers.writing.submit(
            partial(self._writer.checkpoint, head, payload), partial(self._checkpointed, dropped)
        )

    def _checkpointed(self, dropped: list[Segment], _: None) -> None:
        self._checkpointing = False
        self.checkpoints += 1
        # The reading thread passes each removal on, so it comes after every read that was aimed at
        # the file, and delays no later one.
        for segment in dropped:
            removal = partial(self._directory.remove, segment.name)
            self._workers.reading.submit(partial(self._workers.compacting.submit, removal))
        self._on_change()

    def _compact(self) -> Steps:
        if time.monotonic() < self._compact_after:
            return
        group = self._segments.sparsest(self._segment_size // 2)
        if not group or not self._space.fits(sum(each.live for each in group), with_reserve=False):
            return
        for segment in group:
            segment.pinned = True
        compaction = Compaction(group)
        yield from compaction.plan(list(self._catalog.log_states))
        self._compacting = True
        self._workers.compacting.submit(
            partial(self._copy, compaction), partial(self._compacted, compaction)
        )

    def _copy(self, compaction: Compaction) -> bool:
        try:
            compaction.copy(self._directory, self._directory)
        except OSError as error:
            if not is_shortage(error):
                raise
            self._directory.remove(compaction.output.name)  # commits need the room more
            return False
        return True

    def _compacted(self, compaction: Compaction, copied: bool) -> None:
        self._sequencer.add(self._swap_in(compaction, copied))

    def _swap_in(self, compaction: Compaction, copied: bool) -> Steps:
        if copied:
            self._cache.pause()
            yield from compaction.relocate()
            self._segments.replace(compaction.group, compaction.output)
            self.compactions += 1
            self._cache.resume()
        else:
            self._segments.unpin(compaction.group)
            self._compact_after = time.monotonic() + _SECONDS_AFTER_SHORTAGE
        self._compacting = False
        self._on_change()
