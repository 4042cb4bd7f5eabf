"""Whatever a handler does, its event has a result, and the subscriber goes on."""

import asyncio
import contextlib
import sys
import time

import gevent
import pytest
import sqlalchemy as sa
from gevent.event import Event
from sqlalchemy.orm import registry, scoped_session, sessionmaker

import amqpg
from amqpg_outbox import Router
from amqpg_outbox.subscriber import attempt, subscriber
from tests.outbox.conftest import on_mariadb, on_our_broker, on_postgresql, on_servers, on_sqlite
from tests.support.processes import reserved_port

pytestmark = on_our_broker


def drained(shop, bus, handler, *payloads, **options):
    """Return the errors of the events that were parked."""
    subscriber = shop.subscriber(bus, handler, **options)
    subscriber.declare()
    for payload in payloads:
        bus.send(payload)
    subscriber.drain()
    return [parked.headers["x-error"] for parked in bus.take(bus.dead)]


@pytest.fixture
def effect_class(shop):
    class Effect:
        def __init__(self, value):
            self.value = value

    registry().map_imperatively(Effect, shop.effects_table)
    return Effect


@pytest.mark.parametrize("scope", ["left open", "removed", "begun before"])
@pytest.mark.parametrize("way", ["add", "flush", "execute", "text"])
def test_writes_through_the_applications_own_session_are_not_lost(
    shop, bus, make_engine, effect_class, way, scope
):
    options = {"connect_args": {"timeout": 0.05}} if shop.engine.name == "sqlite" else {}
    engine = make_engine(**options)
    own = scoped_session(sessionmaker(engine))

    def handler(session, event):
        if way == "execute":
            shop.record(own, event)
        elif way == "text":
            own.connection().exec_driver_sql("INSERT INTO effects (value) VALUES ('a')")
        else:
            own.add(effect_class("a"))
            if way == "flush":
                own.flush()
        if scope == "removed" and event.payload != "third":
            own.remove()

    if scope == "begun before" and way != "text":  # a bare connection tells its session nothing
        own.execute(sa.select(1))
    errors = drained(shop, bus, handler, "first", "second", engine=engine)
    assert ["session_factory" in error for error in errors] == [True, True]
    assert (shop.effects(), engine.pool.checkedout()) == ([], 0)
    assert drained(shop, bus, handler, "third", engine=engine, session_factory=own) == []
    assert len(shop.effects()) == 1


WRITES = {
    "comment": "-- why\nINSERT INTO effects (value) VALUES ('a')",
    "with": "WITH one AS (SELECT 1)\nUPDATE effects SET value = 'a'",
}


@pytest.mark.parametrize("way", WRITES)
@on_mariadb
def test_such_a_write_is_noticed_however_it_begins(shop, bus, way):
    own = scoped_session(sessionmaker(shop.engine))

    def handler(session, event):
        own.execute(sa.text("-- delete nothing\nWITH one AS (SELECT 1) SELECT * FROM one"))
        if event.payload == "writes":
            with contextlib.suppress(sa.exc.ProgrammingError):  # only MySQL has WITH ... UPDATE
                own.execute(sa.text(WRITES[way]))

    [error] = drained(shop, bus, handler, "reads", "writes")
    assert "session_factory" in error


@on_mariadb
def test_so_is_one_that_only_the_server_sees(shop, bus):
    own = scoped_session(sessionmaker(shop.engine))
    inserting = "INSERT INTO effects (value) VALUES ('a')"
    with shop.engine.begin() as connection:
        connection.exec_driver_sql(
            f"CREATE FUNCTION note() RETURNS INT DETERMINISTIC BEGIN {inserting}; RETURN 1; END"
        )

    def handler(session, event):
        if event.payload == "function":
            own.execute(sa.text("SELECT note()"))
            with own.begin_nested():
                own.execute(sa.text("SELECT 1"))
        else:
            own.connection().connection.cursor().execute(inserting)
        if event.payload == "committed":
            own.connection().connection.commit()

    errors = drained(shop, bus, handler, "function", "cursor", "committed")
    assert ["session_factory" in error for error in errors] == [True, True]
    assert shop.effects() == ["a"]


@on_servers
def test_another_session_may_read_or_commit(shop, bus):
    own = scoped_session(sessionmaker(shop.engine))

    def handler(session, event):
        shop.record(own, event)
        own.commit()
        own.execute(shop.effects_table.select()).all()
        own.remove()
        shop.record(own, event)
        own.rollback()
        own.execute(shop.effects_table.select()).all()
        with sessionmaker(shop.engine)() as dry_run:
            shop.record(dry_run, event)

    own.execute(sa.select(1))
    assert drained(shop, bus, handler, "a") == []
    assert (shop.effects(), shop.engine.pool.checkedout()) == (["a"], 0)


@on_sqlite
def test_no_error_in_a_handler_ends_the_subscriber(shop, bus, eventually):
    errors = [SystemExit(2), asyncio.CancelledError(), gevent.GreenletExit(), amqpg.Closed("x")]

    def handler(session, event):
        if event.payload != "good":
            raise errors[event.payload]
        shop.record(session, event)

    with shop.subscriber(bus, handler) as running:
        for payload in (*range(len(errors)), "good"):
            bus.send(payload)
        eventually(lambda: shop.effects() and bus.depth(bus.dead) == len(errors))
        assert running.health().ok


@on_sqlite
def test_an_error_after_the_commit_is_no_failure(shop, bus):
    calls = []

    @contextlib.contextmanager
    def context():
        yield
        calls.append(1)
        if len(calls) > 1:  # the first only finds the engine
            sys.exit()

    assert drained(shop, bus, None, "a", context=context) == []
    assert shop.effects() == ["a"]


@on_sqlite
def test_no_error_in_connecting_ends_the_subscriber(shop, bus, make_engine, eventually):
    engine, errors = make_engine(), [SystemExit(), asyncio.CancelledError(), *[OSError()] * 3]

    @sa.event.listens_for(engine, "do_connect")
    def get_token(*_):
        if errors:
            raise errors.pop()

    with shop.subscriber(bus, engine=engine):
        bus.send("a")
        eventually(shop.effects)
    assert (errors, bus.depth(bus.dead)) == ([], 0)


@on_sqlite
@pytest.mark.parametrize("whose", ["own", "another"])
def test_such_an_error_uses_no_attempt_after_the_handler_has_begun(
    shop, bus, make_engine, whose, eventually
):
    engine, router, errors, attempts = make_engine(poolclass=sa.NullPool), Router(), [], []
    used = engine if whose == "own" else make_engine()

    @sa.event.listens_for(used, "do_connect")
    def get_token(*_):
        if errors:
            raise errors.pop()

    @router.on("#", transaction=False)
    def handler(event):
        attempts.append(event.attempt)
        if len(attempts) == 1:
            errors.append(OSError("the token service is down"))
            used.connect()

    with shop.subscriber(bus, router, engine=engine, retry_delays=[0.01]):
        bus.send("a")
        eventually(lambda: len(attempts) == 2)
    assert attempts == [1, 1 if whose == "own" else 2]


@on_sqlite
def test_a_broker_that_is_down_at_the_start_is_waited_for(shop, bus, proxy, eventually):
    proxy.refuse()
    with (
        contextlib.closing(amqpg.Connection(proxy.url)) as connection,
        shop.subscriber(bus, connection=connection) as running,
    ):
        eventually(lambda: not running.health().ok)
        proxy.restore()
        eventually(lambda: running.health().ok)
        bus.send("a")
        eventually(shop.effects)


@on_sqlite
def test_a_stop_is_obeyed_while_the_broker_is_down(shop, bus, eventually):
    with (
        reserved_port() as port,
        contextlib.closing(amqpg.Connection(f"amqp://127.0.0.1:{port}", timeout=1000)) as down,
    ):
        waiting = shop.subscriber(bus, connection=down)
        running = gevent.spawn(waiting.run)
        eventually(lambda: down.last_error)
        waiting.request_stop()
        running.get(timeout=20)


@on_sqlite
def test_a_deleted_work_queue_is_declared_again(shop, bus, eventually):
    def is_taken():
        with contextlib.suppress(amqpg.Unroutable):
            bus.send("b")
            return True

    with shop.subscriber(bus):
        bus.send("a")
        eventually(shop.effects)
        bus.channel.delete_queue(bus.queue)
        eventually(is_taken)
        eventually(lambda: shop.effects() == ["a", "b"])


@on_sqlite
def test_a_connections_drain_waits_for_the_handler(shop, bus, url):
    entered = Event()

    def handler(session, event):
        entered.set()
        gevent.sleep(0.1)
        shop.record(session, event)

    with amqpg.Connection(url) as connection:
        shop.subscriber(bus, handler, connection=connection).start()
        bus.send("a")
        assert entered.wait(30)
        assert (connection.drain(), shop.effects()) == (True, ["a"])


@on_postgresql
def test_trouble_with_another_engine_uses_attempts(shop, bus, make_engine):
    other, runs = make_engine(pool_size=1, max_overflow=0, pool_timeout=0.01), []

    def handler(session, event):
        runs.append(event.payload)
        with other.connect() as connection:
            if event.payload == "pool":
                other.connect()
            connection.exec_driver_sql("SELECT pg_terminate_backend(pg_backend_pid())")

    assert len(drained(shop, bus, handler, "pool", "lost")) == 2
    assert runs == ["pool", "lost"]


@on_servers
def test_a_handler_that_outlasts_the_idle_limit_runs_once_an_attempt(shop, bus, make_engine):
    engine, runs = make_engine(poolclass=sa.NullPool), []  # MySQL would end a pooled one too
    postgresql = "SET idle_in_transaction_session_timeout = 1000"

    @sa.event.listens_for(engine, "connect")
    def limit(raw, record):
        raw.cursor().execute(postgresql if engine.name == "postgresql" else "SET wait_timeout = 1")
        raw.commit()

    def handler(session, event):
        runs.append(event.attempt)
        time.sleep(1.5)

    assert len(drained(shop, bus, handler, "a", engine=engine)) == 1
    assert runs == [1]


@on_sqlite
def test_a_pool_that_is_too_small_is_named(shop, bus, make_engine):
    small = make_engine(pool_size=1, max_overflow=0, pool_timeout=0.01)
    with pytest.raises(sa.exc.TimeoutError, match="raise pool_size or max_overflow, or lower conc"):
        drained(shop, bus, lambda *_: small.connect(), "a", engine=small)


@pytest.mark.parametrize("hang", ["waiting", "swallowing", "in a statement"])
def test_a_time_out_ends_the_attempt_and_frees_its_connection(
    shop, bus, make_engine, monkeypatch, hang, eventually
):
    monkeypatch.setattr(attempt, "_UNWINDING_SECONDS", 0.05)
    engine, release = make_engine(pool_size=1, max_overflow=0), Event()
    sleeping = {"postgresql": "SELECT pg_sleep(1000)", "mysql": "SELECT SLEEP(1000)"}

    def handler(session, event):
        shop.record(session, event)
        if event.attempt > 1:
            return
        if hang == "in a statement" and engine.name in sleeping:
            session.execute(sa.text(sleeping[engine.name]))
        with contextlib.suppress(*[BaseException] * (hang == "swallowing")):
            release.wait()
        release.wait()

    options = {"engine": engine, "handler_timeout": 0.3, "retry_delays": [0.01] * 5}
    with shop.subscriber(bus, handler, **options):
        bus.send_keyed("a0")
        eventually(shop.effects)
        release.set()
    gevent.sleep(0.05)
    assert (shop.effects(), engine.pool.checkedout()) == (["a0"], 0)


@on_sqlite
def test_a_handler_that_runs_for_long_is_reported_with_its_stack(
    shop, bus, monkeypatch, caplog, eventually
):
    for module in (attempt, subscriber):
        monkeypatch.setattr(module, "LONG_RUN", 0.05)
    monkeypatch.setattr(subscriber, "_WATCH_INTERVAL", 0.02)
    release = Event()

    def ask_the_warehouse(session, event):
        release.wait()

    with shop.subscriber(bus, ask_the_warehouse) as running:
        try:
            bus.send_keyed("a0")
            eventually(lambda: "in ask_the_warehouse" in caplog.text)
            assert "event 'a0', with the key 'a', has run for" in caplog.text
            assert "the handler of event 'a0' has run" in running.health().reasons[0]
        finally:
            release.set()
