import pytest
from pika.spec import Basic, Queue

from tests.broker.behaviour.outcomes import closes_channel, queue_exists

LOCKED = (
    "cannot obtain exclusive access to locked queue '{}' in vhost '/'. It could be originally "
    "declared on another connection or the exclusive property value does not match that of the "
    "original declaration."
)
USES = [
    lambda queue: Queue.Declare(queue=queue, passive=True),
    lambda queue: Queue.Bind(queue=queue, exchange="amq.direct", routing_key="key"),
    lambda queue: Queue.Purge(queue=queue),
    lambda queue: Basic.Get(queue=queue),
    lambda queue: Basic.Consume(queue=queue),
]


def method_name(use):
    return use("").NAME


def test_the_broker_names_a_nameless_queue(channel):
    one, two = channel.declare(exclusive=True), channel.declare(exclusive=True)
    assert one != two
    assert one.startswith("amq.gen-")
    channel.publish("", one, "a")
    assert (channel.depth(one), channel.depth(two)) == (1, 0)


def test_amq_names_are_reserved(channel):
    with closes_channel(403, "queue name 'amq.mine' contains reserved prefix 'amq.*'"):
        channel.declare("amq.mine")


def test_names_may_be_any_text_up_to_255_bytes(channel, name):
    queue = name("очередь <&> /\\'\"").encode().ljust(255, b"q").decode()
    assert channel.declare(queue, durable=True) == queue
    channel.publish("", queue, "a")
    assert channel.bodies(queue) == ["a"]


def test_a_reply_text_is_cut_to_fit(channel):
    with closes_channel(404, "no queue 'qqq..."):
        channel.get("q" * 255)


def test_line_ends_are_taken_out_of_declared_names(channel, name):
    queue = name()
    assert channel.declare(f"{queue}\r\n") == queue


def test_no_name_means_the_queue_last_declared_on_the_channel(peer, channel, queue):
    channel.bind("", "amq.direct", "")
    channel.publish("amq.direct", queue, "a")
    assert channel.bodies("") == ["a"]
    with closes_channel(404, "no previously declared queue"):
        peer.channel().purge("")


def test_declare_counts_ready_messages_and_consumers(channel, queue):
    channel.fill(queue, "abc")
    channel.qos(1)
    channel.consume(queue)
    channel.receive()
    for flags in [{"passive": True}, {"durable": True}]:
        reply = channel.call(Queue.Declare(queue=queue, **flags))
        assert (reply.queue, reply.message_count, reply.consumer_count) == (queue, 2, 1)


@pytest.mark.parametrize("use", USES, ids=method_name)
def test_a_missing_queue_is_not_found(channel, name, use):
    missing = name()
    with closes_channel(404, f"no queue '{missing}' in vhost '/'"):
        channel.call(use(missing))


@pytest.mark.parametrize("flag", ["durable", "auto_delete"])
def test_a_redeclare_must_have_the_same_flags(channel, name, flag):
    queue = channel.declare(name())
    channel.declare(queue, passive=True, **{flag: True})
    detail = "received 'true' but current is 'false'"
    with closes_channel(
        406, f"inequivalent arg '{flag}' for queue '{queue}' in vhost '/': {detail}"
    ):
        channel.declare(queue, **{flag: True})


@pytest.mark.parametrize(
    "use",
    [
        *USES,
        lambda queue: Queue.Declare(queue=queue),
        lambda queue: Queue.Declare(queue=queue, exclusive=True),
        lambda queue: Queue.Delete(queue=queue),
    ],
    ids=method_name,
)
def test_an_exclusive_queue_is_locked_to_its_connection(peer, channel, stranger, name, use):
    queue = channel.declare(name(), exclusive=True)
    with closes_channel(405, LOCKED.format(queue)):
        stranger.call(use(queue))
    assert peer.channel().depth(queue) == 0


@pytest.mark.parametrize("exclusive", [True, False])
def test_exclusiveness_cannot_change(channel, name, exclusive):
    queue = channel.declare(name(), exclusive=exclusive)
    with closes_channel(405, LOCKED.format(queue)):
        channel.declare(queue, exclusive=not exclusive)


def test_anyone_may_publish_to_an_exclusive_queue(channel, stranger):
    queue = channel.declare(exclusive=True)
    stranger.publish("", queue, "a")
    assert channel.bodies(queue) == ["a"]


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_an_exclusive_queue_lasts_as_long_as_its_connection(peer, dial, name, eventually, ending):
    owner = dial().open()
    channel = owner.channel()
    queue = channel.declare(name(), exclusive=True, durable=True)
    channel.close()
    assert queue_exists(owner, queue)
    getattr(owner, ending)()
    eventually(lambda: not queue_exists(peer, queue))


def test_a_deleted_exclusive_queue_takes_no_namesake_with_it(dial, channel, name):
    owner = dial().open()
    first = owner.channel()
    queue = first.declare(name(), exclusive=True)
    first.delete(queue)
    channel.declare(queue)
    owner.close()
    assert channel.depth(queue) == 0


@pytest.mark.parametrize("ending", ["cancel", "close", "drop"])
def test_an_auto_delete_queue_goes_with_its_last_consumer(
    peer, channel, stranger, name, eventually, ending
):
    queue = channel.declare(name(), auto_delete=True)
    assert channel.get(queue) is None
    last = stranger.consume(queue)
    channel.cancel(channel.consume(queue))
    assert queue_exists(peer, queue)
    endings = {
        "cancel": lambda: stranger.cancel(last),
        "close": stranger.close,
        "drop": stranger.peer.drop,
    }
    endings[ending]()
    eventually(lambda: not queue_exists(peer, queue))


def test_purge_takes_only_ready_messages(channel, queue):
    channel.fill(queue, "abc")
    held = channel.get(queue)
    assert channel.purge(queue) == 2
    channel.publish("", queue, "d")
    channel.reject(held.tag, requeue=True)
    assert channel.bodies(queue) == ["a", "d"]


def test_purge_takes_requeued_messages_too(channel, queue):
    channel.fill(queue, "ab")
    channel.reject(channel.get(queue).tag, requeue=True)
    assert channel.purge(queue) == 2
    assert channel.get(queue) is None


def test_a_queue_declared_again_has_nothing_of_the_deleted_one(channel, queue, new_exchange):
    exchange = new_exchange("fanout")
    channel.bind(queue, exchange)
    for body in "abcd":
        channel.publish(exchange, "", body)
    requeued, acked = channel.get(queue), channel.get(queue)
    assert channel.delete(queue) == 2
    channel.declare(queue, durable=True)
    channel.reject(requeued.tag, requeue=True)
    channel.ack(acked.tag)
    channel.publish(exchange, "", "unbound")
    channel.publish("", queue, "new")
    assert channel.bodies(queue) == ["new"]


def test_if_unused_spares_a_queue_with_consumers(channel, queue):
    channel.consume(queue)
    with closes_channel(406, f"queue '{queue}' in vhost '/' in use"):
        channel.delete(queue, if_unused=True)


def test_if_empty_spares_a_queue_with_ready_messages(peer, channel, queue):
    channel.publish("", queue, "a")
    with closes_channel(406, f"queue '{queue}' in vhost '/' not empty"):
        peer.channel().delete(queue, if_empty=True)
    channel.get(queue)
    assert channel.delete(queue, if_empty=True, if_unused=True) == 0
    assert not queue_exists(peer, queue)
