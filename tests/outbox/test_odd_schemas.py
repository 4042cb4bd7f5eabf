"""A schema's name may hold what drivers, SQLAlchemy and SQL itself give a meaning."""

import uuid

import psycopg2.extensions
import pytest
import sqlalchemy as sa
from psycogreen.gevent import patch_psycopg

from amqpg_outbox import DeadTable, Undeliverable
from amqpg_outbox.relay.publishing import Publisher, Settings
from tests.outbox.conftest import interop, on_our_broker, on_postgresql
from tests.outbox.shop import Shop

NAME = "100% %s %% :b 'c' \"d\" {e} $1 $wait$ \\"
DRIVERS = [("postgresql", "psycopg"), ("postgresql", "psycopg2"), ("mariadb", "pymysql")]

on_drivers = pytest.mark.parametrize(
    ("dialect", "driver"), [pytest.param(*pair, marks=interop) for pair in DRIVERS]
)


@pytest.fixture
def driver():
    return "psycopg"


@pytest.fixture
def schema():
    """On MariaDB it is a database, and other tests may share the server."""
    return NAME + uuid.uuid4().hex[:12]


@pytest.fixture
def engine(make_engine, database_url, driver, schema, request):
    patch_psycopg()
    request.addfinalizer(lambda: psycopg2.extensions.set_wait_callback(None))
    engine = make_engine(database_url.replace("psycopg", driver))
    with engine.begin() as connection:
        connection.execute(sa.schema.CreateSchema(schema))
    yield engine.execution_options(schema_translate_map={None: schema})
    with engine.begin() as connection:
        connection.execute(sa.schema.DropSchema(schema, cascade=engine.name == "postgresql"))


@on_drivers
@pytest.mark.parametrize("rows", [1, 2, 20])
def test_an_overtaken_commit_a_relay_and_a_replay_find_the_table(shop, sink, rows):
    with shop.engine.begin() as slow:
        for number in range(rows):
            shop.outbox.add(slow, "a", number + 1, key="k")
        shop.add(0, key="k")
    sink.judge = lambda payload: Undeliverable()
    shop.relay(sink).run_once()
    DeadTable(shop.outbox, shop.engine).replay()
    sink.judge = lambda payload: None
    shop.relay(sink).run_once()
    assert sink.confirmed == list(range(rows + 1))


@on_drivers
@pytest.mark.parametrize("interval", [0.005, 0.05], ids=["in the server", "in the relay"])
def test_a_probe_finds_the_table(shop, sink, driver, interval, monkeypatch, eventually, caplog):
    rests, rest = [], Publisher.rest
    monkeypatch.setattr(Publisher, "rest", lambda *a: (rests.append(a), rest(*a)))
    monkeypatch.setattr(Settings, "probe_interval", interval)
    with shop.relay(sink, poll_interval=1000, lease=4000):
        eventually(lambda: rests)
        Shop(shop.engine).add(1)
        eventually(lambda: sink.confirmed or caplog.records)
    assert (sink.confirmed, caplog.messages) == ([1], [])


ASYNC = """
    import asyncio
    from sqlalchemy.ext.asyncio import create_async_engine

    async def main():
        url = engine.url.set(drivername="postgresql+asyncpg")
        other = create_async_engine(url).execution_options(schema_translate_map={{None: {!r}}})
        for rows in (1, 2, 20):
            async with other.begin() as slow:
                for _ in range(rows):
                    await outbox.add_async(slow, "a", "slow", key=1)
                async with other.begin() as quick:
                    await outbox.add_async(quick, "a", "quick", key=1)
        await other.dispose()

    asyncio.run(main())
"""


@on_postgresql
@on_our_broker
def test_an_overtaken_commit_finds_the_table_through_asyncpg(shop, schema, script):
    with script(ASYNC.format(schema), mode="unpatched") as program:
        program.finish()
    expected = [payload for rows in (1, 2, 20) for payload in ["quick", *["slow"] * rows]]
    assert [event.payload for event in shop.pending()] == expected
