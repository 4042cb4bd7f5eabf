"""The processes of commits.py: an application that adds events, its relay and its subscriber."""

import json
import time
import uuid

import sqlalchemy as sa
from sqlalchemy.orm import Session

import amqpg
from amqpg_outbox import AmqpSink, Inbox, Outbox, Relay, Subscriber
from amqpg_outbox.db.tables import define_outbox, lane_of
from tests.benchmarks.driver import verify
from tests.benchmarks.programs import PATIENCE, report
from tests.benchmarks.relay_work import EXCHANGE, TENANT, Events

WARM_UP = 100
# An application's `add` seldom begins its transaction, and each rollback drops what is prepared.
UNAIDED = "with a key, after a query, nothing prepared"
_QUERY = sa.select(1)


def relay(database_url, broker_url):
    outbox, engine = Outbox(sa.MetaData()), sa.create_engine(database_url)
    with Relay(outbox, engine, AmqpSink(amqpg.Connection(broker_url), EXCHANGE)):
        report("started")
        time.sleep(PATIENCE)


def subscribe(database_url, broker_url, queue):
    """Report each event's payload, and when its handler began, on a clock that processes share."""

    def handler(session, event):
        report([event.payload, time.monotonic()])

    inbox, engine = Inbox(sa.MetaData()), sa.create_engine(database_url)
    with Subscriber(inbox, engine, amqpg.Connection(broker_url), handler, queue=queue):
        report("started")
        time.sleep(PATIENCE)


def add(database_url, events):
    outbox = Outbox(sa.MetaData())

    def prepare(type, payload, key):
        return lambda writer: outbox.add(writer, type, payload, key=key, tenant=TENANT)

    return _time_commits(database_url, outbox.tables.events, Events(*events), prepare)


def insert(database_url, events):
    """The rows are ready beforehand, and there is no `Outbox`, whose listeners would cost time."""
    table = define_outbox(sa.MetaData(), "outbox").events
    statement = table.insert().inline()

    def prepare(type, payload, key):
        id = str(uuid.uuid4())
        row = {
            "lane": lane_of(key or id),
            "event_id": id,
            "event_type": type,
            "event_key": key,
            "tenant": TENANT,
            "payload": json.dumps(payload, separators=(",", ":")),
            "created_ms": int(time.time() * 1000),
        }
        return lambda writer: writer.execute(statement, row)

    return _time_commits(database_url, table, Events(*events), prepare)


def _time_commits(database_url, table, events, prepare):
    """Return the seconds for a transaction of one write, for each way to make it."""
    engine, seconds = sa.create_engine(database_url), {}
    unprepared = sa.create_engine(database_url, connect_args={"prepare_threshold": None})
    ways = {
        f"{kind}, on a `{through}`": (connect, key, False)
        for through, connect in {
            "Session": lambda: Session(engine),
            "Connection": engine.connect,
        }.items()
        for kind, key in {"with a key": events.key, "with no key": lambda number: None}.items()
    }
    ways[UNAIDED] = lambda: Session(unprepared), events.key, True
    for way, (connect, key, queries_first) in ways.items():
        numbers = range(WARM_UP + events.count)
        writes = [prepare(events.type, events.payload(n), key(n)) for n in numbers]
        _commit_each(connect, writes[:WARM_UP], queries_first)
        started = time.perf_counter()
        _commit_each(connect, writes[WARM_UP:], queries_first)
        seconds[way] = (time.perf_counter() - started) / events.count
        with engine.begin() as database:
            rows = database.scalar(sa.select(sa.func.count()).select_from(table))
            verify("rows", rows, len(writes))
            database.exec_driver_sql(f"TRUNCATE {table.name}")
    return seconds


def _commit_each(connect, writes, queries_first):
    for write in writes:
        with connect() as writer, writer.begin():
            if queries_first:
                writer.scalar(_QUERY)
            write(writer)
