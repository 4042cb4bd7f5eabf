"""SQLite's single lock, among greenlets. A hub that stalled would end in "database is locked"."""

import logging

import gevent
import pytest
import sqlalchemy as sa
from gevent.event import Event

from amqpg_outbox import Router
from tests.outbox.conftest import on_our_broker, on_sqlite
from tests.outbox.shop import Shop

pytestmark = on_sqlite


@on_our_broker
@pytest.mark.parametrize("subscribers", [1, 10])
def test_handlers_that_yield_share_the_lock_with_the_relay_and_the_application(
    shop, bus, caplog, eventually, subscribers
):
    def handler(session, event):
        shop.record(session, event)
        gevent.sleep(0.005)

    running = [shop.subscriber(bus, handler) for _ in range(subscribers)] + [shop.relay(bus.sink())]
    for service in running:
        service.start()
    writers = [gevent.spawn(lambda n=n: [shop.add([n, i]) for i in range(4)]) for n in range(10)]
    gevent.joinall(writers, raise_error=True)
    eventually(lambda: len(shop.effects()) == 40)
    for service in running:
        assert service.stop()
    # The broker may log that two subscribers stood for reader at once, which is how one is chosen.
    records = [record for record in caplog.records if record.name != "amqpg.broker"]
    assert [record.message for record in records if record.levelno >= logging.WARNING] == []


@on_our_broker
def test_a_backlog_of_events_does_not_lock_the_application_out(shop, bus):
    # A commit that is quick leaves no time in which a waiter would come by anyway.
    sa.event.listen(shop.engine, "checkout", lambda raw, *_: raw.execute("PRAGMA synchronous=0"))

    holding, handled = Event(), []

    def handler(session, event):
        holding.set()
        gevent.sleep(0.003 + event.payload % 7 / 3000)
        holding.clear()
        handled.append(event)

    subscriber = shop.subscriber(bus, handler, prefetch=200)
    subscriber.declare()
    for number in range(200):
        bus.send(number)
    with subscriber:
        for _ in range(30):
            assert holding.wait(30)
            before = len(handled)
            shop.add("from the application")
            assert len(handled) - before <= 1


def test_a_commit_waits_for_a_reader_that_yields(shop, sink):
    shop.relay(sink).run_once()
    shop.add(1, 2, 3)
    with shop.engine.connect() as reader:
        rows = reader.execute(shop.outbox.tables.events.select())
        rows.fetchone()
        writer = gevent.spawn(shop.add, 4)
        writer.join(0.02)
        assert not writer.dead
        rows.close()
    writer.get()
    assert len(shop.pending()) == 4


def test_the_connections_own_time_out_still_applies(shop, sink, make_engine):
    hasty = Shop(make_engine(connect_args={"timeout": 0.05}))
    hasty.relay(sink).run_once()
    others_ran = Event()
    with shop.engine.begin() as holder:
        shop.outbox.add(holder, "a", 1)
        gevent.spawn(others_ran.set)
        with pytest.raises(sa.exc.OperationalError, match="database is locked"):
            hasty.add(2)
        assert others_ran.is_set()
    with hasty.engine.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA busy_timeout").scalar() == 50


@on_our_broker
def test_an_engine_that_sends_its_own_begin_works(shop, bus, make_engine):
    own = Shop(make_engine(connect_args={"isolation_level": None}))
    sa.event.listen(own.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    subscriber = own.subscriber(bus)
    subscriber.declare()
    own.add("a")
    assert (own.relay(bus.sink()).run_once(), subscriber.drain(), own.effects()) == (1, 1, ["a"])


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
def test_a_deadlock_is_reported_and_not_waited_out(shop, sink, make_engine, journal_mode):
    own = Shop(make_engine(connect_args={"isolation_level": None, "timeout": 1000}))
    pragma = f"PRAGMA journal_mode = {journal_mode}"
    sa.event.listen(own.engine, "connect", lambda raw, record: raw.execute(pragma))
    sa.event.listen(own.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    own.relay(sink).run_once()
    with own.engine.connect() as reader, gevent.Timeout(30):
        own.outbox.pending(reader)
        writer = gevent.spawn(own.add, "writer")
        writer.join(0.05)
        with pytest.raises(sa.exc.OperationalError, match="database is locked"):
            own.outbox.add(reader, "a", "reader")
        reader.rollback()
        writer.get()
    assert [event.payload for event in own.pending()] == ["writer"]


@on_our_broker
def test_a_hung_handler_without_a_transaction_holds_up_no_other_key(shop, bus, eventually):
    router, entered, release = Router(), Event(), Event()

    @router.on("#", transaction=False)
    def handler(session, event):
        if event.payload == "a0":
            entered.set()
            release.wait()
        shop.record(session, event)

    with shop.subscriber(bus, router):
        try:
            bus.send_keyed("a0", "a1")
            assert entered.wait(30)
            bus.send_keyed("b0", "b1")
            eventually(lambda: shop.effects() == ["b0", "b1"])
        finally:
            release.set()
        eventually(lambda: shop.effects() == ["b0", "b1", "a0", "a1"])
