from __future__ import annotations

import dataclasses
import functools
import signal
import time
from decimal import Decimal
from typing import TYPE_CHECKING

import pytest

from amqpg_outbox import DeadQueue, Event, Retry, Router
from amqpg_outbox.router import matches
from tests.outbox.conftest import on_our_broker, on_servers, on_sqlite

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

pytestmark = on_our_broker


@dataclasses.dataclass
class Order:
    total: Decimal


def parked(bus):
    return DeadQueue(bus.connection, bus.queue).peek(100)


@on_sqlite
def test_each_event_reaches_its_most_specific_handler_decoded(shop, bus):
    router, seen = Router(), []
    subscriber = shop.subscriber(bus, router, bindings=(), retry_delays=[60])

    @router.on("order.#")
    def other(session, event: Event):
        seen.append(event.payload)

    def logged(function):
        return functools.wraps(function)(lambda *arguments: function(*arguments))

    @router.on("order.created", "cart.*")
    @logged
    def created(session: Session, event: Event[Order]):
        seen.append(event.payload)

    subscriber.declare()
    for type in ("order.created", "order.line.added", "cart.paid", "cart.line.added"):
        shop.add(Order(Decimal("1.10")), type=type, key="k")
    shop.add({"total": []}, event_id="misfit")
    shop.relay(bus.sink()).run_once()
    bus.channel.publish("", bus.queue, json=1, message_id="stray", type="user.created")
    subscriber.drain()
    assert seen == [Order(Decimal("1.10")), {"total": "1.10"}, Order(Decimal("1.10"))]
    assert shop.status().dead == 1  # cart.line.added is not bound
    misfit, stray = parked(bus)
    assert "does not fit Order" in misfit.error and "$.total" in misfit.error
    assert "no handler for the type 'user.created'" in stray.error


def test_a_handler_that_cannot_work_is_refused_where_it_is_defined(kind):
    router = Router()
    router.on("a")(print)

    def of_a_list(session, events: list[Event[Order]]): ...
    def of_one(session, event: Event[Order]): ...
    def of_the_unknown(session, event: Event[Session]): ...
    async def of_asyncio(session, event): ...

    for register, complaint in [
        (lambda: router.on("a")(of_one), "has the handler print already"),
        (lambda: router.on(of_one), "name the types"),
        (lambda: router.on("b")(of_a_list), "needs batch="),
        (lambda: router.on("b", batch=2)(of_one), "gets a list"),
        (lambda: router.on("b", batch=0)(of_a_list), "batch must be"),
        (lambda: router.on("b")(of_the_unknown), "'Session' is not defined"),
        (lambda: router.on("b")(of_asyncio), "plain function"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            register()
    assert router.patterns == ["a"]


def test_patterns_match_as_the_brokers_do(bus):
    types = ["a", "b", "a.b", "a.b.c", "a.c", "a..c", "c.a.b.c"]
    for pattern in ("#", "*", "a.#", "a.*", "#.c", "a.#.c", "a.*.c", "#.a.#.#", "*.*.#"):
        bus.bind(pattern)
        for type in types:
            bus.channel.publish(bus.exchange, type, b"", mandatory=False)
        assert [d.routing_key for d in bus.take()] == [t for t in types if matches(pattern, t)]
        bus.channel.delete_queue(bus.queue)


def test_retry_chooses_the_delay_and_on_dead_hears_of_the_end(shop, bus, eventually):
    times, dead = [], []

    def handle(session, event):
        if event.payload != "a1":
            return shop.record(session, event)
        times.append(time.monotonic())
        raise Retry("busy", after=0.3)

    def on_dead(event):
        dead.append(event)
        raise RuntimeError("the pager is down")

    with shop.subscriber(bus, handle, retry_delays=[600], on_dead=on_dead, lease=4) as subscriber:
        bus.send_keyed("a1", "a2", "b1")
        eventually(lambda: "holds 1 key" in str(subscriber.health().reasons))
    assert len(times) == 2 and times[1] - times[0] >= 0.29
    assert shop.effects() == ["b1"]
    assert [(e.id, e.key, e.error) for e in dead] == [("a1", "a", "Retry: busy")]
    assert "in handle" in dead[0].traceback and "in handle" in parked(bus)[0].traceback


def test_a_batch_is_one_transaction_and_its_culprits_are_found(shop, bus, eventually):
    router, sizes = Router(), []

    @router.on("#", batch=24)
    def count(session, events: list[Event[str]]):
        sizes.append(len(events))
        for event in events:
            shop.record(session, event)
            assert event.payload != "c1"

    subscriber = shop.subscriber(bus, router)
    subscriber.declare()
    good = [f"{key}{n}" for n in range(4) for key in "stuvwx"]
    bus.send_keyed(*good)
    assert (subscriber.drain(), sizes) == (24, [24])
    bus.send_keyed(*(f"{key}{n}" for n in range(4) for key in "abcde"), "s0")
    bus.send(7, id="misfit", headers={"event-key": "d"})
    bus.send_keyed("d4")
    with subscriber:
        eventually(lambda: shop.inbox_status().held == {"parked": 2} and len(shop.effects()) >= 41)
    by_key = {}
    for effect in shop.effects():
        by_key[effect[0]] = by_key.get(effect[0], "") + effect[1]
    assert by_key == dict.fromkeys("stuvwxabde", "0123") | {"c": "0"}
    assert sorted(event.id for event in parked(bus)) == ["c1", "misfit"]


def test_order_holds_across_batch_and_single_handlers_in_two_subscribers(shop, bus, eventually):
    router, failed = Router(), set()

    def handle(session, event):
        if event.payload.endswith("7") and event.id not in failed:
            failed.add(event.id)
            raise Retry(after=0)
        shop.record(session, event)

    router.on("one")(handle)
    router.on("many", batch=10)(lambda session, events: [handle(session, e) for e in events])
    options = {"retry_delays": [600] * 2}
    with shop.subscriber(bus, router, **options), shop.subscriber(bus, router, **options):
        for n in range(10):
            for key in "abcd":
                type = "one" if n in (3, 8) else "many"
                bus.send(f"{key}{n}", type=type, headers={"event-key": key})
        eventually(lambda: len(shop.effects()) >= 40)
    for key in "abcd":
        assert [e[1] for e in shop.effects() if e[0] == key] == list("0123456789")


def test_a_handler_without_a_transaction_holds_no_connection(shop, bus):
    router, calls = Router(), []

    @router.on("call", transaction=False)
    def call(event: Event[str]):
        calls.append((event.payload, shop.engine.pool.checkedout()))
        assert len(calls) > 1

    @router.on("call.and.note", transaction=False)
    def call_and_note(session, event):
        calls.append((event.payload, shop.engine.pool.checkedout()))
        shop.record(session, event)

    subscriber = shop.subscriber(bus, router, retry_delays=[600])
    subscriber.declare()
    for payload, type in [("a1", "call"), ("a2", "call.and.note"), ("a1", "call")]:
        bus.send(payload, type=type, headers={"event-key": "a"})
    subscriber.drain(skip_delays=True)
    assert calls == [("a1", 0), ("a1", 0), ("a2", 0)]
    assert shop.effects() == ["a2"]


def test_a_legacy_queue_is_taken_over(shop, bus):
    bus.channel.declare_queue(bus.queue, arguments={"x-max-priority": 5, "x-max-length": 100})
    for body in (b"1;a", b"2;b", b"1;a", b"no number", b"3;\xff"):
        bus.channel.publish("", bus.queue, body)
    broken = {"b"}

    def handle(session, event):
        assert event.payload not in broken
        shop.record(session, dataclasses.replace(event, payload=event.id + event.payload))

    subscriber = shop.subscriber(
        bus,
        handle,
        exchange=None,
        bindings=(),
        message_id=lambda message: int(message.body.partition(b";")[0]),
        decode=lambda message: message.text.partition(";")[2],
    )
    assert subscriber.drain() == 5
    errors = {event.id: event.error for event in parked(bus)}
    assert "message_id() raised ValueError" in errors[None]
    assert "decode() raised UnicodeDecodeError" in errors["3"]
    broken.clear()
    assert DeadQueue(bus.connection, bus.queue).replay(["2"]) == 1
    subscriber.drain()
    assert shop.effects() == ["1a", "2b"]


FREEZES_IN_A_BATCH = """
    router = Router()

    @router.on("order.sent", batch=10)
    def count(session, events):
        for event in events:
            record(session, event)
        say(len(events))
        os.kill(os.getpid(), signal.SIGSTOP)

    with subscribe(router, lease=3):
        hear("stop")
"""


@on_servers
def test_a_frozen_batch_is_taken_over_and_commits_nothing_when_it_thaws(
    shop, bus, script, eventually
):
    sent = [f"{key}{n}" for n in range(2) for key in "abc"]
    bus.send_keyed(*sent)
    with script(FREEZES_IN_A_BATCH) as program:
        eventually(lambda: program.said, 60)
        assert int(program.said[0]) > 1
        with shop.subscriber(bus, lease=3):
            eventually(lambda: len(shop.effects()) == 6, 60)
            program.tell("stop")
            program.process.send_signal(signal.SIGCONT)
            program.finish(tracebacks=True)
    assert sorted(shop.effects(), key=lambda effect: effect[0]) == sorted(sent)


def test_a_hung_event_costs_its_batch_only_time(shop, bus):
    router = Router()

    @router.on("#", batch=3)
    def count(session, events):
        for event in events:
            shop.record(session, event)
            time.sleep(600 if event.payload == "a1" else 0)

    subscriber = shop.subscriber(bus, router, handler_timeout=0.5)
    subscriber.declare()
    bus.send_keyed("a1", "b1", "c1")
    subscriber.drain()
    assert (shop.effects(), [event.id for event in parked(bus)]) == (["b1", "c1"], ["a1"])
