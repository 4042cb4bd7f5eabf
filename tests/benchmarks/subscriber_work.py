"""What every subscriber is asked to do, so that all do the same: one handler, one dedup row."""

import time

import sqlalchemy as sa

from amqpg_outbox import Inbox
from amqpg_outbox.db.inbox_tables import fingerprint_of
from tests.benchmarks.programs import report
from tests.benchmarks.relay_work import TENANT

TYPE = QUEUE = "orders"
BATCH = 200

metadata = sa.MetaData()
inbox = Inbox(metadata)
effects = sa.Table(
    "effects",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("number", sa.Integer, nullable=False),
)
INSERT_EFFECT = effects.insert().inline()
INSERT_DEDUP = inbox.tables.processed.insert()


class Handler:
    """Writes a row for each payload, and reports once it has seen `count` of them."""

    def __init__(self, count):
        self._left = count

    def __call__(self, session, payloads):
        session.execute(INSERT_EFFECT, [{"number": payload["number"]} for payload in payloads])
        self._left -= len(payloads)
        if self._left <= 0:
            report("handled")


def dedup_row(event_id):
    return {
        "fingerprint": fingerprint_of(QUEUE, TENANT, event_id, TYPE),
        "subscriber": QUEUE,
        "tenant": TENANT,
        "event_id": event_id,
        "processed_ms": int(time.time() * 1000),
    }
