"""Bring a surveyed directory to where a new head can be written."""

from __future__ import annotations

import logging
import os

from amqpg.broker.store import framing, manifest
from amqpg.broker.store.catalog import Catalog
from amqpg.broker.store.directory import Directory
from amqpg.broker.store.segments import Segment, Segments
from amqpg.broker.store.survey import Cut, Survey

log = logging.getLogger("amqpg.broker.store")


def recover(directory: Directory, survey: Survey) -> tuple[Catalog, Segments]:
    """End with a checkpoint. A crash at any step leaves a directory that recovers the same."""
    survey.refuse_damage()
    if survey.cut:
        _keep_aside(directory, survey.cut)
    if survey.segments:
        _secure_head(directory, survey)

    catalog = catalog_of(survey)
    segments = Segments(survey.segments or [Segment(framing.name_segment(0), 0, 0)])
    dropped = segments.roll()
    head = segments.head.name
    manifest.install(directory, head, catalog.manifest(segments.ordered[:-1], head))
    for name in survey.leftovers + [segment.name for segment in dropped]:
        directory.remove(name)
    return catalog, segments


def catalog_of(survey: Survey) -> Catalog:
    catalog = Catalog()
    catalog.next_id = survey.next_id
    for identity, spec in survey.specs.items():
        catalog.define(identity, spec)
    for lanes in survey.lanes.values():
        for lane in lanes.values():
            ledger = lane.ledger
            # New messages must not get a position that is already gone or delivered.
            ledger.placed_below = max(
                ledger.placed_below, ledger.delivered_below, *ledger.gone.bounds()[-1:]
            )
            if not survey.stopped_cleanly:
                # A delivery does not wait for the disk, so any message may have been delivered.
                ledger.delivered_below = ledger.placed_below
            catalog.ledgers.add(ledger)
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


def _secure_head(directory: Directory, survey: Survey) -> None:
    """Make sure that what we read is on the disk, and not only in the page cache."""
    head = survey.segments[-1]
    with directory.opened(head.name, os.O_RDWR) as file:
        if survey.cut:
            file.truncate(survey.cut.offset)
        if last := survey.last_commit:
            # If its sync failed, its pages count as clean, and only a new write makes them dirty.
            file.write(last.start, file.read(last.start, last.end - last.start))
        file.sync()
