"""Polls do not pass over the deleted rows that an old snapshot keeps, and still miss nothing."""

import pytest
import sqlalchemy as sa

from amqpg_outbox import Refused
from amqpg_outbox.relay import tail
from tests.outbox.conftest import on_mariadb, on_postgresql, on_servers
from tests.outbox.test_long_lanes import fill


@pytest.fixture(autouse=True)
def no_restarts(monkeypatch):
    """They would hide a floor that has risen too far."""
    monkeypatch.setattr(tail, "_RESTART_INTERVAL", (1000, 1000))
    monkeypatch.setattr(tail, "_SETTLING_INTERVAL", 0)


@pytest.fixture
def reads(shop):
    """How many index entries each transaction that polled has read."""
    counting = "SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid)) FROM pg_index "
    counting += "WHERE indrelid = 'outbox_events'::regclass"
    reads, before = [], {}

    def count(connection):
        return connection.connection.driver_connection.execute(counting).fetchone()[0]

    @sa.event.listens_for(shop.engine, "after_cursor_execute")
    def begin(connection, cursor, statement, *_):
        if "enable_sort" in statement:
            before[connection] = count(connection)

    @sa.event.listens_for(shop.engine, "commit")
    def end(connection):
        if connection in before:
            reads.append(count(connection) - before.pop(connection))

    return reads


def poll_a_few_times(reads, eventually):
    target = len(reads) + 4
    eventually(lambda: len(reads) >= target)


@on_postgresql
@pytest.mark.parametrize("lanes", [1, 3000])
def test_a_poll_does_not_read_what_was_deleted_since_the_snapshot(
    shop, sink, reads, lanes, eventually
):
    sink.judge = lambda payload: Refused() if payload == ["held", 0] else None
    shop.add_keyed(["held"], each=50)
    with shop.engine.connect() as backup, shop.relay(sink, retry_delays=[1000]):
        backup.execution_options(isolation_level="REPEATABLE READ").execute(sa.select(1))
        fill(shop, dict.fromkeys(range(lanes), 3000 // lanes))
        eventually(lambda: shop.status().pending == 50, interval=0.1)
        poll_a_few_times(reads, eventually)
        reads.clear()
        fill(shop, {0: 1})
        eventually(lambda: len(sink.confirmed) == 3001)
        poll_a_few_times(reads, eventually)
    assert 0 < max(reads) < 200


@on_postgresql
def test_nor_does_it_beside_more_refused_keys_than_would_flow(
    shop, sink, reads, monkeypatch, eventually
):
    monkeypatch.setattr(tail, "MAX_LANES", 20)
    sink.judge = lambda payload: Refused() if payload[0] > 0 else None
    fill(shop, dict.fromkeys(range(1, 71), 1))
    with shop.engine.connect() as backup, shop.relay(sink, retry_delays=[1000]):
        backup.execution_options(isolation_level="REPEATABLE READ").execute(sa.select(1))
        fill(shop, {0: 3000})
        eventually(lambda: shop.status().pending == 70, interval=0.1)
        poll_a_few_times(reads, eventually)
        reads.clear()
        poll_a_few_times(reads, eventually)
    assert 0 < max(reads) < 500


@on_postgresql
def test_the_floor_waits_for_a_transaction_that_has_a_low_id(shop, sink, reads, eventually):
    with shop.relay(sink), shop.engine.connect() as slow:
        shop.outbox.add(slow, "a", "slow")
        for _ in range(2):
            shop.add(*range(100))
            eventually(lambda: not shop.pending())
            poll_a_few_times(reads, eventually)
        slow.commit()
        eventually(lambda: "slow" in sink.confirmed)


@on_postgresql
@pytest.mark.parametrize(
    "statement",
    ["TRUNCATE outbox_events RESTART IDENTITY", "SELECT setval('outbox_events_id_seq', 1)"],
)
def test_the_floor_falls_when_ids_start_again(shop, sink, reads, statement, eventually):
    with shop.relay(sink):
        shop.add(*range(100))
        eventually(lambda: not shop.pending())
        poll_a_few_times(reads, eventually)
        with shop.engine.begin() as connection:
            connection.exec_driver_sql(statement)
        shop.add("again")
        eventually(lambda: "again" in sink.confirmed)


@on_postgresql
def test_rows_that_are_loaded_with_old_ids_are_found(shop, sink, reads, monkeypatch, eventually):
    monkeypatch.setattr(tail, "_RESTART_INTERVAL", (1, 1))
    with shop.relay(sink):
        shop.add(*range(100))
        eventually(lambda: not shop.pending())
        poll_a_few_times(reads, eventually)
        row = {"id": 1, "lane": 1, "event_id": "e", "event_type": "a", "created_ms": 0}
        with shop.engine.begin() as connection:
            connection.execute(shop.outbox.tables.events.insert(), row | {"payload": '"loaded"'})
        eventually(lambda: "loaded" in sink.confirmed)


@on_postgresql
@pytest.mark.parametrize("limit", ["MAX_LANES", "MAX_ROWS"])
def test_a_tail_that_is_too_long_changes_nothing_but_the_speed(shop, sink, limit, monkeypatch):
    monkeypatch.setattr(tail, limit, 20)
    lengths = {lane: 1 + lane % 5 * 20 for lane in range(30)}
    fill(shop, lengths)
    shop.relay(sink).run_once()
    arrived = sorted(sink.confirmed, key=lambda payload: payload[0])
    assert arrived == [[lane, n] for lane, length in lengths.items() for n in range(length)]


@pytest.fixture
def slow_looks(monkeypatch):
    """Every look from the floor counts as slow, and a guess is as bold as can be."""
    settings = {"_SECONDS_PER_LOOK": -1000, "_GUESS_AGE": 0, "_LOOK_INTERVAL": 0}
    for name, value in (settings | {"_LONGEST_GUESSING": 1000}).items():
        monkeypatch.setattr(tail, name, value)


@on_postgresql
@pytest.mark.parametrize("cause", ["open transaction", "cached sequence"])
def test_polls_skip_deleted_rows_though_the_floor_stays_down(
    shop, sink, reads, slow_looks, cause, eventually
):
    with shop.engine.connect() as backup:
        if cause == "cached sequence":
            backup.exec_driver_sql("ALTER SEQUENCE outbox_events_id_seq CACHE 20")
            backup.commit()
        shop.outbox.add(backup.execution_options(isolation_level="REPEATABLE READ"), "a", "open")
        with shop.relay(sink):
            fill(shop, dict.fromkeys(range(3000), 1))
            eventually(lambda: len(sink.confirmed) == 3000)
            poll_a_few_times(reads, eventually)
            reads.clear()
            fill(shop, {0: 1})
            eventually(lambda: len(sink.confirmed) == 3001)
            poll_a_few_times(reads, eventually)
    assert 0 < max(reads) < 200


@on_mariadb
def test_polls_skip_deleted_rows_on_mariadb(shop, sink, slow_looks, eventually):
    pages = []  # how many the server has read, by each of the relay's reads of events

    def count(cursor):
        with cursor.connection.cursor() as other:
            other.execute("SHOW GLOBAL STATUS LIKE 'Innodb_buffer_pool_read_requests'")
            return int(other.fetchone()[1])

    @sa.event.listens_for(shop.engine, "before_cursor_execute")
    def before(connection, cursor, statement, *_):
        connection.info["pages"] = count(cursor)

    @sa.event.listens_for(shop.engine, "after_cursor_execute")
    def after(connection, cursor, statement, *_):
        if statement.startswith("SELECT") and "FROM outbox_events" in statement:
            pages.append(count(cursor) - connection.info["pages"])

    with shop.engine.connect() as backup:
        backup.exec_driver_sql("START TRANSACTION WITH CONSISTENT SNAPSHOT")
        with shop.engine.begin() as connection:
            digits = " UNION ".join(f"SELECT {n} AS n" for n in range(40))
            connection.exec_driver_sql(
                "INSERT INTO outbox_events (lane, event_id, event_type, payload, created_ms, "
                f"attempts) WITH d AS ({digits}) "
                "SELECT FLOOR(RAND() * 9e18), 'e', 'a', '1', 0, 0 FROM d a, d b, d c"
            )
            connection.execute(shop.outbox.tables.events.delete())
        with shop.relay(sink):
            for number in range(2):
                shop.add(number, key="k")
                eventually(lambda number=number: number in sink.confirmed)
                poll_a_few_times(pages, eventually)
    assert max(pages) > 50 > sorted(pages[-4:])[2], pages


@on_servers
def test_an_event_below_the_guess_keeps_its_place_and_is_found(
    shop, sink, slow_looks, monkeypatch, eventually
):
    def load(id, lane):
        row = {"id": id, "lane": lane, "event_id": "e", "event_type": "a", "created_ms": 0}
        connection.execute(shop.outbox.tables.events.insert(), row | {"payload": str(id)})

    monkeypatch.setattr(tail, "_LONGEST_GUESSING", 2)
    with shop.relay(sink), shop.engine.connect() as connection:
        for id in range(10, 15):
            load(id, lane=1)
            connection.commit()
            eventually(lambda id=id: id in sink.confirmed)
        for id, lane in ((1, 1), (2, 2), (20, 1)):
            load(id, lane)
        connection.commit()
        eventually(lambda: len(sink.confirmed) == 8)
    assert sink.confirmed.index(1) < sink.confirmed.index(20)
