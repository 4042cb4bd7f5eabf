"""During a deploy, the processes of one subscriber have different handlers."""

import pytest

from amqpg_outbox import DeadQueue, Router
from amqpg_outbox.subscriber import turn
from tests.outbox.conftest import on_our_broker, on_sqlite

pytestmark = on_our_broker


def release(shop, bus, handler, *types, **options):
    router = Router()
    router.add(types, handler, **options)
    return shop.subscriber(bus, router, bindings=())


@pytest.mark.parametrize("batch", [None, 10])
def test_an_event_waits_for_the_release_that_has_its_handler(shop, bus, batch, eventually):
    runs = []

    def handler(session, given):
        runs.extend((event.payload, event.attempt) for event in (given if batch else [given]))

    new = release(shop, bus, handler, "paid", "refunded", batch=batch)
    with release(shop, bus, handler, "paid", batch=batch):
        new.declare()
        for number, type in enumerate(["paid", "refunded", "paid"]):
            shop.add(number, type=type, key="k")
        shop.relay(bus.sink()).run_once()
        [held] = eventually(lambda: shop.inbox_status().held_keys)
        assert (held.cause, held.attempts, runs) == ("retrying", 0, [(0, 1)])
        assert "no handler for the type 'refunded'" in held.error
    with new:
        eventually(lambda: runs == [(0, 1), (1, 1), (2, 1)])
    assert bus.depth(bus.dead) == 0


@on_sqlite
def test_it_is_parked_if_no_such_release_comes(shop, bus, monkeypatch, eventually):
    monkeypatch.setattr(turn, "_DEPLOY_SECONDS", 0.5)
    with release(shop, bus, shop.record, "paid"):
        bus.channel.publish("", bus.queue, json=1, message_id="stray", type="refunded")
        [dead] = eventually(lambda: DeadQueue(bus.connection, bus.queue).peek(9))
    assert "no handler for the type 'refunded'" in dead.error
