"""What the outbox adds to an application's commit, how soon its handler follows, and idling."""

import contextlib
import random
import time
from functools import partial

import sqlalchemy as sa
from sqlalchemy.orm import Session

from amqpg_outbox import Inbox, Outbox
from tests.benchmarks import machine, programs, relays
from tests.benchmarks.commit_work import UNAIDED
from tests.benchmarks.driver import open_channel, verify
from tests.benchmarks.relay_work import Events
from tests.benchmarks.results import Comparison, Limit
from tests.benchmarks.rig import US
from tests.support.databases import fresh_database

GAP = 2.0, 3.0  # seconds between two events, at random so that no poll keeps in step with them
IDLE_SECONDS = 10


def add(rig):
    events = Events("orders", rig.sized(1500), relays.KEYS)
    with _application(rig.postgresql_without_fsync) as (url, _, _):
        run = partial(programs.call, patched=False)
        runs = rig.alternate(
            {
                US: partial(run, "commit_work.add", url, events),
                "a bare insert": partial(run, "commit_work.insert", url, events),
            },
            3,
        )
    for way in runs[US][0]:
        samples = {name: [seconds[way] * 1e6 for seconds in runs[name]] for name in runs}
        target = None if way == UNAIDED else 1.3
        yield Comparison(f"Outbox: `add` and commit, {way}", samples, "µs", target, cost=True)


def to_handler(rig):
    events = Events("orders", 2 + rig.sized(13), relays.KEYS)
    with (
        _application(rig.postgresql) as (url, engine, outbox),
        open_channel(rig.broker.port) as channel,
    ):
        relays.declare(channel, [events])
        urls = url, rig.broker.url
        with programs.start("commit_work.relay", *urls, patched=True) as relay:
            relay.next_report()
            with programs.start("commit_work.subscribe", *urls, events.type, patched=True) as child:
                child.next_report()
                wait = partial(_wait, engine, outbox, child, events)
                wait(events.count)  # which warms every process up
                waits = [wait(number) * 1e3 for number in range(events.count)]
            own, servers = _idle_shares(relay, engine, max(2, rig.sized(IDLE_SECONDS)))
        channel.delete(events.type)
    yield Limit("Outbox: from a commit to its handler", waits, "ms", 25)
    yield Limit("Outbox: an idle relay", [own * 100], "% of a core", 1)
    yield Limit("Outbox: PostgreSQL, for that relay", [servers * 100], "% of a core", None)


def _wait(engine, outbox, subscriber, events, number):
    time.sleep(random.uniform(*GAP))
    with Session(engine) as session:
        outbox.add(session, events.type, events.payload(number), key=events.key(number))
        committing = time.monotonic()
        session.commit()
    payload, handled = subscriber.next_report()
    verify("the event", payload, events.payload(number))
    return handled - committing


def _idle_shares(relay, engine, seconds):
    time.sleep(1)  # for the last event's row to go
    with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as database:
        used = machine.watch_cpu(relay.pid, database)
        time.sleep(seconds)
        return [cpu / seconds for cpu in used()]


@contextlib.contextmanager
def _application(server):
    """Yield a new database's URL, an engine for it, and the outbox whose tables it has."""
    metadata = sa.MetaData()
    outbox, _ = Outbox(metadata), Inbox(metadata)
    with fresh_database(server) as url:
        engine = sa.create_engine(url)
        metadata.create_all(engine)
        yield url, engine, outbox
        engine.dispose()


ROWS = {"outbox-add": add, "outbox-to-handler": to_handler}
