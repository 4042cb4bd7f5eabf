"""Whatever its sink, its broker or its database does, a relay goes on by itself."""

import asyncio
import contextlib
import logging
import subprocess
import sys

import gevent
import pytest
import sqlalchemy as sa
from click.testing import CliRunner

import amqpg
from amqpg_outbox import AmqpSink, Relay
from amqpg_outbox.cli import main
from amqpg_outbox.db import deadlines
from amqpg_outbox.db.connections import PrivateConnection
from tests.outbox.conftest import on_our_broker, on_postgresql, on_servers, on_sqlite
from tests.outbox.shop import Shop
from tests.support.databases import pgbouncer
from tests.support.processes import reserved_port
from tests.support.proxy import Proxy

ERRORS = [amqpg.ConnectionLost("cut"), amqpg.Closed("x"), SystemExit(2), asyncio.CancelledError()]


@pytest.fixture
def short_deadline(monkeypatch):
    monkeypatch.setattr(deadlines, "SECONDS", 0.5)


@on_sqlite
@pytest.mark.parametrize("where", ["open", "publish", "connect"])
def test_no_error_ends_a_relay(shop, sink, make_engine, where, eventually):
    errors, engine = list(ERRORS), make_engine()

    def fail(*_):
        if errors:
            raise errors.pop()

    if where == "connect":
        sa.event.listen(engine, "do_connect", fail)
    else:
        setattr(sink, "open" if where == "open" else "judge", fail)
    shop.add(1)
    with Relay(shop.outbox, engine, sink) as relay:
        eventually(lambda: sink.confirmed == [1] and relay.health().ok)
    assert not errors


@on_sqlite
def test_a_relay_whose_broker_is_down_at_the_start_obeys_a_stop(shop, eventually):
    with reserved_port() as port:
        connection = amqpg.Connection(f"amqp://127.0.0.1:{port}")
        relay = shop.relay(AmqpSink(connection, "events", timeout=1000))
        running = gevent.spawn(relay.run)
        eventually(lambda: connection.last_error)
        relay.request_stop()
        running.get(timeout=20)
        connection.close()


@on_sqlite
def test_a_stop_in_an_outage_is_not_taken_for_its_end(shop, caplog):
    class Down(amqpg.Connection):
        def open(self, **options):
            if relay.last_error is not None:
                relay.request_stop()
            raise amqpg.Timeout("no broker")

    caplog.set_level(logging.INFO, "amqpg_outbox.relay")
    with reserved_port() as port, contextlib.closing(Down(f"amqp://127.0.0.1:{port}")) as down:
        relay = shop.relay(AmqpSink(down, "events", timeout=0.05))
        relay.run()
    assert relay.last_error is not None and "works again" not in caplog.text


@on_sqlite
@on_our_broker
def test_a_relay_waits_for_a_broker_that_is_down_at_the_start(shop, bus, proxy, eventually):
    bus.bind()
    shop.add(1)
    proxy.refuse()
    connection = amqpg.Connection(proxy.url)
    with (
        contextlib.closing(connection),
        shop.relay(AmqpSink(connection, bus.exchange, timeout=0.3)) as relay,
    ):
        eventually(lambda: "no connection to the broker" in str(relay.last_error))
        proxy.restore()
        eventually(lambda: bus.depth())


@on_servers
def test_a_silent_connection_is_replaced_and_so_is_a_silent_connect(
    shop, sink, database_url, make_engine, short_deadline, eventually
):
    with Proxy(database_url) as proxy, Relay(shop.outbox, make_engine(proxy.url), sink) as relay:
        shop.add(1)
        eventually(lambda: not shop.pending())
        before = proxy.connections
        proxy.black_hole()
        eventually(lambda: "gave no answer" in str(relay.last_error))
        eventually(lambda: proxy.connections > before)
        proxy.restore()
        shop.add(2)
        eventually(lambda: 2 in sink.confirmed)


@pytest.mark.parametrize(
    "dialect, driver",
    [
        pytest.param(*pair, marks=pytest.mark.interop)
        for pair in [("postgresql", "psycopg"), ("postgresql", "psycopg2"), ("mariadb", "pymysql")]
    ],
)
def test_deadlines_hold_in_threads_and_for_a_pools_ping(database_url, driver):
    with Proxy(database_url.replace("psycopg", driver)) as proxy:
        program = f"""
import sqlalchemy as sa
from amqpg_outbox.db import deadlines, dialects
engine = sa.create_engine({proxy.url!r}, pool_pre_ping=True)
dialects.adapt(engine)
engine.connect().close()
print(flush=True), input()
with deadlines.deadline(1), engine.connect() as connection:
    print(connection.scalar(sa.text("SELECT 1")), flush=True), input()
    try:
        connection.commit()
    except sa.exc.OperationalError as error:
        print(deadlines.is_overdue(error), error.connection_invalidated)
"""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
            lines = []
            for _ in range(2):
                lines.append(process.stdout.readline())
                proxy.links[-1].black_hole()
                print(file=process.stdin, flush=True)
            assert [*lines, process.stdout.read()] == ["\n", "1\n", "True True\n"]


@on_servers
def test_the_applications_own_statements_get_no_deadline(shop, sink, short_deadline):
    shop.relay(sink).run_once()
    sleep = sa.func.pg_sleep if shop.engine.name == "postgresql" else sa.func.sleep
    with shop.engine.connect() as connection:
        assert connection.execute(sa.select(sa.literal(7), sleep(1.2))).scalar() == 7


@on_servers
def test_a_connection_that_has_become_read_only_is_replaced(shop, sink, make_engine, eventually):
    engine, demotions = make_engine(), []
    statement = {
        "postgresql": "SET default_transaction_read_only = on",
        "mysql": "SET SESSION TRANSACTION READ ONLY",
    }[engine.name]

    @sa.event.listens_for(engine, "commit")
    def demote(connection):
        if demotions and demotions.pop():
            connection.exec_driver_sql(statement)

    with Relay(shop.outbox, engine, sink, poll_interval=0.05):
        eventually(lambda: shop.status().relays)
        demotions.append(True)
        eventually(lambda: not demotions)
        shop.add(1)
        eventually(lambda: not shop.pending())
    assert sink.confirmed == [1]


@on_servers
def test_the_server_frees_the_locks_of_a_process_that_froze_in_a_transaction(shop):
    shop.add(1)
    events = shop.outbox.tables.events
    frozen = PrivateConnection(shop.engine, max_freeze=1)
    with pytest.raises(sa.exc.DBAPIError), frozen.use() as connection:
        connection.execute(events.delete())
        with shop.engine.begin() as other, gevent.Timeout(30):
            assert other.execute(events.update().values(attempts=7)).rowcount == 1
    assert [event.attempt for event in shop.pending()] == [8]


@on_postgresql
def test_a_relay_keeps_the_engines_listeners(make_engine, sink):
    shop = Shop(make_engine())
    sa.event.listen(shop.engine, "begin", lambda c: c.exec_driver_sql("SET LOCAL search_path = a"))
    with shop.engine.begin() as connection:
        connection.exec_driver_sql("CREATE SCHEMA a")
        shop.metadata.create_all(connection)
    shop.add(1, 2, key="k")
    assert shop.relay(sink).run_once() == 2


@on_postgresql
def test_adding_and_relaying_work_through_pgbouncer(shop, sink, database_url, caplog, eventually):
    with pgbouncer(database_url) as url:
        pooled = Shop(sa.create_engine(url))
        with pooled.relay(sink):
            writers = [
                gevent.spawn(lambda key=key: [pooled.add([key, n], key=key) for n in range(20)])
                for key in "abc"
            ]
            gevent.joinall(writers, raise_error=True)
            eventually(lambda: not shop.pending())
        pooled.engine.dispose()
        for command in ["create-tables", "status"] * 4:
            assert CliRunner().invoke(main, [command, "--database-url", url]).exit_code == 0
    assert len(sink.confirmed) == 60
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []


@on_sqlite
@on_our_broker
@pytest.mark.interop
@pytest.mark.parametrize("count, size", [(4, 500_000), (400, 8000)])
def test_events_get_through_a_slow_link_with_few_copies(shop, bus, proxy, count, size, eventually):
    bus.bind()
    shop.add(*["x" * size] * count)
    proxy.throttle(800_000)
    with (
        amqpg.Connection(proxy.url) as slow,
        shop.relay(AmqpSink(slow, bus.exchange, timeout=0.4)),
    ):
        eventually(lambda: not shop.status().pending, 60)
    assert count <= bus.depth() <= 1.5 * count


@on_postgresql
def test_an_event_that_takes_longer_to_read_than_the_deadline_gets_through(
    shop, sink, database_url, make_engine, short_deadline, eventually
):
    shop.add(*["x" * 500_000] * 2)
    with Proxy(database_url) as proxy, Relay(shop.outbox, make_engine(proxy.url), sink):
        proxy.throttle(400_000)
        eventually(lambda: not shop.status().pending, 60)
    assert len(sink.confirmed) == 2
