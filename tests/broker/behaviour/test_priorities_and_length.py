import pytest

from tests.support.peer import texts

REJECT = {"x-overflow": "reject-publish"}


def publish_ranked(channel, queue, priorities):
    for body, priority in priorities.items():
        channel.publish("", queue, body, priority=priority)


def test_higher_priorities_go_first_and_equals_keep_their_order(channel, new_queue):
    queue = new_queue({"x-max-priority": 255})
    publish_ranked(channel, queue, {"a": 0, "b": 7, "c": 255, "d": None, "e": 7, "f": 254, "g": 0})
    assert channel.bodies(queue) == list("cfbeadg")


def test_a_priority_above_the_maximum_counts_as_the_maximum(channel, new_queue):
    queue = new_queue({"x-max-priority": 2})
    publish_ranked(channel, queue, {"a": 1, "b": 2, "c": 9, "d": 2})
    messages = channel.drain(queue)
    assert texts(messages) == list("bcda")
    assert messages[1].properties.priority == 9


@pytest.mark.parametrize("arguments", [None, {"x-max-priority": 0}], ids=str)
def test_a_plain_queue_ignores_priorities(channel, new_queue, arguments):
    queue = new_queue(arguments)
    publish_ranked(channel, queue, {"a": 1, "b": 9})
    assert channel.bodies(queue) == ["a", "b"]


def test_a_requeued_message_returns_to_its_level(channel, new_queue):
    queue = new_queue({"x-max-priority": 5})
    publish_ranked(channel, queue, {"a": 3, "b": 3, "c": 1})
    held = channel.get(queue)
    publish_ranked(channel, queue, {"d": 5})
    channel.nack(held.tag, requeue=True)
    assert channel.bodies(queue) == list("dabc")


def test_purge_and_expiry_reach_every_level(channel, new_queue, dead, to_dead, arrivals):
    lasting = new_queue({"x-max-priority": 5})
    expiring = new_queue(to_dead | {"x-max-priority": 5, "x-message-ttl": 30})
    for queue in (lasting, expiring):
        publish_ranked(channel, queue, {"a": 1, "b": 5, "c": 3})
    assert (channel.purge(lasting), channel.get(lasting)) == (3, None)
    assert sorted(texts(arrivals(dead, 3))) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("overflow", "acks", "kept", "dead_letters"),
    [
        (None, [True] * 4, "cd", "ab"),
        ("drop-head", [True] * 4, "cd", "ab"),
        ("reject-publish", [True, True, False, False], "ab", ""),
        ("reject-publish-dlx", [True, True, False, False], "ab", "cd"),
    ],
)
@pytest.mark.parametrize("limit", ["x-max-length", "x-max-length-bytes"])
def test_overflow(
    channel, new_queue, dead, to_dead, arrivals, limit, overflow, acks, kept, dead_letters
):
    queue = new_queue(to_dead | {limit: 2} | ({"x-overflow": overflow} if overflow else {}))
    assert channel.fill(queue, "abcd", headers={"size": "is not counted"}) == acks
    assert channel.bodies(queue) == list(kept)
    letters = arrivals(dead, len(dead_letters))
    assert texts(letters) == list(dead_letters)
    assert all(letter.headers["x-first-death-reason"] == "maxlen" for letter in letters)
    assert channel.fill(queue, "ef") == [True, True]


@pytest.mark.parametrize("limit", ["x-max-length", "x-max-length-bytes"])
def test_limits_count_only_ready_messages(channel, new_queue, limit):
    queue = new_queue(REJECT | {limit: 1})
    channel.qos(2)
    channel.consume(queue)
    assert channel.fill(queue, "abcd") == [True, True, True, False]
    channel.purge(queue)
    assert channel.fill(queue, "ef") == [True, False]


def test_a_large_message_pushes_out_as_many_as_it_must(channel, new_queue):
    queue = new_queue({"x-max-length-bytes": 4})
    channel.fill(queue, ["a", "b", "c", "ddd"])
    assert channel.bodies(queue) == ["c", "ddd"]
    channel.fill(queue, ["a", "too large"])
    assert channel.bodies(queue) == []


def test_only_a_message_that_would_not_fit_is_refused(channel, new_queue):
    queue = new_queue(REJECT | {"x-max-length-bytes": 3})
    assert channel.fill(queue, ["aa", "bb", "c", "d", ""]) == [True, False, True, False, True]


@pytest.mark.parametrize(("arguments", "kept"), [({}, ["b"]), (REJECT, ["a", "b"])])
def test_a_requeue_into_a_full_queue(channel, new_queue, arguments, kept):
    queue = new_queue(arguments | {"x-max-length": 1})
    channel.publish("", queue, "a")
    held = channel.get(queue)
    channel.publish("", queue, "b")
    channel.nack(held.tag, requeue=True)
    assert channel.bodies(queue) == kept


def test_the_head_that_is_dropped_is_the_highest_priority(channel, new_queue):
    queue = new_queue({"x-max-length": 2, "x-max-priority": 5})
    publish_ranked(channel, queue, {"a": 1, "b": 5, "c": 2})
    assert channel.bodies(queue) == ["c", "a"]


def test_a_queue_of_length_zero_still_serves_a_waiting_consumer(channel, new_queue):
    queue = new_queue({"x-max-length": 0})
    channel.publish("", queue, "dropped")
    channel.consume(queue)
    channel.publish("", queue, "served")
    assert channel.receive().text == "served"


def test_a_nack_from_one_full_queue_leaves_the_other_copies(channel, new_queue, new_exchange):
    exchange = new_exchange("fanout")
    queues = [new_queue(), new_queue(REJECT | {"x-max-length": 1}), new_queue()]
    for queue in queues:
        channel.bind(queue, exchange)
    assert [channel.publish(exchange, "", body) for body in "ab"] == [True, False]
    assert [channel.bodies(queue) for queue in queues] == [["a", "b"], ["a"], ["a", "b"]]
    assert not channel.inbox
