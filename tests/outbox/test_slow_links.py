"""A subscriber's large events make progress, though each takes longer than the usual limits."""

import pytest

import amqpg
from amqpg_outbox import PermanentFailure
from amqpg_outbox.db import deadlines
from amqpg_outbox.db.inbox_tables import PARKED
from amqpg_outbox.subscriber import turn
from tests.outbox.conftest import on_our_broker, on_postgresql, on_sqlite
from tests.support.proxy import Proxy

pytestmark = [on_our_broker, pytest.mark.interop]


@on_sqlite
def test_a_large_event_is_parked_once(shop, bus, proxy, monkeypatch, eventually):
    monkeypatch.setattr(turn, "_COPY_TIMEOUT", 0.3)

    def handler(session, event):
        raise PermanentFailure("no stock")

    def states():
        with shop.engine.connect() as connection:
            return [row.state for row in connection.execute(shop.inbox.tables.waiting.select())]

    proxy.throttle(500_000, "up")
    with amqpg.Connection(proxy.url) as slow, shop.subscriber(bus, handler, connection=slow):
        bus.send("x" * 900_000, id="large", headers={"event-key": "a"})
        eventually(lambda: states() == [PARKED])
    assert bus.depth(bus.dead) == 1


@on_postgresql
def test_a_large_event_gets_into_the_inbox_and_out(
    shop, bus, database_url, make_engine, monkeypatch, eventually
):
    monkeypatch.setattr(deadlines, "SECONDS", 0.3)
    sizes = []

    def handler(session, event):
        sizes.append(len(event.payload))

    with (
        Proxy(database_url) as proxy,
        shop.subscriber(bus, handler, engine=make_engine(proxy.url), retry_delays=[0.1] * 9),
    ):
        proxy.throttle(500_000)
        bus.send("x" * 600_000, id="large")
        assert eventually(lambda: sizes, 60)[0] == 600_000
