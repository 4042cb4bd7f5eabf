"""A plain SQLAlchemy loop, and FastStream on uvloop and asyncpg.

Each reports when it has connected, and then commits a dedup row with the handler's row for every
event. Unless their names say otherwise, they use a `Connection`, which costs less than the
`Session` that our handlers get.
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
from sqlalchemy.orm import sessionmaker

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


def greenlets_on_sessions(database_url, broker_url, events):
    """For a patched process, whose threads are greenlets."""
    engine = sa.create_engine(database_url, pool_size=CONCURRENCY)
    _loop(engine, events, sessions=True, workers=CONCURRENCY)


def _loop(engine, events, *, batch=1, sessions=False, workers=1):
    """It has no broker: its events are in a list. A key's events all go to one worker."""
    events = Events(*events)
    ids = [str(uuid.uuid4()) for _ in range(events.count)]
    payloads = list(map(events.payload, range(events.count)))
    handle, begin = Handler(events.count), sessionmaker(engine).begin if sessions else engine.begin

    def work(worker):
        for at in range(0, events.count, batch):
            if at % events.keys % workers == worker:
                with begin() as database:
                    _process(database, handle, ids[at : at + batch], payloads[at : at + batch])

    engine.connect().close()
    report("connected")
    for worker in range(1, workers):
        threading.Thread(target=work, args=[worker]).start()
    work(0)
    time.sleep(PATIENCE)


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
