"""The relays of one outbox send to one place."""

import logging

import pytest

import amqpg
from amqpg.broker import Broker
from amqpg_outbox import AmqpSink, SetupError, Sink
from tests.outbox.conftest import on_our_broker, on_sqlite
from tests.outbox.shop import Bus, ListSink


def shares(shop):
    return sorted(relay.shards for relay in shop.status().relays)


@on_our_broker
def test_a_relay_with_another_exchange_waits_until_the_first_has_stopped(
    shop, bus, name, caplog, eventually
):
    other = Bus(bus.connection, name("other"), name("other"))
    bus.bind()
    other.bind()
    with shop.relay(bus.sink(), lease=600) as first:
        eventually(lambda: shares(shop) == [64])
        with shop.relay(other.sink()) as second:
            eventually(lambda: isinstance(second.last_error, SetupError))
            assert bus.exchange in second.health().reasons[0]
            shop.add(*range(50))
            eventually(lambda: not shop.pending())
            assert (bus.depth(), other.depth()) == (50, 0)
            first.stop()
            shop.add(1)
            eventually(lambda: other.depth() == 1)
    assert sum(record.levelno >= logging.WARNING for record in caplog.records) == 1


@on_sqlite
def test_one_broker_by_two_addresses_is_one_destination_and_two_brokers_are_two(
    shop, bus, proxy, eventually
):
    with (
        shop.relay(bus.sink()),
        amqpg.Connection(proxy.url) as by_proxy,
        Broker.in_memory(port=0) as broker,
        amqpg.Connection(broker.url) as elsewhere,
    ):
        eventually(lambda: shares(shop) == [64])
        with shop.relay(AmqpSink(by_proxy, bus.exchange)):
            eventually(lambda: shares(shop) == [32, 32])
            with pytest.raises(SetupError, match="on another broker or virtual host"):
                shop.relay(AmqpSink(elsewhere, bus.exchange)).run_once()


@on_sqlite
def test_the_last_relay_takes_its_mark_off_the_broker(shop, bus, eventually):
    with shop.relay(bus.sink()):
        eventually(lambda: shares(shop))
        with shop.engine.connect() as connection:
            mark = connection.execute(shop.outbox.tables.destination.select()).one().mark
        bus.channel.declare_exchange(mark, passive=True)
    with pytest.raises(amqpg.NotFound):
        bus.channel.declare_exchange(mark, passive=True)


class Webhook(Sink):
    def publish(self, envelopes):
        return [None] * len(envelopes)


@on_sqlite
def test_other_sinks_go_by_their_class_or_by_what_they_say(shop, sink, eventually):
    named = ListSink()
    named.destination = "the second list"
    with shop.relay(sink):
        eventually(lambda: shares(shop))
        assert shop.relay(ListSink()).run_once() == 0
        for other, name in ((Webhook(), "a Webhook"), (named, "the second list")):
            with pytest.raises(SetupError, match=f"to a ListSink, .* sends to {name},"):
                shop.relay(other).run_once()


@on_sqlite
def test_a_relay_in_an_outage_keeps_its_destination(shop, sink, eventually):
    sink.judge = lambda payload: OSError("down")
    shop.add(1)
    with shop.relay(sink, lease=600):
        eventually(lambda: len(sink.waves) >= 2 and not shares(shop))
        with pytest.raises(SetupError):
            shop.relay(Webhook()).run_once()
