import time
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

from amqpg_outbox import InvalidEvent
from tests.outbox.conftest import on_servers, on_sqlite
from tests.outbox.shop import ListSink


def cancel(shop, event_id):
    with shop.engine.begin() as connection:
        return shop.outbox.cancel(connection, event_id)


def let_pass(shop, seconds):
    events, scheduled = shop.outbox.tables.events, shop.outbox.tables.scheduled
    with shop.engine.begin() as connection:
        for column in (events.c.created_ms, scheduled.c.due_ms):
            connection.execute(column.table.update().values({column: column - 1000 * seconds}))


def test_an_event_waits_for_its_time_and_holds_nothing_back(shop, sink, eventually):
    shop.add("next year", key="k", delay=timedelta(days=365))
    shop.add("at once", key="k")
    arrivals = {}
    sink.judge = lambda payload: arrivals.update({payload: time.time()})
    with shop.relay(sink):
        eventually(lambda: sink.confirmed)
        due = datetime.now(timezone(timedelta(hours=-7))) + timedelta(seconds=0.3)
        [soon] = shop.add("soon", key="k", deliver_at=due)
        eventually(lambda: "soon" in sink.confirmed)
    assert sink.confirmed == ["at once", "soon"]
    assert arrivals["soon"] >= due.timestamp() - 0.001
    assert not cancel(shop, soon)
    status = shop.status()
    assert (status.pending, status.scheduled) == (0, 1)


def test_scheduling_and_cancelling_share_their_transactions_fate(shop, sink):
    [kept] = shop.add("kept", delay=600, headers={"a": "b"})
    [withdrawn] = shop.add("withdrawn", delay=60, event_id=7)
    with shop.engine.connect() as connection:
        shop.outbox.add(connection, "a", "undone", delay=0)
        assert shop.outbox.cancel(connection, kept)
        connection.rollback()
        assert [event.id for event in shop.outbox.scheduled(connection)] == [withdrawn, kept]
    assert [cancel(shop, id) for id in ("7 ", 7, 7)] == [False, True, False]
    assert shop.relay(sink).run_once() == 0
    assert shop.relay(sink).run_once(skip_delays=True) == 1
    assert (sink.confirmed, sink.waves[0][0].headers) == (["kept"], {"a": "b"})


def test_several_relays_release_a_keys_events_once_and_by_their_times(
    shop, eventually, monkeypatch
):
    monkeypatch.setattr("amqpg_outbox.db.schedule.ROWS_PER_STATEMENT", 7)
    soon = datetime.now(timezone.utc) + timedelta(hours=1)
    with shop.engine.begin() as connection:
        for number in reversed(range(60)):
            at = soon + timedelta(seconds=number)
            shop.outbox.add(connection, "a", number, key="k", deliver_at=at)
    let_pass(shop, 7200)
    confirmed = []
    with shop.relay(ListSink(confirmed)), shop.relay(ListSink(confirmed)):
        eventually(lambda: 59 in confirmed)
    assert list(dict.fromkeys(confirmed)) == list(range(60))


@pytest.mark.parametrize("first_relay_stops", [False, True])
def test_an_event_takes_its_place_by_its_time_though_no_relay_ran(
    shop, sink, monkeypatch, first_relay_stops
):
    monkeypatch.setattr("amqpg_outbox.db.schedule.ROWS_PER_STATEMENT", 2)
    monkeypatch.setattr("amqpg_outbox.relay.tail._SLACK", 1)
    for number, delay in [(7, 500), (5, 250), (3, 70), (1, 50), (2, 60)]:
        shop.add(number, key="k", delay=delay)
    for number in (0, 4, 6):
        shop.add(number, key="k")
        let_pass(shop, 200)
    shop.add(8, key="k", deliver_at=datetime(1, 1, 2, tzinfo=timezone.utc))
    if first_relay_stops:
        sink.judge = lambda payload: OSError("down") if payload == 1 else None
        with pytest.raises(OSError, match="down"):
            shop.relay(sink).run_once()
        sink.judge = lambda payload: None
    shop.relay(sink).run_once()
    assert sink.confirmed == list(range(9))


@on_servers
def test_an_event_that_commits_while_an_older_one_is_released_stays_behind_it(shop, sink):
    shop.add("due", key="k", delay=0)
    later = ["later"]

    @sa.event.listens_for(shop.engine, "before_cursor_execute")
    def race(connection, cursor, statement, *details):
        if later and statement.startswith("INSERT INTO outbox_events"):
            shop.add(later.pop(), key="k")

    shop.relay(sink).run_once()
    assert sink.confirmed == ["due", "later"]


@on_servers
def test_an_open_transaction_on_its_key_does_not_hold_a_due_event_back(shop, sink):
    shop.add("due", key="k", delay=0)
    with shop.engine.begin() as connection:
        shop.outbox.add(connection, "a", "later", key="k")
        assert shop.relay(sink).run_once() == 1


@on_servers
def test_an_open_cancel_holds_up_neither_the_relay_nor_other_transactions(shop, sink):
    first, second, _ = shop.add("cancelled", "cancelled too", "due", delay=0)
    with shop.engine.begin() as one, shop.engine.begin() as other:
        assert shop.outbox.cancel(one, first) and shop.outbox.cancel(other, second)
        assert not shop.outbox.cancel(one, "unknown")
        shop.outbox.add(other, "a", "anew", delay=600)
        shop.outbox.add(one, "a", "anew", delay=600)
        assert shop.relay(sink).run_once() == 1
    assert shop.relay(sink).run_once() == 0
    assert sink.confirmed == ["due"]


@on_servers
@pytest.mark.parametrize("rolls_back", [True, False])
def test_an_open_cancel_keeps_its_events_place(shop, sink, monkeypatch, rolls_back):
    monkeypatch.setattr("amqpg_outbox.db.schedule.ROWS_PER_STATEMENT", 3)
    ids = shop.add(*range(9), key="k", delay=10)
    shop.add("another key", delay=20)
    let_pass(shop, 100)
    shop.add(9, key="k")
    with shop.engine.connect() as connection:
        assert shop.outbox.cancel(connection, ids[1])
        shop.relay(sink).run_once()
        assert sorted(sink.confirmed, key=str) == [0, "another key"]
        connection.rollback() if rolls_back else connection.commit()
    shop.relay(sink).run_once()
    assert sink.confirmed[2:] == list(range(1 if rolls_back else 2, 10))


@on_sqlite
def test_polls_and_cancels_do_no_more_work_beside_many_scheduled_events(shop, sink):
    steps = []
    shop.engine.dispose()
    sa.event.listen(
        shop.engine, "connect", lambda raw, _: raw.set_progress_handler(lambda: steps.append(0), 10)
    )

    def work():
        steps.clear()
        shop.add("due", delay=0)
        assert cancel(shop, *shop.add("later", delay=600))
        assert shop.relay(sink).run_once() == 1
        return len(steps)

    few = work()
    with shop.engine.begin() as connection:
        connection.exec_driver_sql(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000) "
            "INSERT INTO outbox_scheduled (lane, event_id, event_type, payload, created_ms, size, "
            "due_ms) SELECT i, i, 'a', '1', 0, 1, 9e15 + i FROM n"
        )
    assert work() < 2 * few


@on_sqlite
def test_a_time_that_is_not_clear_is_refused(shop):
    for fields, complaint in [
        ({"deliver_at": datetime(2030, 1, 1)}, "time zone"),
        ({"delay": 1, "deliver_at": datetime.now(timezone.utc)}, "either"),
        ({"delay": float("nan")}, "delay is seconds"),
        ({"delay": "5"}, "delay is seconds"),
    ]:
        with pytest.raises(InvalidEvent, match=complaint):
            shop.add(1, **fields)
