"""A busy worker keeps its pooled connection, and no handler or listener can tell."""

import contextlib

import psycopg
import pytest
import sqlalchemy as sa

from amqpg_outbox.subscriber import keeping
from tests.outbox.conftest import on_our_broker, on_postgresql

pytestmark = [on_postgresql, on_our_broker]

PAYLOADS = [f"a{number}" for number in range(8)]


@pytest.fixture
def run(shop, bus, make_engine, monkeypatch, eventually):
    """Run one key's events, and return the checkout in which each ran."""
    monkeypatch.setattr(keeping, "_MOST_SECONDS", 1000)

    def run(engine, then=lambda session, event: None, **options):
        checkouts = []

        def handler(session, event):
            checkouts.append(session.connection().connection)
            shop.record(session, event)
            then(session, event)

        subscriber = shop.subscriber(bus, handler, engine=engine, **options)
        subscriber.declare()
        bus.send_keyed(*PAYLOADS)
        with subscriber:
            eventually(lambda: shop.effects() == PAYLOADS)
        assert engine.pool.checkedout() == 0
        with engine.connect() as connection:
            assert connection.connection.driver_connection.wait.__func__ is psycopg.Connection.wait
        return checkouts

    return run


@pytest.mark.parametrize("options", [{}, {"handler_timeout": 1000}])
def test_nothing_of_one_attempt_reaches_the_next(run, make_engine, options):
    engine, earlier, seen = make_engine(), [], set()

    def look(session, event):
        connection = session.connection()
        seen.add((session.get_bind(), "mine" in connection.get_execution_options()))
        seen.update(each for each in earlier if not each.closed)
        earlier.append(connection.execution_options(mine=True))

    assert len(set(run(engine, look, **options))) < len(PAYLOADS)
    assert seen == {(engine, False)}


@pytest.mark.parametrize("step", ["checkout", "checkin", "reset", "engine_connect"])
def test_listeners_see_a_checkout_for_each_attempt(run, make_engine, step):
    engine = make_engine()
    sa.event.listen(engine, step, lambda *_: None)
    assert len(set(run(engine))) == len(PAYLOADS)


def test_the_pools_last_connection_is_not_kept(run, make_engine, caplog):
    engine = make_engine(pool_size=1, max_overflow=0, pool_timeout=0.01)

    @contextlib.contextmanager
    def context():
        yield
        engine.connect().close()

    assert len(set(run(engine, context=context))) == len(PAYLOADS)
    assert "TimeoutError" not in caplog.text


def test_a_connection_goes_back_when_its_time_is_up(run, make_engine, monkeypatch):
    monkeypatch.setattr(keeping, "_MOST_SECONDS", 0)
    assert len(set(run(make_engine()))) == len(PAYLOADS)


def test_one_that_breaks_between_events_is_replaced_and_costs_no_attempt(shop, run, make_engine):
    servers, attempts = [], set()

    def note(session, event):
        servers.append(session.scalar(sa.func.pg_backend_pid()))
        attempts.add(event.attempt)

    @contextlib.contextmanager
    def context():
        yield
        if len(servers) % 3 == 1:
            with shop.engine.connect() as connection:
                connection.execute(sa.func.pg_terminate_backend(servers[-1]))

    run(make_engine(), note, context=context)
    assert attempts == {1}
    assert len(set(servers)) > 1
