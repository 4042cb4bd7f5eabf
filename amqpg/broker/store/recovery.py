"""Bring a scanned directory to where a new head can be written."""

from __future__ import annotations

import logging
import os

from amqpg.broker.store import framing, manifest
from amqpg.broker.store.catalog import Catalog
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.scan import Cut, Scan
from amqpg.broker.store.segments import Segment, Segments

log = logging.getLogger("amqpg.broker.store")


def recover(directory: Directory, scan: Scan) -> tuple[Catalog, Segments]:
    """End with a checkpoint. A crash at any step leaves a directory that recovers the same."""
    scan.refuse_damage()
    if scan.cut:
        _keep_aside(directory, scan.cut)
    if scan.segments:
        _secure_head(directory, scan)

    catalog = catalog_of(scan)
    segments = Segments(scan.segments or [Segment(framing.name_segment(0), 0, 0)])
    dropped = segments.roll()
    head = segments.head.name
    manifest.install(directory, head, catalog.manifest(segments.ordered[:-1], head))
    for name in scan.leftovers + [segment.name for segment in dropped]:
        directory.remove(name)
    return catalog, segments


def catalog_of(scan: Scan) -> Catalog:
    catalog = Catalog()
    catalog.next_id = scan.next_id
    for identity, spec in scan.specs.items():
        catalog.define(identity, spec)
    for subqueues in scan.subqueues.values():
        for subqueue in subqueues.values():
            log_state = subqueue.log_state
            # New messages must not get a position that is already gone or delivered.
            log_state.placed_below = max(
                log_state.placed_below, log_state.delivered_below, *log_state.gone.bounds()[-1:]
            )
            if not scan.stopped_cleanly:
                # A delivery does not wait for the disk, so any message may have been delivered.
                log_state.delivered_below = log_state.placed_below
            catalog.log_states.add(log_state)
    return catalog


def _keep_aside(directory: Directory, cut: Cut) -> None:
    name = f"{cut.file}.{cut.offset}.cut"
    with directory.opened(cut.file) as file:
        directory.create(name, file.read(cut.offset, cut.size))
    directory.sync()
    log.warning(
        "%s ends in an incomplete commit at offset %d; its %d bytes are kept in %s",
        directory.path / cut.file,
        cut.offset,
        cut.size,
        name,
    )


def _secure_head(directory: Directory, scan: Scan) -> None:
    """Make sure that what we read is on the disk, and not only in the page cache."""
    head = scan.segments[-1]
    with directory.opened(head.name, os.O_RDWR) as file:
        if scan.cut:
            file.truncate(scan.cut.offset)
        if last := scan.last_commit:
            # If its sync failed, its pages count as clean, and only a new write makes them dirty.
            file.write(last.start, file.read(last.start, last.end - last.start))
        file.sync()
