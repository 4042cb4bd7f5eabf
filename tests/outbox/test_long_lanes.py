"""A backlog in which many keys have many events each."""

import pytest
import sqlalchemy as sa

from amqpg_outbox import Refused
from amqpg_outbox.tables import LANES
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
def pages():
    """The number of rows in each page of events that is read."""
    sizes = []

    def note(connection, cursor, statement, *_):
        if "payload" in statement and cursor.description:
            sizes.append(cursor.rowcount)

    sa.event.listen(sa.Engine, "after_cursor_execute", note)
    yield sizes
    sa.event.remove(sa.Engine, "after_cursor_execute", note)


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
def test_one_page_holds_the_fronts_of_many_lanes(shop, sink, pages):
    fill(shop, dict.fromkeys(range(200), 32))
    assert shop.relay(sink).run_once() == sum(pages) == 200 * 32
    assert len(pages) < 20


@on_postgresql
def test_such_a_page_is_bounded_in_bytes_too(shop, sink, pages):
    fill(shop, dict.fromkeys(range(8), 32), padding=2**17)
    assert shop.relay(sink).run_once() == 8 * 32
    assert 32 < max(pages) <= 2**24 // 2**17
