"""Trouble that is the database's and not the event's pauses a subscriber, and costs no attempt."""

import pytest
import sqlalchemy as sa

from tests.outbox.conftest import on_our_broker, on_postgresql, on_servers, on_sqlite
from tests.support.proxy import Proxy

pytestmark = on_our_broker


@on_servers
def test_an_outage_in_mid_handler_is_waited_out(shop, bus, database_url, make_engine, eventually):
    attempts = []

    def handler(session, event):
        attempts.append(event.attempt)
        shop.record(session, event)
        if len(attempts) == 1:
            proxy.refuse()
            proxy.cut()

    with Proxy(database_url) as proxy, shop.subscriber(bus, handler, engine=make_engine(proxy.url)):
        bus.send("a")
        eventually(lambda: proxy.refused >= 3)
        proxy.restore()
        eventually(shop.effects)
    assert (attempts, shop.effects(), bus.depth(bus.dead)) == ([1, 1], ["a"], 0)


@on_sqlite
def test_an_exhausted_pool_is_waited_out(shop, bus, make_engine, caplog, eventually):
    small = make_engine(pool_size=2, max_overflow=0, pool_timeout=0.01)
    attempts = []

    def handler(session, event):
        attempts.append(event.attempt)
        try:
            small.connect().close()
        except sa.exc.TimeoutError as error:
            raise RuntimeError("wrapped by the application") from error
        shop.record(session, event)

    with shop.subscriber(bus, handler, engine=small):
        with small.connect():
            with small.connect():
                bus.send("a")
                eventually(lambda: "pauses: 'TimeoutError" in caplog.text)
            eventually(lambda: len(attempts) >= 2)
        eventually(shop.effects)
    assert (set(attempts), bus.depth(bus.dead)) == ({1}, 0)


@on_sqlite
def test_a_subscriber_stops_promptly_in_an_outage_and_loses_nothing(shop, bus, caplog, eventually):
    shop.inbox.tables.processed.drop(shop.engine)
    with shop.subscriber(bus) as subscriber:
        bus.send("a")
        eventually(lambda: "pauses: 'SetupError: the database has no table" in caplog.text)
        assert subscriber.stop()
    eventually(lambda: bus.depth() == 1)
    shop.metadata.create_all(shop.engine)
    subscriber.drain()
    assert shop.effects() == ["a"]


@on_sqlite
def test_restarts_during_an_outage_are_not_taken_for_crashes(shop, bus):
    def handler(session, event):
        raise sa.exc.TimeoutError("the pool is exhausted")

    starved = shop.subscriber(bus, handler, max_crashes=3)
    starved.declare()
    bus.send("a")
    for _ in range(4):
        with pytest.raises(sa.exc.TimeoutError):
            starved.drain()
    shop.subscriber(bus, max_crashes=3).drain()
    assert shop.effects() == ["a"]


@on_servers
def test_the_loser_of_a_deadlock_runs_again_at_no_cost(shop, bus, eventually):
    table, holding, attempts = shop.effects_table, set(), []
    with shop.engine.begin() as connection:
        connection.execute(table.insert(), [{"id": 1, "value": ""}, {"id": 2, "value": ""}])

    def handler(session, event):
        attempts.append(event.attempt)
        for row in event.payload:
            session.execute(
                table.update().where(table.c.id == row).values(value=table.c.value + "x")
            )
            holding.add(row)
            eventually(lambda: len(holding) == 2)

    with shop.subscriber(bus, handler):
        bus.send([1, 2])
        bus.send([2, 1])
        eventually(lambda: shop.effects() == ["xx", "xx"])
    assert (attempts, bus.depth(bus.dead)) == ([1, 1, 1], 0)


@on_postgresql
def test_a_handler_that_always_kills_its_connection_fails_in_the_end(shop, bus, eventually):
    def handler(session, event):
        session.execute(sa.text("SELECT pg_terminate_backend(pg_backend_pid())"))

    with shop.subscriber(bus, handler):
        bus.send("a")
        eventually(lambda: bus.depth(bus.dead) == 1)


@on_sqlite
def test_a_subscriber_is_well_again_once_another_has_done_its_work(
    shop, bus, monkeypatch, eventually
):
    def starved(session, event):
        raise sa.exc.TimeoutError

    with shop.subscriber(bus, starved) as subscriber:
        bus.send("a")
        eventually(lambda: "cannot run its handler" in str(subscriber.health().reasons))
        monkeypatch.setattr("amqpg_outbox.subscriber.turn._TROUBLE_SECONDS", 0.5)
        with shop.engine.begin() as connection:
            for table in (shop.inbox.tables.waiting, shop.inbox.tables.keys):
                connection.execute(table.delete())
        eventually(lambda: subscriber.health().ok)
