"""A backlog in which many keys have many events each."""

import contextlib
import json
import tracemalloc

import pytest
import sqlalchemy as sa

from amqpg_outbox import Refused
from amqpg_outbox.db.tables import LANES
from amqpg_outbox.relay import polling
from tests.outbox.conftest import on_postgresql


def fill(shop, lengths, padding=0):
    """Interleave events [lane, number], as many for each lane as `lengths` says."""
    rows = [
        {"lane": lane, "event_id": "e", "event_type": "a", "created_ms": 0}
        | {"payload": f"[{lane},{number}]" + " " * padding}
        for number in range(max(lengths.values()))
        for lane, length in lengths.items()
        if number < length
    ]
    with shop.engine.begin() as connection:
        connection.execute(shop.outbox.tables.events.insert(), rows)


@pytest.fixture
def before_sql():
    """`before_sql(function)` calls it before each statement, also on the relay's own engine."""
    with contextlib.ExitStack() as stack:

        def listen(function):
            sa.event.listen(sa.Engine, "before_cursor_execute", function)
            stack.callback(sa.event.remove, sa.Engine, "before_cursor_execute", function)

        yield listen


@pytest.mark.parametrize("batch_size", [7, 1000])
def test_lanes_of_every_length_and_place_keep_their_order(shop, sink, batch_size):
    lanes = [*range(20), *range(LANES // 2, LANES // 2 + 40), *range(LANES - 5, LANES)]
    lengths = {lane: [70, 33, 32, 31, 1, 2, 100][at % 7] for at, lane in enumerate(lanes)}
    fill(shop, lengths)
    sink.judge = lambda payload: Refused() if payload == [7, 40] else None
    shop.relay(sink, batch_size=batch_size, retry_delays=[1000]).run_once()
    arrived = {lane: [] for lane in lanes}
    for lane, number in sink.confirmed:
        arrived[lane].append(number)
    assert arrived == {lane: list(range(length)) for lane, length in (lengths | {7: 40}).items()}


@on_postgresql
def test_one_page_holds_the_fronts_of_many_lanes(shop, sink, before_sql, unhurried):
    fill(shop, dict.fromkeys(range(200), 32))
    statements = []
    before_sql(lambda connection, cursor, statement, *_: statements.append(statement))
    assert shop.relay(sink).run_once() == 200 * 32
    assert 0 < sum("octet_length" in statement for statement in statements) < 20


@on_postgresql
def test_the_end_of_a_page_leaves_no_lane_behind(shop, sink, unhurried):
    fill(shop, dict.fromkeys(range(200), 30))
    shop.relay(sink, lease=4000).run_once()
    assert {len(wave) for wave in sink.waves} == {200}


@pytest.mark.parametrize("length", [1, 32])
def test_large_events_behind_small_ones_are_read_a_few_at_a_time(shop, sink, length, monkeypatch):
    monkeypatch.setattr(polling, "MAX_BYTES", 2**20)
    small, large = range(1024 // length), range(2000, 2000 + 256 // length)
    fill(shop, dict.fromkeys(small, length))
    fill(shop, dict.fromkeys(large, length), padding=2**16)
    arrived = []
    sink.publish = lambda envelopes: [arrived.append(json.loads(one.body)) for one in envelopes]
    tracemalloc.start()
    try:
        shop.relay(sink).run_once()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20
    arrived.sort(key=lambda payload: payload[0])
    assert arrived == [[lane, number] for lane in (*small, *large) for number in range(length)]


def test_a_large_event_that_is_deleted_while_its_page_is_read_is_left_out(shop, sink, before_sql):
    fill(shop, {1: 3}, padding=2**15)
    events = shop.outbox.tables.events

    @before_sql
    def delete_the_first(connection, cursor, statement, *_):
        if statement.startswith(f"SELECT {events.name}.id, {events.name}.payload"):
            with shop.engine.begin() as other:
                other.execute(events.delete().where(events.c.id == 1))

    shop.relay(sink).run_once()
    assert sink.confirmed == [[1, 1], [1, 2]]


def test_the_bound_counts_bytes_and_not_characters(shop, sink, monkeypatch):
    monkeypatch.setattr(polling, "MAX_BYTES", 10_000)
    shop.add(*["€" * 1000] * 30)
    assert shop.relay(sink).run_once() == 30
    assert max(sum(len(one.body) for one in wave) for wave in sink.waves) < 20_000
