"""The x-delayed-message exchange. Debian does not package RabbitMQ's plugin, so it is not run."""

import random
import time
from decimal import Decimal

import pytest
from pika.spec import Basic, Exchange, Tx

from amqpg.broker.model.timetable import Timetable
from amqpg.broker.store import check
from tests.broker.behaviour.outcomes import closes_channel
from tests.broker.store.kills import serving
from tests.support.peer import Peer, texts
from tests.support.waiting import eventually

TYPE = "x-delayed-message"
HOUR = 3_600_000


@pytest.fixture(params=["memory", "disk"])
def broker(request, start, tmp_path):
    return start(tmp_path if request.param == "disk" else None)


@pytest.fixture
def channel(broker, connect):
    return build(connect(broker).open().channel(confirm=True))


def build(channel, durable=True):
    channel.declare_exchange("later", TYPE, {"x-delayed-type": "direct"}, durable=durable)
    channel.bind(channel.declare("q", durable=True), "later", "key")
    return channel


def delay(channel, body, milliseconds, exchange="later", **options):
    assert channel.publish(exchange, "key", body, headers={"x-delay": milliseconds}, **options)


def arrivals(channel, count, queue="q"):
    eventually(lambda: channel.depth(queue) >= count)
    return channel.drain(queue)


def test_each_comes_when_it_is_due_whatever_waits_before_it(channel):
    channel.consume("q", no_ack=True)
    delay(channel, "never", HOUR)
    delay(channel, "beyond the plugin's limit", 2**33)
    began = time.monotonic()
    delay(channel, "200", 200, message_id="id", mandatory=True)
    message = channel.receive()
    assert time.monotonic() - began >= 0.2
    assert (message.text, message.headers) == ("200", {"x-delay": -200})
    assert (message.method.exchange, message.method.routing_key) == ("later", "key")
    assert (message.properties.message_id, message.method.redelivered) == ("id", False)
    assert not channel.inbox  # so it was not returned either


@pytest.mark.parametrize("durable", [True, False])
def test_none_overtakes_one_sent_before_it_with_no_longer_a_delay(broker, connect, durable):
    channel = build(connect(broker).open().channel(), durable)
    delays = random.Random(0).choices([150, 100, 50], k=900)
    channel.call(Tx.Select())  # so that many arrive in the same millisecond
    for number, milliseconds in enumerate(delays):
        body = f"{number} ".ljust(300_000 if number % 100 == 0 else 0)
        channel.publish("later", "key", body, headers={"x-delay": milliseconds})
    channel.call(Tx.Commit())
    received = [int(message.text) for message in arrivals(channel, 900)]
    assert sorted(received) == list(range(900))
    for at, number in enumerate(received):
        assert not [n for n in received[at:] if n < number and delays[n] <= delays[number]]


def test_any_number_or_its_text_delays_and_nothing_else_does(channel):
    for value in (HOUR, str(HOUR), Decimal(HOUR), str(HOUR).encode()):
        delay(channel, "delayed", value)
    for value in (0, -5, "soon", True, None, [HOUR]):
        delay(channel, "at once", value)
    channel.publish("later", "key", "at once")
    assert channel.bodies("q") == ["at once"] * 7


@pytest.mark.parametrize(
    ("kind", "key", "arguments"),
    [
        ("topic", "#", None),
        ("fanout", "", None),
        ("headers", "", {"x-match": "all-with-x", "x-delay": -1}),
        ("x-consistent-hash", "1", None),
    ],
)
def test_it_routes_as_its_delayed_type(channel, kind, key, arguments):
    channel.declare_exchange("typed", TYPE, {"x-delayed-type": kind})
    channel.bind("q", "typed", key, arguments)
    delay(channel, "1", 1, "typed")
    assert texts(arrivals(channel, 1)) == ["1"]


def test_a_missing_or_changed_delayed_type_is_refused(channel):
    for arguments in (
        None,
        {"x-delayed-type": TYPE},
        {"x-delayed-type": "no"},
        {"x-delayed-type": []},
    ):
        with closes_channel(
            406, "Invalid argument, 'x-delayed-type' must be an existing exchange type"
        ):
            channel.peer.channel().declare_exchange("x", TYPE, arguments)
    with closes_channel(406, "inequivalent arg 'x-delayed-type'..."):
        channel.declare_exchange("later", TYPE, {"x-delayed-type": "topic"}, durable=True)


def test_it_is_routed_when_it_is_due_and_its_ttl_counts_from_then(channel):
    channel.declare_exchange(
        "x", TYPE, {"x-delayed-type": "direct", "alternate-exchange": "amq.fanout"}
    )
    for queue in ("lost", "blind"):
        channel.declare(queue)
    channel.bind("lost", "amq.fanout")
    channel.publish("x", "key", "1", headers={"x-delay": 700, "BCC": ["hidden"]}, expiration="600")
    channel.publish("x", "unbound", "2", headers={"x-delay": 1})
    channel.bind("q", "x", "key")
    channel.bind("blind", "x", "hidden")
    channel.consume("q", no_ack=True)
    assert channel.receive().headers == {"x-delay": -700}
    assert (channel.bodies("blind"), channel.bodies("lost")) == (["1"], ["2"])


def test_a_message_is_delayed_behind_another_exchange_and_only_once(channel):
    channel.declare_exchange("second", TYPE, {"x-delayed-type": "fanout"})
    channel.bind_exchange("later", "amq.fanout")
    channel.bind_exchange("second", "later", "key")
    channel.bind(channel.declare("behind"), "second")
    channel.bind(channel.declare("beside"), "amq.fanout")
    delay(channel, "waits", HOUR, "amq.fanout")
    delay(channel, "comes", 20, "amq.fanout")
    assert [m.headers["x-delay"] for m in channel.drain("beside")] == [HOUR, 20]
    [message] = arrivals(channel, 1)
    assert (message.text, message.method.exchange) == ("comes", "amq.fanout")
    assert channel.bodies("behind") == ["comes"]


def test_a_dead_letter_is_delayed_on_its_way_back(channel):
    channel.declare(
        "later", {"x-dead-letter-exchange": "later", "x-dead-letter-routing-key": "back"}
    )
    channel.bind("later", "later", "back")
    channel.publish("", "later", "1", headers={"x-delay": 20})
    channel.reject(channel.get("later").tag, requeue=False)
    assert arrivals(channel, 1, "later")[0].headers["x-delay"] == -20


def test_the_limit_on_queues_drops_no_waiting_message(start, connect):
    channel = build(connect(start(max_queue_length=1)).open().channel(confirm=True))
    channel.consume("q", no_ack=True)
    for body in "123":
        delay(channel, body, 100)
    assert texts(channel.take(3)) == list("123")


def test_the_waiting_messages_are_in_no_listing_and_go_with_their_exchange(
    start, connect, tmp_path
):
    broker = start(tmp_path)
    channel = build(connect(broker).open().channel(confirm=True))
    delay(channel, "dropped", HOUR)
    assert [queue["name"] for queue in broker.stats()["queues"]] == ["q"]
    assert [queue["name"] for queue in broker.export_definitions()["queues"]] == ["q"]
    channel.peer.close()
    broker.stop()
    assert {q.name: q.messages for q in check(tmp_path).queues} == {"amq.delayed.later": 1, "q": 0}
    broker.start()
    with connect(broker).open() as peer:
        peer.channel().call(Exchange.Delete(exchange="later"))
    broker.stop()
    assert [queue.name for queue in check(tmp_path).queues] == ["q"]


def test_they_wait_on_disk_and_keep_their_time_across_restarts(start, connect, tmp_path):
    broker = start(tmp_path)
    channel = build(connect(broker).open().channel(confirm=True))
    name = "x" * 255
    channel.bind(
        "q", channel.declare_exchange(name, TYPE, {"x-delayed-type": "fanout"}, durable=True)
    )
    began = time.monotonic()
    delay(channel, "never", HOUR)
    delay(channel, "persistent", 600)
    delay(channel, "transient", 700, name, delivery_mode=1)
    eventually(lambda: broker.stats()["store"]["paged_messages"])
    channel.peer.close()
    broker.restart()
    channel = connect(broker).open().channel()
    assert texts(arrivals(channel, 2)) == ["persistent", "transient"]
    assert time.monotonic() - began >= 0.7
    channel.peer.close()
    broker.restart()
    assert connect(broker).open().channel().bodies("q") == []


@pytest.mark.interop
def test_kills_lose_no_confirmed_message_and_double_none(tmp_path):
    chance, confirmed = random.Random(1), []
    for _ in range(3):
        with serving(tmp_path) as url, Peer(url) as peer:
            channel = build(peer.open().channel(confirm=True))
            for _ in range(20):
                bodies = [str(len(confirmed) + number) for number in range(100)]
                for body in bodies:
                    headers = {"x-delay": chance.randint(1, 1500)}
                    peer.write(channel.encode("later", "key", body.ljust(500), headers=headers))
                confirmed += bodies
                last = len(confirmed) % 2000 or 2000
                while channel.receive(Basic.Ack).delivery_tag < last:
                    pass
    with serving(tmp_path) as url, Peer(url) as peer:
        channel = peer.open().channel()
        eventually(lambda: channel.depth("q") >= len(confirmed))
        delay(channel := peer.channel(confirm=True), "end", 1500)
        channel.consume("q", no_ack=True)
        *received, end = texts(channel.take(len(confirmed) + 1))
    assert (sorted(map(int, received)), end) == (list(range(len(confirmed))), "end")


def test_a_timetable_sorts_by_time_and_then_by_arrival():
    chance, timetable, expected = random.Random(0), Timetable(), []
    for position in range(6000):
        expected.append((chance.choice([7, chance.randint(0, 50)]), position))
        timetable.add(*expected[-1])
        if position % 2000 == 1999:
            expected.sort()
            for _ in range(1500):
                assert timetable.first() == expected.pop(0)
                timetable.drop_first()
    assert list(timetable) == expected
