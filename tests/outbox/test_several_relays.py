import contextlib

import gevent
import sqlalchemy as sa
from gevent.event import Event

from amqpg_outbox import Relay
from tests.outbox.conftest import on_servers, on_sqlite
from tests.outbox.shop import ListSink, first_arrivals

KEYS = [f"key-{number}" for number in range(60)]


def shares(shop):
    return sorted(relay.shards for relay in shop.status().relays)


def test_relays_share_the_work_and_send_nothing_twice(shop, eventually):
    arrivals = []
    sinks = [ListSink(arrivals) for _ in range(3)]
    with contextlib.ExitStack() as running:
        relays = [running.enter_context(shop.relay(sink, lease=600)) for sink in sinks]
        eventually(lambda: shares(shop) == [21, 21, 22])
        shop.add_keyed(KEYS, each=3)
        eventually(lambda: not shop.pending())
        assert all(sink.waves for sink in sinks)
        shop.add_keyed([key.upper() for key in KEYS], each=3)
        relays[0].stop()  # hands over at once, long before its lease would end
        eventually(lambda: shares(shop) == [32, 32] and not shop.pending())
    assert len(arrivals) == 360
    assert all(numbers == [0, 1, 2] for numbers in first_arrivals(arrivals).values())


def test_a_frozen_relay_is_replaced_and_does_no_harm_when_it_thaws(shop, eventually):
    arrivals, thaw = [], Event()
    frozen, other = ListSink(arrivals), ListSink(arrivals)
    frozen.judge = lambda payload: (thaw.wait() and None) if payload[1] == 2 else None
    shop.add_keyed(KEYS, each=5)
    with shop.relay(frozen, lease=0.5):
        eventually(lambda: len(frozen.waves) >= 3)
        with shop.relay(other):
            eventually(lambda: not shop.pending())
            assert shares(shop) == [64]
        shop.add_keyed(["new"], each=200)  # which would get the old ids, if those were reused
        thaw.set()
        eventually(lambda: not shop.pending())
    expected = {key: list(range(5)) for key in KEYS} | {"new": list(range(200))}
    assert first_arrivals(arrivals) == expected


def test_a_lease_lasts_fifteen_seconds_and_keeps_others_out(shop, sink, eventually):
    holder, confirm = ListSink(), Event()
    holder.judge = lambda payload: confirm.wait() and None
    shop.add(1)
    with shop.relay(holder):
        eventually(lambda: holder.waves)
        assert shop.relay(sink).run_once() == 0
        [relay] = shop.status().relays
        confirm.set()
    assert 5 < relay.lease_left <= 15


@on_servers
def test_relays_in_different_time_zones_agree_about_leases(shop, sink, make_engine, eventually):
    def engine_at(offset):
        engine = make_engine()
        statement = "SET TIME ZONE '{}'" if engine.name == "postgresql" else "SET time_zone = '{}'"

        @sa.event.listens_for(engine, "connect")
        def set_zone(raw, record):
            raw.cursor().execute(statement.format(offset))
            raw.commit()

        return engine

    east, west = (
        Relay(shop.outbox, engine_at(offset), ListSink(), poll_interval=0.05)
        for offset in ("+12:00", "-12:00")
    )
    with east, west:
        eventually(lambda: shares(shop) == [32, 32])
        assert all(0 < relay.lease_left <= 15 for relay in shop.status().relays)


@on_sqlite
def test_a_relay_that_cannot_reach_its_sink_leaves_the_work_to_others(shop, sink, eventually):
    class Unreachable(ListSink):
        down = False

        def open(self):
            if self.down:
                raise OSError("no route")

        def publish(self, envelopes):
            self.down = True
            raise OSError("no route")

    with shop.relay(Unreachable(), lease=600), shop.relay(sink, lease=600):
        eventually(lambda: shares(shop) == [32, 32])
        shop.add(*range(50))
        eventually(lambda: len(sink.confirmed) == 50)


@on_servers
def test_connections_wait_until_a_new_engine_has_met_its_database(shop, make_engine):
    new = make_engine()
    initialize = new.dialect.initialize

    def slowly(connection):
        gevent.sleep(0.2)
        initialize(connection)

    new.dialect.initialize = slowly
    runs = [gevent.spawn(Relay(shop.outbox, new, ListSink()).run_once) for _ in range(2)]
    assert [run.get(timeout=30) for run in runs] == [0, 0]


def test_an_exhausted_pool_costs_a_relay_nothing(shop, sink, make_engine, eventually):
    busy = make_engine(pool_size=1, max_overflow=0, pool_timeout=600)
    expiry = sa.select(shop.outbox.tables.relays.c.expires_ms)
    seen = set()

    def renewed_twice():
        with shop.engine.connect() as connection:
            seen.update(connection.scalars(expiry))
        return len(seen) >= 3

    with busy.connect(), Relay(shop.outbox, busy, sink, lease=0.4):
        eventually(renewed_twice)
        shop.add(1)
        eventually(lambda: sink.confirmed == [1])
