"""Subscribers on PostgreSQL and our broker: ours beside its peers, and two of ours beside one.

This process holds the stopwatch, and judges by what the tables and the queue contain.
"""

import contextlib
import time
from functools import partial

import sqlalchemy as sa

from tests.benchmarks import machine, programs, relays
from tests.benchmarks.driver import open_channel, verify
from tests.benchmarks.relay_work import Events
from tests.benchmarks.results import Comparison, Cost
from tests.benchmarks.rig import US
from tests.benchmarks.subscriber_work import BATCH, QUEUE, TYPE, effects, inbox, metadata
from tests.support.databases import fresh_database
from tests.support.waiting import eventually

KEYS = 500
SINGLY, IN_BATCHES = "subscriber_ours.singly", "subscriber_ours.in_batches"
LOOP, LOOP_IN_BATCHES = "subscriber_peers.loop", "subscriber_peers.loop_in_batches"
SESSIONS, CEILING = "subscriber_peers.loop_on_sessions", "subscriber_peers.ceiling"
FASTSTREAM = "subscriber_peers.with_faststream"  # which has no keys, and so no order to check
EVENTS = {SINGLY: 4000, LOOP: 5000, FASTSTREAM: 3000, IN_BATCHES: 20_000, LOOP_IN_BATCHES: 20_000}
EVENTS |= {SESSIONS: 5000, CEILING: 4000}


def on_backlog(rig, *, fsync):
    server = rig.postgresql if fsync else rig.postgresql_without_fsync
    runs = rig.alternate({name: partial(_drain, rig, server, name) for name in EVENTS}, 3)
    rates = {name: [cost.per_second for cost in costs] for name, costs in runs.items()}
    for work, ours, name, peer, target in [
        ("one event a transaction", SINGLY, "a plain loop", LOOP, 0.7),
        ("the same, beside a loop on a `Session`", SINGLY, "that loop", SESSIONS, None),
        ("the same, beside its ceiling", SINGLY, "sessions and dedup rows alone", CEILING, None),
        ("the same, beside a framework", SINGLY, "FastStream, unordered", FASTSTREAM, None),
        (f"`batch={BATCH}`", IN_BATCHES, "a plain loop", LOOP, 3),
        ("the same, beside a loop that batches", IN_BATCHES, "that loop", LOOP_IN_BATCHES, None),
    ]:
        yield Comparison(
            f"Subscriber, `fsync={'on' if fsync else 'off'}`: {work}",
            {US: rates[ours], name: rates[peer]},
            "events/s",
            None if fsync else target,
        )


def alone(subscriber, rig):
    yield _drain(rig, rig.postgresql_without_fsync, subscriber)


def _drain(rig, server, subscriber):
    events = Events(TYPE, rig.sized(EVENTS[subscriber]), KEYS)
    with _prepared(rig, server, events) as (start, channel, database):
        if subscriber in (SINGLY, IN_BATCHES, FASTSTREAM):
            channel.peer.write(relays.encoded(channel, events))
            channel.declare(QUEUE, durable=True)  # so that the broker has stored them
            verify("events in the queue", channel.depth(QUEUE), events.count)
        with start(subscriber, patched=subscriber in (SINGLY, IN_BATCHES, CEILING)) as child:
            child.next_report()
            used, started = machine.watch_cpu(child.pid, database), time.perf_counter()
            child.next_report()
            _await_effects(database, events, interval=0.002)
            seconds = time.perf_counter() - started
            cpu = dict(zip(("subscriber", "PostgreSQL"), used(), strict=True))
            eventually(lambda: channel.depth(QUEUE) == 0)
        _verify_effects(database, events, in_order=subscriber != FASTSTREAM)
    return Cost(subscriber, events.count, seconds, cpu)


def two_processes(rig):
    count = rig.sized(1200)
    for keys in (20, count):
        rate = partial(_rate, rig, Events(TYPE, count, keys))
        samples = rig.alternate({US: partial(rate, 2), "one process": partial(rate, 1)}, rounds=3)
        yield Comparison(f"Two subscriber processes, {keys:,} keys", samples, "events/s", 1.7)


def _rate(rig, events, processes):
    with (
        _prepared(rig, rig.postgresql, events) as (start, channel, database),
        contextlib.ExitStack() as children,
    ):
        for _ in range(processes):
            children.enter_context(start("subscriber_ours.slowly", patched=True)).next_report()
        frames = relays.encoded(channel, events)
        started = time.perf_counter()
        channel.peer.write(frames)
        _await_effects(database, events, interval=0.05)
        seconds = time.perf_counter() - started
        _verify_effects(database, events, in_order=True)
    return events.count / seconds


@contextlib.contextmanager
def _prepared(rig, server, events):
    """Yield a way to start subscribers, a channel to their empty queue, and their new database."""
    with fresh_database(server) as url, open_channel(rig.broker.port) as channel:
        relays.declare(channel, [events])
        engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        arguments = url, rig.broker.url, events
        with engine.connect() as database:
            metadata.create_all(database)
            yield lambda name, **how: programs.start(name, *arguments, **how), channel, database
        channel.delete(QUEUE)


def _count(database, table):
    return database.scalar(sa.select(sa.func.count()).select_from(table))


def _await_effects(database, events, interval):
    done = partial(_count, database, effects)
    eventually(lambda: done() >= events.count, programs.PATIENCE, interval=interval)


def _verify_effects(database, events, in_order):
    """Each event had its effect once, in its key's order, and left a dedup row."""
    numbers = database.scalars(sa.select(effects.c.number).order_by(effects.c.id))
    arrange = partial(sorted, key=(lambda number: number % events.keys) if in_order else None)
    verify("the effects", arrange(numbers), arrange(range(events.count)))
    verify("dedup rows", _count(database, inbox.tables.processed), events.count)


ROWS = {
    "subscriber-fsync-off": partial(on_backlog, fsync=False),
    "subscriber-fsync-on": partial(on_backlog, fsync=True),
    "subscriber-processes": two_processes,
}
ALONE = {
    "subscriber-single": partial(alone, SINGLY),
    "subscriber-batch": partial(alone, IN_BATCHES),
}
