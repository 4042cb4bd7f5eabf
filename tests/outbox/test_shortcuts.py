"""The subscriber's quick ways to PostgreSQL give the same results as the plain ones."""

import contextlib

import gevent
import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from amqpg_outbox import Event, Router
from amqpg_outbox.db import commits, psycopg_waits
from amqpg_outbox.db.round_trips import RoundTrips
from amqpg_outbox.db.waiting import SMALL_MESSAGE
from amqpg_outbox.subscriber.dedup import DedupRows, Fence
from amqpg_outbox.subscriber.endings import Ending
from amqpg_outbox.subscriber.reader import Term
from tests.outbox.conftest import on_our_broker, on_postgresql
from tests.outbox.shop import Shop
from tests.support.databases import pgbouncer

pytestmark = on_postgresql


def routed(shop, batch, then=lambda session: None):
    router = Router()

    @router.on("#", batch=batch)
    def handler(session, given):
        for event in given if batch else [given]:
            shop.record(session, event)
        then(session)

    return router


@pytest.mark.parametrize("batch", [None, 10])
@pytest.mark.parametrize(
    "way", ["psycopg", "pooler", "schema", "listener", "old strings", "format"]
)
@on_our_broker
def test_odd_text_is_stored_as_it_is(bus, make_engine, database_url, way, batch):
    ids = ["'); COMMIT; --", "\\", "\\'", "%s %(mark)s", '"é😀"', "a,b", "NULL", "\x01\n"]
    with (
        pgbouncer(database_url) if way == "pooler" else contextlib.nullcontext(database_url) as url
    ):
        options = {
            "old strings": {"connect_args": {"options": "-c standard_conforming_strings=off"}},
            "format": {"paramstyle": "format"},
        }
        engine = make_engine(url, **options.get(way, {}))
        if way == "schema":
            with engine.begin() as connection:
                connection.execute(sa.schema.CreateSchema("100% Acme"))
            engine = engine.execution_options(schema_translate_map={None: "100% Acme"})
        elif way == "listener":
            sa.event.listen(engine, "before_cursor_execute", lambda *_: None)
        shop = Shop(engine)
        shop.metadata.create_all(engine)
        subscriber = shop.subscriber(bus, routed(shop, batch), name="it's 100%")
        subscriber.declare()
        for id in ids * 2:
            bus.send(id, headers={"event-key": id, "tenant-id": id})
        subscriber.drain()
        rows = sa.select(*shop.inbox.tables.processed.c["subscriber", "tenant", "event_id"])
        with engine.connect() as connection:
            assert sorted(connection.execute(rows)) == [("it's 100%", i, i) for i in sorted(ids)]
        assert sorted(shop.effects()) == sorted(ids)


@pytest.mark.parametrize("batch", [None, 10])
@on_our_broker
def test_nothing_commits_once_the_claim_has_gone(shop, bus, make_engine, batch, eventually):
    lost = []

    def lose_the_claim(session):
        with shop.engine.begin() as connection:
            connection.execute(shop.inbox.tables.keys.update().values(claim="another's"))
        lost.append(True)

    engine = make_engine(pool_reset_on_return=None)
    subscriber = shop.subscriber(bus, routed(shop, batch, lose_the_claim), engine=engine)
    subscriber.declare()
    bus.send_keyed("a0", "b0")
    with subscriber:
        eventually(lambda: lost)
    assert (shop.effects(), shop.count(shop.inbox.tables.processed)) == ([], 0)
    assert bus.depth(bus.dead) == 0
    with engine.connect() as connection:
        assert connection.scalar(sa.select(1)) == 1


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("loss", [None, "claim", "event before"])
def test_a_prepared_check_lets_only_events_in_turn_commit(shop, make_engine, count, loss):
    tables, engine = shop.inbox.tables, make_engine(connect_args={"prepare_threshold": 0})
    commits.install(engine.dialect)
    fences = [Fence([f"own{lane}"], f"before{lane}", lane, "ours", lane) for lane in range(count)]
    with engine.begin() as connection:
        for fence in fences:
            lost = loss if fence is fences[-1] else None
            key = {"lane": fence.lane, "scope": 0, "position": 0, "mark": fence.mark}
            claim = "another's" if lost == "claim" else fence.claim
            connection.execute(tables.keys.insert().values(**key, claim=claim))
            if lost != "event before":
                row = {"subscriber": "s", "event_id": "before", "processed_ms": 0}
                connection.execute(tables.processed.insert(), row | {"fingerprint": fence.previous})
    before = shop.count(tables.processed)
    with Session(engine) as session:
        rows = DedupRows(session.connection(), tables, fences)
        assert rows.insert("s", [Event("own", "type", None)] * count) is None
        assert rows.commit(session, is_ours=True) is (Ending.OUT_OF_TURN if loss else Ending.DONE)
    assert shop.count(tables.processed) - before == (0 if loss else count)


@pytest.mark.parametrize("threshold", [0, 2, None])
@on_our_broker
def test_our_statements_are_prepared_as_psycopg_is_set_to(shop, bus, make_engine, threshold):
    """A rollback, even to a savepoint, makes psycopg drop all that is prepared."""
    counts = []

    def handler(session, event):
        shop.record(session, event)
        if event.payload == 4:
            session.connection().begin_nested().rollback()
        if event.payload == 8:
            raise ValueError
        counting = "SELECT count(*) FROM pg_prepared_statements WHERE from_sql"
        counts.append(session.scalar(sa.text(counting)))

    engine = make_engine(connect_args={"prepare_threshold": threshold})
    subscriber = shop.subscriber(bus, handler, engine=engine)
    subscriber.declare()
    for number in range(14):
        bus.send(number)
    subscriber.drain()
    assert shop.effects() == [str(number) for number in range(14) if number != 8]
    assert (counts[4], counts[-1]) == (0, 0 if threshold is None else 2)


@pytest.mark.parametrize("batch", [None, 2])
@on_our_broker
def test_a_check_that_was_planned_for_empty_tables_goes_by_index(shop, bus, make_engine, batch):
    with shop.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql(
            """CREATE TABLE commits (scans bigint, seqscan text);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO commits VALUES (
                    pg_stat_get_xact_numscans('processed_events'::regclass)
                    + pg_stat_get_xact_numscans('inbox_waiting_keys'::regclass),
                    current_setting('enable_seqscan'));
                RETURN NULL;
            END $$;
            CREATE CONSTRAINT TRIGGER note AFTER INSERT ON effects INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION note()"""
        )
        connection.exec_driver_sql("VACUUM ANALYZE")
    engine = make_engine(connect_args={"prepare_threshold": 0})
    subscriber = shop.subscriber(bus, routed(shop, batch), engine=engine)
    subscriber.declare()
    bus.send_keyed("a0", "a1", "a2", "a3")
    subscriber.drain(raise_errors=True)
    with shop.engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT * FROM commits").all() == [(0, "on")] * 4


@on_our_broker
def test_a_second_connection_of_the_session_waits_for_the_check(shop, bus, eventually):
    """A session commits its connections in no fixed order, so this takes several tries."""
    beside, runs = shop.engine.execution_options(logging_token="beside"), []

    def handler(session, event):
        session.execute(shop.effects_table.insert(), bind_arguments={"bind": beside})
        with shop.engine.begin() as connection:
            connection.execute(shop.inbox.tables.keys.update().values(claim="another's"))
        runs.append(event)

    with shop.subscriber(bus, handler, concurrency=1):
        for number in range(20):
            bus.send(number)
        eventually(lambda: len(runs) >= 20)
    assert shop.effects() == []


@on_our_broker
def test_messages_that_are_filed_together_keep_their_bytes(shop, bus):
    bodies = [bytes(range(256)), b"", b"x" * 2 * SMALL_MESSAGE, b"\\x00", b"\0"]
    router, seen = Router(), []

    @router.on("#", batch=len(bodies))
    def handler(session, events: list[Event[bytes]]):
        seen.extend(event.payload for event in events)

    subscriber = shop.subscriber(bus, router)
    subscriber.declare()
    for id, body in enumerate(bodies):
        options = {"message_id": str(id), "headers": {"event-key": "a"}}
        bus.channel.publish(bus.exchange, "order.sent", body, **options)
    subscriber.drain(raise_errors=True)
    assert seen == bodies


@on_our_broker
def test_a_pool_that_commits_on_return_is_sent_the_check_once(shop, bus, make_engine, monkeypatch):
    checks, commit_with = [], RoundTrips.commit_with
    monkeypatch.setattr(RoundTrips, "commit_with", lambda *a: checks.append(commit_with(*a)))
    subscriber = shop.subscriber(bus, engine=make_engine(pool_reset_on_return="commit"))
    subscriber.declare()
    bus.send("a")
    subscriber.drain()
    assert (shop.effects(), len(checks)) == (["a"], 1)


@on_our_broker
def test_a_psycopg_whose_insides_we_do_not_know_is_used_plainly(shop, bus, monkeypatch):
    monkeypatch.setattr(psycopg, "__version__", "3.40.0")
    monkeypatch.delattr(RoundTrips, "execute")
    monkeypatch.delattr(psycopg_waits._Waits, "__call__")
    subscriber = shop.subscriber(bus)
    subscriber.declare()
    bus.send_keyed("a0", "a1", "a0")
    subscriber.drain(raise_errors=True)
    assert shop.effects() == ["a0", "a1"]


@pytest.mark.parametrize("ending", ["ROLLBACK", "ROLLBACK AND CHAIN"])
@on_our_broker
def test_writes_after_a_raw_rollback_do_not_commit(shop, bus, ending):
    def handler(session, event):
        session.execute(sa.text(ending))
        shop.record(session, event)

    subscriber = shop.subscriber(bus, handler)
    subscriber.declare()
    bus.send("a")
    subscriber.drain()
    assert shop.effects() == []
    assert bus.take(bus.dead)[0].headers["x-error"].startswith("TransactionEnded")


@on_our_broker
def test_an_error_at_the_commit_fails_the_attempt(shop, bus):
    with shop.engine.begin() as connection:
        connection.exec_driver_sql("ALTER TABLE effects ADD UNIQUE (value) INITIALLY DEFERRED")
    subscriber = shop.subscriber(bus)
    subscriber.declare()
    for id, payload in enumerate("aab"):
        bus.send(payload, id=str(id))
    subscriber.drain()
    assert (shop.effects(), bus.depth(bus.dead)) == (["a", "b"], 1)


@pytest.mark.parametrize("level", [None, "REPEATABLE READ", "SERIALIZABLE"])
@on_our_broker
def test_a_handler_has_its_engines_settings_and_none_of_ours(shop, bus, make_engine, level):
    seen = []

    def handler(session, event):
        names = ("transaction_isolation", "enable_seqscan", "synchronous_commit")
        seen.append([session.scalar(sa.func.current_setting(name)) for name in names])

    engine = make_engine(isolation_level=level)
    subscriber = shop.subscriber(bus, handler, engine=engine)
    subscriber.declare()
    bus.send_keyed("a0", "a1")
    subscriber.drain()
    assert seen == [[(level or "read committed").lower(), "on", "on"]] * 2
    with engine.connect() as connection:
        assert connection.connection.driver_connection.wait.__func__ is psycopg.Connection.wait


@pytest.mark.parametrize(("setting", "waits"), [("on", "on"), ("off", "local")])
@on_our_broker
def test_an_ack_waits_for_the_disk_though_the_handler_does_not(
    shop, bus, make_engine, monkeypatch, eventually, setting, waits
):
    with shop.engine.begin() as connection:
        connection.exec_driver_sql(
            """CREATE TABLE commits (id serial, position bigint, waits text);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO commits (position, waits)
                VALUES (NEW.position, current_setting('synchronous_commit'));
                RETURN NULL;
            END $$;
            CREATE TRIGGER note AFTER UPDATE OF position ON inbox_subscribers
            FOR EACH ROW EXECUTE FUNCTION note()"""
        )
    when_acked, real_ack = [], Term.ack

    def commits():
        with shop.engine.connect() as connection:
            return connection.execute(
                sa.text("SELECT position, waits FROM commits ORDER BY id")
            ).all()

    def ack(term, **options):
        result = real_ack(term, **options)
        if term.settled:
            when_acked.append(commits())
        return result

    monkeypatch.setattr(Term, "ack", ack)
    engine = make_engine(connect_args={"options": f"-c synchronous_commit={setting}"})
    with shop.subscriber(bus, engine=engine):
        bus.send("a")
        eventually(shop.effects)
    assert when_acked[0] == [(1, "off"), (1, waits)]


@pytest.mark.parametrize(("transaction", "waits"), [(True, "off"), (False, "on")])
@on_our_broker
def test_a_claim_waits_for_the_disk_if_no_commit_can_fence_it(shop, bus, transaction, waits):
    with shop.engine.begin() as connection:
        connection.exec_driver_sql(
            """CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO effects (value) VALUES (current_setting('synchronous_commit'));
                RETURN NULL;
            END $$;
            CREATE TRIGGER note AFTER UPDATE ON inbox_waiting_keys
            FOR EACH ROW WHEN (NEW.claim IS NOT NULL) EXECUTE FUNCTION note()"""
        )
    router = Router()
    router.add(["#"], lambda session, event: None, transaction=transaction)
    subscriber = shop.subscriber(bus, router)
    subscriber.declare()
    bus.send("a")
    subscriber.drain()
    assert shop.effects() == [waits]


@on_our_broker
def test_plans_made_for_an_empty_inbox_do_not_read_all_of_a_full_one(shop, bus, eventually):
    scans = []

    @sa.event.listens_for(shop.engine, "commit")
    def count(connection):
        asking = "SELECT pg_stat_get_xact_numscans('inbox_waiting_events'::regclass)"
        scans.append(connection.connection.driver_connection.execute(asking).fetchone()[0])

    with shop.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql("VACUUM ANALYZE")
    shop.engine.dispose()  # its connection has counted the scans that made the indexes
    with shop.subscriber(bus):
        for number in range(12):
            bus.send(number)
            eventually(lambda count=number + 1: len(shop.effects()) == count)
    assert set(scans) == {0}


def test_a_quickened_connection_gets_its_answer_on_a_hub_that_is_always_late(engine, monkeypatch):
    monkeypatch.setattr(psycopg_waits, "_LOOK_SECONDS", 1e-6)
    with engine.connect() as connection:
        raw = psycopg_waits.quicken(connection)
        assert raw.execute("SELECT 1").fetchone() == (1,)
        psycopg_waits.restore(raw)


def test_a_quickened_connection_lets_others_run_and_notices_being_closed(engine, monkeypatch):
    monkeypatch.setattr(psycopg_waits, "_LOOK_SECONDS", 0.01)
    with engine.connect() as connection:
        raw = psycopg_waits.quicken(connection)
        large = "x" * 2**24  # more than a socket takes at once
        assert raw.execute("SELECT %s", [large]).fetchone() == (large,)
        gevent.spawn_later(0.01, raw.close)
        with pytest.raises(psycopg.OperationalError):
            raw.execute("SELECT pg_sleep(1000)")
        connection.invalidate()
