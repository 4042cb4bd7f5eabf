import pytest

import amqpg

COMMIT, COMMIT_OK = b"\x00\x5a\x00\x14\xce", b"\x00\x5a\x00\x15\xce"


def test_nothing_shows_before_the_commit_and_other_publishes_go_on(
    proxy, proxied, queue, take, eventually
):
    with proxied.transaction() as tx:
        tx.publish("", queue, "one")
        tx.publish("", queue, json=2)
        proxied.publish("", queue, "beside")
        assert b"one" in proxy.sent and take(queue) == ["beside"]
    assert take(queue) == ["one", "2"]
    with pytest.raises(amqpg.Closed):
        tx.publish("", queue)


def test_an_exception_rolls_back(channel, queue, name, take):
    with pytest.raises(amqpg.NotFound), channel.transaction() as tx:
        tx.publish("", queue, "never")
        tx.publish(name(), "")
    with channel.transaction():
        pass
    with channel.transaction() as tx:
        tx.publish("", queue, "next")
    assert take(queue) == ["next"]


def test_an_unroutable_message_is_reported_after_the_commit(channel, queue, take):
    with (
        pytest.raises(amqpg.Unroutable, match=r"committed.*1 of.*'nowhere'"),
        channel.transaction() as tx,
    ):
        tx.publish("", queue, "routed")
        tx.publish("", "nowhere")
    assert take(queue) == ["routed"]


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_drop_never_lets_half_commit(proxy, proxied, queue, take, eventually, goes_on):
    with pytest.raises(amqpg.NotSent, match="did not commit"), proxied.transaction() as tx:
        tx.publish("", queue, "first half")
        proxy.cut()
        eventually(lambda: proxy.connections == 2 and proxied.connection.is_ready)
        if goes_on:
            with pytest.raises(amqpg.NotSent):
                tx.publish("", queue, "second half")
    assert take(queue) == []


@pytest.mark.parametrize(
    ("marker", "direction", "result"), [(COMMIT, "up", []), (COMMIT_OK, "down", ["1", "2"])]
)
def test_a_commit_that_is_cut_off_is_all_or_nothing(
    proxy, proxied, queue, take, marker, direction, result
):
    proxy.cut_at(marker, direction)
    with pytest.raises(amqpg.Unconfirmed), proxied.transaction() as tx:
        tx.publish("", queue, "1")
        tx.publish("", queue, "2")
    assert take(queue) == result


def test_transactions_give_their_wires_back(connect, url, queue, ready):
    channel = connect(url + "?channel_max=1").channel()
    for _ in range(10):
        with channel.transaction() as tx:
            tx.publish("", queue)
    assert ready(queue) == 10
