"""What the broker's console does with a parked event frees its key, and reaches the inbox."""

import pytest

from amqpg.broker import Broker
from tests.outbox.conftest import on_our_broker, on_sqlite
from tests.outbox.test_order import Fussy, parked
from tests.support.management import API, escaped


@pytest.fixture
def server(kind):
    with Broker.in_memory(port=0, management_port=0) as broker:
        yield broker


@on_sqlite
@on_our_broker
@pytest.mark.parametrize(
    ("action", "effects"), [("send-back", ["a1", "a2", "a3"]), ("discard", ["a2", "a3"])]
)
def test_the_key_moves_on_in_order(server, shop, bus, action, effects):
    subscriber, _ = parked(shop, bus, "a1", "a2")
    bus.send_keyed("a3")
    path = f"queues/{{v}}/{escaped(bus.dead)}/{action}"
    assert API(server.management_url).post(path, {"all": True}) == {"done": 1, "left": []}
    assert bus.depth(f"{bus.queue}.released") == 1
    subscriber.drain()
    assert (shop.effects(), bus.depth(bus.dead), shop.inbox_status().waiting) == (effects, 0, 0)


@on_sqlite
@on_our_broker
@pytest.mark.parametrize(("action", "effects"), [("send-back", ["a1"]), ("discard", [])])
def test_an_event_with_no_key_stops_counting_as_parked(server, shop, bus, action, effects):
    handler = Fussy(shop, "a1")
    subscriber = shop.subscriber(bus, handler)
    subscriber.declare()
    bus.send("a1")
    subscriber.drain()
    assert shop.inbox_status().parked == 1
    handler.bad.clear()
    path = f"queues/{{v}}/{escaped(bus.dead)}/{action}"
    assert API(server.management_url).post(path, {"all": True}) == {"done": 1, "left": []}
    subscriber.drain()
    assert (shop.effects(), bus.depth(bus.dead), shop.inbox_status().parked) == (effects, 0, 0)
