"""amqpg_outbox's relay with its default options, in a patched process."""

import json
import time
import uuid

import sqlalchemy as sa

import amqpg
from amqpg_outbox import AmqpSink, Outbox, Relay
from amqpg_outbox.db.tables import lane_of
from tests.benchmarks.programs import report
from tests.benchmarks.relay_work import EXCHANGE, TENANT, Events

COLUMNS = "lane, event_id, event_type, event_key, tenant, payload, created_ms, attempts"


def relay(database_url, broker_url, *backlog):
    """Fill the table, report its name, and relay until killed."""
    engine, metadata = sa.create_engine(database_url), sa.MetaData()
    outbox = Outbox(metadata)
    table = outbox.tables.events.name
    metadata.create_all(engine)
    with engine.begin() as database:
        for events in backlog:
            _copy_in(database, table, Events(*events))
        database.exec_driver_sql("ANALYZE")
        database.exec_driver_sql("CHECKPOINT")
    with amqpg.Connection(broker_url) as connection:
        report(table)
        Relay(outbox, engine, AmqpSink(connection, EXCHANGE)).run()


def _copy_in(database, table, events):
    """Write the rows that `Outbox.add` would, which for a million of them would take minutes."""
    now = int(time.time() * 1000)
    with database.connection.cursor().copy(f"COPY {table} ({COLUMNS}) FROM STDIN") as copy:
        for number in range(events.count):
            key, payload = events.key(number), events.payload(number)
            text = json.dumps(payload, separators=(",", ":"))
            copy.write_row((lane_of(key), uuid.uuid4(), events.type, key, TENANT, text, now, 0))
