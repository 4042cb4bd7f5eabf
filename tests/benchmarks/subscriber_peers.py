"""A plain SQLAlchemy loop, and FastStream on uvloop and asyncpg.

Each reports when it has connected, and then commits a dedup row with the handler's row for every
event. They use a `Connection`, which costs less than the `Session` that our handlers get.
"""

import asyncio
import contextlib
import time
import uuid

import sqlalchemy as sa
import uvloop
from faststream.rabbit import Channel, RabbitBroker, RabbitQueue
from sqlalchemy.ext.asyncio import create_async_engine

from tests.benchmarks.programs import PATIENCE, report
from tests.benchmarks.relay_work import Events
from tests.benchmarks.subscriber_work import BATCH, INSERT_DEDUP, QUEUE, Handler, dedup_row

CONCURRENCY = 10


def loop(database_url, broker_url, events, batch=1):
    """It has no broker: its events are in a list."""
    events = Events(*events)
    ids = [str(uuid.uuid4()) for _ in range(events.count)]
    payloads = list(map(events.payload, range(events.count)))
    handle, engine = Handler(events.count), sa.create_engine(database_url)
    engine.connect().close()
    report("connected")
    for at in range(0, events.count, batch):
        with engine.begin() as database:
            _process(database, handle, ids[at : at + batch], payloads[at : at + batch])
    time.sleep(PATIENCE)


def loop_in_batches(database_url, broker_url, events):
    loop(database_url, broker_url, events, BATCH)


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
