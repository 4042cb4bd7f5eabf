"""On MySQL, events wait in memory for their savepoint, and share its fate all the same."""

import contextlib
import random
from functools import partial

import gevent
import pytest
import sqlalchemy as sa
from pymysql.constants import CLIENT
from sqlalchemy.orm import Session

from amqpg_outbox.db import savepoints
from tests.outbox.conftest import on_mariadb, on_our_broker

pytestmark = on_mariadb


@pytest.fixture(autouse=True)
def as_on_mysql(monkeypatch):
    """MariaDB leaves no such lock, but can show that the rest is right."""
    monkeypatch.setattr(savepoints, "leaves_locks", lambda raw: True)


def past_sqlalchemy(connection, statement):
    with contextlib.closing(connection.connection.cursor()) as cursor:
        cursor.execute(statement)


def add_in_savepoint(shop, connection, **options):
    with contextlib.suppress(KeyError), connection.begin_nested():
        with connection.begin_nested():
            shop.outbox.add(connection, "a", "undone", **options)
        raise KeyError


def add_in_plain_savepoint(shop, connection, send=sa.Connection.exec_driver_sql):
    send(connection, "SAVEPOINT mine")
    for _ in range(2):
        shop.outbox.add(connection, "a", "undone", key="k")
        send(connection, "SET @note = 'a; COMMIT'")
        send(connection, "-- again\nROLLBACK TO mine")


def add_after_a_procedure(shop, connection):
    with contextlib.suppress(KeyError), connection.begin_nested():
        connection.exec_driver_sql("CALL nothing()")
        shop.outbox.add(connection, "a", "undone", key="k")
        raise KeyError


UNDONE = {
    "keyed": partial(add_in_savepoint, key="k"),
    "unkeyed": add_in_savepoint,
    "scheduled": partial(add_in_savepoint, delay=100),
    "plain SQL": add_in_plain_savepoint,
    "driver's cursor": partial(add_in_plain_savepoint, send=past_sqlalchemy),
    "after a procedure": add_after_a_procedure,
}


def payloads(events):
    return [event.payload for event in events]


@pytest.mark.parametrize("way", UNDONE)
def test_a_savepoint_that_is_rolled_back_brings_no_deadlock(shop, way):
    orders = shop.effects_table
    with shop.engine.begin() as connection:
        connection.exec_driver_sql("CREATE PROCEDURE nothing() DO 0")
        connection.execute(orders.insert().values(id=1, value=""))

    def change(session, mark):
        session.execute(orders.update().where(orders.c.id == 1).values(value=orders.c.value + mark))

    with Session(shop.engine) as one, Session(shop.engine) as other:
        change(other, "other ")
        shop.outbox.add(other, "a", "other", key="k")
        one.execute(orders.insert().values(id=2, value="begun"))
        UNDONE[way](shop, one.connection())

        def finish_other():
            with other.begin_nested():
                shop.outbox.add(other, "a", "later", delay=100)
            other.commit()

        committing = gevent.spawn(finish_other)
        change(one, "one")
        one.commit()
        committing.get()
    assert (payloads(shop.pending()), shop.effects()) == (["other"], ["other one", "begun"])


def test_events_share_the_fate_of_rows_whatever_the_savepoints_do(shop):
    dice = random.Random(1)
    for _ in range(15):
        with shop.engine.connect() as connection:
            nested = [connection.begin_nested()]
            for number in range(40):
                step = dice.choice(["add", "add", "add", "open", "open", "end", "end", "look"])
                if step == "add":
                    shop.outbox.add(connection, "a", str(number), key="k")
                    connection.execute(shop.effects_table.insert(), {"value": str(number)})
                elif step == "open":
                    nested.append(connection.begin_nested())
                elif step == "look":
                    rows = shop.effects_table.select().order_by("id")
                    values = [row.value for row in connection.execute(rows)]
                    assert payloads(shop.outbox.pending(connection)) == values
                elif nested:
                    savepoint = nested.pop()
                    dice.choice([savepoint.commit, savepoint.rollback])()
            connection.commit()
        assert payloads(shop.pending()) == shop.effects()


def test_savepoints_in_plain_sql_count_too(shop):
    with shop.engine.begin() as connection, connection.begin_nested():
        shop.outbox.add(connection, "a", "kept")
        connection.exec_driver_sql("/* mine */ savepoint `My own`")
        for _ in range(2):
            shop.outbox.add(connection, "a", "undone")
            connection.exec_driver_sql("ROLLBACK WORK TO `my own`;")
    assert payloads(shop.pending()) == ["kept"]


COMMITS = {
    "COMMIT": lambda connection: connection.exec_driver_sql("COMMIT"),
    "DDL": lambda connection: connection.exec_driver_sql("CREATE TABLE other (id INT)"),
    "a procedure": lambda connection: connection.connection.cursor().callproc("finish"),
    "cursor": lambda connection: past_sqlalchemy(connection, "/* now */ commit"),
    "SET": lambda connection: past_sqlalchemy(connection, "SET @a = 1, autocommit = 1"),
    "two statements": lambda connection: past_sqlalchemy(connection, 'DO "it\'s"; COMMIT'),
    "commit()": lambda connection: connection.connection.commit(),
    "begin()": lambda connection: connection.connection.driver_connection.begin(),
    "autocommit()": lambda connection: connection.connection.driver_connection.autocommit(True),
}


@pytest.mark.parametrize("way", COMMITS)
def test_whatever_commits_inside_a_savepoint_takes_the_events_along(shop, make_engine, way):
    with make_engine(connect_args={"client_flag": CLIENT.MULTI_STATEMENTS}).connect() as connection:
        connection.exec_driver_sql("CREATE PROCEDURE finish() COMMIT")
        connection.begin_nested()
        shop.outbox.add(connection, "a", 1, key="k")
        COMMITS[way](connection)
        connection.invalidate()
    assert payloads(shop.pending()) == [1]


def test_an_event_is_kept_though_its_savepoint_has_gone_with_an_implicit_commit(shop):
    with shop.engine.begin() as connection:
        connection.exec_driver_sql("SAVEPOINT mine")
        connection.exec_driver_sql("CREATE TABLE other (id INT)")
        shop.outbox.add(connection, "a", 1)
        with pytest.raises(sa.exc.DBAPIError, match="does not exist"):
            connection.exec_driver_sql("ROLLBACK TO mine")
    assert payloads(shop.pending()) == [1]


def test_an_event_that_waits_begins_sqlalchemys_transaction(shop):
    with shop.engine.connect() as connection:
        connection.begin().commit()
        past_sqlalchemy(connection, "SAVEPOINT mine")
        shop.outbox.add(connection, "a", 1)
        connection.commit()
    assert payloads(shop.pending()) == [1]


def test_an_event_that_was_written_early_outlives_a_later_savepoint(shop):
    with shop.engine.begin() as connection, connection.begin_nested():
        shop.outbox.add(connection, "a", "kept")
        later = connection.begin_nested()
        assert payloads(shop.outbox.pending(connection)) == ["kept"]
        later.rollback()
    assert payloads(shop.pending()) == ["kept"]


def test_an_event_can_be_cancelled_in_its_savepoint(shop):
    with shop.engine.begin() as connection, connection.begin_nested():
        assert shop.outbox.cancel(connection, shop.outbox.add(connection, "a", 1, delay=100))
    assert shop.status().scheduled == 0


def test_a_relay_in_a_tests_savepoint_delivers_each_event_once(shop, sink):
    with shop.engine.connect() as connection, connection.begin_nested():
        shop.outbox.add(connection, "a", 1, key="k")
        shop.relay(sink).run_once(connection=connection)
    assert sink.confirmed == [1]


def test_events_do_not_outlive_a_transaction_that_a_deadlock_has_rolled_back(shop):
    orders = shop.effects_table
    with shop.engine.begin() as connection:
        connection.execute(orders.insert(), [{"id": id, "value": ""} for id in range(1, 51)])

    def change(connection, *ids):
        for id in ids:
            connection.execute(orders.update().where(orders.c.id == id).values(value="changed"))

    with shop.engine.connect() as victim, shop.engine.connect() as heavier:
        victim.exec_driver_sql("SAVEPOINT mine")
        shop.outbox.add(victim, "a", "undone")
        change(victim, 1)
        change(heavier, *range(2, 51))
        waiting = gevent.spawn(change, heavier, 1)
        with pytest.raises(sa.exc.DBAPIError, match="Deadlock"):
            change(victim, 2)
        waiting.get()
        shop.outbox.add(victim, "a", "afterwards")
        victim.commit()
    assert payloads(shop.pending()) == ["afterwards"]


def test_a_connection_that_is_lost_while_events_wait_gives_sqlalchemys_error(shop):
    with shop.engine.connect() as connection, shop.engine.connect() as other:
        connection.begin_nested()
        shop.outbox.add(connection, "a", 1)
        other.exec_driver_sql(f"KILL {connection.scalar(sa.func.connection_id())}")
        with pytest.raises(sa.exc.OperationalError):
            shop.outbox.add(connection, "a", 2)
        assert connection.invalidated
    assert shop.pending() == []


def test_a_transaction_whose_events_cannot_be_written_commits_nothing(shop):
    shop.outbox.tables.events.drop(shop.engine)
    with shop.engine.connect() as connection:
        with pytest.raises(sa.exc.DBAPIError, match="outbox_events"), connection.begin_nested():
            connection.execute(shop.effects_table.insert(), {"value": "change"})
            shop.outbox.add(connection, "a", 1)
        with pytest.raises(sa.exc.PendingRollbackError):
            connection.commit()
    assert shop.effects() == []


ASYNC = """
    import asyncio
    from sqlalchemy.ext.asyncio import create_async_engine
    from amqpg_outbox.db import savepoints

    savepoints.leaves_locks = lambda raw: True

    async def main():
        other = create_async_engine(engine.url.set(drivername="mysql+aiomysql"))
        async with other.connect() as one, other.connect() as two:
            async with one.begin_nested():
                await outbox.add_async(one, "a", "released", key=1)
            savepoint = await one.begin_nested()
            await outbox.add_async(one, "a", "undone", key=1)
            await savepoint.rollback()
            await outbox.add_async(two, "a", "not held up", key=2)
            await two.commit()
            await outbox.add_async(one, "a", "by the driver", key=1)
            await (await one.get_raw_connection()).driver_connection.commit()
        await other.dispose()

    asyncio.run(main())
"""


@on_our_broker
def test_asyncio_has_all_that_too(shop, script):
    with script(ASYNC, mode="unpatched") as program:
        program.finish()
    assert payloads(shop.pending()) == ["released", "not held up", "by the driver"]
