"""A failover or a restore gives row ids out again."""

import contextlib

import pytest
import sqlalchemy as sa
from gevent.event import Event

from amqpg_outbox import DeadTable, Refused, Undeliverable
from tests.outbox.shop import Shop
from tests.support.databases import PostgreSQL
from tests.support.proxy import Proxy


def replace_rows(shop, table, **values):
    """As after a restore: the same ids, with other events."""
    with shop.engine.begin() as connection:
        connection.execute(table.update().values(payload='"new"', **values))


@pytest.mark.parametrize("verdict", [None, Refused(), Undeliverable()], ids=repr)
def test_a_verdict_does_not_touch_another_event_with_that_row_id(shop, sink, verdict):
    events = shop.outbox.tables.events
    changes = [{"event_id": "same "}, {"created_ms": events.c.created_ms + 1}]

    def judge(payload):
        if payload == "old":
            replace_rows(shop, events, **changes.pop())
            return verdict

    sink.judge = judge
    while changes:
        shop.add("old", event_id="same")
        shop.relay(sink, retry_delays=[1000]).run_once()
    assert (sink.confirmed.count("new"), shop.status().dead) == (2, 0)


def test_two_dead_events_may_have_had_the_same_row_id_and_event_id(shop, sink):
    sink.judge = lambda payload: Undeliverable()
    for number in range(3):
        row = {"id": 1, "lane": 1, "event_id": "order-7", "event_type": "a"}
        with shop.engine.begin() as connection:
            row |= {"payload": str(number), "created_ms": number}
            connection.execute(shop.outbox.tables.events.insert(), row)
        shop.relay(sink).run_once()
    assert DeadTable(shop.outbox, shop.engine).replay() == 3
    assert sorted(event.payload for event in shop.pending()) == [0, 1, 2]


def test_a_discard_leaves_an_event_that_took_a_row_id_meanwhile(shop, sink):
    sink.judge = lambda payload: Undeliverable()
    [id] = shop.add("old")
    shop.relay(sink).run_once()
    dead, engine = DeadTable(shop.outbox, shop.engine), shop.engine
    restores = [
        lambda: replace_rows(shop, shop.outbox.tables.dead, created_ms=2**60, died_ms=2**60)
    ]

    @sa.event.listens_for(engine, "before_execute")
    def restore(connection, statement, *_):
        if isinstance(statement, sa.Delete) and restores:
            restores.pop()()

    assert (dead.discard([id]), dead.count()) == (0, 1)


@pytest.mark.interop
def test_a_failover_to_a_lagging_standby_loses_no_event_of_the_new_primary(sink, eventually):
    with contextlib.ExitStack() as stack:
        primary = PostgreSQL()
        front, stream = (
            stack.enter_context(Proxy(url)) for url in [stack.enter_context(primary)] * 2
        )
        shop = Shop(sa.create_engine(front.url, poolclass=sa.NullPool))
        shop.metadata.create_all(shop.engine)
        standby = PostgreSQL(standby_of=stream.url)
        stack.enter_context(standby)
        stream.black_hole()
        failed_over = Event()
        sink.judge = lambda payload: (failed_over.wait() and None) if payload == "late" else None
        stack.enter_context(shop.relay(sink, lease=1))
        stack.callback(failed_over.set)
        shop.add(*["early"] * 100)
        eventually(lambda: not shop.pending())
        shop.add(*["late"] * 100)
        eventually(lambda: sink.waves[-1][0].body == b'"late"')

        primary.crash()
        stream.close()
        standby.promote()
        front.target = standby.url
        shop.add(*range(200), key="k")
        failed_over.set()
        eventually(lambda: not shop.pending())
    assert [payload for payload in sink.confirmed if isinstance(payload, int)] == list(range(200))
