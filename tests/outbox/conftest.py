"""One suite, on three databases. `shop` is an application with an outbox and an inbox."""

import os
import textwrap

import pytest
import sqlalchemy as sa

import amqpg
from tests.outbox.shop import Bus, ListSink, Shop
from tests.support import databases
from tests.support.scripts import Script

interop = pytest.mark.interop
SERVERS = [pytest.param(name, marks=interop) for name in ("postgresql", "mariadb")]

on_sqlite = pytest.mark.parametrize("dialect", ["sqlite"])
on_servers = pytest.mark.parametrize("dialect", SERVERS)
on_postgresql = pytest.mark.parametrize("dialect", SERVERS[:1])
on_mariadb = pytest.mark.parametrize("dialect", SERVERS[1:])
on_our_broker = pytest.mark.parametrize("kind", ["memory"])
on_rabbitmq = pytest.mark.parametrize("kind", [pytest.param("rabbitmq", marks=interop)])


@pytest.fixture(params=["sqlite", *SERVERS])
def dialect(request):
    return request.param


@pytest.fixture(scope="session")
def postgresql():
    yield from _server("AMQPG_TEST_POSTGRESQL", databases.PostgreSQL)


@pytest.fixture(scope="session")
def mariadb():
    yield from _server("AMQPG_TEST_MARIADB", databases.MariaDBOrMySQL)


def _server(variable, kind):
    if running := os.environ.get(variable):
        yield running
    else:
        with kind() as url:
            yield url


@pytest.fixture
def database_url(dialect, request, tmp_path):
    """An empty database."""
    if dialect == "sqlite":
        yield f"sqlite:///{tmp_path}/shop.db"
    else:
        with databases.fresh_database(request.getfixturevalue(dialect)) as url:
            yield url


@pytest.fixture
def make_engine(database_url):
    engines = []

    def make(url=database_url, **options):
        engines.append(sa.create_engine(url, **options))
        return engines[-1]

    yield make
    for engine in engines:
        engine.dispose()


@pytest.fixture
def engine(make_engine):
    return make_engine()


@pytest.fixture
def shop(engine):
    shop = Shop(engine)
    shop.metadata.create_all(engine)
    return shop


@pytest.fixture
def sink():
    return ListSink()


@pytest.fixture
def connection(url):
    with amqpg.Connection(url) as connection:
        yield connection


@pytest.fixture
def unhurried(monkeypatch):
    """A slow read is cut short. Without that limit, pages and waves follow from the rows alone."""
    monkeypatch.setattr("amqpg_outbox.relay.polling.MAX_SECONDS", 1000)


@pytest.fixture
def bus(connection, name):
    bus = Bus(connection, name("events"), name("work"))
    yield bus
    bus.remove()


PRELUDE = """
import sqlalchemy as sa
from amqpg_outbox import *

EXCHANGE = {exchange!r}
engine = sa.create_engine({database_url!r})
metadata = sa.MetaData()
outbox, inbox = Outbox(metadata), Inbox(metadata)
relay = Relay(outbox, engine, AmqpSink(connection, EXCHANGE), retry_delays=[1000])

def add(payload, type="a", **fields):
    with engine.begin() as transaction:
        outbox.add(transaction, type, payload, **fields)

def record(session, event):
    session.execute(sa.text("INSERT INTO effects (value) VALUES (:v)"), dict(v=str(event.payload)))

def subscribe(handler, **options):
    options = dict(queue=QUEUE, exchange=EXCHANGE, bindings=["a"], retry_delays=[]) | options
    return Subscriber(inbox, engine, connection, handler, **options)
"""


@pytest.fixture
def script(shop, bus, url, database_url, tmp_path):
    shop.subscriber(bus, bindings=["a", "order.sent"], retry_delays=[0.01]).declare()
    prelude = PRELUDE.format(database_url=database_url, exchange=bus.exchange)

    def script(source, mode="patched"):
        source = prelude + textwrap.dedent(source)
        return Script(tmp_path, source, mode=mode, url=url, queue=bus.queue)

    return script
