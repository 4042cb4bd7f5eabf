"""What counts as a duplicate, and for how long."""

import base64
import json
from pathlib import Path

import pytest
import sqlalchemy as sa

import amqpg
from amqpg_outbox import DeadQueue, Inbox, SetupError
from amqpg_outbox.subscriber import housekeeping
from tests.outbox.conftest import on_our_broker, on_sqlite

DAY_MS = 24 * 3600 * 1000


@pytest.fixture(autouse=True)
def quick_housekeeping(monkeypatch):
    monkeypatch.setattr(housekeeping, "_TICK", 0.05)
    monkeypatch.setattr("amqpg_outbox.subscriber.reader._HOLD_SECONDS", 0.2)


def age(shop, days):
    processed = shop.inbox.tables.processed
    with shop.engine.begin() as connection:
        older = processed.c.processed_ms - round(days * DAY_MS)
        connection.execute(processed.update().values(processed_ms=older))


def remembered(shop):
    with shop.engine.connect() as connection:
        return set(connection.scalars(sa.select(shop.inbox.tables.processed.c.event_id)))


def handled(shop, bus, *payloads, days_ago=8, **options):
    subscriber = shop.subscriber(bus, **options)
    subscriber.declare()
    for payload in payloads:
        bus.send(payload, type="a")
    subscriber.drain()
    age(shop, days_ago)
    return subscriber


@on_our_broker
def test_one_id_on_several_types_is_several_events(shop, bus):
    subscriber = shop.subscriber(bus)
    subscriber.declare()
    for type in ("created", "paid", "paid", "Paid"):
        bus.send(type, id="order-7", type=type)
    for routing_key in ("shipped", "shipped", "billed"):  # which stands in for a missing type
        bus.channel.publish(bus.exchange, routing_key, json=routing_key, message_id="order-7")
    subscriber.drain()
    assert shop.effects() == ["created", "paid", "Paid", "shipped", "billed"]


@on_our_broker
def test_rows_outlast_the_copies_in_the_work_queue(shop, bus, eventually):
    subscriber = handled(shop, bus, "first", "last")
    for payload in ["first"] * 2500 + ["last"]:
        bus.channel.publish_nowait(bus.exchange, "a", json=payload, message_id=payload)
    bus.channel.wait_for_confirms()
    with subscriber:
        eventually(lambda: not remembered(shop))
    subscriber.drain()
    assert shop.effects() == ["first", "last"]


@on_sqlite
def test_a_row_outlasts_its_copy_in_the_dead_queue(shop, bus, eventually):
    subscriber = handled(shop, bus, "parked too", "plain")
    bus.channel.publish("", bus.dead, json="again", message_id="parked too", type="a")
    with subscriber:
        eventually(lambda: remembered(shop) == {"parked too"})
    assert DeadQueue(bus.connection, bus.queue).replay() == 1
    subscriber.drain()
    assert shop.effects() == ["parked too", "plain"]


@on_sqlite
@on_our_broker
def test_a_row_outlasts_its_copy_in_a_retry_queue(shop, bus, eventually):
    handled(shop, bus, "older", days_ago=3)
    subscriber = handled(shop, bus, "waits", retry_delays=[2 * 24 * 3600])
    bus.channel.publish("", f"{bus.queue}.retry.{2 * DAY_MS}", json=1, message_id="waits", type="a")
    with subscriber:
        eventually(lambda: remembered(shop) == {"waits"})


@on_sqlite
@on_our_broker
def test_a_row_outlasts_its_copy_in_another_queue_of_the_same_name(shop, bus, name, eventually):
    other = shop.subscriber(bus, queue=name(), name=bus.queue)
    other.drain()
    subscriber = handled(shop, bus, "a")
    subscribers = shop.inbox.tables.subscribers

    def has_caught_up():
        with shop.engine.connect() as connection:
            return connection.scalar(sa.select(sa.func.max(subscribers.c.caught_up_ms)))

    with subscriber:
        eventually(has_caught_up)
    with other:
        eventually(lambda: not remembered(shop))
    assert shop.effects() == ["a"]


@on_sqlite
@pytest.mark.parametrize("type", ["classic", "quorum"])
def test_the_queues_and_messages_of_the_first_release_go_on_working(shop, bus, type, eventually):
    text = (Path(__file__).parent / "released" / "queues.json").read_text(encoding="utf-8")
    for queue, sample in json.loads(text.replace("QUEUE", bus.queue))[type].items():
        bus.channel.declare_queue(queue, arguments=sample["arguments"])
        for each in sample["messages"]:
            header = base64.b64decode(each["header"])
            packed = b"\0\0" + len(header).to_bytes(4, "big") + header + each["body"].encode()
            bus.channel.publish_copy(amqpg.Message.unpack(packed), "", queue)
    seen = set()

    def handler(session, event):
        seen.add((event.payload, event.type, event.key, event.tenant, event.attempt))

    with shop.subscriber(bus, handler, retry_delays=[0.5], quorum=type == "quorum"):
        eventually(lambda: len(seen) == 2)
        dead = DeadQueue(bus.connection, bus.queue)
        assert [event.error for event in dead.peek(9)] == ["PermanentFailure: no stock"]
        dead.replay()
        eventually(lambda: len(seen) == 3)
    attempts = {"new": 1, "retrying": 2, "parked": 1}
    assert seen == {(id, "order.paid", "k", "acme", attempt) for id, attempt in attempts.items()}


@on_our_broker
def test_an_inbox_with_a_name_has_tables_of_its_own(shop, bus):
    metadata = sa.MetaData()
    inbox = Inbox(metadata, name="x" * 32)
    metadata.create_all(shop.engine)
    assert not set(metadata.tables) & set(shop.metadata.tables)
    for each in (shop.inbox, inbox, inbox):
        subscriber = shop.subscriber(bus, inbox=each)
        subscriber.declare()
        bus.send("a")
        subscriber.drain()
    assert shop.effects() == ["a", "a"]
    with pytest.raises(ValueError, match="lower-case letters"):
        Inbox(metadata, name="x; drop")


@on_our_broker
def test_a_foreign_table_and_a_missing_upgrade_are_refused_by_name(shop, bus):
    theirs = sa.MetaData()
    sa.Table("mail_processed_events", theirs, sa.Column("id", sa.Integer)).create(shop.engine)
    with pytest.raises(SetupError, match=r"mail_processed_events is not amqpg's.*name="):
        Inbox(theirs, name="mail")
    with pytest.raises(SetupError, match=r"mail_processed_events is not amqpg's.*name="):
        shop.subscriber(bus, inbox=Inbox(sa.MetaData(), name="mail")).start()
    shop.inbox.tables.waiting.drop(shop.engine)
    for call in (shop.subscriber(bus).start, shop.subscriber(bus).drain):
        with pytest.raises(SetupError, match=r"inbox_waiting_events.*amqpg-outbox create-tables"):
            call()
