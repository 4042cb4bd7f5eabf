"""Failed attempts: the retry queues and the dead queue."""

import time

import gevent
import pytest
from gevent.event import Event

import amqpg
from amqpg_outbox import AmqpSink, DeadQueue, PermanentFailure
from tests.outbox.conftest import on_our_broker, on_sqlite


def failing(shop, attempts, until=None):
    def handler(session, event):
        attempts.append(event)
        shop.record(session, event)
        if event.attempt != until:
            raise RuntimeError("no stock\0\ud800" + "!" * 5000)

    return handler


def test_a_failure_rolls_back_and_is_retried_for_this_subscriber_alone(shop, bus, name, eventually):
    attempts, bystander = [], name("bystander")
    shop.subscriber(bus, queue=bystander).declare()
    with shop.subscriber(bus, failing(shop, attempts, until=4), retry_delays=[0.1, 0.02, 0.02]):
        started = time.monotonic()
        bus.send("a", headers={"tenant-id": "acme", "event-key": "k"})
        eventually(shop.effects)
    assert time.monotonic() - started > 0.13
    assert [event.attempt for event in attempts] == [1, 2, 3, 4]
    assert {(e.id, e.type, e.key, e.tenant) for e in attempts} == {("a", "order.sent", "k", "acme")}
    assert (shop.effects(), bus.depth(bus.dead), bus.depth(bystander)) == (["a"], 0, 1)


@on_sqlite
@pytest.mark.parametrize("quorum", [False, True])
def test_the_last_failure_parks_the_event_with_its_story(shop, bus, eventually, quorum):
    attempts = []
    with shop.subscriber(bus, failing(shop, attempts), retry_delays=[0.01] * 3, quorum=quorum):
        bus.send("a", headers={"own": 1}, expiration=600)
        eventually(lambda: bus.depth(bus.dead))
    [parked] = bus.take(bus.dead)
    headers = parked.headers
    assert (len(attempts), shop.effects()) == (4, [])
    assert (parked.message_id, parked.json(), headers["own"]) == ("a", "a", 1)
    assert headers["x-failed-attempts"] == 4
    assert headers["x-error"].startswith("RuntimeError: no stock\\x00\\ud800!!")
    assert len(headers["x-error"]) == 1000
    assert headers["x-original-exchange"] == bus.exchange
    assert headers["x-original-routing-key"] == "order.sent"
    assert abs(headers["x-failed-at"].timestamp() - time.time()) < 60
    assert not [name for name in headers if name.startswith(("x-death", "x-first-", "x-last-"))]
    assert parked.properties.expiration is None


@on_sqlite
def test_the_queues_are_declared_as_documented_and_delays_can_change(shop, bus):
    shop.subscriber(bus, retry_delays=[1, 2.5], quorum=True).declare()
    shop.subscriber(bus, retry_delays=[2.5, 60], quorum=True).declare()
    arguments = {
        "x-queue-type": "quorum",
        "x-delivery-limit": 2**31 - 1,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": bus.queue,
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }
    for ms in (1000, 2500, 60000):
        queue = f"{bus.queue}.retry.{ms}"
        with pytest.raises(amqpg.PreconditionFailed):
            bus.channel.declare_queue(queue, arguments=arguments | {"x-message-ttl": 1})
        bus.channel.declare_queue(queue, arguments=arguments | {"x-message-ttl": ms})


@on_sqlite
def test_what_no_attempt_could_handle_is_parked_at_once(shop, bus):
    def handler(session, event):
        shop.record(session, event)
        raise PermanentFailure("no such customer")

    subscriber = shop.subscriber(bus, handler, retry_delays=[1000])
    subscriber.declare()
    cases = [
        (b"1", {"message_id": "a"}, "no such customer"),
        (b"1", {}, "no message_id"),
        (b"{", {"message_id": "b"}, "not JSON"),
        (b"\xff", {"message_id": "c"}, "not JSON"),
        (b"NaN", {"message_id": "d"}, "not JSON"),
        (b"[" * 200_000, {"message_id": "e"}, "not JSON"),
        (b"1", {"message_id": "f\0"}, "NUL"),
        (b"1", {"message_id": "g", "headers": {"tenant-id": [1]}}, "tenant-id must be text"),
        (b"1", {"message_id": "h", "headers": {"x-failed-attempts": "x"}}, "no such customer"),
    ]
    for body, properties, _ in cases:
        bus.channel.publish(bus.exchange, "a", body, **properties)
    assert subscriber.drain() == len(cases)
    for parked, (body, _, complaint) in zip(bus.take(bus.dead), cases, strict=True):
        assert parked.body == body
        assert complaint in parked.headers["x-error"]
    assert shop.effects() == []


@on_our_broker
@on_sqlite
def test_a_gevent_timeout_in_a_handler_is_a_failed_attempt(shop, bus, eventually):
    def handler(session, event):
        shop.record(session, event)
        if event.attempt == 1:
            with gevent.Timeout(0.001):
                Event().wait()

    with shop.subscriber(bus, handler, retry_delays=[0.01]):
        bus.send("a")
        eventually(lambda: shop.effects() == ["a"])


@on_sqlite
def test_a_deleted_retry_queue_loses_nothing(shop, bus, eventually):
    attempts = []
    with shop.subscriber(bus, failing(shop, attempts), retry_delays=[0.01]):
        bus.channel.delete_queue(f"{bus.queue}.retry.10")
        bus.send("a")
        eventually(lambda: bus.depth(bus.dead) == 1)
    assert [event.attempt for event in attempts] == [1, 2]


@on_sqlite
def test_an_event_is_kept_while_its_copy_is_refused(shop, bus, caplog, eventually):
    with shop.subscriber(bus, failing(shop, [])):
        bus.channel.delete_queue(bus.dead)
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        bus.channel.declare_queue(bus.dead, arguments=full)
        bus.send("a")
        eventually(lambda: "Nacked: the broker refused" in caplog.text)
    assert shop.inbox_status().waiting == 1
    bus.channel.delete_queue(bus.dead)
    with shop.subscriber(bus):
        eventually(lambda: bus.depth(bus.dead) == 1)
    assert bus.take(bus.dead)[0].headers["x-error"].startswith("RuntimeError: no stock")
    assert (shop.effects(), shop.inbox_status().waiting) == ([], 0)


@on_our_broker
@on_sqlite
def test_a_message_whose_headers_leave_no_room_for_the_error_is_parked_as_it_is(shop, bus):
    subscriber = shop.subscriber(bus, failing(shop, []), retry_delays=[1000])
    subscriber.declare()
    bus.send("a", headers={"padding": "x" * 130_500})
    subscriber.drain()
    assert [list(parked.headers) for parked in bus.take(bus.dead)] == [["padding"]]


@on_sqlite
def test_an_event_that_fails_while_its_broker_connection_drops_runs_once_more(
    shop, bus, proxy, eventually
):
    attempts = []

    def handler(session, event):
        attempts.append(event.attempt)
        if len(attempts) == 1:
            proxy.cut()
            eventually(lambda: connection.last_error)
            raise RuntimeError("too late")
        shop.record(session, event)

    with (
        amqpg.Connection(proxy.url) as connection,
        shop.subscriber(bus, handler, connection=connection, retry_delays=[0.01]),
    ):
        bus.send("a")
        eventually(shop.effects)
    assert (attempts, bus.depth(bus.dead), bus.depth()) == ([1, 2], 0, 0)


@on_sqlite
def test_parked_events_can_be_listed_replayed_and_discarded(shop, bus, name):
    attempts, bystander = [], name("bystander")
    shop.subscriber(bus, queue=bystander).declare()
    broken = shop.subscriber(bus, failing(shop, []))
    broken.declare()
    for payload in "abcd":
        bus.send(payload, headers={"tenant-id": "acme"})
    broken.drain()
    dead = DeadQueue(bus.connection, bus.queue)
    assert [(event.id, event.type, event.tenant) for event in dead.peek(2)] == [
        (id, "order.sent", "acme") for id in "ab"
    ]
    assert dead.discard(["b"]) == 1
    assert dead.replay(["c", "missing"]) == 1
    assert [event.id for event in dead.peek(10)] == ["a", "d"]
    assert (dead.replay(), dead.count()) == (2, 0)
    shop.subscriber(bus, failing(shop, attempts, until=1)).drain()
    assert shop.effects() == ["c", "a", "d"]
    assert {event.type for event in attempts} == {"order.sent"}
    assert bus.depth(bystander) == 4


@on_sqlite
def test_stopping_finishes_the_running_handler_and_returns_the_rest(shop, bus, eventually):
    entered, release = Event(), Event()

    def handler(session, event):
        entered.set()
        release.wait()
        shop.record(session, event)

    subscriber = shop.subscriber(bus, handler)
    subscriber.declare()
    for payload in "abc":
        bus.send(payload)
    running = gevent.spawn(subscriber.run)
    assert entered.wait(30)
    assert subscriber.stop(timeout=0.01) is False
    release.set()
    running.get(timeout=30)
    assert shop.effects() == ["a"]
    assert bus.depth() + shop.inbox_status().waiting == 2
    with subscriber:
        eventually(lambda: len(shop.effects()) == 3)
    assert shop.effects() == ["a", "b", "c"]


@on_our_broker
@on_sqlite
def test_a_subscriber_ends_with_its_connection(shop, bus, url, eventually):
    with amqpg.Connection(url) as connection:
        subscriber = shop.subscriber(bus, connection=connection)
        subscriber.declare()
        running = gevent.spawn(subscriber.run)
        bus.send("a")
        eventually(shop.effects)
        connection.request_stop()
        running.get(timeout=30)


@on_our_broker
@on_sqlite
def test_run_raises_when_the_connection_gives_up(shop, bus, proxy, eventually):
    with amqpg.Connection(proxy.url, reconnect=False) as connection:
        subscriber = shop.subscriber(bus, connection=connection)
        relay = shop.relay(AmqpSink(connection, bus.exchange))
        subscriber.declare()

        def run(service):
            try:
                service.run()
            except amqpg.ConnectionLost:
                return "raised"

        running = [gevent.spawn(run, service) for service in (subscriber, relay)]
        shop.add("a")
        eventually(lambda: shop.effects() and not shop.pending())
        proxy.cut()
        shop.add("b")
        assert [service.get(timeout=30) for service in running] == ["raised"] * 2
    assert [event.attempt for event in shop.pending()] == [1]


@on_our_broker
@on_sqlite
def test_senseless_options_are_refused(shop, bus):
    for options, complaint in [
        ({"bindings": "order.#"}, "list of patterns"),
        ({"bindings": []}, "both exchange and bindings"),
        ({"retry_delays": [0]}, "retry_delays"),
        ({"max_crashes": 2}, "max_crashes"),
        ({"concurrency": 0}, "concurrency"),
        ({"max_waiting": 0}, "max_waiting"),
        ({"on_parked": "skip"}, "on_parked"),
        ({"handler_timeout": 0}, "handler_timeout"),
        ({"lease": -1}, "lease"),
        ({"queue": "q" * 251}, "fits 255 bytes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            shop.subscriber(bus, **options)
    bus.leftovers.clear()
