"""The dedup row and the handler's transaction."""

import contextlib
import time

import gevent
import pytest
import sqlalchemy as sa
from gevent.event import Event
from sqlalchemy.orm import Session

from amqpg_outbox import Inbox, SetupError
from tests.outbox.conftest import on_our_broker, on_postgresql, on_servers, on_sqlite
from tests.outbox.shop import Shop


def test_an_event_goes_from_a_commit_to_one_effect(shop, bus, eventually):
    seen = []

    def handler(session, event):
        seen.append(event)
        shop.record(session, event)

    with shop.subscriber(bus, handler), shop.relay(bus.sink()):
        [event_id] = shop.add({"id": 7}, key="order-7", tenant="acme")
        eventually(shop.effects)
        headers = {"tenant-id": "acme", "event-key": "order-7"}
        bus.send("again", id=event_id, type="order.created", headers=headers)
        bus.send("next", headers={"event-key": "order-7"})
        eventually(lambda: shop.effects() == ["{'id': 7}", "next"])
    event = seen[0]
    assert (event.id, event.type, event.payload) == (event_id, "order.created", {"id": 7})
    assert (event.key, event.tenant, event.attempt) == ("order-7", "acme", 1)
    assert abs(event.created_at.timestamp() - time.time()) < 60
    assert (bus.depth(), bus.depth(bus.dead)) == (0, 0)


@on_our_broker
def test_ids_tenants_and_subscribers_are_told_apart_exactly(shop, bus):
    subscriber = shop.subscriber(bus)
    subscriber.declare()
    ids, tenants = ["abc", "ABC", "abc ", "ábc"], [None, "acme", "ACME"]
    for _ in range(2):
        for id in ids:
            for tenant in tenants:
                bus.send(1, id=id, headers={"tenant-id": tenant})
    assert subscriber.drain() == 24
    assert len(shop.effects()) == 12
    for name, effects in [(bus.queue, 12), (bus.queue.upper(), 13)]:
        bus.send(1, id="abc")
        shop.subscriber(bus, name=name).drain()
        assert len(shop.effects()) == effects


@on_our_broker
@pytest.mark.parametrize("first_fails", [False, True])
def test_copies_that_arrive_together_have_one_effect(shop, bus, name, eventually, first_fails):
    """Subscribers of one name share their dedup rows, and each of these gets a copy."""
    inserts, entered = [], []
    engine = shop.engine

    @sa.event.listens_for(engine, "before_cursor_execute")
    def count(connection, cursor, statement, *rest):
        if statement.startswith("INSERT INTO processed_events"):
            inserts.append(statement)

    def handler(session, event):
        entered.append(event)
        # On SQLite this holds the lock that the others need to file their copies.
        eventually(lambda: len(inserts) >= 3 or engine.name == "sqlite")
        shop.record(session, event)
        assert not (first_fails and len(entered) == 1)

    with contextlib.ExitStack() as running:
        for _ in range(3):
            subscriber = shop.subscriber(bus, handler, queue=name(), name="shared")
            running.enter_context(subscriber)
        bus.send("once")
        eventually(shop.effects)
        eventually(lambda: not shop.count(shop.inbox.tables.keys))
    assert shop.effects() == ["once"]
    assert len(entered) == 1 + first_fails


@on_our_broker
@pytest.mark.parametrize("fails", [False, True])
def test_savepoints_and_new_events_belong_to_the_handlers_transaction(shop, bus, fails):
    def handler(session, event):
        with session.begin_nested():  # pysqlite would commit this, if it came first
            shop.record(session, event)
        with contextlib.suppress(sa.exc.IntegrityError), session.begin_nested():
            shop.outbox.add(session, "never", 1)
            session.execute(shop.effects_table.insert().values(id=1))
        shop.outbox.add(session, "mail.sent", 2)
        assert not fails

    subscriber = shop.subscriber(bus, handler)
    subscriber.declare()
    bus.send("a")
    subscriber.drain()
    kept = [shop.effects(), [event.type for event in shop.pending()]]
    assert kept == ([[], []] if fails else [["a"], ["mail.sent"]])
    assert shop.count(shop.inbox.tables.processed) == (not fails)


def leave_with_block(session):
    with session:
        pass


def commit_and_close_connection(session):
    with session.connection() as connection:
        connection.commit()


ENDINGS = {
    "commit": lambda session: session.commit(),
    "rollback": lambda session: session.rollback(),
    "close": lambda session: session.close(),
    "with": leave_with_block,
    "transaction.commit": lambda session: session.get_transaction().commit(),
    "transaction.rollback": lambda session: session.get_transaction().rollback(),
    "connection.commit": lambda session: session.connection().commit(),
    "with connection": commit_and_close_connection,
    "connection.rollback": lambda session: session.connection().rollback(),
}


@on_our_broker
@pytest.mark.filterwarnings("ignore:transaction already deassociated")
def test_a_handler_that_ends_its_transaction_fails_even_if_it_hides_that(shop, bus):
    raised = []

    def handler(session, event):
        shop.record(session, event)
        if event.payload != "good":
            try:
                ENDINGS[event.payload](session)
            except Exception as error:
                raised.append((event.payload, type(error).__name__))
            with contextlib.suppress(Exception):
                shop.record(session, event)

    subscriber = shop.subscriber(bus, handler)
    subscriber.declare()
    for ending in ENDINGS:
        bus.send(ending)
        bus.send("good", id=f"after {ending}")  # commits whatever its connection still holds
    subscriber.drain()
    assert shop.effects() == ["good"] * len(ENDINGS)
    assert shop.count(shop.inbox.tables.processed) == len(ENDINGS)
    assert [delivery.json() for delivery in bus.take(bus.dead)] == list(ENDINGS)
    assert raised == [(name, "TransactionEnded") for name in ENDINGS if ".rollback" not in name]


@on_our_broker
def test_a_handlers_own_integrity_error_is_a_failure_and_no_duplicate(shop, bus):
    def handler(session, event):
        for _ in range(2):
            session.execute(shop.effects_table.insert().values(id=1, value="private"))

    subscriber = shop.subscriber(bus, handler)
    subscriber.declare()
    bus.send("a")
    subscriber.drain()
    [parked] = bus.take(bus.dead)
    assert parked.headers["x-error"].startswith(("IntegrityError", "UniqueViolation"))
    assert "private" not in parked.headers["x-error"]


@on_our_broker
@on_servers
def test_a_transaction_that_the_database_has_ended_is_not_taken_for_done(shop, bus):
    def handler(session, event):
        shop.record(session, event)
        if shop.engine.name == "postgresql":
            with contextlib.suppress(sa.exc.DBAPIError):
                session.execute(sa.text("SELECT 1 / 0"))
        else:
            session.execute(sa.text("ROLLBACK"))  # as after a deadlock
            shop.record(session, event)

    subscriber = shop.subscriber(bus, handler)
    subscriber.declare()
    bus.send("a")
    subscriber.drain()
    assert (shop.effects(), bus.depth(bus.dead)) == ([], 1)


@on_our_broker
@on_sqlite
def test_a_commit_that_fails_is_a_failed_attempt(shop, bus):
    with shop.engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TABLE notes (effect REFERENCES effects DEFERRABLE INITIALLY DEFERRED)"
        )
    sa.event.listen(shop.engine, "checkout", lambda raw, *_: raw.execute("PRAGMA foreign_keys=1"))

    def handler(session, event):
        shop.record(session, event)
        session.execute(sa.text(f"INSERT INTO notes VALUES ({event.payload})"))

    subscriber = shop.subscriber(bus, handler)
    subscriber.declare()
    bus.send(99)
    bus.send(1)
    subscriber.drain()
    assert (shop.effects(), bus.depth(bus.dead)) == (["1"], 1)


@on_our_broker
def test_an_autocommit_engine_is_refused_before_any_effect(shop, bus, make_engine):
    subscriber = shop.subscriber(bus, engine=make_engine(isolation_level="AUTOCOMMIT"))
    subscriber.declare()
    bus.send("a")
    with pytest.raises(SetupError, match="autocommit"):
        subscriber.drain()
    assert (shop.effects(), shop.count(shop.inbox.tables.processed), bus.depth()) == ([], 0, 1)


@on_our_broker
@on_postgresql
def test_handlers_run_side_by_side_but_one_at_a_time_for_a_key(shop, bus, eventually):
    running, overlaps, release = [], [], Event()

    def handler(session, event):
        if event.key and event.key in running:
            overlaps.append(event)
        running.append(event.key)
        release.wait()
        gevent.sleep(0)
        shop.record(session, event)
        running.remove(event.key)

    with shop.subscriber(bus, handler):
        for number in range(5):
            for key in "ab":
                bus.send(f"{key}{number}", headers={"event-key": key})
        for number in range(3):
            bus.send(number)
        eventually(lambda: sorted(running, key=str) == [None, None, None, "a", "b"])
        release.set()
        eventually(lambda: len(shop.effects()) == 13)
    assert not overlaps
    assert [value for value in shop.effects() if value[0] == "a"] == ["a0", "a1", "a2", "a3", "a4"]


@on_our_broker
def test_old_dedup_rows_are_purged_in_batches(shop, bus, eventually):
    processed = shop.inbox.tables.processed
    day = 24 * 3600 * 1000
    ages = [(bus.queue, 7.1)] * 1200 + [(bus.queue, 6.9), ("another", 30)]
    rows = [
        {"fingerprint": f"{number:032x}", "subscriber": name, "event_id": "e"}
        | {"processed_ms": int(time.time() * 1000 - days * day)}
        for number, (name, days) in enumerate(ages)
    ]
    with shop.engine.begin() as connection:
        connection.execute(processed.insert(), rows)
    with shop.subscriber(bus, inbox=Inbox(sa.MetaData(), retention=None)):
        bus.send("a")
        eventually(shop.effects)
    assert shop.count(processed) == 1203
    with shop.subscriber(bus):
        eventually(lambda: shop.count(processed) == 3)


@on_our_broker
@on_sqlite
def test_a_handler_that_would_not_really_run_is_refused(shop, bus):
    async def coroutine(session, event):
        pass

    def generator(session, event):
        yield

    with pytest.raises(TypeError, match="plain function"):
        shop.subscriber(bus, coroutine)
    subscriber = shop.subscriber(bus, lambda session, event: generator(session, event))
    subscriber.declare()
    bus.send("a")
    subscriber.drain()
    assert "plain function" in bus.take(bus.dead)[0].headers["x-error"]


@on_our_broker
@on_postgresql
def test_two_handlers_never_share_a_session(shop, bus, caplog, eventually):
    def handler(session, event):
        shop.record(session, event)
        eventually(lambda: "a session of its own" in caplog.text)
        assert event.payload == "good"

    only = Session(shop.engine)
    with shop.subscriber(bus, handler, session_factory=lambda: only):
        bus.send("bad")
        bus.send("good")
        eventually(lambda: shop.effects() and bus.depth(bus.dead))
    assert shop.effects() == ["good"]


@on_our_broker
@on_sqlite
def test_a_context_that_swallows_errors_cannot_turn_them_into_success(shop, bus):
    subscriber = shop.subscriber(
        bus, lambda *_: 1 / 0, context=lambda: contextlib.suppress(ZeroDivisionError)
    )
    subscriber.declare()
    bus.send("a")
    subscriber.drain()
    assert bus.depth(bus.dead) == 1


@on_our_broker
def test_an_in_memory_database_serves_tests_but_not_background_work(bus):
    shop = Shop(sa.create_engine("sqlite://"))
    shop.metadata.create_all(shop.engine)
    relay, subscriber = shop.relay(bus.sink()), shop.subscriber(bus)
    subscriber.declare()
    with Session(shop.engine) as session, session.begin():
        shop.outbox.add(session, "a", "in memory")
    assert (relay.run_once(), subscriber.drain(), shop.effects()) == (1, 1, ["in memory"])
    for service in (relay, subscriber):
        with pytest.raises(SetupError, match="use a database file"):
            service.start()
