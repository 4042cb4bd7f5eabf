"""Text that an older database's encoding lacks stops nothing."""

import uuid

import pytest
import sqlalchemy as sa

from amqpg_outbox import PermanentFailure, Refused, Undeliverable
from tests.outbox.conftest import on_our_broker, on_servers

pytestmark = on_servers


@pytest.fixture
def engine(database_url, make_engine):
    url = sa.make_url(database_url)
    if url.get_backend_name() != "postgresql":
        yield make_engine(url.update_query_dict({"charset": "utf8"}))  # of three bytes at most
        return
    name = f"test_{uuid.uuid4().hex}"
    with make_engine(isolation_level="AUTOCOMMIT").connect() as server:
        server.exec_driver_sql(f"CREATE DATABASE {name} ENCODING LATIN1 TEMPLATE template0")
        yield make_engine(url.set(database=name))
        server.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


@on_our_broker
def test_a_subscriber_files_handles_and_parks_such_events(shop, bus):
    def handler(session, event):
        if event.payload == 2:
            raise PermanentFailure("no 🚚")
        assert (event.id, event.key, event.tenant) == (f"😀{event.payload}", "😀", "😀" * 60)
        shop.record(session, event)

    subscriber = shop.subscriber(bus, handler)
    subscriber.declare()
    for number in (1, 2, 3):
        bus.send(number, id=f"😀{number}", headers={"event-key": "😀", "tenant-id": "😀" * 60})
    subscriber.drain()
    [held] = shop.inbox_status().held_keys
    assert (held.key, held.error) == ("\\U0001f600", "PermanentFailure: no \\U0001f69a")
    with shop.engine.begin() as connection:
        assert shop.inbox.release(connection, held.event_id) == 1
    subscriber.drain()
    assert shop.effects() == ["1", "3"]


def test_a_relay_notes_such_verdicts(shop, sink):
    sink.judge = {1: Refused("🚚"), 2: Undeliverable("🚚"), 3: None}.get
    shop.add(1, 2, 3)
    assert shop.relay(sink, retry_delays=[1000]).run_once() == 1
    assert (shop.status().refused, shop.status().dead) == (1, 1)
