"""Subscribers that freeze, and databases that go silent, switch over or lose their last commits."""

import contextlib
import signal

import pytest
import sqlalchemy as sa

import amqpg
from amqpg_outbox.db import deadlines
from amqpg_outbox.subscriber import reader
from tests.outbox.conftest import interop, on_our_broker, on_postgresql, on_servers, on_sqlite
from tests.outbox.shop import Shop
from tests.support.databases import PostgreSQL
from tests.support.proxy import Proxy


@on_servers
@on_our_broker
def test_a_frozen_process_loses_its_locks_and_commits_nothing_when_it_thaws(
    shop,
    bus,
    script,
    eventually,
):
    source = """
        def handler(session, event):
            session.execute(sa.text("UPDATE effects SET value = 'frozen' WHERE id = 1000"))
            record(session, event)
            if event.payload == "a0":
                say("freezing")
                os.kill(os.getpid(), signal.SIGSTOP)

        with subscribe(handler, lease=1):
            until(lambda: os.path.exists("end"))
    """
    table = shop.effects_table
    with shop.engine.begin() as connection:
        connection.execute(table.insert(), {"id": 1000, "value": "row"})

    def handler(session, event):
        session.execute(table.update().where(table.c.id == 1000).values(value="row"))
        shop.record(session, event)

    def effects():
        return [effect for effect in shop.effects() if effect != "row"]

    with script(source) as program:
        bus.send_keyed("a0", "a1")
        program.hear("freezing")
        bus.send_keyed("a2", "a3")  # these go to the frozen reader, which cannot file them
        with shop.subscriber(bus, handler, lease=1):
            bus.send_keyed("a4")
            eventually(lambda: len(effects()) == 5)
            program.process.send_signal(signal.SIGCONT)
            eventually(lambda: "was taken for dead" in program.errors)
            program.tell("end")
            program.finish(tracebacks=True)
    assert (effects(), bus.depth(bus.dead)) == (["a0", "a1", "a2", "a3", "a4"], 0)


@on_servers
@on_our_broker
def test_a_handler_whose_claim_has_gone_cannot_commit(shop, bus, eventually):
    keys, runs = shop.inbox.tables.keys, []

    def handler(session, event):
        runs.append(event.attempt)
        if len(runs) == 1:
            with shop.engine.begin() as another:
                another.execute(keys.update().values(process_id="dead", claim="another's"))
        session.execute(shop.effects_table.insert().values(value=f"run {len(runs)}"))

    with shop.subscriber(bus, handler):
        bus.send_keyed("a0")
        eventually(shop.effects)
    assert (runs, shop.effects()) == ([1, 1], ["run 2"])


@on_postgresql
@on_our_broker
def test_a_key_that_was_locked_when_it_was_due_is_not_overlooked(shop, bus, eventually):
    keys = shop.inbox.tables.keys
    shop.subscriber(bus, lambda *_: 1 / 0, retry_delays=[1000]).declare()
    bus.send_keyed("a0")
    shop.subscriber(bus, lambda *_: 1 / 0, retry_delays=[1000]).drain()
    with shop.engine.begin() as connection:
        connection.execute(keys.update().values(due_ms=1))
    with shop.engine.connect() as filing:
        filing.execute(keys.select().with_for_update())
        with shop.subscriber(bus, lease=1000):
            bus.send_keyed("b0")
            eventually(shop.effects)
            filing.rollback()
            eventually(lambda: shop.effects() == ["b0", "a0"])


@on_postgresql
@on_our_broker
def test_looking_for_work_does_not_read_what_an_old_snapshot_keeps(shop, bus, eventually):
    counting = "SELECT pg_stat_get_xact_tuples_returned('ix_inbox_keys_due'::regclass)"
    reads, before = [], {}

    def count(connection):
        return connection.connection.driver_connection.execute(counting).fetchone()[0]

    @sa.event.listens_for(shop.engine, "before_cursor_execute")
    def begin(connection, cursor, statement, *_):
        if statement.startswith("SELECT inbox_waiting_keys.due_ms"):
            before[connection] = count(connection)

    @sa.event.listens_for(shop.engine, "after_cursor_execute")
    def end(connection, *_):
        if connection in before:
            reads.append(count(connection) - before.pop(connection))

    with shop.engine.connect() as backup, shop.subscriber(bus, lease=1000):
        backup.execution_options(isolation_level="REPEATABLE READ").execute(sa.select(1))
        for number in range(200):
            bus.channel.publish_nowait(bus.exchange, "a", json=number, message_id=str(number))
        eventually(lambda: len(shop.effects()) == 200)
        eventually(lambda: max(reads) > 50 and reads[-1] == 0)


@on_our_broker
def test_an_event_does_not_commit_after_one_whose_effect_was_lost(shop, bus, eventually):
    lost = []

    @contextlib.contextmanager
    def lose_the_first_commit():
        if shop.effects() and not lost:  # as a failover between two events does
            lost.append(True)
            with shop.engine.begin() as connection:
                connection.execute(shop.effects_table.delete())
                connection.execute(shop.inbox.tables.processed.delete())
        yield

    subscriber = shop.subscriber(bus, context=lose_the_first_commit)
    subscriber.declare()
    bus.send_keyed("a0", "a1", "a2")
    with subscriber:
        eventually(lambda: "a2" in shop.effects())
    assert (lost, shop.effects()) == ([True], ["a0", "a1", "a2"])


@interop
@on_sqlite
@pytest.mark.parametrize("quorum", [False, True])
def test_later_events_wait_for_those_that_a_silent_reader_holds(
    shop, bus, proxy, quorum, eventually
):
    options = {"lease": 1, "quorum": quorum}
    events = [f"a{number}" for number in range(50)]
    with (
        contextlib.closing(amqpg.Connection(proxy.url, timeout=1)) as connection,
        shop.subscriber(bus, connection=connection, **options),
    ):
        bus.send_keyed(events[0])
        eventually(shop.effects)
        proxy.black_hole()
        bus.send_keyed(*events[1:45])
        with shop.subscriber(bus, **options):
            bus.send_keyed(*events[45:])
            eventually(lambda: len(shop.effects()) == 50)
        proxy.cut()
    assert shop.effects() == events


@on_servers
@on_our_broker
@pytest.mark.parametrize("when", ["idle", "in the handler"])
def test_silent_connections_are_replaced(
    shop, bus, database_url, make_engine, monkeypatch, when, eventually
):
    monkeypatch.setattr(deadlines, "SECONDS", 0.5)
    silences = []

    def fall_silent():
        silences.append(True)
        for link in proxy.links:
            link.black_hole()

    def handler(session, event):
        if event.payload == "a1" and not silences:
            fall_silent()
        shop.record(session, event)

    with (
        Proxy(database_url) as proxy,
        shop.subscriber(bus, handler, engine=make_engine(proxy.url), lease=2),
    ):
        bus.send_keyed("a0")
        eventually(shop.effects)
        if when == "idle":
            fall_silent()
        bus.send_keyed("a1", "a2")
        eventually(lambda: shop.effects() == ["a0", "a1", "a2"])
    assert bus.depth(bus.dead) == 0


@on_postgresql
@on_our_broker
def test_a_database_that_turns_read_only_costs_no_attempt(shop, bus, make_engine, eventually):
    engine, runs = make_engine(), []

    def handler(session, event):
        runs.append(event.attempt)
        if len(runs) == 1:  # from now on, this connection is one to the old primary
            session.connection().connection.driver_connection.execute(
                "COMMIT; DELETE FROM processed_events; "
                "SET default_transaction_read_only = on; COMMIT; BEGIN"
            )
        shop.record(session, event)

    with shop.subscriber(bus, handler, engine=engine):
        bus.send("a")
        eventually(shop.effects)
    assert (runs, bus.depth(bus.dead)) == ([1, 1], 0)


@interop
@on_our_broker
@pytest.mark.parametrize("standby_is", ["lagging", "cut off"])
def test_a_failover_that_loses_filed_events_and_effects_loses_no_event(
    bus, monkeypatch, standby_is, eventually
):
    if standby_is == "lagging":  # then only the standby's own position protects them
        monkeypatch.setattr(reader, "_HOLD_SECONDS", 0.01)
    events = [f"{key}{number}" for number in range(10) for key in "abc"]
    with contextlib.ExitStack() as stack:
        primary = PostgreSQL()
        front, stream = (
            stack.enter_context(Proxy(url)) for url in [stack.enter_context(primary)] * 2
        )
        shop = Shop(sa.create_engine(front.url, pool_pre_ping=True))
        stack.callback(shop.engine.dispose)
        shop.metadata.create_all(shop.engine)
        standby = PostgreSQL(standby_of=stream.url)
        copy = Shop(sa.create_engine(stack.enter_context(standby), poolclass=sa.NullPool))
        stack.enter_context(shop.subscriber(bus, lease=2))
        bus.send_keyed(*events[:6])
        eventually(lambda: len(copy.effects()) == 6)
        if standby_is == "lagging":
            stream.hold()
        else:
            stream.refuse()
            stream.cut()
        bus.send_keyed(*events[6:24])
        eventually(lambda: len(shop.effects()) == 24)
        stream.close()
        primary.crash()
        standby.promote()
        assert len(copy.effects()) == 6
        front.target = standby.url
        bus.send_keyed(*events[24:])
        eventually(lambda: len(copy.effects()) == 30)
        assert sorted(copy.effects(), key=lambda effect: effect[0]) == sorted(events)


@interop
@on_our_broker
def test_a_thread_that_is_out_of_time_is_left_behind(shop, bus, script, eventually):
    source = """
        release, late = threading.Event(), []

        def handler(session, event):
            record(session, event)
            if event.payload == "a0":
                release.wait()
                try:
                    record(session, event)
                finally:
                    late.append(True)

        with subscribe(handler, handler_timeout=1, on_parked="continue"):
            hear("release")
            say(engine.pool.checkedout())
            release.set()
            until(lambda: late)
    """
    with script(source, "unpatched") as program:
        bus.send_keyed("a0", "a1")
        eventually(shop.effects, 60)
        eventually(lambda: not shop.count(shop.inbox.tables.keys))
        program.tell("release")
        assert program.finish(tracebacks=True) == ["0"]
    assert shop.effects() == ["a1"]
    assert "longer than handler_timeout" in bus.take(bus.dead)[0].headers["x-error"]
    assert "release.wait()" in program.errors


@on_sqlite
@on_our_broker
def test_a_signal_handlers_exit_is_not_taken_for_the_events_failure(shop, bus, script):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))

        signals = [signal.SIGTERM]

        def handler(session, event):
            record(session, event)
            if signals:
                signal.raise_signal(signals.pop())

        subscribe(handler).run()
    """
    bus.send("a")
    with script(source) as program:
        assert program.process.wait(60) == 3
    shop.subscriber(bus).drain()
    assert (shop.effects(), bus.depth(bus.dead)) == (["a"], 0)
