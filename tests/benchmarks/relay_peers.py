"""txoutbox and faststream-outbox, on uvloop and asyncpg.

Each fills its table, reports the table's name, and relays until it is killed. Like ours, each
publishes a mandatory, persistent message with the same properties, and deletes the row once that
is confirmed.
"""

import asyncio
from datetime import datetime, timezone

import aiormq
import asyncpg
import sqlalchemy as sa
import txoutbox
import uvloop
from faststream.rabbit import Channel, ExchangeType, RabbitBroker, RabbitExchange
from faststream_outbox import OutboxBroker, make_outbox_table
from sqlalchemy.ext.asyncio import create_async_engine
from txoutbox.adapters.postgres import PostgresStorage

from tests.benchmarks.programs import report
from tests.benchmarks.relay_work import EXCHANGE, TENANT, Events

BATCH = 1000
# Each of faststream-outbox's workers holds a database connection, and PostgreSQL allows 200.
WORKERS = 64


def with_txoutbox(database_url, broker_url, events):
    config = txoutbox.RelayConfig(batch_size=BATCH, concurrency=Events(*events).keys)
    uvloop.run(_txoutbox(database_url, broker_url, Events(*events), config))


def with_default_txoutbox(database_url, broker_url, events):
    uvloop.run(_txoutbox(database_url, broker_url, Events(*events), txoutbox.RelayConfig()))


def with_faststream(database_url, broker_url, events):
    uvloop.run(_faststream(database_url, broker_url, Events(*events)))


async def _txoutbox(database_url, broker_url, events, config):
    pool = await asyncpg.create_pool(database_url.replace("+psycopg", ""), min_size=2)
    storage = PostgresStorage(pool, delete_on_ack=True)
    await storage.create_schema()
    async with pool.acquire() as database, database.transaction():
        for n in range(events.count):
            await storage.insert(database, events.type, events.payload(n), key=events.key(n))
    await pool.execute("ANALYZE; CHECKPOINT")
    connection = await aiormq.connect(broker_url)
    channel = await connection.channel(publisher_confirms=True, on_return_raises=True)

    async def publish(message):
        properties = aiormq.spec.Basic.Properties(
            delivery_mode=2,
            content_type="application/json",
            message_id=str(message.id),
            message_type=message.topic,
            timestamp=message.created_at,
            headers={"key": message.key, "tenant-id": TENANT},
        )
        await channel.basic_publish(
            message.payload,
            exchange=EXCHANGE,
            routing_key=message.topic,
            properties=properties,
            mandatory=True,
            wait=False,  # for the socket, that is; it still waits for the confirm
        )

    report(storage.table)
    await txoutbox.Relay(storage, publish, config=config).run()


async def _faststream(database_url, broker_url, events):
    metadata = sa.MetaData()
    table = make_outbox_table(metadata, table_name="outbox")
    engine = create_async_engine(database_url.replace("psycopg", "asyncpg"), pool_size=WORKERS + 2)
    outbox = OutboxBroker(engine, outbox_table=table, logger=None, apply_types=False)
    rabbit = RabbitBroker(
        broker_url, default_channel=Channel(on_return_raises=True), logger=None, apply_types=False
    )
    exchange = RabbitExchange(EXCHANGE, ExchangeType.TOPIC, declare=False)

    @outbox.subscriber(
        events.type,
        max_workers=WORKERS,
        fetch_batch_size=BATCH,
        terminal_flush_batch_size=100,
        min_fetch_interval=0.01,
    )
    async def publish(payload):
        await rabbit.publish(
            payload,
            exchange=exchange,
            routing_key=events.type,
            persist=True,
            message_id=str(payload["number"]),
            message_type=events.type,
            timestamp=datetime.now(timezone.utc),
            headers={"key": payload["key"], "tenant-id": TENANT},
        )

    async with engine.begin() as database:
        await database.run_sync(metadata.create_all)
        payloads = map(events.payload, range(events.count))
        await outbox.publish_batch(*payloads, queue=events.type, session=database)
        await database.exec_driver_sql("ANALYZE")
        await database.exec_driver_sql("CHECKPOINT")
    # Opening its many database connections is set-up, not relaying.
    for database in await asyncio.gather(*(engine.connect().start() for _ in range(WORKERS + 1))):
        await database.close()
    await rabbit.connect()
    report(table.name)
    await outbox.start()
    await asyncio.Event().wait()
