"""A relay and a real broker."""

import time

import pytest

import amqpg
from amqpg.broker import Broker
from amqpg_outbox import AmqpSink, DeadTable
from tests.outbox.conftest import on_our_broker, on_sqlite
from tests.outbox.shop import first_arrivals
from tests.support.rabbitmq import RabbitMQ


def test_an_event_becomes_a_persistent_json_message(shop, bus):
    bus.bind("order.*")
    [full] = shop.add({"id": 7, "é": None}, key="order-7", tenant="acme")
    [bare] = shop.add(None, type="order.paid")
    assert shop.relay(bus.sink()).run_once() == 2
    first, second = bus.take()
    assert (first.message_id, first.routing_key) == (full, "order.created")
    assert first.json() == {"id": 7, "é": None}
    assert first.headers == {"tenant-id": "acme", "event-key": "order-7"}
    properties = first.properties
    assert (properties.type, properties.content_type) == ("order.created", "application/json")
    assert properties.delivery_mode == 2
    assert abs(properties.timestamp.timestamp() - time.time()) < 60
    assert (second.message_id, second.body, second.headers) == (bare, b"null", {})


def test_an_event_that_no_queue_takes_is_kept_and_can_be_replayed(shop, bus):
    bus.bind("order.*")
    shop.add(1, key="k")
    shop.add(2, key="k", type="invoice.sent")
    shop.add(3, key="k")
    relay, dead = shop.relay(bus.sink()), DeadTable(shop.outbox, shop.engine)
    assert relay.run_once() == 2
    assert [(event.type, event.body) for event in dead.peek(10)] == [("invoice.sent", "2")]
    bus.bind("invoice.*")
    dead.replay()
    assert relay.run_once() == 1
    assert [delivery.json() for delivery in bus.take()] == [1, 3, 2]


@on_sqlite
def test_a_full_queue_refuses_events_and_their_order_survives(shop, bus, eventually):
    bus.bind(**{"x-max-length": 3, "x-overflow": "reject-publish"})
    shop.add_keyed("abcd", each=5)
    arrivals = []

    def all_arrived():
        arrivals.extend(delivery.json() for delivery in bus.take())
        return len(arrivals) == 20

    with shop.relay(bus.sink(), retry_delays=[0.01]):
        eventually(lambda: shop.status().refused)
        eventually(all_arrived)
    assert first_arrivals(arrivals) == {key: list(range(5)) for key in "abcd"}


@on_sqlite
def test_a_broker_outage_in_mid_flight_costs_no_attempts(shop, bus, proxy, eventually):
    bus.bind()
    shop.add_keyed("abc", each=20)
    proxy.cut_at(b'["b",10]')
    with (
        amqpg.Connection(proxy.url) as connection,
        shop.relay(AmqpSink(connection, bus.exchange, timeout=1)) as relay,
    ):
        eventually(lambda: relay.last_error)
        assert {event.attempt for event in shop.pending()} == {1}
        proxy.restore()
        eventually(lambda: not shop.pending())
    arrivals = [delivery.json() for delivery in bus.take()]
    assert first_arrivals(arrivals) == {key: list(range(20)) for key in "abc"}


@on_sqlite
def test_a_deleted_exchange_is_declared_again(shop, bus, eventually):
    bus.bind()
    with shop.relay(bus.sink()):
        shop.add(1)
        eventually(lambda: not shop.pending())
        bus.channel.delete_exchange(bus.exchange)
        shop.add(2)
        eventually(lambda: shop.status().dead == 1)  # its bindings went with it


@on_sqlite
def test_an_exchange_that_exists_with_other_arguments_is_used_as_it_is(shop, bus):
    bus.channel.declare_exchange(bus.exchange, "topic", arguments={"alternate-exchange": "spare"})
    subscriber = shop.subscriber(bus)
    subscriber.declare()
    shop.add(1)
    assert (shop.relay(bus.sink()).run_once(), subscriber.drain()) == (1, 1)


@on_sqlite
@on_our_broker
def test_a_blocked_broker_is_an_outage(shop, bus, alarm, eventually):
    bus.bind()
    shop.add(1)
    with shop.relay(bus.sink(timeout=0.5)) as relay:
        eventually(lambda: not shop.pending())
        with alarm():
            shop.add(2)
            eventually(lambda: isinstance(relay.last_error, amqpg.PublishError))
            assert [event.attempt for event in shop.pending()] == [1]
        eventually(lambda: not shop.pending())
    assert {delivery.json() for delivery in bus.take()} == {1, 2}


@on_sqlite
def test_a_relay_ends_with_its_connection(shop, bus, url):
    connection = amqpg.Connection(url)
    with shop.relay(AmqpSink(connection, bus.exchange)) as relay:
        connection.close()
        shop.add(1)
        assert relay.wait(30)
    assert len(shop.pending()) == 1


class TestABrokerWithASizeLimit:
    @pytest.fixture
    def url(self, kind):
        if kind == "rabbitmq":
            limited = RabbitMQ(config="max_message_size = 10000")
        else:
            limited = Broker.in_memory(port=0, max_message_size=10_000)
        with limited:
            yield limited.url

    @on_sqlite
    def test_only_the_event_that_is_too_large_is_refused(self, shop, bus):
        bus.bind()
        shop.add(*range(5))
        [large] = shop.add("x" * 20_000)
        shop.add(*range(5, 10))
        assert shop.relay(bus.sink(), retry_delays=[1000]).run_once() == 10
        assert {delivery.json() for delivery in bus.take()} == set(range(10))
        [stuck] = shop.status().stuck
        assert (stuck.id, stuck.attempts) == (large, 1)
        assert "406" in stuck.error
