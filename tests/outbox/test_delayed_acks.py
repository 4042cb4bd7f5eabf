"""The reader acks exactly what has waited long enough, and the broker keeps the rest."""

import contextlib

import pytest

from amqpg_outbox.subscriber import reader
from amqpg_outbox.subscriber.filing import Filing, Replication, Superseded
from amqpg_outbox.wakeups import Sleeper
from tests.outbox.conftest import on_our_broker, on_postgresql
from tests.support.waiting import eventually

pytestmark = on_postgresql


class Reading:
    def __init__(self, bus, term):
        self.bus, self.term = bus, term

    def file(self, *payloads, queue=None):
        for payload in payloads:
            expected = self.term.filed + 1
            self.bus.channel.publish("", queue or self.bus.queue, json=payload, message_id=payload)
            eventually(self.term.file_next)
            assert self.term.filed == expected

    def left(self, queue=None):
        """End the term, and return what the broker still has."""
        self.term.close()
        queue, channel = queue or self.bus.queue, self.bus.channel
        eventually(lambda: not channel.declare_queue(queue, passive=True).consumer_count)
        return [delivery.message_id for delivery in self.bus.take(queue)]


@pytest.fixture
def reading(shop, bus, monkeypatch):
    monkeypatch.setattr(reader, "_HOLD_SECONDS", 1000)
    subscriber = shop.subscriber(bus)
    subscriber.declare()
    with (
        contextlib.closing(subscriber._store(shop.engine)) as store,
        bus.connection.channel() as channel,
    ):
        yield Reading(bus, reader.Term(store, channel, subscriber._topology, Sleeper(), 1000))


def test_an_ack_waits_for_later_deliveries_of_either_queue(reading, bus, monkeypatch):
    monkeypatch.setattr(reader, "_HOLD_DELIVERIES", 3)
    released = f"{bus.queue}.released"
    reading.file("a")
    reading.file("b", queue=released)
    reading.file("c")
    assert (reading.term.ack(), reading.term.settled) == (True, 0)
    reading.file("d", queue=released)
    reading.file("e", "f")
    assert (reading.term.ack(), reading.term.settled) == (True, 3)
    assert (reading.left(), reading.left(released)) == (["e", "f"], ["d"])


@on_our_broker
def test_it_does_not_wait_past_the_bound_on_bytes(reading, monkeypatch):
    monkeypatch.setattr(reader, "_HOLD_BYTES", 2 * len('"a"'))
    for payload in "abcde":
        reading.file(payload)
        reading.term.ack()
    assert reading.left() == ["d", "e"]


@on_our_broker
def test_it_waits_for_a_standby_until_that_stands_still(reading, monkeypatch):
    def ack(standby, primary):
        monkeypatch.setattr(Filing, "confirm", lambda _: Replication(standby, primary))
        return reading.term.ack(everything=True), reading.term.settled

    monkeypatch.setattr(reader, "_STANDBY_PATIENCE", 1000)
    reading.file("a")
    assert ack(5, 10) == (False, 0)
    reading.file("b")
    assert ack(10, 20) == (False, 1)
    monkeypatch.setattr(reader, "_STANDBY_PATIENCE", 0)
    assert ack(10, 30) == (True, 2)
    assert reading.left() == []


@on_our_broker
def test_nothing_is_acked_that_the_database_has_lost(reading, shop):
    reading.file("a", "b")
    with shop.engine.begin() as connection:
        connection.execute(shop.inbox.tables.subscribers.update().values(position=1))
    with pytest.raises(Superseded):
        reading.term.ack(everything=True)
    assert reading.left() == ["a", "b"]
