"""One key's events take effect in order, and hold up no other key. A payload "a1" has the key a."""

import json

import gevent
import pytest
from click.testing import CliRunner
from gevent.event import Event

import amqpg
from amqpg.broker import Broker, Permissions, User
from amqpg_outbox import DeadQueue, PermanentFailure, telemetry
from amqpg_outbox.cli import main
from amqpg_outbox.subscriber import housekeeping, turn
from tests.outbox.conftest import on_our_broker, on_rabbitmq, on_servers, on_sqlite


@pytest.fixture(autouse=True)
def quick_housekeeping(monkeypatch):
    monkeypatch.setattr(housekeeping, "_TICK", 0.05)


@pytest.fixture
def dead(bus):
    return DeadQueue(bus.connection, bus.queue)


class Fussy:
    """A handler that fails on the payloads in `bad`."""

    def __init__(self, shop, *bad, error=PermanentFailure):
        self.shop, self.bad, self.error, self.runs = shop, set(bad), error, []

    def __call__(self, session, event):
        self.runs.append((event.payload, event.attempt))
        self.shop.record(session, event)
        if event.payload in self.bad:
            raise self.error("no stock")


def parked(shop, bus, *payloads, **options):
    """A subscriber that has handled the payloads, and parked a1. Its handler is mended by now."""
    handler = Fussy(shop, "a1")
    subscriber = shop.subscriber(bus, handler, **options)
    subscriber.declare()
    bus.send_keyed(*payloads)
    subscriber.drain()
    handler.bad.clear()
    return subscriber, handler


def of(key, shop):
    return [effect for effect in shop.effects() if effect[0] == key]


@on_our_broker
def test_order_holds_through_retries_with_several_subscribers(shop, bus, eventually):
    def handler(session, event):
        shop.record(session, event)
        gevent.sleep(hash(event.id) % 3 / 1000)
        assert event.attempt > int(event.payload[1:]) % 3

    events = {key: [f"{key}{number}" for number in range(6)] for key in "abcd"}
    first, second = (shop.subscriber(bus, handler, retry_delays=[0.01, 0.02]) for _ in range(2))
    with first, second:
        for payloads in zip(*events.values(), strict=True):
            bus.send_keyed(*payloads)
        eventually(lambda: len(shop.effects()) == 24)
    assert {key: of(key, shop) for key in events} == events
    assert [shop.count(table) for table in shop.inbox.tables[1:6]] == [0] * 5


@on_sqlite
def test_types_that_are_not_bound_leave_no_gap_to_wait_for(shop, bus):
    subscriber = shop.subscriber(bus, bindings=["order.paid"])
    subscriber.declare()
    for number, type in enumerate(["order.created", "order.paid"] * 2):
        shop.add(number, type=type, key="k")
    shop.relay(bus.sink()).run_once()
    subscriber.drain()
    assert shop.effects() == ["1", "3"]


@on_sqlite
def test_a_retrying_event_waits_in_its_retry_queue_and_holds_only_its_key(shop, bus):
    subscriber = shop.subscriber(bus, Fussy(shop, "a1", "x", error=OSError), retry_delays=[1000])
    subscriber.declare()
    bus.send("x")
    bus.send_keyed("a1", "a2", "b1")
    bus.send("y")
    subscriber.drain()
    assert (shop.effects(), bus.depth(f"{bus.queue}.retry.1000000")) == (["b1", "y"], 2)
    [held] = shop.inbox_status().held_keys
    assert (held.key, held.cause, held.attempts, held.behind) == ("a", "retrying", 1, 1)


@on_sqlite
@pytest.mark.parametrize("headers", [{"event-key": "a"}, {}])
def test_an_event_whose_retry_copy_is_lost_still_runs(shop, bus, monkeypatch, headers, eventually):
    monkeypatch.setattr(turn, "_COPY_MARGIN", 0.05)
    handler = Fussy(shop, "a1", error=OSError)
    subscriber = shop.subscriber(bus, handler, retry_delays=[0.2])
    bus.channel.declare_queue(f"{bus.queue}.retry.200", arguments={"x-max-length": 0})
    with subscriber:
        bus.send("a1", headers=headers)
        eventually(lambda: handler.runs)
        handler.bad.clear()
        eventually(shop.effects)
    assert handler.runs == [("a1", 1), ("a1", 2)]


def test_a_parked_event_holds_its_key_and_its_replay_runs_first(shop, bus, dead):
    subscriber, handler = parked(shop, bus, "a0", "a1", "a2", "b0", "a3", "a1", "a0")
    assert (shop.effects(), dead.count()) == (["a0", "b0"], 1)
    bus.send_keyed("a4")
    assert dead.replay() == 1
    bus.send_keyed("a1")
    subscriber.drain()
    assert of("a", shop) == ["a0", "a1", "a2", "a3", "a4"]
    assert [attempt for payload, attempt in handler.runs if payload == "a1"] == [1, 1]
    assert (dead.count(), shop.inbox_status().waiting) == (0, 0)


@on_our_broker
def test_a_discard_frees_the_key_and_a_late_duplicate_does_not_undo_it(shop, bus, dead):
    subscriber, _ = parked(shop, bus, "a1", "a2")
    assert dead.discard(["a1"]) == 1
    subscriber.drain()
    bus.send_keyed("a1", "a3")
    subscriber.drain()
    assert (shop.effects(), dead.count()) == (["a2", "a3"], 0)


@on_sqlite
def test_with_continue_the_key_moves_on_and_a_replay_goes_to_the_back(shop, bus, dead):
    subscriber, _ = parked(shop, bus, "a1", "a2", "a1", on_parked="continue")
    assert (shop.effects(), dead.count(), shop.inbox_status().held) == (["a2"], 1, {})
    dead.replay()
    subscriber.drain()
    assert shop.effects() == ["a2", "a1"]


@on_sqlite
@on_our_broker
def test_changing_to_continue_frees_the_keys_that_are_held(shop, bus, eventually):
    parked(shop, bus, "a1", "a2")
    with shop.subscriber(bus, on_parked="continue"):
        eventually(lambda: shop.effects() == ["a2"])


@on_sqlite
@pytest.mark.parametrize("tool", ["copy", "no headers of ours", "mended body"])
def test_any_tool_that_moves_the_message_back_replays_it(shop, bus, tool):
    subscriber, _ = parked(shop, bus, "a1", "a2")
    [copy] = bus.take(bus.dead)
    if tool == "copy":
        bus.channel.publish_copy(copy, "", bus.queue)
    else:
        headers = copy.headers if tool == "mended body" else {"event-key": "a"}
        body = "a1!" if tool == "mended body" else "a1"
        bus.channel.publish(
            "", bus.queue, json=body, message_id="a1", type="order.sent", headers=headers
        )
    subscriber.drain()
    assert shop.effects() == ["a1!" if tool == "mended body" else "a1", "a2"]


@on_sqlite
@on_our_broker
def test_only_the_latest_copy_of_an_event_counts(shop, bus, dead):
    subscriber, handler = parked(shop, bus, "a1", "a2")
    handler.bad.add("a1")
    [copy] = bus.take(bus.dead)
    for _ in range(2):
        bus.channel.publish_copy(copy, "", bus.queue)
    subscriber.drain()
    assert (len(handler.runs), dead.count(), shop.effects()) == (2, 1, [])


@on_sqlite
@pytest.mark.parametrize("loss", ["purge", "delete", "one of several"])
def test_a_dead_queue_that_loses_a_holding_event_gets_it_back(shop, bus, dead, loss, eventually):
    subscriber, _ = parked(shop, bus, "a1", "a2")
    if loss == "one of several":
        bus.channel.publish("", bus.dead, b"from an older release", message_id="old")
        bus.channel.get(bus.dead).ack()
    with subscriber:
        if loss != "one of several":
            (bus.channel.purge_queue if loss == "purge" else bus.channel.delete_queue)(bus.dead)

        def is_back():
            try:
                return [event.error for event in dead.peek(9) if event.id == "a1"]
            except amqpg.NotFound:
                return None

        assert eventually(is_back) == ["PermanentFailure: no stock"]
        assert shop.effects() == []
        dead.discard()
        eventually(lambda: shop.effects() == ["a2"])


@on_our_broker
def test_status_shows_held_keys_and_release_frees_one(shop, bus, dead, database_url):
    def command(*arguments):
        return CliRunner().invoke(main, [*arguments, "--database-url", database_url])

    subscriber, _ = parked(shop, bus, "a1", "a2", "a3")
    [status] = json.loads(command("status", "--json").stdout)["subscribers"]
    [held] = status["held_keys"]
    assert (status["name"], status["waiting"], status["held"]) == (bus.queue, 3, {"parked": 1})
    assert (held["key"], held["cause"], held["event_id"], held["behind"]) == (
        "a",
        "parked",
        "a1",
        2,
    )
    assert 0 <= held["age"] < 100
    assert "2 behind  event a1  PermanentFailure: no stock" in command("status").stdout
    assert command("release", "a1", "--queue", "another").exit_code == 1
    assert command("release", "a1").stdout == "released 1\n"
    subscriber.drain()
    assert (shop.effects(), dead.count()) == (["a2", "a3"], 1)


@on_sqlite
@on_our_broker
def test_held_keys_show_in_the_log_and_the_metrics(shop, bus, caplog, eventually):
    subscriber, _ = parked(shop, bus, "a1", "a2")
    assert "holds the key 'a' until it is replayed or discarded" in caplog.text
    with subscriber:
        eventually(lambda: "holds 1 keys behind events that are parked" in caplog.text)
        [count], [age] = (list(telemetry._observe_held(field)) for field in (0, 1))
    assert (count.value, count.attributes) == (1, {"subscriber": bus.queue, "cause": "parked"})
    assert 0 < age.value < 100


@on_servers
@on_our_broker
def test_a_hung_key_with_a_backlog_holds_up_no_other(shop, bus, eventually):
    release = Event()

    def handler(session, event):
        if event.payload == "a0":
            release.wait()
        shop.record(session, event)

    backlog = [f"a{number}" for number in range(300)]
    with shop.subscriber(bus, handler, concurrency=2):
        try:
            bus.send_keyed(*backlog, "b0", "c0", "b1")
            bus.send("no key")
            eventually(lambda: sorted(shop.effects()) == ["b0", "b1", "c0", "no key"])
        finally:
            release.set()
        eventually(lambda: of("a", shop) == backlog)


@on_servers
@on_our_broker
def test_a_second_subscriber_takes_the_keys_that_the_first_cannot_start_on(shop, bus, eventually):
    running, release = [], Event()

    def handler(session, event):
        running.append(event.key)
        release.wait()

    first, second = (shop.subscriber(bus, handler, concurrency=3) for _ in range(2))
    with first:
        try:
            bus.send_keyed(*(f"{key}{number}" for number in range(3) for key in "abcdef"))
            eventually(lambda: len(running) == 3)
            second.start()
            eventually(lambda: sorted(running) == list("abcdef"))
        finally:
            release.set()
            second.stop()


@on_sqlite
def test_past_the_bound_events_stay_in_the_queue_and_a_replay_still_gets_in(
    shop, bus, dead, monkeypatch, eventually
):
    monkeypatch.setattr("amqpg_outbox.subscriber.reader._HOLD_SECONDS", 0.1)
    handler, backlog = Fussy(shop, "a0"), [f"a{number}" for number in range(30)]
    with shop.subscriber(bus, handler, max_waiting=10) as subscriber:
        bus.send_keyed(*backlog)
        eventually(lambda: bus.depth() == 20 and dead.count())
        assert shop.inbox_status().waiting == 10
        assert "its inbox is full" in subscriber.health().reasons[0]
        handler.bad.clear()
        dead.replay()
        eventually(lambda: shop.effects() == backlog)


@on_sqlite
@on_rabbitmq
def test_a_replay_passes_more_bytes_than_a_full_inboxs_reader_will_hold(
    shop, bus, url, dead, monkeypatch, eventually
):
    monkeypatch.setattr("amqpg_outbox.subscriber.reader._HOLD_SECONDS", 1000)
    parked(shop, bus, "a1", "a2")
    for number in range(100):
        bus.send("x" * 2**20, id=str(number), headers={"event-key": "a"})

    def handler(session, event):
        if len(event.payload) > 2:
            raise PermanentFailure("so that the rest stay where they are")
        shop.record(session, event)

    def has_given_them_back():
        return not bus.channel.declare_queue(bus.queue, passive=True).consumer_count

    with (
        amqpg.Connection(url, timeout=1000) as patient,
        shop.subscriber(bus, handler, connection=patient, max_waiting=3) as subscriber,
    ):
        eventually(lambda: "its inbox is full" in str(subscriber.health().reasons))
        eventually(has_given_them_back, 60)
        dead.replay()
        eventually(lambda: shop.effects() == ["a1", "a2"], 60)


@on_our_broker
def test_a_large_event_is_stored_in_parts_and_parked_whole(shop, bus, dead):
    seen, body = [], json.dumps("\\'" * 3 * 2**20)  # escaped, this outgrows MariaDB's packets

    def handler(session, event):
        seen.append(len(event.payload))
        assert len(seen) > 1

    subscriber = shop.subscriber(bus, handler)
    subscriber.declare()
    bus.channel.publish(bus.exchange, "a", body, message_id="big", headers={"event-key": "a"})
    subscriber.drain()
    assert dead.peek(1)[0].body == body
    dead.replay()
    subscriber.drain()
    assert (seen, shop.count(shop.inbox.tables.parts)) == ([6 * 2**20] * 2, 0)


@on_our_broker
def test_keys_that_no_column_could_hold_keep_their_order_apart(shop, bus):
    subscriber = shop.subscriber(bus, Fussy(shop, 0))
    subscriber.declare()
    long = "😀" * 300
    for number, key in enumerate([long, long, long + "x", "\0", b"\xff", 7, ""]):
        bus.send(number, headers={"event-key": key})
    subscriber.drain()
    assert shop.effects() == ["2", "3", "4", "5", "6"]


@on_sqlite
@pytest.mark.parametrize("quorum", [False, True])
def test_it_waits_for_the_consumers_of_an_older_release_to_leave(shop, bus, quorum, eventually):
    subscriber, held = shop.subscriber(bus, quorum=quorum), []
    subscriber.declare()
    with bus.connection.channel() as channel:
        channel.consume(bus.queue, held.append, ack="manual", prefetch=1)
        bus.send_keyed("a0", "a1")
        subscriber.start()
        eventually(lambda: held and "1 other consumers" in str(subscriber.health().reasons))
        assert shop.effects() == []
    eventually(lambda: shop.effects() == ["a0", "a1"] and subscriber.health().ok)
    subscriber.stop()


@on_sqlite
@on_rabbitmq
@pytest.mark.parametrize("quorum", [False, True])
def test_what_one_reader_leaves_unfiled_reaches_the_next_in_order(shop, bus, quorum, eventually):
    backlog = [f"a{number}" for number in range(300)]
    parked(shop, bus, "a1", quorum=quorum)
    bus.send_keyed(*backlog[2:])
    for bound in (3, 40, 100):
        with shop.subscriber(bus, quorum=quorum, max_waiting=bound):
            eventually(lambda bound=bound: shop.inbox_status().waiting == bound)
            eventually(lambda: not bus.depth())
    DeadQueue(bus.connection, bus.queue).replay()
    with shop.subscriber(bus, quorum=quorum):
        eventually(lambda: len(shop.effects()) == 299)
    assert shop.effects() == backlog[1:]


class TestAUserWhoMayMakeNoQueues:
    @pytest.fixture
    def url(self):
        rights = {"/": Permissions(configure="", write=".*", read=".*")}
        users = [User("guest", "guest"), User("app", "secret", permissions=rights)]
        with Broker.in_memory(port=0, users=users) as broker:
            yield broker.url

    @on_sqlite
    def test_its_subscribers_keep_order_and_take_over(self, shop, bus, url, eventually):
        shop.subscriber(bus).declare()
        handler, address = Fussy(shop, "a1"), url.rpartition("@")[2].removeprefix("amqp://")
        with amqpg.Connection(f"amqp://app:secret@{address}") as connection:
            first, second = (shop.subscriber(bus, handler, connection=connection) for _ in "12")
            bus.send_keyed("a0")
            assert first.drain() == 1
            with first, second:
                bus.send_keyed("a1", "a2")
                eventually(lambda: bus.depth(bus.dead))
                first.stop()
                handler.bad.clear()
                assert DeadQueue(connection, bus.queue).replay() == 1
                bus.send_keyed("a3")
                eventually(lambda: shop.effects() == ["a0", "a1", "a2", "a3"])


@on_our_broker
def test_events_that_a_new_name_leaves_behind_are_reported(shop, bus, caplog, eventually):
    parked(shop, bus, "a1", "a2", name="before")
    with shop.subscriber(bus, name="after"):
        eventually(lambda: "for the subscriber 'before' of the queue" in caplog.text)
