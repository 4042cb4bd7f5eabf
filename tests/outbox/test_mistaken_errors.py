"""Errors that look like something else: a duplicate, an outage, or nothing at all."""

import contextlib

import gevent
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from amqpg_outbox import DeadTable, Refused, Undeliverable
from tests.outbox.conftest import on_mariadb, on_our_broker, on_sqlite
from tests.outbox.shop import Shop


@on_sqlite
@pytest.mark.parametrize("verdict", [Refused, Undeliverable])
def test_a_verdict_that_is_raised_condemns_no_other_event(shop, sink, verdict):
    def judge(payload):
        raise verdict("only the first is bad")

    sink.judge = judge
    shop.add("bad", "good")
    with pytest.raises(TypeError, match=f"must return {verdict.__name__}"):
        shop.relay(sink, drop_undeliverable=True).run_once()
    assert [(e.payload, e.attempt) for e in shop.pending()] == [("bad", 1), ("good", 1)]


@on_our_broker
def test_a_dedup_row_that_breaks_another_constraint_is_no_duplicate(shop, bus):
    with shop.engine.begin() as connection:
        connection.exec_driver_sql("DROP TABLE processed_events")
        stricter = shop.inbox.tables.processed.to_metadata(sa.MetaData())
        stricter.c.tenant.nullable = False
        stricter.create(connection)
    subscriber = shop.subscriber(bus)
    subscriber.declare()
    bus.send("a")
    with pytest.raises(sa.exc.IntegrityError):
        subscriber.drain()
    assert bus.depth() == 1


@on_our_broker
@on_sqlite
def test_an_error_while_fetching_rows_is_a_failure_and_no_outage(shop, bus):
    def handler(session, event):
        query = "SELECT json(column1) FROM (VALUES ('1'), ('2'), ('3'), ('{'))"
        session.execute(sa.text(query)).all()

    subscriber = shop.subscriber(bus, handler)
    subscriber.declare()
    bus.send("a")
    assert (subscriber.drain(), bus.depth(bus.dead)) == (1, 1)


@on_our_broker
@on_sqlite
def test_a_handler_that_cannot_connect_to_another_database_has_failed(
    shop, bus, make_engine, tmp_path
):
    other = make_engine(f"sqlite:///{tmp_path}/missing/other.db")
    subscriber = shop.subscriber(bus, lambda session, event: other.connect())
    subscriber.declare()
    bus.send("a")
    assert (subscriber.drain(), bus.depth(), bus.depth(bus.dead)) == (1, 0, 1)


@on_our_broker
@on_mariadb
def test_a_swallowed_deadlock_does_not_commit_on_another_copys_dedup_row(shop, bus, name):
    table = shop.effects_table
    with shop.engine.begin() as connection:
        connection.execute(table.insert(), [{"id": n, "value": ""} for n in range(1, 21)])

    def lock(writer, *ids):
        for id in ids:
            writer.execute(table.update().where(table.c.id == id).values(value="locked"))

    def handler(session, event):
        with shop.engine.connect() as rival:
            lock(rival, *range(2, 21))  # the transaction with less to undo loses
            lock(session, 1)
            waiting = gevent.spawn(lock, rival, 1)
            with contextlib.suppress(sa.exc.OperationalError):
                lock(session, 2)
            waiting.get()
        assert twin.drain() == 1
        shop.record(session, event)

    subscriber = shop.subscriber(bus, handler)
    twin = shop.subscriber(bus, queue=name("twin"), name=bus.queue)
    subscriber.declare()
    twin.declare()
    bus.send("a")
    with contextlib.suppress(sa.exc.OperationalError):
        subscriber.drain()
    assert (shop.effects().count("a"), bus.depth(bus.dead)) == (1, 0)


@on_sqlite
def test_a_connection_that_has_yet_to_send_its_own_begin_is_not_in_autocommit(shop, make_engine):
    own = Shop(make_engine(connect_args={"isolation_level": None}))
    sa.event.listen(own.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    with own.engine.connect() as connection:
        own.outbox.add(connection, "order.created", "rolled back")
        connection.rollback()
        own.outbox.add(connection, "order.created", "committed")
        connection.commit()
    assert [event.payload for event in own.pending()] == ["committed"]


def test_ids_that_differ_by_a_trailing_space_are_skipped_and_discarded_apart(shop):
    dead = DeadTable(shop.outbox, shop.engine)
    shop.add(1, event_id="a")
    shop.add(2, event_id="a ")
    with shop.engine.begin() as connection:
        shop.outbox.skip(connection, "a")
        assert [event.id for event in shop.outbox.pending(connection)] == ["a "]
        shop.outbox.skip(connection, "a ")
    assert dead.discard(["a"]) == 1
    assert [event.id for event in dead.peek(2)] == ["a "]


@on_sqlite
@pytest.mark.parametrize("first_use", ["relay", "add"])
def test_a_rollback_undoes_an_event_from_a_leading_savepoint(shop, sink, first_use):
    kept = shop.add("kept") if first_use == "add" else []
    if first_use == "relay":
        shop.relay(sink).run_once()
    with Session(shop.engine) as session:
        with session.begin_nested():
            shop.outbox.add(session, "order.created", "rolled back")
        session.rollback()
    assert [event.id for event in shop.pending()] == kept
