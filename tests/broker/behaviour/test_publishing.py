from datetime import datetime, timezone
from decimal import Decimal

import pytest
from pika.spec import Basic, BasicProperties, Confirm, Connection

from tests.broker.behaviour.outcomes import closes_channel

EVERY_PROPERTY = {
    "content_type": "text/plain",
    "content_encoding": "utf-8",
    "headers": {
        "text": "é",
        "bytes": b"\xff",
        "numbers": [True, -1, 2**40, 0.1, Decimal("-1.50")],
        "table": {"nothing": None, "time": datetime(2030, 1, 2, tzinfo=timezone.utc)},
    },
    "delivery_mode": 2,
    "priority": 200,
    "correlation_id": "correlation",
    "reply_to": "reply",
    "expiration": "600000",
    "message_id": "message",
    "timestamp": 2**63,
    "type": "type",
    "user_id": "guest",
    "app_id": "app",
    "cluster_id": "cluster",
}
FULL = {"x-max-length": 0, "x-overflow": "reject-publish"}


def outcomes(channel, count):
    """Read confirms until each of the first `count` publishes has one. True is an ack."""
    found = {}
    while len(found) < count:
        confirm = channel.receive(Basic.Ack, Basic.Nack)
        assert confirm.delivery_tag not in found
        first = 1 if confirm.multiple else confirm.delivery_tag
        for tag in range(first, confirm.delivery_tag + 1):
            found.setdefault(tag, isinstance(confirm, Basic.Ack))
    channel.sync()
    assert not channel.inbox
    return [found[tag] for tag in range(1, count + 1)]


def test_every_property_arrives(channel, queue):
    channel.publish("", queue, "a", **EVERY_PROPERTY)
    assert channel.get(queue).properties == BasicProperties(**EVERY_PROPERTY)


@pytest.mark.parametrize("only", EVERY_PROPERTY)
def test_no_property_is_added(channel, queue, only):
    properties = {"delivery_mode": None, only: EVERY_PROPERTY[only]}
    channel.publish("", queue, **properties)
    assert channel.get(queue).properties == BasicProperties(**properties)


def test_text_that_is_not_utf8_passes_through(channel, queue, new_exchange):
    exchange = new_exchange("topic")
    channel.bind(queue, exchange, "*")
    channel.publish(exchange, b"\xff", headers={b"\xfe": 1, "BCC": []}, message_id=b"\xfd")
    message = channel.get(queue)
    assert message.method.routing_key == b"\xff"
    assert (message.headers, message.properties.message_id) == ({b"\xfe": 1}, b"\xfd")


@pytest.mark.parametrize("size", [0, 1, 131063, 131064, 131065, 2 * 131064, 3_000_000])
def test_a_body_of_any_size_arrives_whole(channel, queue, size):
    body = (bytes(range(251)) * (size // 251 + 1))[:size]
    channel.fill(queue, [body, body])
    assert channel.get(queue, no_ack=True).body == body
    channel.consume(queue, no_ack=True)
    assert channel.receive().body == body
    assert channel.peer.largest_frame <= 131072


def test_confirms_count_from_when_they_were_selected(peer, queue):
    channel = peer.channel()
    channel.publish("", queue, "unconfirmed")
    channel.send(Confirm.Select(nowait=True))
    channel.publish("", queue, "first")
    channel.call(Confirm.Select())
    channel.publish("", queue, "second")
    assert outcomes(channel, 2) == [True, True]


def test_each_publish_of_a_burst_gets_its_own_outcome(peer, channel, queue, new_queue, name):
    full, nowhere = new_queue(FULL), name()
    keys = [queue, full, queue, queue, full, full, nowhere] * 30
    peer.write(
        b"".join(
            channel.encode("", key, delivery_mode=1 + index % 2) for index, key in enumerate(keys)
        )
    )
    assert outcomes(channel, len(keys)) == [key != full for key in keys]
    assert channel.depth(queue) == keys.count(queue)


def test_a_returned_message_is_then_acked(peer, channel, new_exchange):
    exchange = new_exchange()
    peer.write(channel.encode(exchange, "key", "a", mandatory=True, **EVERY_PROPERTY))
    returned = channel.receive(Basic.Return, Basic.Ack)
    assert returned.method == Basic.Return(312, "NO_ROUTE", exchange, "key")
    assert (returned.properties, returned.text) == (BasicProperties(**EVERY_PROPERTY), "a")
    assert outcomes(channel, 1) == [True]


def test_a_return_needs_no_confirms_and_hides_bcc(peer, name):
    channel = peer.channel()
    channel.publish("", name(), mandatory=True, headers={"BCC": [name()], "other": 1})
    assert channel.receive(Basic.Return).headers == {"other": 1}


def test_only_unrouted_mandatory_messages_return(channel, queue, new_queue, name):
    assert channel.publish("", name())
    assert channel.publish("", queue, mandatory=True)
    assert channel.publish("", new_queue({"x-message-ttl": 0}), mandatory=True)
    assert not channel.publish("", new_queue(FULL), mandatory=True)
    channel.sync()
    assert not channel.inbox


def test_an_alarm_is_announced_to_a_publisher(peer, channel, queue, alarm):
    with alarm():
        peer.write(channel.encode("", queue, "a"))
        assert peer.read_method() == Connection.Blocked("low on memory")
    assert peer.read_method() == Connection.Unblocked()
    assert outcomes(channel, 1) == [True]


def test_a_user_id_must_be_the_publishers(channel, stranger, queue):
    with closes_channel(406, "user_id property set to 'bob' but authenticated user was 'guest'"):
        channel.publish("", queue, user_id="bob")
    assert stranger.get(queue) is None


@pytest.mark.parametrize("expiration", ["", "soon", "-1", "1.5", " 5", "5_0", "315360000001"])
def test_an_expiration_must_be_whole_milliseconds(channel, queue, expiration):
    with closes_channel(406, f"invalid expiration '{expiration}': ..."):
        channel.publish("", queue, expiration=expiration)
