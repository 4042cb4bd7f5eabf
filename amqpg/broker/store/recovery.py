"""Bring a scanned directory to where a new head can be written."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Callable
from functools import partial

from amqpg.broker.store import framing, records
from amqpg.broker.store.catalog import Catalog
from amqpg.broker.store.directory import Directory, File
from amqpg.broker.store.scan import Cut, Scan
from amqpg.broker.store.segments import Segment, Segments
from amqpg.broker.store.space import Space
from amqpg.broker.store.window import Window
from amqpg.broker.store.worker import is_out_of_space
from amqpg.broker.store.writer import Writer

log = logging.getLogger("amqpg.broker.store")


class Recovery:
    """It ends with a checkpoint. A crash at any step leaves a directory that recovers the same.

    That checkpoint is also the whole migration from format 1, whose segments are read as they are.

    On a full disk the steps that are left go to the writer, ahead of any commit. Messages can be
    read and delivered meanwhile.
    """

    def __init__(self, directory: Directory, scan: Scan, max_bytes: int | None) -> None:
        scan.refuse_damage()
        self.space = Space(directory, max_bytes)
        self.writer = Writer(directory, self.space)
        self.catalog = catalog_of(scan)
        self.segments = Segments(scan.segments[:] or [Segment(framing.name_segment(0), 0, 0)])
        #: The steps that are left, each of which can be repeated, and why.
        self.unfinished: deque[Callable[[], None]] = deque()
        self.shortage: OSError | None = None

        if scan.cut:
            _report_cut(directory, scan.cut)
            self._plan(partial(_keep_aside, directory, scan.cut))
        if scan.segments:
            self._plan(partial(_secure_head, directory, scan))
        dropped = self.segments.roll()
        head = self.segments.head.name
        payload = self.catalog.manifest(self.segments.ordered[:-1], head)
        self.space.manifest_size = 2 * len(payload)
        self.unfinished.append(partial(self.writer.checkpoint, head, payload))
        for name in scan.leftovers + [segment.name for segment in dropped]:
            self.unfinished.append(partial(directory.remove, name))
        try:
            while self.unfinished:
                self.unfinished[0]()
                self.unfinished.popleft()
        except OSError as error:
            if not is_out_of_space(error) or not scan.segments:  # a new one has nothing to offer
                raise
            self.shortage = error
        self.space.measure()

    def _plan(self, write: Callable[[], None]) -> None:
        self.unfinished.append(partial(self.space.with_reserve, write))


def catalog_of(scan: Scan) -> Catalog:
    catalog = Catalog()
    catalog.next_id = scan.next_id
    catalog.clock_lead = scan.clock_lead
    for identity, spec in scan.specs.items():
        catalog.apply(identity, records.encode_definition(identity, spec))
    for identity, definition in scan.definitions.items():
        catalog.apply(identity, records.encode_entry(identity, definition))
    for identity, remainder in scan.remainders.items():
        catalog.apply(identity, remainder.record())
    for queue, floors in scan.floors.items():
        for priority, floor in floors.items():
            catalog.set_floor(queue, priority, floor)
    for subqueues in scan.subqueues.values():
        for subqueue in subqueues.values():
            log_state = subqueue.log_state
            # New messages must not get a position that is already gone or delivered.
            log_state.placed_below = log_state.keeps_below = max(
                log_state.placed_below, log_state.delivered_below, *log_state.gone.bounds()[-1:]
            )
            if not scan.stopped_cleanly:
                # A delivery does not wait for the disk, so any message may have been delivered.
                log_state.delivered_below = log_state.placed_below
            if subqueue.count:
                catalog.log_states.add(log_state)
            else:
                catalog.set_floor(log_state.queue, log_state.priority, log_state.placed_below)
    return catalog


def _name_aside(cut: Cut) -> str:
    return f"{cut.file}.{cut.offset}.cut"


def _report_cut(directory: Directory, cut: Cut) -> None:
    text = "%s ends in an incomplete commit at offset %d; its %d bytes are kept in %s"
    log.warning(text, directory.path / cut.file, cut.offset, cut.size, _name_aside(cut))


def _keep_aside(directory: Directory, cut: Cut) -> None:
    with directory.opened(cut.file) as file, directory.created(_name_aside(cut)) as aside:
        _copy(file, cut.offset, cut.offset + cut.size, aside, 0)
    directory.sync()


def _secure_head(directory: Directory, scan: Scan) -> None:
    """Make sure that what we read is on the disk, and not only in the page cache."""
    head = scan.segments[-1]
    with directory.opened(head.name, os.O_RDWR) as file:
        if scan.cut:
            file.truncate(scan.cut.offset)
        if last := scan.last_commit:
            # If its sync failed, its pages count as clean, and only a new write makes them dirty.
            _copy(file, last.start, last.end, file, last.start)
        file.sync()


def _copy(source: File, start: int, stop: int, target: File, offset: int) -> None:
    for piece in framing.in_pieces(Window(source, stop), start, stop):
        target.write(offset, piece)
        offset += len(piece)
