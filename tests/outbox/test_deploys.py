"""During a deploy, the processes of one subscriber have different handlers."""

import pytest

from amqpg_outbox import DeadQueue, Router
from amqpg_outbox.subscriber import turn
from amqpg_outbox.subscriber.claims import Claims
from amqpg_outbox.subscriber.queues import Topology
from tests.outbox.conftest import on_our_broker, on_sqlite

pytestmark = on_our_broker


def release(shop, bus, handler, *types, **options):
    router = Router()
    router.add(types, handler, **options)
    return shop.subscriber(bus, router, bindings=())


def join(shop, subscriber):
    """As `subscriber.start()` does, but it then takes no event."""
    store = subscriber._store(shop.engine)
    Claims(store, 600, 1, None).renew(())
    store.close()
    subscriber.declare()


@pytest.mark.parametrize("batch", [None, 10])
def test_an_event_waits_for_the_release_that_has_its_handler(shop, bus, batch, eventually):
    runs = []

    def handler(session, given):
        runs.extend((event.payload, event.attempt) for event in (given if batch else [given]))

    new = release(shop, bus, handler, "paid", "refunded", batch=batch)
    with release(shop, bus, handler, "paid", batch=batch):
        join(shop, new)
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
def test_a_release_has_joined_before_it_binds(shop, bus, monkeypatch):
    declare, joined = Topology.declare, []

    def count_and_declare(topology, channel):
        with shop.engine.connect() as connection:
            joined.append(len(connection.execute(shop.inbox.tables.processes.select()).all()))
        declare(topology, channel)

    monkeypatch.setattr(Topology, "declare", count_and_declare)
    with release(shop, bus, shop.record, "paid"):
        assert joined[0] == 1


@on_sqlite
@pytest.mark.parametrize("other", ["paid", "shipped"], ids=["at once", "in the end"])
def test_it_is_parked_if_no_release_has_one(shop, bus, other, monkeypatch, eventually):
    if other != "paid":
        monkeypatch.setattr(turn, "_DEPLOY_SECONDS", 0.5)
    with release(shop, bus, shop.record, "paid"), release(shop, bus, shop.record, other):
        bus.channel.publish("", bus.queue, json=1, message_id="stray", type="refunded")
        [dead] = eventually(lambda: DeadQueue(bus.connection, bus.queue).peek(9))
    assert "no handler for the type 'refunded'" in dead.error
