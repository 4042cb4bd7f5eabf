import pytest
from pika.spec import Basic

from tests.broker.behaviour.outcomes import closes_channel
from tests.support.waiting import eventually


def seen(messages):
    """The bodies, with the redelivered ones in capitals."""
    return "".join(m.text.upper() if m.method.redelivered else m.text for m in messages)


def eventually_drained(channel, queue, count):
    eventually(lambda: channel.depth(queue) == count)
    return seen(channel.drain(queue))


@pytest.fixture
def holder(peer, channel, queue):
    """A channel that holds a to d under tags 1 to 4, while e still waits."""
    channel.fill(queue, "abcde")
    holder = peer.channel()
    for _ in range(4):
        holder.get(queue)
    return holder


def test_get_says_how_many_are_left(channel, queue):
    channel.fill(queue, "ab")
    first, second = channel.get(queue), channel.get(queue, no_ack=True)
    assert (first.text, first.tag, first.method.message_count) == ("a", 1, 1)
    assert (second.text, second.tag, second.method.message_count) == ("b", 2, 0)
    assert channel.get(queue) is None


@pytest.mark.parametrize(
    ("methods", "left"),
    [
        ([], "ABCDe"),
        ([Basic.Ack(2)], "ACDe"),
        ([Basic.Ack(4), Basic.Ack(1)], "BCe"),
        ([Basic.Ack(3, multiple=True)], "De"),
        ([Basic.Ack(2), Basic.Ack(3, multiple=True)], "De"),
        ([Basic.Ack(0, multiple=True)], "e"),
        ([Basic.Ack(0, multiple=True), Basic.Ack(0, multiple=True)], "e"),
        ([Basic.Reject(2, requeue=False)], "ACDe"),
        ([Basic.Nack(2, requeue=False)], "ACDe"),
        ([Basic.Nack(2, multiple=True, requeue=False)], "CDe"),
        ([Basic.Nack(2, requeue=True), Basic.Ack(3, multiple=True)], "BDe"),
    ],
)
def test_what_is_not_settled_returns_when_the_channel_closes(holder, queue, methods, left):
    for method in methods:
        holder.send(method)
    holder.close()
    assert eventually_drained(holder.peer.channel(), queue, len(left)) == left


@pytest.mark.parametrize(
    ("methods", "ready"),
    [
        ([Basic.Reject(3, requeue=True), Basic.Reject(1, requeue=True)], "ACe"),
        ([Basic.Nack(1), Basic.Nack(4), Basic.Nack(2)], "ABDe"),
        ([Basic.Nack(3, multiple=True)], "ABCe"),
        ([Basic.Nack(0, multiple=True)], "ABCDe"),
        ([Basic.Ack(2), Basic.RecoverAsync(requeue=True)], "ACDe"),
    ],
)
def test_a_requeued_message_returns_to_its_place(holder, queue, methods, ready):
    for method in methods:
        holder.send(method)
    assert seen(holder.drain(queue)) == ready


def test_a_message_keeps_its_place_through_many_requeues(holder, queue):
    holder.nack(2, requeue=True)
    again = holder.get(queue)
    holder.nack(3, requeue=True)
    holder.nack(1, requeue=True)
    holder.nack(again.tag, requeue=True)
    assert seen(holder.drain(queue)) == "ABCe"


def test_recover_redelivers_under_new_tags(channel, queue):
    channel.fill(queue, "abc")
    channel.qos(2)
    channel.consume(queue)
    channel.take(2)
    assert isinstance(channel.call(Basic.Recover(requeue=True)), Basic.RecoverOk)
    again = channel.take(2)
    assert (seen(again), [message.tag for message in again]) == ("AB", [3, 4])


@pytest.mark.parametrize("ending", ["close", "drop", "error"])
def test_another_consumer_gets_what_a_lost_one_held(channel, stranger, queue, name, ending):
    channel.fill(queue, "ab")
    stranger.consume(queue)
    stranger.take(2)
    channel.consume(queue)
    if ending == "error":
        with closes_channel(404):
            stranger.get(name())
    else:
        getattr(stranger.peer, ending)()
    assert seen(channel.take(2)) == "AB"


def test_a_closing_channel_does_not_redeliver_to_itself(peer, channel, queue, arrivals):
    closing = peer.channel()
    for _ in range(2):
        closing.consume(queue)
    channel.fill(queue, "ab")
    closing.take(2)
    closing.close()
    assert not closing.inbox
    assert seen(arrivals(queue, 2)) == "AB"


def test_no_ack_deliveries_never_return(peer, channel, queue):
    channel.fill(queue, "ab")
    taker = peer.channel()
    taker.get(queue, no_ack=True)
    taker.consume(queue, no_ack=True)
    with closes_channel(406, "unknown delivery tag 2"):
        taker.ack(taker.receive().tag)
        taker.sync()
    assert channel.get(queue) is None


@pytest.mark.parametrize(
    "method",
    [
        Basic.Ack(0),
        Basic.Ack(2),
        Basic.Ack(2, multiple=True),
        Basic.Ack(5),
        Basic.Ack(5, multiple=True),
        Basic.Ack(2**63 - 1),
        Basic.Nack(2),
        Basic.Nack(5, multiple=True),
        Basic.Reject(2),
    ],
)
def test_an_unknown_or_repeated_tag_closes_the_channel_and_settles_nothing(
    holder, channel, queue, method
):
    holder.ack(2)
    holder.send(method)
    with closes_channel(406, f"unknown delivery tag {method.delivery_tag}") as caught:
        holder.sync()
    assert caught.value.cause == divmod(method.INDEX, 0x10000)
    assert eventually_drained(channel, queue, 4) == "ACDe"


def test_tags_belong_to_their_channel(holder, channel):
    channel.ack(1)
    with closes_channel(406, "unknown delivery tag 1"):
        channel.sync()
