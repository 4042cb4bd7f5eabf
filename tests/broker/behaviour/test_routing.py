from decimal import Decimal

import pytest
from pika.spec import Basic, Exchange

from tests.broker.behaviour.outcomes import closes_channel

KEYS = ["", ".", "a", "b", "A", "a.", ".a", "a.b", "a.c", "a..c", "a.b.c", "a.b.b.c", "*", "#"]
ONE_WORD = ["a", "b", "A", "*", "#"]
TWO_WORDS = [".", "a.", ".a", "a.b", "a.c"]


def routed(channel, exchange, queue, keys):
    for key in keys:
        channel.publish(exchange, key, key, delivery_mode=1)
    return channel.bodies(queue)


def test_the_default_exchange_routes_by_queue_name(channel, new_queue):
    named, other = new_queue(), new_queue()
    channel.publish("", named, "a")
    message = channel.get(named)
    assert (message.method.exchange, message.method.routing_key) == ("", named)
    assert channel.get(other) is None


def test_a_direct_exchange_compares_whole_keys(channel, queue, new_exchange):
    exchange = new_exchange("direct")
    for key in ["a.b", "#", ""]:
        channel.bind(queue, exchange, key)
    assert routed(channel, exchange, queue, KEYS) == ["", "a.b", "#"]


def test_a_fanout_exchange_ignores_keys(channel, new_queue, new_exchange):
    exchange, queues = new_exchange("fanout"), [new_queue() for _ in range(3)]
    for queue in queues:
        channel.bind(queue, exchange, queue)
    channel.publish(exchange, "anything", "a")
    assert [channel.bodies(queue) for queue in queues] == [["a"]] * 3


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("a.b", ["a.b"]),
        ("", [""]),
        ("#", KEYS),
        ("#.#", KEYS),
        ("*", ONE_WORD),
        ("*.*", TWO_WORDS),
        ("*.#", KEYS[1:]),
        ("#.*", KEYS[1:]),
        ("a.*", ["a.", "a.b", "a.c"]),
        ("a.*.c", ["a..c", "a.b.c"]),
        ("a.#", ["a", "a.", "a.b", "a.c", "a..c", "a.b.c", "a.b.b.c"]),
        ("a.#.c", ["a.c", "a..c", "a.b.c", "a.b.b.c"]),
        ("#.b.#", ["b", "a.b", "a.b.c", "a.b.b.c"]),
        ("#.b.*", ["a.b.c", "a.b.b.c"]),
        (".#", [".", ".a"]),
        ("a*", []),
    ],
)
def test_topic_patterns(channel, queue, new_exchange, pattern, matches):
    exchange = new_exchange("topic")
    channel.bind(queue, exchange, pattern)
    assert routed(channel, exchange, queue, KEYS) == matches


@pytest.mark.parametrize("kind", ["memory", "disk"])  # RabbitMQ would backtrack for years
@pytest.mark.parametrize("word", ["#", "#.a", "#.*"])
def test_many_hashes_do_not_blow_up(channel, queue, new_exchange, word):
    exchange = new_exchange("topic")
    channel.bind(queue, exchange, f"{word}." * 50 + "end")
    miss, hit = "a." * 120 + "a", "a." * 120 + "end"
    assert routed(channel, exchange, queue, [miss, hit]) == [hit]


def test_unbinding_a_pattern_leaves_its_neighbours(channel, queue, new_exchange):
    exchange = new_exchange("topic")
    for pattern in ["a", "a.b", "a.b.c"]:
        channel.bind(queue, exchange, pattern)
    channel.unbind(queue, exchange, "a.b")
    assert routed(channel, exchange, queue, KEYS) == ["a", "a.b.c"]
    channel.unbind(queue, exchange, "a.b.c")
    assert routed(channel, exchange, queue, KEYS) == ["a"]


HEADERS = {
    "none": None,
    "a": {"a": 1},
    "a b": {"a": 1, "b": "two"},
    "a b x": {"a": 1, "b": "two", "x-c": 3},
    "x": {"x-c": 3},
    "wrong": {"a": "1", "b": "TWO"},
}


@pytest.mark.parametrize(
    ("arguments", "matches"),
    [
        ({"a": 1, "b": "two"}, ["a b", "a b x"]),
        ({"x-match": "all", "a": 1, "x-c": 3}, ["a", "a b", "a b x"]),
        ({"x-match": "any", "b": "two", "x-c": 3}, ["a b", "a b x"]),
        ({"x-match": "all-with-x", "a": 1, "x-c": 3}, ["a b x"]),
        ({"x-match": "any-with-x", "b": "two", "x-c": 3}, ["a b", "a b x", "x"]),
        ({"x-match": "all"}, list(HEADERS)),
        ({"x-match": "any"}, []),
        ({"b": None}, ["a b", "a b x", "wrong"]),
        ({"a": True}, []),
        ({"b": b"two"}, ["a b", "a b x"]),
    ],
    ids=str,
)
def test_header_matching(channel, queue, new_exchange, arguments, matches):
    exchange = new_exchange("headers")
    channel.bind(queue, exchange, "ignored", arguments)
    for label, headers in HEADERS.items():
        channel.publish(exchange, "", label, headers=headers)
    assert channel.bodies(queue) == matches


def test_a_float_matches_an_equal_integer_until_4_0(channel, queue, new_exchange, rabbitmq_version):
    exchange = new_exchange("headers")
    channel.bind(queue, exchange, "", {"a": 1.0})
    channel.publish(exchange, "", "one", headers={"a": 1})
    assert channel.bodies(queue) == ([] if rabbitmq_version >= (4, 0) else ["one"])


@pytest.mark.parametrize("mode", ["most", 1])
def test_an_unknown_x_match_is_refused(channel, queue, mode):
    with closes_channel(406, "Invalid x-match field ..."):
        channel.bind(queue, "amq.headers", "", {"x-match": mode})


@pytest.mark.parametrize("type_", ["direct", "fanout", "topic", "headers"])
def test_routes_follow_each_change_of_bindings(channel, queue, new_exchange, type_):
    exchange = new_exchange(type_)
    assert routed(channel, exchange, queue, ["key"]) == []
    channel.bind(queue, exchange, "key")
    channel.bind(queue, exchange, "key")
    assert routed(channel, exchange, queue, ["key"]) == ["key"]
    channel.unbind(queue, exchange, "key")
    assert routed(channel, exchange, queue, ["key"]) == []


@pytest.mark.parametrize("type_", ["direct", "fanout", "topic", "headers"])
def test_arguments_tell_bindings_apart_in_any_order(channel, queue, new_exchange, type_):
    exchange = new_exchange(type_)
    channel.bind(queue, exchange, "key", {"x-a": 1, "x-b": 2})
    channel.bind(queue, exchange, "key", {"x-a": [2]})
    channel.unbind(queue, exchange, "key")
    channel.unbind(queue, exchange, "key", {"x-a": [2]})
    assert routed(channel, exchange, queue, ["key"]) == ["key"]
    channel.unbind(queue, exchange, "key", {"x-b": 2, "x-a": 1})
    assert routed(channel, exchange, queue, ["key"]) == []


def test_exchanges_pass_messages_on_by_their_own_rules(channel, queue, new_exchange):
    outer, inner = new_exchange("topic"), new_exchange("direct")
    channel.bind_exchange(inner, outer, "a.*")
    assert routed(channel, outer, queue, KEYS) == []
    channel.bind(queue, inner, "a.b")
    channel.bind(queue, inner, "b")
    assert routed(channel, outer, queue, KEYS) == ["a.b"]
    channel.publish(outer, "a.b")
    assert channel.get(queue).method.exchange == outer
    channel.call(Exchange.Unbind(0, inner, outer, "a.*"))
    assert routed(channel, outer, queue, KEYS) == []


def test_many_routes_and_a_cycle_give_one_copy(channel, queue, new_exchange):
    one, two = new_exchange("topic"), new_exchange("fanout")
    for destination, source in [(two, one), (one, two), (one, one)]:
        channel.bind_exchange(destination, source, "#")
    for exchange, key in [(one, "#"), (one, "*"), (one, "a"), (two, "")]:
        channel.bind(queue, exchange, key)
    channel.publish(one, "a", "once", headers={"CC": ["a", "b"]})
    assert channel.bodies(queue) == ["once"]


def test_an_alternate_exchange_comes_before_a_return(channel, new_queue, new_exchange):
    main, spare = new_queue(), new_queue()
    last = new_exchange("direct")
    middle = new_exchange("fanout", {"alternate-exchange": last})
    first = new_exchange("direct", {"alternate-exchange": middle})
    channel.bind(main, first, "known")
    channel.bind(spare, last, "known")
    channel.bind(spare, last, "spare")
    for key in ["known", "spare", "unknown"]:
        channel.publish(first, key, key, mandatory=True)
    assert channel.bodies(main) == ["known"]
    assert [(m.method.exchange, m.text) for m in channel.drain(spare)] == [(first, "spare")]
    assert channel.receive(Basic.Return).text == "unknown"
    assert not channel.inbox


def test_an_alternate_exchange_may_be_missing_or_circular(channel, queue, name, new_exchange):
    later = name()
    first = new_exchange("direct", {"alternate-exchange": later})
    channel.publish(first, "key", "missing", mandatory=True)
    channel.declare_exchange(later, "direct", {"alternate-exchange": first})
    channel.publish(first, "key", "circular", mandatory=True)
    assert [channel.receive(Basic.Return).text for _ in range(2)] == ["missing", "circular"]
    channel.bind(queue, later, "key")
    assert routed(channel, first, queue, ["key"]) == ["key"]


def test_a_bound_exchange_counts_as_a_route_even_if_it_leads_nowhere(channel, queue, new_exchange):
    spare = new_exchange("fanout")
    channel.bind(queue, spare)
    first = new_exchange("fanout", {"alternate-exchange": spare})
    channel.bind_exchange(new_exchange(), first)
    channel.publish(first, "", "a", mandatory=True)
    assert channel.receive(Basic.Return).text == "a"
    assert channel.get(queue) is None


@pytest.mark.parametrize("type_", ["default", "direct", "topic"])
def test_cc_and_bcc_add_keys_and_bcc_is_hidden(channel, new_queue, new_exchange, type_):
    exchange = "" if type_ == "default" else new_exchange(type_)
    queues = to, cc, bcc = new_queue(), new_queue(), new_queue()
    for queue in queues if exchange else ():
        channel.bind(queue, exchange, queue)
    channel.publish(exchange, to, "a", headers={"CC": [cc, 7], "BCC": [bcc, to], "other": 1})
    channel.publish(exchange, to, "b")
    for queue in queues:
        message = channel.get(queue)
        assert message.method.routing_key == to
        assert message.headers == {"CC": [cc, 7], "other": 1}
    assert [channel.bodies(queue) for queue in queues] == [["b"], [], []]


@pytest.mark.parametrize("header", ["CC", "BCC"])
def test_cc_and_bcc_must_be_arrays(channel, queue, header):
    with closes_channel(406, "invalid message: ...") as caught:
        channel.publish("", queue, headers={header: "text"})
    assert header in caught.value.text


@pytest.mark.parametrize(
    ("bound", "sent", "matches"),
    [
        (1, Decimal(1), False),
        (Decimal(1), 1, False),
        (Decimal("1.5"), Decimal("1.5"), True),
        ([1, "a"], [1, "a"], True),
        ([1], [True], False),
        ({"a": [1]}, {"a": [1]}, True),
        ({"a": 1}, {"a": Decimal(1)}, False),
    ],
    ids=repr,
)
def test_which_header_values_are_equal(channel, queue, new_exchange, bound, sent, matches):
    exchange = new_exchange("headers")
    channel.bind(queue, exchange, "", {"value": bound})
    channel.publish(exchange, "", headers={"value": sent})
    assert channel.depth(queue) == matches
