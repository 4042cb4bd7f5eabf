from collections import Counter

import pytest
from pika.spec import Basic

from tests.broker.behaviour.outcomes import closes_channel
from tests.support.waiting import eventually

TYPE = "x-consistent-hash"


def spread(channel, queues, keys, **fields):
    """Publish each key, as the routing key or in the named property. Return where each went."""
    for key in keys:
        options = {name: make(key) for name, make in fields.items()}
        frames = channel.encode("hash", "same" if fields else key, key, delivery_mode=1, **options)
        channel.peer.write(frames)
    eventually(lambda: sum(map(channel.depth, queues)) >= len(keys))
    found = []
    for queue in queues:
        count = channel.depth(queue)
        consumer = channel.consume(queue, no_ack=True)
        found += [(message.text, queue) for message in channel.take(count)]
        channel.cancel(consumer)
    assert sorted(key for key, _ in found) == sorted(keys)
    assert len(set(found)) == len(set(keys))
    return dict(found)


def build(channel, weights, arguments=None):
    channel.declare_exchange("hash", TYPE, arguments, durable=True)
    for queue, weight in weights.items():
        channel.bind(channel.declare(queue, durable=True), "hash", str(weight))
    return list(weights)


def numbers(count):
    return [str(number) for number in range(count)]


def test_keys_are_shared_out_by_weight(peer):
    channel = peer.channel()
    queues = build(channel, {"a": 1, "b": 1, "c": 2})
    shares = Counter(spread(channel, queues, numbers(1200)).values())
    assert shares == pytest.approx({"a": 300, "b": 300, "c": 600}, rel=0.15)


@pytest.mark.parametrize(
    ("arguments", "fields"),
    [
        (None, {}),
        ({"hash-header": "on"}, {"headers": lambda key: {"on": key}}),
        ({"hash-header": "on"}, {"headers": lambda key: {"on": int(key)}}),
        ({"hash-property": "message_id"}, {"message_id": str}),
        ({"hash-property": "correlation_id"}, {"correlation_id": str}),
        ({"hash-property": "timestamp"}, {"timestamp": int}),
    ],
    ids=["key", "text header", "number header", "message_id", "correlation_id", "timestamp"],
)
def test_a_key_always_goes_to_the_same_queue(peer, arguments, fields):
    channel = peer.channel()
    queues = build(channel, {"a": 1, "b": 1}, arguments)
    assert set(spread(channel, queues, numbers(30) * 2, **fields).values()) == {"a", "b"}


def test_messages_that_lack_the_header_go_to_one_queue(peer):
    channel = peer.channel()
    queues = build(channel, {"a": 1, "b": 1}, {"hash-header": "on"})
    assert len(set(spread(channel, queues, numbers(30)).values())) == 1


def test_a_new_queue_takes_keys_and_moves_no_others(peer):
    channel = peer.channel()
    before = spread(channel, build(channel, {"a": 1, "b": 1}), numbers(200))
    after = spread(channel, build(channel, {"a": 1, "b": 1, "c": 1}), numbers(200))
    assert {queue for key, queue in after.items() if queue != before[key]} == {"c"}
    channel.delete("c")
    assert spread(channel, "ab", numbers(200)) == before


def test_with_no_binding_a_message_is_returned(channel):
    build(channel, {})
    channel.publish("hash", "key", mandatory=True)
    assert channel.receive(Basic.Return).method.reply_code == 312


def test_bad_weights_and_arguments_are_refused(peer):
    build(peer.channel(), {"a": 1})
    with closes_channel(406, "The binding key must be an integer..."):
        peer.channel().bind("a", "hash", "#")
    with closes_channel(406, "The binding key must be greater than 0"):
        peer.channel().bind("a", "hash", "0")
    with closes_channel(406, "Unsupported property: type"):
        peer.channel().declare_exchange("x", TYPE, {"hash-property": "type"})
    with closes_channel(406, "hash-header and hash-property are mutually exclusive"):
        peer.channel().declare_exchange(
            "x", TYPE, {"hash-property": "timestamp", "hash-header": "h"}
        )


@pytest.mark.parametrize("kind", ["disk"])
@pytest.mark.parametrize("count", [3, 20])
def test_a_key_stays_whatever_the_order_of_bindings_and_across_restarts(server, dial, vhost, count):
    channel = dial().open(vhost).channel()
    weights = {f"q{number}": 1 + number % 3 for number in range(count)}
    queues = build(channel, weights)
    before = spread(channel, queues, numbers(300) * 2)
    channel.unbind("q0", "hash", "1")
    without = spread(channel, queues, numbers(300))
    assert {before[key] for key in before if without[key] != before[key]} == {"q0"}
    channel.bind("q0", "hash", "1")
    channel.bind("q0", "hash", "50")  # only the first binding to a queue counts
    channel.peer.close()
    server.restart()
    assert spread(dial().open(vhost).channel(), queues, numbers(300)) == before


@pytest.mark.parametrize("kind", ["memory"])
def test_keys_go_where_they_went_in_earlier_releases(peer):
    channel = peer.channel()
    found = spread(channel, build(channel, {"a": 1, "b": 2, "c": 3}), numbers(24))
    assert "".join(found[key] for key in numbers(24)) == "ccbcbbbccacccaaacccbcaab"
