"""A key's events go out in the order of their commits, wherever `add` was called."""

import contextlib
import subprocess
import sys

import gevent
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session, registry

from amqpg_outbox import DeadTable, Undeliverable
from tests.outbox.conftest import on_mariadb, on_postgresql, on_servers, on_sqlite
from tests.outbox.test_long_lanes import fill

WRITERS = [Session, sa.Engine.connect]


@pytest.fixture
def orders(shop):
    with shop.engine.begin() as connection:
        connection.execute(shop.effects_table.insert(), [{"id": n, "value": ""} for n in (1, 2)])
    return shop.effects_table


def mapped(table):
    class Order:
        pass

    registry().map_imperatively(Order, table)
    return Order


def relayed(shop, sink):
    shop.relay(sink).run_once()
    return sink.confirmed


@on_servers
def test_a_change_that_waits_for_its_flush_is_published_last(shop, sink, orders):
    order = mapped(orders)
    with Session(shop.engine) as slow, Session(shop.engine) as quick:
        for session, value in ((slow, "paid"), (quick, "cancelled")):
            session.get(order, 1).value = value
            shop.outbox.add(session, "a", value, key="order-1", tenant="acme", event_id=value)
        quick.commit()
        slow.commit()
    assert [(event.id, event.tenant) for event in shop.pending()][-1] == ("paid", "acme")
    assert (relayed(shop, sink), shop.effects()[0]) == (["cancelled", "paid"], "paid")


@on_servers
@pytest.mark.parametrize("writer", WRITERS)
def test_savepoints_keep_their_fate_and_order_in_an_overtaken_transaction(shop, sink, writer):
    with writer(shop.engine) as slow:
        shop.outbox.add(slow, "a", 1, key="k")
        with slow.begin_nested():
            shop.outbox.add(slow, "a", 2, key="k")
        shop.add(0, key="k")
        with contextlib.suppress(KeyError), slow.begin_nested():
            shop.outbox.add(slow, "a", "undone", key="k")
            raise KeyError
        for number in range(3, 120):
            shop.outbox.add(slow, "a", number, key="k")
        slow.commit()
    assert relayed(shop, sink) == list(range(120))


@on_servers
@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_order_holds_at_each_level_and_nobody_waits_or_fails(shop, sink, level):
    engine = shop.engine.execution_options(isolation_level=level)
    with engine.connect() as one, engine.connect() as other, gevent.Timeout(20):
        for connection, name, keys in ((one, "one", "ab"), (other, "other", "ba")):
            for key in keys:
                shop.outbox.add(connection, "a", [key, name], key=key)
        other.commit()
        one.commit()
    arrivals = relayed(shop, sink)
    assert sorted(arrivals, key=lambda pair: pair[0]) == [
        [key, name] for key in "ab" for name in ("other", "one")
    ]


@on_servers
def test_adding_takes_no_lock_that_the_session_would_take_later(shop, orders):
    order = mapped(orders)
    with Session(shop.engine, autoflush=False) as one, Session(shop.engine) as other:
        one.get(order, 1).value = "one"
        shop.outbox.add(one, "a", 1, key="order-1")
        other.get(order, 1).value = "other"
        shop.outbox.add(other, "a", 2, key="order-1")
        with gevent.Timeout(20):
            other.commit()
        one.commit()


def test_racing_writers_publish_in_the_order_of_their_changes(shop, sink, orders):
    shop.relay(sink).run_once()  # from now on, SQLite's waits let other greenlets run

    def write(name):
        for turn in range(5):
            with shop.engine.begin() as connection:
                shop.outbox.add(connection, "a", name, key="order-1")
                gevent.sleep((ord(name) * turn) % 5 / 1000)
                change = orders.update().values(value=orders.c.value + name)
                connection.execute(change.where(orders.c.id == 1))

    gevent.joinall([gevent.spawn(write, name) for name in "abcd"], raise_error=True)
    assert "".join(relayed(shop, sink)) == shop.effects()[0]


@on_postgresql
def test_a_cached_sequence_keeps_order_for_adds_and_replays(shop, sink):
    with shop.engine.connect() as one, shop.engine.connect() as other:
        with one.begin():
            one.exec_driver_sql("ALTER SEQUENCE outbox_events_id_seq CACHE 20")
        with one.begin():
            shop.outbox.add(one, "a", "dead", key="k")
        sink.judge = lambda payload: Undeliverable()
        shop.relay(sink).run_once()
        for number, connection in enumerate([one, other] * 3):
            with connection.begin():
                shop.outbox.add(connection, "a", number, key="k")
    DeadTable(shop.outbox, shop.engine).replay()
    sink.judge = lambda payload: None
    assert relayed(shop, sink) == [*range(6), "dead"]


@on_servers
def test_a_commit_that_cannot_order_its_events_commits_nothing(shop, orders):
    def fail(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO outbox_events"):
            raise OSError("staged")

    with shop.engine.connect() as connection:
        shop.outbox.add(connection, "a", 1, key="k")
        connection.execute(orders.delete())
        shop.add(0, key="k")
        sa.event.listen(connection, "before_cursor_execute", fail)
        with pytest.raises(OSError, match="staged"):
            connection.commit()
    assert ([event.payload for event in shop.pending()], len(shop.effects())) == ([0], 2)


@on_servers
def test_a_commit_that_goes_past_sqlalchemy_keeps_its_events(shop):
    with shop.engine.connect() as connection:
        with connection.begin_nested():
            shop.outbox.add(connection, "a", 1, key="k")
        shop.outbox.add(connection, "a", 2, key="k")
        connection.connection.driver_connection.commit()
    assert [event.payload for event in shop.pending()] == [1, 2]


@on_servers
def test_an_event_that_a_commit_listener_adds_keeps_its_place(shop, sink):
    def add(connection):
        shop.outbox.add(connection, "a", 1, key="k")
        shop.add(0, key="k")

    with shop.engine.begin() as connection:
        sa.event.listen(connection, "commit", add)
    assert relayed(shop, sink) == [0, 1]


@on_postgresql
def test_a_commit_does_not_read_a_backlog_that_came_after_its_plan(shop):
    reading = "SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'outbox_events'"
    with shop.engine.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT")
        connection.exec_driver_sql("VACUUM ANALYZE outbox_events")
    for number in range(20):
        shop.add(number, key="k")
    fill(shop, {1: 5000})
    reads = []

    @sa.event.listens_for(shop.engine, "before_cursor_execute")
    @sa.event.listens_for(shop.engine, "after_cursor_execute")
    def count(connection, cursor, statement, *_):
        if "transaction_isolation" in statement:
            reads.append(cursor.connection.execute(reading).fetchone()[0])

    shop.add("last", key="k")
    assert reads[1] - reads[0] < 100


@on_sqlite
def test_the_first_event_of_a_process_shares_the_fate_of_its_savepoint(shop, database_url):
    program = f"""
import sqlalchemy as sa, amqpg_outbox
from sqlalchemy.orm import Session
outbox = amqpg_outbox.Outbox(sa.MetaData())
with Session(sa.create_engine({database_url!r})) as session:
    for end, payload in ((session.rollback, "undone"), (session.commit, "kept")):
        with session.begin_nested():
            outbox.add(session, "a", payload)
        end()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)
    assert [event.payload for event in shop.pending()] == ["kept"]


@on_mariadb
def test_a_two_phase_commit_keeps_order(shop, sink):
    with Session(shop.engine, twophase=True) as slow:
        shop.outbox.add(slow, "a", 1, key="k")
        shop.add(0, key="k")
        slow.prepare()
        slow.commit()
    assert relayed(shop, sink) == [0, 1]
