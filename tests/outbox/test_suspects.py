"""Events whose process died or froze while it handled them."""

import sqlalchemy as sa
from gevent.event import Event

from amqpg_outbox.subscriber import poison
from tests.outbox.conftest import on_our_broker, on_postgresql

pytestmark = [on_postgresql, on_our_broker]


def lose_claims(shop):
    """As when another process has taken the keys over, and then died."""
    keys = shop.inbox.tables.keys
    with shop.engine.begin() as connection:
        connection.execute(
            keys.update().where(keys.c.claim.is_not(None)).values(claim="gone", process_id="gone")
        )


def test_a_handler_that_always_freezes_its_process_is_parked(shop, bus, eventually):
    with shop.subscriber(bus, lambda session, event: lose_claims(shop), lease=2):
        bus.send_keyed("a0")
        eventually(lambda: bus.depth(bus.dead))
    [parked] = bus.take(bus.dead)
    assert "stood still for longer than the subscriber's lease" in parked.headers["x-error"]


def test_a_hung_key_that_outlives_deploys_holds_up_no_other(shop, bus, monkeypatch, eventually):
    monkeypatch.setattr(poison, "_LAST_PATIENCE", 1000)
    runs, release = [], Event()

    def handler(session, event):
        if event.key == "a":
            runs.append(event.id)
            if len(runs) <= 2:
                return lose_claims(shop)
            release.wait()
        shop.record(session, event)

    with shop.subscriber(bus, handler, lease=2):
        try:
            bus.send_keyed("a0")
            eventually(lambda: len(runs) == 3)
            with shop.engine.connect() as connection:
                assert connection.scalar(sa.select(shop.inbox.tables.started.c.starts)) == 2
            bus.send_keyed("b0")
            eventually(lambda: shop.effects() == ["b0"])
        finally:
            release.set()
        eventually(lambda: shop.effects() == ["b0", "a0"])
