import time

import pytest
from pika.data import LongLong
from pika.spec import BasicProperties

from tests.broker.behaviour.outcomes import queue_exists
from tests.support.peer import texts


def towards(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


def deaths(message):
    return [(d["queue"], d["reason"], d["count"]) for d in message.headers["x-death"]]


def reject_next(channel, queue):
    channel.reject(channel.get(queue).tag, requeue=False)


@pytest.mark.parametrize(
    ("reason", "arguments"),
    [("rejected", {}), ("expired", {"x-message-ttl": 0}), ("maxlen", {"x-max-length": 0})],
)
def test_a_dead_letter_tells_its_story(
    channel, new_queue, new_exchange, dead, arrivals, rabbitmq_version, reason, arguments
):
    source, graveyard = new_exchange("fanout"), new_exchange("direct")
    queue = new_queue({"x-dead-letter-exchange": graveyard} | arguments)
    channel.bind(queue, source)
    channel.bind(dead, graveyard, "key")
    start = time.time()
    kept = {"delivery_mode": 2, "message_id": "id", "priority": 3, "user_id": "guest"}
    channel.publish(source, "key", "a", headers={"mine": LongLong(1)}, expiration="600000", **kept)
    if reason == "rejected":
        reject_next(channel, queue)
    [letter] = arrivals(dead, 1)

    assert (letter.method.exchange, letter.method.routing_key) == (graveyard, "key")
    counts_as_delivered = rabbitmq_version >= (4, 3) and reason == "rejected"
    assert (letter.text, letter.method.redelivered) == ("a", counts_as_delivered)
    assert letter.properties == BasicProperties(headers=letter.headers, **kept)
    [death] = letter.headers["x-death"]
    assert start - 2 < death.pop("time").timestamp() < time.time() + 1
    assert death == {
        "count": 1,
        "exchange": source,
        "original-expiration": "600000",
        "queue": queue,
        "reason": reason,
        "routing-keys": ["key"],
    }
    first = [letter.headers[f"x-first-death-{field}"] for field in ("queue", "reason", "exchange")]
    assert first == [queue, reason, source]
    # Clients in typed languages cast these.
    assert type(death["count"]) is type(letter.headers["mine"]) is LongLong


@pytest.mark.parametrize("kind", ["memory", "disk"])  # RabbitMQ has these headers from 3.13
def test_the_last_death_is_named(channel, new_queue, dead, to_dead, arrivals):
    second = new_queue(to_dead | {"x-message-ttl": 0})
    first = new_queue(towards(second) | {"x-max-length": 0})
    channel.bind(first, "amq.direct", "key")
    channel.publish("amq.direct", "key")
    headers = arrivals(dead, 1)[0].headers
    fields = ("queue", "reason", "exchange")
    assert [headers[f"x-first-death-{f}"] for f in fields] == [first, "maxlen", "amq.direct"]
    assert [headers[f"x-last-death-{f}"] for f in fields] == [second, "expired", ""]


def test_a_nack_of_many_dead_letters_them_in_order(channel, new_queue, dead, to_dead, arrivals):
    queue = new_queue(to_dead)
    channel.fill(queue, "abc")
    last = [channel.get(queue) for _ in range(3)][-1]
    channel.nack(last.tag, multiple=True, requeue=False)
    assert texts(arrivals(dead, 3)) == ["a", "b", "c"]


def test_acks_purges_and_deletes_make_no_dead_letters(channel, new_queue, dead, to_dead):
    queue = new_queue(to_dead)
    channel.fill(queue, "abc")
    channel.ack(channel.get(queue).tag)
    held = channel.get(queue)
    channel.purge(queue)
    channel.publish("", queue, "d")
    channel.delete(queue)
    channel.reject(held.tag, requeue=False)
    assert channel.get(dead) is None


def test_deaths_are_counted_per_queue_and_reason_newest_first(channel, new_queue, name):
    work = name()
    wait = new_queue(towards(work) | {"x-message-ttl": 1})
    channel.declare(work, towards(wait), durable=True)
    channel.consume(work)
    channel.publish("", work, "a")
    for _ in range(3):
        channel.reject(channel.receive().tag, requeue=False)
    message = channel.receive()
    assert deaths(message) == [(wait, "expired", 3), (work, "rejected", 3)]
    assert message.headers["x-first-death-queue"] == work


def test_a_rejected_message_may_return_to_its_own_queue(channel, name):
    queue = name()
    channel.declare(queue, towards(queue), durable=True)
    hop = channel.declare(name(), towards(queue) | {"x-message-ttl": 0})
    channel.consume(queue)
    channel.publish("", hop, "a")
    for _ in range(2):
        channel.reject(channel.receive().tag, requeue=False)
    assert deaths(channel.receive()) == [(queue, "rejected", 2), (hop, "expired", 1)]


def test_a_cycle_without_a_rejection_is_cut(channel, new_queue, new_exchange, dead, arrivals):
    graveyard = new_exchange("fanout")
    one = new_queue({"x-dead-letter-exchange": graveyard, "x-message-ttl": 1})
    two = new_queue(towards(one) | {"x-message-ttl": 1})
    for queue in (one, two, dead):
        channel.bind(queue, graveyard)
    channel.publish("", one, "a")
    assert deaths(arrivals(dead, 1)[0]) == [(one, "expired", 1)]
    channel.publish("", one, "b")
    assert texts(arrivals(dead, 1)) == ["b"]


def test_a_full_queue_does_not_feed_itself(channel, name):
    queue = name()
    channel.declare(queue, towards(queue) | {"x-max-length": 1}, durable=True)
    channel.fill(queue, "abc")
    assert channel.bodies(queue) == ["c"]


@pytest.mark.parametrize("kind", ["memory", "disk"])
@pytest.mark.parametrize("cause", [{"x-max-length": 0}, {"x-message-ttl": 0}], ids=str)
def test_a_long_chain_needs_no_deep_stack(channel, new_queue, dead, arrivals, cause):
    queue = dead
    for _ in range(300):
        queue = new_queue(towards(queue) | cause)
    channel.publish("", queue, "a")
    assert len(deaths(arrivals(dead, 1)[0])) == 300


def test_a_dead_letter_keeps_all_its_keys(channel, new_queue, new_exchange, arrivals):
    graveyard = new_exchange("direct")
    queue = new_queue({"x-dead-letter-exchange": graveyard})
    copies = {key: new_queue() for key in (queue, "cc", "bcc")}
    for key, copy in copies.items():
        channel.bind(copy, graveyard, key)
    channel.publish("", queue, "a", headers={"CC": ["cc"], "BCC": ["bcc"]})
    reject_next(channel, queue)
    for copy in copies.values():
        headers = arrivals(copy, 1)[0].headers
        assert headers["x-death"][0]["routing-keys"] == [queue, "cc"]
        assert (headers["CC"], "BCC" in headers) == (["cc"], False)


def test_a_dead_letter_routing_key_replaces_them_all(
    channel, new_queue, dead, to_dead, arrivals, rabbitmq_version
):
    queue, copy = new_queue(to_dead), new_queue()
    channel.publish("", queue, "a", headers={"CC": [copy]})
    reject_next(channel, queue)
    [letter] = arrivals(dead, 1)
    assert letter.method.routing_key == dead
    assert ("CC" in letter.headers) == (rabbitmq_version >= (4, 0))  # though it no longer routes
    assert channel.bodies(copy) == ["a"]


def test_other_queues_keep_the_message_as_it_was(
    channel, queue, new_queue, dead, to_dead, arrivals
):
    dying = new_queue(to_dead)
    channel.publish("", dying, "a", headers={"BCC": [queue]}, expiration="600000")
    reject_next(channel, dying)
    arrivals(dead, 1)
    message = channel.get(queue)
    assert (message.headers, message.properties.expiration) == ({}, "600000")


def test_dead_letters_route_by_headers_and_alternates(channel, new_queue, new_exchange, arrivals):
    spare = new_exchange("fanout")
    graveyard = new_exchange("headers", {"alternate-exchange": spare}, internal=True)
    queue = new_queue({"x-dead-letter-exchange": graveyard})
    expired, others = new_queue(), new_queue()
    channel.bind(
        expired, graveyard, "", {"x-match": "all-with-x", "x-first-death-reason": "expired"}
    )
    channel.bind(others, spare)
    channel.publish("", queue, "a", expiration="0")
    channel.publish("", queue, "b")
    assert texts(arrivals(expired, 1)) == ["a"]
    reject_next(channel, queue)
    assert texts(arrivals(others, 1)) == ["b"]


def test_without_its_exchange_a_dead_letter_is_dropped(peer, channel, new_queue, name):
    queue = new_queue({"x-dead-letter-exchange": name()})
    channel.publish("", queue, "a")
    reject_next(channel, queue)
    assert channel.get(queue) is None
    assert queue_exists(peer, queue)


@pytest.mark.parametrize("kind", ["memory", "disk"])  # some of these crash RabbitMQ's queue
@pytest.mark.parametrize(
    "forged",
    ["text", None, {}, [1], [{}], [[]], [{"queue": [], "reason": {}, "count": "many"}]],
    ids=str,
)
def test_a_malformed_x_death_does_no_harm(channel, new_queue, dead, to_dead, arrivals, forged):
    queue = new_queue(to_dead)
    channel.publish("", queue, "a", headers={"x-death": forged}, expiration="0")
    newest = arrivals(dead, 1)[0].headers["x-death"][0]
    assert (newest["queue"], newest["count"]) == (queue, 1)


@pytest.mark.parametrize("kind", ["memory", "disk"])
@pytest.mark.parametrize("count", ["many", None, 1.5, 2**63 - 1])
def test_a_malformed_death_count_does_no_harm(channel, new_queue, dead, to_dead, arrivals, count):
    queue = new_queue(to_dead)
    forged = [{"queue": queue, "reason": "rejected", "count": count}]
    channel.publish("", queue, "a", headers={"x-death": forged})
    reject_next(channel, queue)
    assert texts(arrivals(dead, 1)) == ["a"]
