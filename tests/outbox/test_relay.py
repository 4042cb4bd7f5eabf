"""One relay, with a sink that the test controls."""

import time

import gevent
import pytest
import sqlalchemy as sa
from gevent.event import Event

from amqpg_outbox import DeadTable, Refused, Relay, Undeliverable
from amqpg_outbox.db.tables import lane_of
from tests.outbox.conftest import on_mariadb, on_postgresql, on_servers, on_sqlite
from tests.outbox.shop import ListSink, Shop, first_arrivals
from tests.support.proxy import Proxy

NEVER_POLLS = {"poll_interval": 1000, "lease": 4000}
KEYS = [f"key-{number}" for number in range(20)]


def test_keys_are_pipelined_and_each_has_one_event_in_flight(shop, sink, unhurried):
    shop.add_keyed(KEYS, each=40)
    assert shop.relay(sink).run_once() == 800
    assert first_arrivals(sink.confirmed) == {key: list(range(40)) for key in KEYS}
    assert all(len({envelope.key for envelope in wave}) == len(wave) for wave in sink.waves)
    assert max(map(len, sink.waves)) == len(KEYS)
    assert shop.pending() == []


@on_sqlite
def test_events_without_a_key_go_together_up_to_the_batch_size(shop, sink, unhurried):
    ids = shop.add(*range(100))
    shop.relay(sink).run_once()
    assert [[envelope.id for envelope in wave] for wave in sink.waves] == [ids]
    shop.add(*range(100))
    assert shop.relay(sink, batch_size=7).run_once() == 100
    assert max(map(len, sink.waves[1:])) == 7


def test_a_row_outlives_the_wait_for_its_confirm_which_holds_no_lock(shop, sink, eventually):
    confirm = Event()
    sink.judge = lambda payload: confirm.wait() and None
    shop.add(1)
    with shop.relay(sink):
        eventually(lambda: sink.waves)
        assert len(shop.pending()) == 1
        assert open_transactions(shop.engine) == 0
        shop.add(2)
        confirm.set()
        eventually(lambda: not shop.pending())
        eventually(lambda: open_transactions(shop.engine) == 0)
    assert sink.confirmed == [1, 2]


def open_transactions(engine):
    with engine.connect() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN EXCLUSIVE")  # raises if there is one
            return 0
        query = {
            "postgresql": "SELECT count(*) FROM pg_stat_activity WHERE xact_start IS NOT NULL "
            "AND datname = current_database() AND pid <> pg_backend_pid() AND usename IS NOT NULL "
            "AND wait_event IS DISTINCT FROM 'PgSleep'",  # as a resting relay does
            "mysql": "SELECT count(*) FROM information_schema.innodb_trx "
            "JOIN information_schema.processlist ON id = trx_mysql_thread_id WHERE db = database()",
        }[engine.name]
        count = connection.exec_driver_sql(query).scalar()
    time.sleep(0.11 * count)  # MariaDB refreshes that table only after 0.1 s without a reader
    return count


@on_servers
def test_an_open_transaction_delays_nobody_and_its_lower_id_is_not_passed_over(shop, sink):
    relay = shop.relay(sink, retry_delays=[1000])
    verdicts = dict.fromkeys(range(25), Refused("no")) | {25: Undeliverable("none")}
    sink.judge = verdicts.get
    with shop.engine.connect() as slow, gevent.Timeout(20):
        shop.outbox.add(slow, "a", "first")
        shop.add(*range(50))
        shop.outbox.add(slow, "a", "last")
        assert relay.run_once() == 24
        slow.commit()
    assert relay.run_once() == 2
    assert set(sink.confirmed[-2:]) == {"first", "last"}


@on_mariadb
def test_a_relay_that_waits_blocks_no_insert_and_survives_a_deadlock(
    shop, sink, caplog, eventually
):
    events = shop.outbox.tables.events
    shop.add(1, 2)
    waiting = "SELECT count(*) FROM information_schema.processlist WHERE db = database() AND "
    waiting += "info LIKE 'DELETE FROM outbox_events%%' AND time > 0"
    with shop.engine.connect() as rival, gevent.Timeout(30):
        # MariaDB ends a deadlock by rolling back the transaction that has written less.
        rival.execute(shop.effects_table.insert(), [{"value": "weight"}] * 50)
        rival.execute(events.select().where(events.c.id == 2).with_for_update())
        with shop.relay(sink):
            eventually(lambda: rival.exec_driver_sql(waiting).scalar())
            shop.add(*range(3, 20))
            rival.execute(events.select().where(events.c.id == 1).with_for_update())
            rival.commit()
            eventually(lambda: not shop.pending())
    assert "Deadlock" in caplog.text
    assert sorted(sink.confirmed) == list(range(1, 20))


@on_postgresql
def test_a_backlog_that_the_statistics_do_not_know_is_read_once(shop, sink, eventually):
    def rows_read():
        query = "SELECT seq_tup_read + idx_tup_fetch, n_tup_del FROM pg_stat_user_tables "
        with shop.engine.connect() as connection:
            read, deleted = connection.exec_driver_sql(
                f"{query} WHERE relname = 'outbox_events'"
            ).one()
        return deleted == 4000 and read

    rows = [
        {"lane": lane_of(str(number % 40)), "event_id": "e", "event_type": "a"}
        | {"payload": "1" * 600, "created_ms": 0}
        for number in range(4000)
    ]
    with shop.engine.begin() as connection:
        connection.execute(shop.outbox.tables.events.insert(), rows)
    assert shop.relay(sink).run_once() == 4000
    assert eventually(rows_read) < 8 * 4000


def test_a_refused_event_backs_off_and_holds_back_only_its_key(shop, sink, eventually):
    tries = []

    def judge(payload):
        if payload == ["a", 1]:
            tries.append(time.monotonic())
            return Refused("queue is full") if len(tries) < 3 else None

    sink.judge = judge
    shop.add_keyed(["a", "A", "a "], each=3)
    with shop.relay(sink, retry_delays=[0.1, 0.3]):
        eventually(lambda: not shop.pending())
    assert first_arrivals(sink.confirmed) == {key: [0, 1, 2] for key in ["a", "A", "a "]}
    assert sink.confirmed[-2:] == [["a", 1], ["a", 2]]
    assert tries[1] - tries[0] > 0.09
    assert tries[2] - tries[1] > 0.29


def test_more_bad_rows_than_a_batch_do_not_starve_the_rest(shop, sink):
    sink.judge = lambda payload: None if payload == "good" else Refused("bad")
    shop.add_keyed([f"bad-{number}" for number in range(100)], each=1)
    shop.add_keyed(["long"], each=100)
    relay = shop.relay(sink, batch_size=5, retry_delays=[1000])
    for _ in range(2):
        shop.add(*["good"] * 10)
        assert relay.run_once() == 10
    status = shop.status()
    assert (status.pending, status.refused) == (200, 101)
    assert {(stuck.attempts, stuck.error) for stuck in status.stuck} == {(1, "Refused: bad")}


def test_a_hot_key_does_not_make_the_others_wait(shop, sink):
    shop.add_keyed(["hot"], each=300)
    shop.add(*["cold"] * 3)
    shop.relay(sink).run_once()
    assert sink.confirmed[:100].count("cold") == 3


@pytest.mark.parametrize("held", [False, True], ids=["flowing", "held back"])
@on_sqlite
def test_the_work_per_event_does_not_grow_with_the_backlog(make_engine, tmp_path, held):
    def steps_per_event(backlog):
        shop = Shop(make_engine(f"sqlite:///{tmp_path}/{backlog}.db"))
        shop.metadata.create_all(shop.engine)
        shop.add_keyed(["hot"], each=backlog)
        shop.add(*range(100))
        sink, steps = ListSink(), []
        sink.judge = lambda payload: Refused() if held and payload == ["hot", 0] else None
        sa.event.listen(
            shop.engine,
            "connect",
            lambda raw, record: raw.set_progress_handler(lambda: steps.append(1), 100),
        )
        delivered = shop.relay(sink, retry_delays=[1000], **NEVER_POLLS).run_once()
        return len(steps) / delivered

    assert steps_per_event(5000) < 1.5 * steps_per_event(500)


def test_an_outage_costs_no_attempts_and_loses_no_confirm(shop, sink, eventually):
    sink.judge = lambda payload: OSError("down") if payload == "second" else None
    shop.add("first", "second")
    with shop.relay(sink) as relay:
        eventually(lambda: len(sink.waves) >= 3)
        assert isinstance(relay.last_error, OSError)
        assert [(event.payload, event.attempt) for event in shop.pending()] == [("second", 1)]
        sink.judge = lambda payload: None
        eventually(lambda: not shop.pending() and relay.last_error is None)
    assert sink.confirmed == ["first", "second"]


@on_sqlite
@pytest.mark.parametrize("answer", [None, [], [True], [False]])
def test_a_sink_that_does_not_answer_has_not_confirmed(shop, sink, answer):
    sink.publish = lambda envelopes: answer
    shop.add(1)
    with pytest.raises(TypeError, match="None or an exception for each event"):
        shop.relay(sink).run_once()
    assert len(shop.pending()) == 1


@on_servers
def test_a_database_outage_after_the_confirm_sends_nothing_twice(
    shop, sink, database_url, make_engine, eventually
):
    with Proxy(database_url) as proxy:
        sink.judge = lambda payload: proxy.refuse() or proxy.cut()
        shop.add(1)
        with Relay(shop.outbox, make_engine(proxy.url), sink):
            eventually(lambda: proxy.refused >= 2)
            proxy.restore()
            eventually(lambda: not shop.pending())
    assert sink.confirmed == [1]


def test_an_undeliverable_event_is_kept_for_replay_and_its_key_moves_on(shop, sink):
    sink.judge = lambda payload: Undeliverable("no queue") if payload in (1, 2, 4) else None
    ids = shop.add(1, 2, 3, 4, key="k", tenant="acme")
    relay, dead = shop.relay(sink), DeadTable(shop.outbox, shop.engine)
    assert relay.run_once() == 1
    first = dead.peek(1)[0]
    assert (first.id, first.key, first.tenant, first.body) == (ids[0], "k", "acme", "1")
    assert first.error == "Undeliverable: no queue"
    assert dead.discard([ids[1], ids[0].upper()]) == 1
    sink.judge = lambda payload: None
    assert dead.replay() == 2
    assert [event.id for event in shop.pending()] == [ids[0], ids[3]]
    relay.run_once()
    assert (sink.confirmed, dead.count()) == ([3, 1, 4], 0)


@on_sqlite
def test_dropping_undeliverable_events_is_a_choice(shop, sink):
    sink.judge = lambda payload: Undeliverable("no queue")
    shop.add(1)
    assert shop.relay(sink, drop_undeliverable=True).run_once() == 0
    assert (shop.status().pending, shop.status().dead) == (0, 0)


def test_skipping_a_stuck_event_frees_its_key(shop, sink):
    sink.judge = lambda payload: Refused("too large") if payload == 1 else None
    stuck, _ = shop.add(1, 2, key="k")
    relay = shop.relay(sink, retry_delays=[1000])
    assert relay.run_once() == 0
    with shop.engine.begin() as connection:
        assert shop.outbox.skip(connection, stuck)
        assert not shop.outbox.skip(connection, stuck)
    assert relay.run_once() == 1
    [dead] = DeadTable(shop.outbox, shop.engine).peek(10)
    assert (dead.id, dead.error) == (stuck, "skipped after Refused: too large")


@on_sqlite
def test_stopping_finishes_what_is_in_flight_and_a_relay_can_start_again(shop, sink, eventually):
    confirm = Event()
    sink.judge = lambda payload: confirm.wait() and None
    shop.add(1, 2, key="k")
    relay = shop.relay(sink)
    running = gevent.spawn(relay.run)
    eventually(lambda: sink.waves)
    with pytest.raises(RuntimeError, match="running already"):
        relay.start()
    assert relay.stop(timeout=0.01) is False
    confirm.set()
    running.get(timeout=30)
    assert [event.payload for event in shop.pending()] == [2]
    assert shop.status().relays == []
    with relay:
        eventually(lambda: sink.confirmed == [1, 2])


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"lease": 0}, {"poll_interval": -1}, {"retry_delays": []}]
)
def test_senseless_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Shop(None).relay(ListSink(), **options)
