"""Where RabbitMQ's versions differ, amqpg accepts what any of them does.

The refusals are the table in docs/moving-to-rabbitmq.md. Only 3.10, 4.0 and 4.3 are run, so
"since 4.3" means that 4.0 still accepts it.
"""

import contextlib

import pytest

from tests.broker.behaviour.outcomes import closes_channel, closes_connection
from tests.support.peer import Closed, HungUp, Peer

QUORUM = {"x-queue-type": "quorum"}
MIB = 2**20


@pytest.fixture(params=["memory", "rabbitmq"])
def kind(request):
    return request.param


@pytest.fixture
def refused_since(rabbitmq_version):
    """`with refused_since(version, outcome):` expects success before it, and of our broker."""
    return lambda since, outcome: outcome if rabbitmq_version >= since else contextlib.nullcontext()


@pytest.fixture
def refused_before(rabbitmq_version):
    def refused_before(since, outcome):
        return outcome if () < rabbitmq_version < since else contextlib.nullcontext()

    return refused_before


def test_a_body_over_16_mib(channel, queue, refused_since):
    assert channel.publish("", queue, bytes(16 * MIB))
    with refused_since((4, 0), closes_channel(406, "message size 16777217 is larger than ...")):
        assert channel.publish("", queue, bytes(16 * MIB + 1))
    channel.peer.channel().delete(queue)


@pytest.mark.parametrize("destination", ["queue", "exchange"])
def test_three_hashes_in_a_topic_binding(channel, queue, new_exchange, refused_since, destination):
    source = new_exchange("topic")
    bind, target = channel.bind, queue
    if destination == "exchange":
        bind, target = channel.bind_exchange, new_exchange()
    bind(target, source, "#.a.#")
    with refused_since((4, 3), closes_channel(406, "Topic binding key '#.a.#.b.#' uses 3 ...")):
        bind(target, source, "#.a.#.b.#")


@pytest.mark.parametrize(
    ("argument", "value"), [("x-queue-version", 1), ("x-consumer-timeout", 60_000)]
)
def test_an_argument_that_a_classic_queue_has_lost(new_queue, refused_since, argument, value):
    with refused_since((4, 3), closes_channel(406, f"invalid arg '{argument}' ...")):
        new_queue({argument: value})


def test_a_consumer_timeout_from_the_consumer(channel, queue, new_queue, refused_since):
    timeout = {"x-consumer-timeout": 60_000}
    channel.consume(new_queue(QUORUM | timeout), timeout)
    with refused_since((4, 3), closes_channel(406, "invalid arg 'x-consumer-timeout' ...")):
        channel.consume(queue, timeout)


def test_a_master_locator(new_queue, refused_since):
    with refused_since((4, 3), closes_connection(541, "Feature `queue_master_locator` is ...")):
        new_queue({"x-queue-master-locator": "min-masters"})


def test_a_queue_that_is_neither_durable_nor_exclusive(
    kind, url, request, name, refused_since, rabbitmq_version
):
    if rabbitmq_version >= (4, 3):  # This folder's own node permits them.
        url = request.getfixturevalue("default_rabbitmq").url
    with Peer(url) as peer:
        channel = peer.open().channel()
        channel.declare(name(), exclusive=True)
        channel.declare(name(), durable=True, auto_delete=True)
        with refused_since((4, 3), closes_connection(541, "Feature `transient_nonexcl_queues`...")):
            channel.declare(name(), auto_delete=True)


def test_a_frame_max_below_8192(dial, refused_since):
    dial().open(frame_max=8192)
    with refused_since((4, 3), pytest.raises(HungUp)):
        dial().open(frame_max=8191)


@pytest.mark.parametrize(
    ("argument", "value", "since"),
    [
        ("x-queue-type", "undefined", (4, 0)),
        ("x-queue-leader-locator", "balanced", (4, 0)),
        ("x-queue-type", "", (4, 3)),
        ("x-queue-mode", "eager", (4, 3)),
    ],
)
def test_an_argument_that_a_classic_queue_has_gained(
    new_queue, refused_before, argument, value, since
):
    with refused_before(since, closes_channel(406, f"invalid arg '{argument}' ...")):
        new_queue({argument: value})


@pytest.mark.parametrize("mode", [0, 3])
def test_a_delivery_mode_that_is_neither_one_nor_two(channel, queue, refused_before, mode):
    with refused_before((4, 0), closes_channel(406, "invalid message: ...")):
        channel.publish("", queue, delivery_mode=mode)
        assert channel.get(queue).properties.delivery_mode == mode


@pytest.mark.parametrize("limit", [-1, -5])
def test_a_negative_delivery_limit_is_accepted(new_queue, limit):
    assert new_queue(QUORUM | {"x-delivery-limit": limit})


def test_a_published_x_death_is_counted_on_until_4_0(
    channel, new_queue, dead, to_dead, arrivals, rabbitmq_version
):
    queue = new_queue(to_dead)
    channel.publish("", queue)
    channel.reject(channel.get(queue).tag, requeue=False)
    channel.publish("", queue, headers=arrivals(dead, 1)[0].headers)
    channel.reject(channel.get(queue).tag, requeue=False)
    [death] = arrivals(dead, 1)[0].headers["x-death"]
    assert death["count"] == (1 if rabbitmq_version >= (4, 0) else 2)


def test_the_log_exchange(channel, refused_before):
    with refused_before((4, 3), closes_channel(404)):
        channel.declare_exchange("amq.rabbitmq.log", passive=True)


def test_a_global_prefetch_on_a_quorum_queue(channel, new_queue, refused_before):
    queue = new_queue(QUORUM)
    channel.fill(queue, "ab")
    channel.qos(1, shared=True)
    with refused_before((4, 3), closes_connection(540)):
        channel.consume(queue)
        channel.ack(channel.receive().tag)
        assert channel.receive().text == "b"


@pytest.mark.parametrize(
    ("type_", "since", "queues_for_a_key"),
    [("x-local-random", (4, 0), 2), ("x-modulus-hash", (4, 3), 1)],
)
def test_an_exchange_that_picks_one_queue(
    channel, new_queue, new_exchange, refused_before, type_, since, queues_for_a_key
):
    with refused_before(since, pytest.raises(Closed, match="exchange type")):
        exchange, queues = new_exchange(type_), [new_queue(), new_queue()]
        for queue in queues:
            channel.bind(queue, exchange)
        for keys, used in (["same"] * 40, queues_for_a_key), (map(str, range(40)), 2):
            for key in keys:
                channel.publish(exchange, key, delivery_mode=1)
            depths = [channel.purge(queue) for queue in queues]
            assert (sum(depths), len(list(filter(None, depths)))) == (40, used)
