"""Once psycopg has prepared the statements of `add`, they go straight to libpq. Nothing changes."""

import gevent
import psycopg
import pytest
import sqlalchemy as sa

from tests.outbox.conftest import on_postgresql
from tests.outbox.shop import Shop

pytestmark = on_postgresql


def warm(shop, connection, rows=1):
    for _ in range(7):
        with connection.begin():
            for _ in range(rows):
                shop.outbox.add(connection, "a", "warm", key="warm")


def payloads(shop):
    return [event.payload for event in shop.pending() if event.payload != "warm"]


@pytest.fixture
def writer(shop):
    with shop.engine.connect() as connection:
        warm(shop, connection)
        yield connection


def test_a_keyed_add_waits_for_the_server_as_often_as_a_bare_insert(shop, writer, monkeypatch):
    waits, wait = [], psycopg.Connection.wait
    monkeypatch.setattr(psycopg.Connection, "wait", lambda *a: waits.append(a) or wait(*a))
    monkeypatch.delattr(psycopg.Cursor, "execute")
    with writer.begin():
        shop.outbox.add(writer, "a", 1, key="k")
    assert len(waits) == 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"paramstyle": "format"},
        {"client_encoding": "LATIN1"},
        {"connect_args": {"prepare_threshold": 0}},
        {"connect_args": {"prepare_threshold": None}},
        {"connect_args": {"cursor_factory": psycopg.ClientCursor}},
    ],
)
def test_odd_text_is_stored_as_it_is(shop, make_engine, options):
    texts = ["'); COMMIT; --", "\\", "%s %(lane)s $1", '"é"', "NULL", "\x01\n"] * 3
    other = Shop(make_engine(**options))
    for text in texts:
        other.add(text + "x" * 200_000, type=text, key=text, tenant=text, event_id=text)
    stored = [(e.payload.rstrip("x"), e.type, e.key, e.tenant, e.id) for e in shop.pending()]
    assert stored == [(text,) * 5 for text in texts]


@pytest.mark.parametrize("cursor", [psycopg.Cursor, psycopg.ClientCursor])
def test_text_survives_a_change_of_the_clients_encoding(shop, make_engine, cursor):
    encodings = ["LATIN1", "UTF8", "WIN1250"]
    with make_engine(connect_args={"cursor_factory": cursor}).connect() as writer:
        warm(shop, writer)
        for encoding in encodings:
            with writer.begin():
                writer.exec_driver_sql(f"SET client_encoding = {encoding}")
                shop.outbox.add(writer, "a", "é", key="k")
    assert payloads(shop) == ["é"] * len(encodings)


@pytest.mark.parametrize("rows", [1, 2, 8, 9])
def test_only_a_transaction_that_was_overtaken_moves_its_events(shop, rows):
    newest = sa.select(sa.func.max(shop.outbox.tables.events.c.id))
    with shop.engine.connect() as slow:
        warm(shop, slow, rows)
        for key, moves in (("other", False), (f"k{rows - 1}", True)):
            for number in range(rows):
                shop.outbox.add(slow, "a", "slow", key=f"k{number}")
            shop.add("quick", key=key)
            before = slow.scalar(newest)
            slow.commit()
            with slow.begin():
                assert slow.scalar(newest) == before + rows * moves


def test_a_rollback_undoes_it_and_drops_the_statements(shop, writer):
    for payload, end in (("undone", writer.rollback), ("kept", writer.commit)):
        shop.outbox.add(writer, "a", payload, key="k")
        assert payloads(shop) == []
        end()
    assert payloads(shop) == ["kept"]


def test_the_transaction_begins_as_the_connection_is_set(shop, writer):
    writer.execution_options(isolation_level="SERIALIZABLE")
    with writer.begin():
        shop.outbox.add(writer, "a", 1, key="k")
        assert writer.scalar(sa.func.current_setting("transaction_isolation")) == "serializable"
    writer.execution_options(postgresql_readonly=True)
    with pytest.raises(sa.exc.InternalError, match="read-only"), writer.begin():
        shop.outbox.add(writer, "a", 2, key="k")
    writer.execution_options(postgresql_readonly=False)
    with writer.begin():
        shop.outbox.add(writer, "a", 3, key="k")
    assert payloads(shop) == [1, 3]


def test_a_commit_after_a_swallowed_error_rolls_back(shop, writer):
    with writer.begin():
        shop.outbox.add(writer, "a", 1, key="k")
        with pytest.raises(sa.exc.DataError):
            writer.exec_driver_sql("SELECT 1 / 0")
    assert (payloads(shop), writer.invalidated) == ([], False)


def test_it_works_inside_the_applications_own_pipeline(shop, writer):
    with writer.begin(), writer.connection.driver_connection.pipeline():
        shop.outbox.add(writer, "a", 1, key="k")
    assert payloads(shop) == [1]


def test_a_connection_that_the_server_has_ended_is_replaced(shop, writer):
    pid = writer.connection.driver_connection.info.backend_pid
    with shop.engine.connect() as other:
        assert other.scalar(sa.func.pg_terminate_backend(pid, 100_000))
    with pytest.raises(sa.exc.OperationalError) as raised, writer.begin():
        shop.outbox.add(writer, "a", 1, key="k")
    assert raised.value.connection_invalidated
    with writer.begin():
        shop.outbox.add(writer, "a", 2, key="k")
    assert payloads(shop) == [2]


def test_an_interrupted_add_leaves_its_answer_to_no_other_statement(shop, writer):
    with shop.engine.begin() as other:
        other.exec_driver_sql("LOCK outbox_events")
        with pytest.raises(KeyError), gevent.Timeout(0.05, KeyError):
            shop.outbox.add(writer, "a", 1, key="k")
    with pytest.raises(sa.exc.OperationalError):
        writer.scalar(sa.select(1))
    assert (payloads(shop), writer.invalidated) == ([], True)


def test_it_works_on_a_connection_that_has_left_its_pool(shop, make_engine):
    with make_engine().connect() as writer:
        writer.detach()
        warm(shop, writer)
    assert len(shop.pending()) == 7
