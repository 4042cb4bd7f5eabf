"""What an application's own tests use."""

import pytest
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from tests.outbox.conftest import on_our_broker, on_sqlite

pytestmark = on_our_broker


@on_sqlite
def test_a_failure_raises_in_the_caller_and_retries_need_no_waiting(shop, bus):
    attempts = []

    def handle(session, event):
        attempts.append(event.attempt)
        assert event.attempt == 3, "not yet"
        shop.record(session, event)

    subscriber = shop.subscriber(bus, handle, retry_delays=[600, 3600])
    subscriber.declare()
    bus.send_keyed("a1")
    with pytest.raises(AssertionError, match="not yet"):
        subscriber.drain(raise_errors=True)
    assert (subscriber.drain(raise_errors=True), bus.depth()) == (0, 0)
    subscriber.drain(skip_delays=True)
    assert (attempts, shop.effects()) == ([1, 2, 3], ["a1"])


@pytest.mark.parametrize("has_factory", [False, True])
def test_a_suite_can_roll_back_each_test(shop, bus, has_factory):
    def handle(session, event):
        shop.record(session, event)
        assert event.attempt == 2

    factory = scoped_session(sessionmaker())
    options = {"session_factory": factory} if has_factory else {}
    subscriber = shop.subscriber(bus, handle, retry_delays=[600], handler_timeout=60, **options)
    subscriber.declare()
    for _ in range(2):
        with shop.engine.connect() as connection, connection.begin() as outer:
            factory.remove()
            factory.configure(bind=connection)
            with Session(connection, join_transaction_mode="create_savepoint") as session:
                shop.outbox.add(session, "a", "now", key="k", event_id=1)
                shop.outbox.add(session, "a", "later", key="k", event_id=2, delay=600)
                session.commit()
            assert shop.relay(bus.sink()).run_once(connection=connection, skip_delays=True) == 2
            subscriber.drain(connection=connection, skip_delays=True)
            effects = connection.execute(shop.effects_table.select().order_by("id"))
            assert [row.value for row in effects] == ["now", "later"]
            outer.rollback()
        assert {shop.count(table) for table in shop.metadata.tables.values()} == {0}
