"""amqpg_outbox's subscriber with its default options, in a patched process."""

import time

import sqlalchemy as sa

import amqpg
from amqpg_outbox import Router, Subscriber
from tests.benchmarks.programs import PATIENCE, report
from tests.benchmarks.subscriber_work import BATCH, QUEUE, TYPE, Handler, inbox

HANDLER_SECONDS = 0.1


def singly(database_url, broker_url, events):
    handle = Handler(events[1])
    _run(database_url, broker_url, lambda session, event: handle(session, [event.payload]))


def in_batches(database_url, broker_url, events):
    handle, router = Handler(events[1]), Router()

    @router.on(TYPE, batch=BATCH)
    def handler(session, batch):
        handle(session, [event.payload for event in batch])

    _run(database_url, broker_url, router)


def slowly(database_url, broker_url, events):
    """Unlike the others, this reports once it has started."""

    def handler(session, event):
        time.sleep(HANDLER_SECONDS)
        handle(session, [event.payload])

    handle, engine = Handler(events[1]), sa.create_engine(database_url, pool_size=10)
    with Subscriber(inbox, engine, amqpg.Connection(broker_url), handler, queue=QUEUE):
        report("started")
        time.sleep(PATIENCE)


def _run(database_url, broker_url, handler):
    engine = sa.create_engine(database_url, pool_size=10)
    engine.connect().close()
    with amqpg.Connection(broker_url) as connection:
        report("connected")
        Subscriber(inbox, engine, connection, handler, queue=QUEUE).run()
