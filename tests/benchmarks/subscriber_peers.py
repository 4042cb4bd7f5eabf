"""A plain SQLAlchemy loop, the subscriber's ceiling, and FastStream on uvloop and asyncpg.

Each reports when it has connected, and then commits a dedup row with the handler's row for every
event. Unless they say otherwise, they use a `Connection`, which costs less than the `Session`
that our handlers get.
"""

import asyncio
import contextlib
import threading
import time
import uuid

import sqlalchemy as sa
import uvloop
from faststream.rabbit import Channel, RabbitBroker, RabbitQueue
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from amqpg_outbox.db import commits, driver, psycopg_waits, round_trips
from amqpg_outbox.db.plans import Planned
from tests.benchmarks.programs import PATIENCE, report
from tests.benchmarks.relay_work import Events
from tests.benchmarks.subscriber_work import BATCH, INSERT_DEDUP, QUEUE, Handler, dedup_row

CONCURRENCY = 10


def loop(database_url, broker_url, events):
    _loop(sa.create_engine(database_url), events)


def loop_in_batches(database_url, broker_url, events):
    _loop(sa.create_engine(database_url), events, batch=BATCH)


def loop_on_sessions(database_url, broker_url, events):
    _loop(sa.create_engine(database_url), events, sessions=True)


def _loop(engine, events, *, batch=1, sessions=False):
    handle, ids, payloads = _work(events)
    begin = sessionmaker(engine).begin if sessions else engine.begin
    engine.connect().close()
    report("connected")
    for at in range(0, len(ids), batch):
        with begin() as database:
            _process(database, handle, ids[at : at + batch], payloads[at : at + batch])
    time.sleep(PATIENCE)


def ceiling(database_url, broker_url, events):
    """The least that a patched process must do, to give each event a `Session` and a dedup row.

    Each greenlet keeps one connection, and uses the subscriber's shortcuts. Beside the handler's
    round trip it makes only one, which commits an event and begins the next with its dedup row.
    """
    engine = sa.create_engine(database_url, pool_size=CONCURRENCY)
    commits.install(engine.dialect)
    (handle, ids, payloads), keys = _work(events), Events(*events).keys
    inserting = Planned(driver.Statement(INSERT_DEDUP, engine.dialect).text)

    def work(worker):
        ours = [at for at in range(len(ids)) if at % keys % CONCURRENCY == worker]
        rows = (dedup_row(ids[at]) for at in ours)
        connection = engine.connect()
        psycopg_waits.quicken(connection)
        trips = round_trips.of(connection)

        def commit():
            row = next(rows, {})
            beginning = f"BEGIN; {inserting.text_for(trips)}" if row else ""
            trips.execute(f"COMMIT; {beginning}", row)

        trips.begin_with(inserting.text_for(trips), next(rows))
        commits.substitutes[connection.connection] = commit
        for at in ours:
            with Session(connection) as session:
                handle(session, [payloads[at]])
                session.commit()

    engine.connect().close()
    report("connected")
    for worker in range(CONCURRENCY):
        threading.Thread(target=work, args=[worker]).start()
    time.sleep(PATIENCE)


def _work(events):
    """For those that have no broker, the events are in lists."""
    events = Events(*events)
    ids = [str(uuid.uuid4()) for _ in range(events.count)]
    return Handler(events.count), ids, list(map(events.payload, range(events.count)))


def with_faststream(database_url, broker_url, events):
    uvloop.run(_faststream(database_url, broker_url, Events(*events)))


async def _faststream(database_url, broker_url, events):
    engine = create_async_engine(database_url.replace("psycopg", "asyncpg"), pool_size=CONCURRENCY)
    channel = Channel(prefetch_count=CONCURRENCY)
    rabbit = RabbitBroker(broker_url, default_channel=channel, logger=None, apply_types=False)
    handle = Handler(events.count)

    @rabbit.subscriber(RabbitQueue(QUEUE, durable=True), no_reply=True)
    async def handler(payload):
        event_id = rabbit.context.get_local("message").message_id
        with contextlib.suppress(sa.exc.IntegrityError):  # a duplicate
            async with engine.begin() as database:
                await database.run_sync(_process, handle, [event_id], [payload])

    for database in await asyncio.gather(*(engine.connect().start() for _ in range(CONCURRENCY))):
        await database.close()
    await rabbit.connect()
    report("connected")
    await rabbit.start()
    await asyncio.Event().wait()


def _process(database, handle, ids, payloads):
    database.execute(INSERT_DEDUP, list(map(dedup_row, ids)))
    handle(database, payloads)
