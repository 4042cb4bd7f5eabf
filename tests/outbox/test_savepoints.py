"""On MySQL, events wait in memory for their savepoint, and share its fate all the same."""

import contextlib
import random

import gevent
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from amqpg_outbox.db import savepoints
from tests.outbox.conftest import on_mariadb

pytestmark = on_mariadb


@pytest.fixture(autouse=True)
def as_on_mysql(monkeypatch, engine):
    """MariaDB leaves no such lock, but can show that the rest is right."""
    engine.connect().close()
    if engine.dialect.is_mariadb:
        monkeypatch.setattr(savepoints, "leaves_locks", lambda dialect: True)


def payloads(events):
    return [event.payload for event in events]


@pytest.mark.parametrize("options", [{"key": "k"}, {}, {"delay": 100}], ids=str)
def test_a_savepoint_that_is_rolled_back_brings_no_deadlock(shop, options):
    orders = shop.effects_table
    with shop.engine.begin() as connection:
        connection.execute(orders.insert().values(id=1, value=""))

    def change(session, mark):
        session.execute(orders.update().where(orders.c.id == 1).values(value=orders.c.value + mark))

    with Session(shop.engine) as one, Session(shop.engine) as other:
        change(other, "other ")
        shop.outbox.add(other, "a", "other", key="k")
        one.execute(orders.insert().values(id=2, value="begun"))
        with contextlib.suppress(KeyError), one.begin_nested():
            with one.begin_nested():
                shop.outbox.add(one, "a", "undone", **options)
            raise KeyError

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


@pytest.mark.parametrize("statement", ["COMMIT", "CREATE TABLE other (id INT)"])
def test_a_statement_that_commits_takes_the_events_along(shop, statement):
    with shop.engine.connect() as connection:
        connection.begin_nested()
        shop.outbox.add(connection, "a", 1)
        connection.exec_driver_sql(statement)
        shop.outbox.add(connection, "a", 2)
        connection.connection.driver_connection.commit()
    assert payloads(shop.pending()) == [1, 2]


def test_an_event_can_be_cancelled_in_its_savepoint(shop):
    with shop.engine.begin() as connection, connection.begin_nested():
        assert shop.outbox.cancel(connection, shop.outbox.add(connection, "a", 1, delay=100))
    assert shop.status().scheduled == 0


def test_a_relay_in_a_tests_savepoint_delivers_each_event_once(shop, sink):
    with shop.engine.connect() as connection, connection.begin_nested():
        shop.outbox.add(connection, "a", 1, key="k")
        shop.relay(sink).run_once(connection=connection)
    assert sink.confirmed == [1]


def test_events_do_not_outlive_a_transaction_that_the_server_has_rolled_back(shop):
    with shop.engine.connect() as connection:
        connection.begin_nested()
        shop.outbox.add(connection, "a", 1)
        connection.connection.driver_connection.rollback()  # as a deadlock does
        with pytest.raises(sa.exc.DBAPIError, match="does not exist"):
            connection.commit()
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
