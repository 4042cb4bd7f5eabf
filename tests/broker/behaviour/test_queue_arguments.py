import pytest
from pika.data import LongLong

from tests.broker.behaviour.outcomes import closes_channel, queue_exists

QUORUM = {"x-queue-type": "quorum"}


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("x-message-ttl", -1),
        ("x-message-ttl", "5"),
        ("x-message-ttl", 1.5),
        ("x-message-ttl", True),
        ("x-message-ttl", None),
        ("x-message-ttl", 315360000001),
        ("x-expires", 0),
        ("x-expires", "5"),
        ("x-max-length", -1),
        ("x-max-length", [1]),
        ("x-max-length-bytes", -1),
        ("x-max-length-bytes", "5"),
        ("x-max-priority", -1),
        ("x-max-priority", 256),
        ("x-overflow", "spill"),
        ("x-overflow", 1),
        ("x-overflow", {}),
        ("x-dead-letter-exchange", 1),
        ("x-dead-letter-routing-key", "without an exchange"),
        ("x-single-active-consumer", "yes"),
        ("x-queue-version", 3),
        ("x-queue-type", "heap"),
        ("x-queue-type", 1),
        ("x-delivery-limit", 1),
    ],
)
def test_an_invalid_argument_is_named(peer, channel, name, argument, value):
    queue = name()
    with closes_channel(406, "invalid ...") as caught:
        channel.declare(queue, {argument: value})
    assert f"arg '{argument}'" in caught.value.text
    assert f"queue '{queue}' in vhost '/'" in caught.value.text
    assert not queue_exists(peer, queue)


@pytest.mark.parametrize(
    ("argument", "value", "shown"),
    [
        ("x-message-ttl", 2**33, "'8589934592' of type 'long'"),
        ("x-expires", 60000, "'60000' of type 'signedint'"),
        ("x-max-length", 5, "'5' of type 'signedint'"),
        ("x-max-length-bytes", 5, "'5' of type 'signedint'"),
        ("x-max-priority", 5, "'5' of type 'signedint'"),
        ("x-overflow", "reject-publish", "'reject-publish' of type 'longstr'"),
        ("x-dead-letter-exchange", "dead", "'dead' of type 'longstr'"),
        ("x-single-active-consumer", True, "'true' of type 'bool'"),
    ],
)
def test_an_argument_cannot_come_or_go(peer, new_queue, argument, value, shown):
    plain, special = new_queue(), new_queue({argument: value})
    text = f"inequivalent arg '{argument}' for queue '{{}}' in vhost '/': received "
    with closes_channel(406, text.format(plain) + f"the value {shown} but current is none"):
        peer.channel().declare(plain, {argument: value}, durable=True)
    with closes_channel(406, text.format(special) + f"none but current is the value {shown}"):
        peer.channel().declare(special, durable=True)


def test_a_queue_cannot_change_its_type(peer, new_queue, rabbitmq_version):
    plain, quorum = new_queue(), new_queue(QUORUM)
    absent, given = "none", "the value 'quorum' of type 'longstr'"
    if rabbitmq_version >= (4, 0):  # It fills in the default type.
        absent, given = "'classic'", "'quorum'"
    text = "inequivalent arg 'x-queue-type' for queue '{}' in vhost '/': "
    text += "received {} but current is {}"
    with closes_channel(406, text.format(plain, given, absent)):
        peer.channel().declare(plain, QUORUM, durable=True)
    with closes_channel(406, text.format(quorum, absent, given)):
        peer.channel().declare(quorum, durable=True)


def test_an_argument_may_change_its_width_but_not_its_value(channel, new_queue):
    queue = new_queue({"x-max-length": 5})
    channel.declare(queue, {"x-max-length": LongLong(5)}, durable=True)
    text = f"inequivalent arg 'x-max-length' for queue '{queue}' in vhost '/': "
    with closes_channel(406, text + "received '6' but current is '5'"):
        channel.declare(queue, {"x-max-length": 6}, durable=True)


@pytest.mark.parametrize("arguments", [{"x-queue-type": "classic"}, {"x-mine": 1, "mine": 2}])
def test_some_arguments_are_not_compared(channel, new_queue, arguments):
    plain, special = new_queue(), new_queue(arguments)
    assert channel.declare(plain, arguments, durable=True) == plain
    assert channel.declare(special, durable=True) == special


@pytest.mark.parametrize(
    "arguments",
    [{"x-queue-mode": "lazy"}, {"x-queue-mode": "default"}, {"x-queue-version": 2}],
    ids=str,
)
def test_storage_hints_change_nothing(channel, new_queue, arguments):
    queue = new_queue(arguments)
    channel.fill(queue, "abc")
    assert channel.bodies(queue) == ["a", "b", "c"]


def test_a_production_quorum_declaration_works(channel, new_queue, to_dead, arrivals):
    production = {
        "x-dead-letter-strategy": "at-least-once",
        "x-delivery-limit": 20,
        "x-overflow": "reject-publish",
        "x-quorum-initial-group-size": 3,
    }
    queue = new_queue(QUORUM | to_dead | production)
    channel.fill(queue, "ab")
    assert [message.text for message in arrivals(queue, 2)] == ["a", "b"]


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ({}, "non-durable"),
        ({"durable": True, "exclusive": True}, "exclusive-owner"),
        ({"durable": True, "auto_delete": True}, "auto-delete"),
    ],
)
def test_a_quorum_queue_must_be_lasting(channel, name, flags, fault):
    queue = name()
    with closes_channel(406, f"invalid property '{fault}' for queue '{queue}' in vhost '/'"):
        channel.declare(queue, QUORUM, **flags)


def test_a_quorum_queue_ignores_that_a_consumer_is_exclusive(channel, stranger, new_queue):
    queue = new_queue({"x-queue-type": "quorum"})
    channel.consume(queue, exclusive=True)
    stranger.consume(queue)
    channel.fill(queue, "ab")
    assert {channel.receive().text, stranger.receive().text} == {"a", "b"}


def test_a_quorum_queue_needs_a_name(channel):
    with closes_channel(406):
        channel.declare("", QUORUM, durable=True)


def test_a_quorum_queue_counts_deliveries_up_to_its_limit(
    channel, new_queue, dead, to_dead, arrivals, rabbitmq_version
):
    queue = new_queue(QUORUM | to_dead | {"x-delivery-limit": 2})
    channel.publish("", queue, "poison", headers={"mine": 1})
    channel.consume(queue)
    counters = ["x-delivery-count", *(["x-acquired-count"] if rabbitmq_version >= (4, 3) else [])]
    for count in range(3):
        message = channel.receive()
        assert message.headers == {"mine": 1} | dict.fromkeys(counters if count else [], count)
        channel.reject(message.tag, requeue=True)
    [death] = arrivals(dead, 1)[0].headers["x-death"]
    assert (death["reason"], death["queue"]) == ("delivery_limit", queue)


def test_a_nack_counts_as_a_delivery_until_4_3(channel, new_queue, rabbitmq_version):
    queue = new_queue(QUORUM)
    channel.publish("", queue)
    channel.consume(queue)
    channel.nack(channel.receive().tag, requeue=True)
    counter = "x-acquired-count" if rabbitmq_version >= (4, 3) else "x-delivery-count"
    assert channel.receive().headers == {counter: 1}


def test_a_quorum_queue_drops_a_message_after_20_returns_since_4_0(
    channel, new_queue, rabbitmq_version
):
    queue = new_queue(QUORUM)
    channel.publish("", queue, "poison")
    channel.qos(1)
    channel.consume(queue)
    for _ in range(21):
        channel.reject(channel.receive().tag, requeue=True)
    channel.publish("", queue, "next")
    first = channel.receive()
    channel.ack(first.tag)
    if rabbitmq_version >= (4, 0):
        assert (first.text, channel.get(queue)) == ("next", None)
    else:
        assert {first.text, channel.receive().text} == {"poison", "next"}


def test_a_lost_channel_counts_as_a_delivery(peer, channel, new_queue, dead, to_dead, arrivals):
    queue = new_queue(QUORUM | to_dead | {"x-delivery-limit": 1})
    channel.publish("", queue, "poison")
    for count in [None, 1]:
        crashing = peer.channel()
        crashing.consume(queue)
        assert crashing.receive().headers.get("x-delivery-count") == count
        crashing.close()
    assert arrivals(dead, 1)[0].text == "poison"
