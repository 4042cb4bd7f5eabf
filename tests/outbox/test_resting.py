"""What ends a relay's rest before its next poll."""

import contextlib
import time

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from amqpg_outbox import Refused, Relay
from amqpg_outbox.relay import probing
from amqpg_outbox.relay.publishing import Publisher, Settings
from tests.outbox.conftest import on_postgresql, on_sqlite
from tests.outbox.shop import Shop
from tests.outbox.test_long_lanes import fill
from tests.support import databases

NEVER_POLLS = {"poll_interval": 1000, "lease": 4000}


@pytest.fixture
def rests(monkeypatch):
    """The relays that rest now."""
    rests, rest = set(), Publisher.rest

    def noted(self, sleeper):
        rests.add(self)
        rest(self, sleeper)
        rests.remove(self)

    monkeypatch.setattr(Publisher, "rest", noted)
    return rests


@pytest.fixture
def only_probes(monkeypatch):
    monkeypatch.setattr(Settings, "probe_interval", 0.005)


@pytest.fixture
def never_probes(monkeypatch):
    monkeypatch.setattr(probing, "_PROBE", "SELECT NULL, NULL")


@pytest.fixture
def elsewhere(shop):
    """The same tables, without this process's wake-up."""
    return Shop(shop.engine)


def waits_in_server(shop):
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    with shop.engine.connect() as connection:
        return connection.exec_driver_sql(f"{waiting} AND datname = current_database()").scalar()


@pytest.mark.parametrize("writer", [Session, sa.Engine.connect])
def test_a_commit_wakes_the_relay_in_its_process(shop, sink, writer, rests, eventually, request):
    if writer is Session:  # a Connection rings too early, and leaves the rest to the probes
        request.getfixturevalue("never_probes")
    with shop.relay(sink, **NEVER_POLLS), writer(shop.engine) as session:
        for count in (1, 2):
            eventually(lambda: rests)
            with session.begin_nested():
                shop.outbox.add(session, "a", count)
            session.commit()
            eventually(lambda count=count: len(sink.confirmed) == count)


def test_a_probe_finds_what_others_commit_in_any_order(
    shop, elsewhere, sink, rests, only_probes, eventually
):
    sink.judge = lambda payload: Refused() if payload == "stuck" else None
    with shop.relay(sink, retry_delays=[1000], **NEVER_POLLS), shop.engine.connect() as slow:
        elsewhere.add("stuck")
        eventually(lambda: shop.status().refused and rests)
        if shop.engine.name != "sqlite":
            elsewhere.outbox.add(slow, "a", "slow")
        elsewhere.add("quick")
        eventually(lambda: sink.confirmed and rests)
        if shop.engine.name == "sqlite":  # which has one writer at a time
            elsewhere.outbox.add(slow, "a", "slow")
        slow.commit()
        eventually(lambda: len(sink.confirmed) == 2)


def test_neither_a_stuck_event_nor_another_relays_ends_a_rest(
    shop, elsewhere, sink, rests, only_probes, eventually, monkeypatch
):
    monkeypatch.setattr("amqpg_outbox.db.leases.Leases.balance", lambda _: list(range(32, 64)))
    sink.judge = lambda payload: Refused()
    fill(shop, {2**62: 1})
    polls, poll = [], Publisher.poll
    monkeypatch.setattr(Publisher, "poll", lambda *given: polls.append(1) or poll(*given))
    with shop.relay(sink, retry_delays=[1000], **NEVER_POLLS):
        eventually(lambda: len(polls) == 3 and rests)  # the last at the probe's first sight of it
        fill(shop, {1: 10})
        time.sleep(0.05)
        assert len(polls) == 3
        fill(shop, {2**62 + 1: 1})
        eventually(lambda: len(sink.waves) == 2)


@on_sqlite
def test_a_rest_ends_when_a_refused_event_is_due(shop, sink, eventually):
    sink.judge = lambda payload: Refused() if len(sink.waves) < 3 else None
    shop.add(1)
    with shop.relay(sink, retry_delays=[0.01], **NEVER_POLLS):
        eventually(lambda: sink.confirmed)


@on_postgresql
def test_postgresql_waits_by_itself_and_keeps_no_lock(
    shop, elsewhere, sink, make_engine, only_probes, eventually, caplog
):
    settings = "-c default_transaction_isolation=serializable"
    engine = make_engine(connect_args={"options": settings})
    with Relay(shop.outbox, engine, sink, **NEVER_POLLS):
        eventually(lambda: waits_in_server(shop))
        with shop.engine.begin() as connection:
            connection.exec_driver_sql("SET LOCAL lock_timeout = '30s'")
            connection.exec_driver_sql("LOCK outbox_events")
        elsewhere.add(1)
        eventually(lambda: sink.confirmed)
    assert "cannot probe" not in caplog.text


@on_postgresql
@pytest.mark.parametrize("pool_size", [1, 2])
def test_behind_a_pooler_a_wait_leaves_a_server_for_others(
    sink, database_url, make_engine, rests, only_probes, eventually, caplog, pool_size
):
    with databases.pgbouncer(database_url, pool_size) as url:
        engine = make_engine(url, connect_args={"prepare_threshold": None})
        shop, elsewhere = Shop(engine), Shop(engine)
        shop.metadata.create_all(engine)
        with contextlib.ExitStack() as stack:
            for _ in range(pool_size):
                stack.enter_context(engine.connect()).execute(sa.select(1))
        with shop.relay(sink, **NEVER_POLLS):
            eventually(lambda: rests)
            time.sleep(0.05)
            elsewhere.add(1)
            eventually(lambda: sink.confirmed)
        if pool_size > 1:
            # Whether it waits there is decided for each rest, and asking takes the other server.
            with shop.relay(sink, poll_interval=0.3):
                eventually(lambda: waits_in_server(shop), interval=0.05)
    assert "cannot probe" not in caplog.text


@on_postgresql
@pytest.mark.parametrize("in_server", [True, False])
def test_a_probe_finds_the_table_that_the_engines_listener_chooses(
    engine, sink, rests, only_probes, eventually, monkeypatch, in_server
):
    monkeypatch.setattr(probing, "_LONGEST_SERVER_PAUSE", float(in_server))
    sa.event.listen(engine, "begin", lambda c: c.exec_driver_sql('SET LOCAL search_path = "A b"'))
    shop = Shop(engine)
    with engine.begin() as connection:
        connection.exec_driver_sql('CREATE SCHEMA "A b"')
        shop.metadata.create_all(connection)
    with shop.relay(sink, **NEVER_POLLS):
        eventually(lambda: rests)
        Shop(engine).add(1)
        eventually(lambda: sink.confirmed)


@on_sqlite
def test_polls_go_on_while_probes_fail(shop, elsewhere, sink, eventually, monkeypatch, caplog):
    monkeypatch.setattr(probing, "_PROBE", "nonsense")
    monkeypatch.setattr(probing, "_DROWSY_FACTOR", 1)
    with shop.relay(sink) as relay:
        eventually(lambda: "cannot probe" in caplog.text)
        elsewhere.add(1)
        eventually(lambda: sink.confirmed)
        assert relay.last_error is None


@on_postgresql
def test_notify_wakes_a_relay_elsewhere_also_after_a_lost_connection(
    shop, sink, rests, never_probes, eventually
):
    here, elsewhere = Shop(shop.engine, notify=True), Shop(shop.engine, notify=True)
    listeners = "FROM pg_stat_activity WHERE query ^@ 'LISTEN' AND datname = current_database()"

    def ask(what):
        with shop.engine.connect() as connection:
            return connection.exec_driver_sql(f"SELECT {what} {listeners}").scalar()

    with here.relay(sink, **NEVER_POLLS):
        pid = None
        for count in (1, 2):
            eventually(lambda old=pid: ask("pid") not in (None, old))
            eventually(lambda: rests)
            elsewhere.add(count)
            eventually(lambda count=count: len(sink.confirmed) == count)
            pid = ask("pid, pg_terminate_backend(pid)")
