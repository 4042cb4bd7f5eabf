import hashlib
import time

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata, produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import amqpg_outbox
from amqpg_outbox import Inbox, InvalidEvent, Outbox, SetupError
from tests.outbox.conftest import on_our_broker, on_postgresql, on_sqlite
from tests.outbox.shop import Shop

WRITERS = {
    "session": Session,
    "scoped_session": lambda engine: scoped_session(sessionmaker(engine)),
    "connection": sa.Engine.connect,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_an_event_commits_and_rolls_back_with_its_transaction(shop, sink, writer):
    session = WRITERS[writer](shop.engine)
    shop.outbox.add(session, "order.created", "undone")
    session.rollback()
    event_id = shop.outbox.add(session, "order.created", "kept")
    assert [event.id for event in shop.outbox.pending(session)] == [event_id]
    assert shop.pending() == []
    session.commit()
    session.close()
    assert shop.relay(sink).run_once() == 1
    assert sink.confirmed == ["kept"]


def test_every_field_comes_back_as_it_was_given(shop):
    payload = {"text": "naïve 😀 \0 %s :x '\\", "large": "x" * 200_000, "n": [0.1, None, 2**70]}
    key, tenant = "😀" * 63, "Ünï ' "
    shop.add(payload, type="t" * 255, key=key, tenant=tenant, event_id="Own-Id")
    [event] = shop.pending()
    assert (event.id, event.type, event.key, event.tenant) == ("Own-Id", "t" * 255, key, tenant)
    assert event.payload == payload
    assert abs(event.created_at.timestamp() - time.time()) < 60  # the servers are not on UTC


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@on_sqlite
def test_a_bad_event_is_refused_and_the_transaction_goes_on(shop):
    bad = [
        ({"payload": {1, 2}}, "payload is not JSON"),
        ({"payload": float("nan")}, "payload is not JSON"),
        ({"payload": "\ud800"}, "payload is not JSON"),
        ({"payload": nested(100_000)}, "payload is not JSON"),
        ({"payload": "x" * 2**20}, "raise max_payload_bytes"),
        ({"type": "é" * 128}, "type must be 1 to 255 bytes of UTF-8, not 256"),
        ({"type": ""}, "type must be 1 to 255"),
        ({"key": 7.0}, "key must be text, an integer or a UUID, not float"),
        ({"key": "k" * 256}, "key must be 1 to 255"),
        ({"tenant": "a\0b"}, "tenant must not contain a NUL"),
        ({"event_id": "\ud800"}, "event_id is not valid Unicode"),
    ]
    with Session(shop.engine) as session, session.begin():
        for fields, complaint in bad:
            with pytest.raises(InvalidEvent, match=complaint):
                shop.outbox.add(session, **{"type": "a", "payload": 1, **fields})
        shop.outbox.add(session, "a", "good")
    assert [event.payload for event in shop.pending()] == ["good"]


def test_adding_outside_a_transaction_is_refused(shop, make_engine):
    with (
        make_engine(isolation_level="AUTOCOMMIT").connect() as connection,
        pytest.raises(SetupError, match="autocommit"),
    ):
        shop.outbox.add(connection, "a", 1)
    with pytest.raises(SetupError, match="not Engine"):
        shop.outbox.add(shop.engine, "a", 1)
    assert shop.pending() == []


def test_an_add_that_fails_raises_sqlalchemys_error(engine):
    with engine.connect() as connection, pytest.raises(sa.exc.DBAPIError, match="outbox_events"):
        Outbox(sa.MetaData()).add(connection, "a", 1, key="k")


@on_postgresql
def test_an_add_on_a_lost_connection_makes_the_pool_replace_it(shop):
    with shop.engine.connect() as connection, shop.engine.connect() as other:
        shop.outbox.add(connection, "a", "lost", key="k")
        pid = connection.scalar(sa.func.pg_backend_pid())
        other.scalar(sa.func.pg_terminate_backend(pid, 30_000))
        with pytest.raises(sa.exc.OperationalError) as raised:
            shop.outbox.add(connection, "a", "lost", key="k")
        assert raised.value.connection_invalidated
        connection.rollback()
        shop.outbox.add(connection, "a", "kept", key="k")
        connection.commit()
    assert [event.payload for event in shop.pending()] == ["kept"]


@on_sqlite
def test_the_engines_log_and_listeners_see_an_add(shop, make_engine, caplog):
    seen = []
    sa.event.listen(shop.engine, "before_cursor_execute", lambda *given: seen.append(given[2]))
    shop.add(1)
    assert [statement.split(" (")[0] for statement in seen] == ["INSERT INTO outbox_events"]
    with caplog.at_level("INFO", "sqlalchemy.engine"):
        Shop(make_engine()).add(2)
    assert "INSERT INTO outbox_events" in caplog.text


@on_sqlite
def test_an_event_can_be_added_from_a_flush_hook(shop):
    class Effect:
        pass

    sa.orm.registry().map_imperatively(Effect, shop.effects_table)
    with Session(shop.engine) as session, session.begin():
        sa.event.listen(session, "after_flush", lambda *_: shop.outbox.add(session, "a", "flushed"))
        session.add(Effect())
    assert [event.payload for event in shop.pending()] == ["flushed"]


@pytest.mark.parametrize(
    "convention", [None, {"pk": "app_%(table_name)s", "ix": "app_%(column_0_label)s"}]
)
def test_alembic_generates_the_tables_and_then_finds_no_difference(engine, sink, convention):
    metadata = sa.MetaData(naming_convention=convention)
    outbox, _ = Outbox(metadata), Inbox(metadata)
    with engine.begin() as connection:
        context = MigrationContext.configure(connection, opts={"compare_server_default": True})
        upgrade = produce_migrations(context, metadata).upgrade_ops
        script = render_python_code(upgrade, migration_context=context)
        names = {"op": Operations(context), "sa": sa, "mysql": sa.dialects.mysql}
        exec(f"if True:\n    {script}", names)
        assert compare_metadata(context, metadata) == []
    assert "name=op.f('pk_processed_events')" in script
    ids = []
    for _ in range(2):
        with engine.begin() as connection:
            outbox.add(connection, "a", "😀" * 20_000)
            ids.append(connection.scalar(sa.select(outbox.tables.events.c.id)))
        assert amqpg_outbox.Relay(outbox, engine, sink).run_once() == 1
    assert ids == [1, 2]  # an id is never given out twice


@on_sqlite
@on_our_broker
def test_the_stored_format_stays_as_it_is(shop, bus):
    subscriber = shop.subscriber(bus, name="mail")
    subscriber.declare()
    bus.send(1, id="e1", type="a", headers={"tenant-id": "acme"})
    subscriber.drain()
    shop.add({"é": 1}, key="order-7", event_id="e1")
    with shop.engine.begin() as connection:
        row = connection.exec_driver_sql("SELECT lane, payload FROM outbox_events").one()
        fingerprint = connection.exec_driver_sql("SELECT fingerprint FROM processed_events")
        assert fingerprint.scalar() == hashlib.sha256(b"mail\0acme\0e1\0a").hexdigest()[:32]
    assert row == (int(hashlib.sha256(b"order-7").hexdigest()[:16], 16) // 2, '{"é":1}')
    content = "lane event_id event_type event_key tenant payload headers created_ms"
    assert {name: " ".join(table.c.keys()) for name, table in shop.metadata.tables.items()} == {
        "outbox_events": f"id {content} attempts retry_ms last_error",
        "outbox_dead_events": f"id {content} died_ms error",
        "outbox_relays": "id name expires_ms",
        "outbox_shards": "shard relay_id",
        "outbox_destination": "id token name mark relay expires_ms",
        "outbox_scheduled": f"id {content} size due_ms",
        "processed_events": "fingerprint subscriber tenant event_id processed_ms",
        "started_events": "fingerprint subscriber tenant event_id starts started_ms",
        "inbox_waiting_events": "fingerprint scope lane position event_id event_key size message "
        "state due_ms attempts failed_ms error ticket",
        "inbox_message_parts": "fingerprint scope number data",
        "inbox_waiting_keys": "lane scope position due_ms mark process_id claim claimed_ms "
        "crashed_ms",
        "inbox_processes": "id scope name expires_ms",
        "inbox_subscribers": "scope name queue reader election_ms position caught_up_ms dead",
        "effects": "id value",
    }


@on_sqlite
def test_outboxes_with_different_names_share_nothing(shop, sink):
    other = Shop(shop.engine, name="billing")
    other.metadata.create_all(shop.engine)
    shop.add("ours")
    other.add("theirs")
    other.relay(sink).run_once()
    assert sink.confirmed == ["theirs"]
    assert Outbox(shop.metadata).tables == shop.outbox.tables
    with pytest.raises(ValueError, match="lower-case letters"):
        Outbox(sa.MetaData(), name="x; drop")


@on_postgresql
def test_tables_follow_the_engines_schema_map(make_engine, sink):
    engine = make_engine().execution_options(schema_translate_map={None: "acme"})
    shop = Shop(engine)
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE SCHEMA acme")
        shop.metadata.create_all(connection)
    shop.add(1)
    assert shop.relay(sink).run_once() == 1
