import gevent
import pytest

import amqpg


def test_nothing_is_dialled_before_first_use_and_each_socket_only_when_needed(
    proxy, connect, queue
):
    connection = connect(proxy.url)
    channel = connection.channel()
    assert (proxy.connections, connection.is_ready) == (0, False)
    channel.publish("", queue, b"")
    assert (proxy.connections, connection.is_ready) == (1, True)
    channel.get(queue)
    connection.channel().declare_queue()
    assert proxy.connections == 2


def test_with_connects_at_once_and_closes(proxy, eventually):
    with amqpg.Connection(proxy.url, name="till 7") as connection:
        assert connection.is_ready
        assert b"till 7" in proxy.sent
    assert connection.is_closed and not connection.is_ready
    eventually(lambda: proxy.open_connections == 0)


def test_a_queue_has_its_counts_and_can_be_purged_and_deleted(channel, queue, fill):
    fill(queue, range(3))
    declared = channel.declare_queue(queue)
    assert (declared.name, declared.message_count, declared.consumer_count) == (queue, 3, 0)
    with pytest.raises(amqpg.PreconditionFailed):
        channel.delete_queue(declared, if_empty=True)
    assert channel.purge_queue(declared) == 3
    fill(queue, range(2))
    assert channel.delete_queue(declared) == 2
    with pytest.raises(amqpg.NotFound):
        channel.declare_queue(declared, passive=True)


def test_named_things_are_durable(channel, queue, name):
    channel.declare_exchange(exchange := name())
    with pytest.raises(amqpg.PreconditionFailed, match="durable") as refusal:
        channel.declare_queue(queue, durable=False)
    assert refusal.value.reply_code == 406 and queue in refusal.value.reply_text
    with pytest.raises(amqpg.PreconditionFailed, match="durable"):
        channel.declare_exchange(exchange, durable=False)


def test_a_queue_without_a_name_is_server_named_and_exclusive(channel, connect):
    queue = channel.declare_queue()
    assert queue.name.startswith("amq.gen-")
    with pytest.raises(amqpg.ResourceLocked):
        connect().channel().get(queue.name)


def test_bindings_come_and_go(channel, queue, name, take):
    front, back = name(), name()
    channel.declare_exchange(front, "topic")
    channel.declare_exchange(back, "headers", internal=True)
    channel.bind_exchange(back, front, "order.#")
    channel.bind_queue(queue, back, arguments={"land": "nz"})
    channel.publish(front, "order.new", "routed", headers={"land": "nz"})
    assert take(queue) == ["routed"]

    channel.unbind_exchange(back, front, "order.#")
    with pytest.raises(amqpg.Unroutable):
        channel.publish(front, "order.new", headers={"land": "nz"})
    with pytest.raises(amqpg.PreconditionFailed):
        channel.delete_exchange(back, if_unused=True)
    channel.unbind_queue(queue, back, arguments={"land": "nz"})
    channel.delete_exchange(back, if_unused=True)
    with pytest.raises(amqpg.NotFound):
        channel.declare_exchange(back, passive=True)


def test_a_reserved_name_is_refused(channel):
    with pytest.raises(amqpg.AccessRefused):
        channel.declare_queue("amq.mine")


def test_an_unknown_exchange_type_fails_once_and_the_connection_goes_on(channel, name, queue):
    with pytest.raises(amqpg.ChannelError, match="nonsense"):
        channel.declare_exchange(name(), "nonsense")
    assert channel.declare_queue(queue).name == queue


def test_concurrent_callers_each_get_their_own_answer(channel, name):
    def declare(queue, passive):
        try:
            return channel.declare_queue(queue, passive=passive, exclusive=True).name
        except amqpg.NotFound as error:
            return "missing" if queue in error.reply_text else error

    plan = [(name(), number % 3 == 0) for number in range(30)]
    callers = [gevent.spawn(declare, *step) for step in plan]
    assert [each.get() for each in callers] == ["missing" if p else q for q, p in plan]


def test_refusals_disturb_no_publisher_and_no_consumer(channel, queue, name, eventually):
    held = []
    channel.consume(queue, held.append, ack="manual", prefetch=100)
    confirmations = []
    for _ in range(10):
        confirmations.append(channel.publish_nowait("", queue, b""))
        with pytest.raises(amqpg.NotFound):
            channel.purge_queue(name())
        with pytest.raises(amqpg.PreconditionFailed):
            channel.declare_queue(queue, arguments={"x-max-length": 1})
    channel.wait_for_confirms()
    eventually(lambda: len(held) == 10)
    assert all(each.ack() and not each.redelivered for each in held)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda c: c.declare_queue("q" * 256), amqpg.EncodeError, "queue is 256 bytes"),
        (lambda c: c.declare_queue("q", arguments={"a": {1}}), amqpg.EncodeError, r"arguments\['a"),
        (lambda c: c.declare_queue(passive=True), ValueError, "by its name"),
        (lambda c: c.bind_queue("q", None), amqpg.EncodeError, "exchange must be a str"),
        (lambda c: c.purge_queue(""), ValueError, "by its name"),
        (lambda c: c.get("q" * 300), amqpg.EncodeError, "queue is 300"),
        (lambda c: c.get("q", timeout=-1), ValueError, "timeout"),
        (lambda c: c.get("q", timeout=float("nan")), ValueError, "timeout"),
        (lambda c: c.consume("q", print, concurrency=0), ValueError, "concurrency"),
        (lambda c: c.consume("q", print, prefetch=0), ValueError, "prefetch"),
        (lambda c: c.consume("q", print, ack=True), ValueError, '"manual"'),
        (lambda c: c.consume("q", print, on_error="park"), TypeError, "OnError"),
        (lambda c: c.consume("q", "print"), TypeError, "handler"),
        (lambda c: c.consume("q", lambda d: (yield)), TypeError, "plain function"),
        (lambda c: c.deliveries("q", idle_timeout=-1), ValueError, "idle_timeout"),
        (lambda c: c.qos(70_000), ValueError, "prefetch"),
    ],
)
@pytest.mark.parametrize("kind", ["memory"])
def test_bad_arguments_are_refused_before_dialling(proxy, proxied, call, error, words):
    with pytest.raises(error, match=words):
        call(proxied)
    assert proxy.connections == 0


@pytest.mark.parametrize(
    "options",
    [{"timeout": 0}, {"heartbeat": 0.5}, {"reconnect": 3}, {"max_buffer": 0}, {"name": 7}],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        amqpg.Connection("amqp://127.0.0.1", **options)


def test_wire_channels_are_reused_and_running_out_names_the_mend(connect, url, queue):
    connection = connect(url + "?channel_max=4")
    for _ in range(10):
        with connection.channel() as channel:
            channel.get(queue)
    with pytest.raises(amqpg.ChannelError, match=r"all 4 wire channels.*close those"):
        for channel in [connection.channel() for _ in range(5)]:
            channel.get(queue)


def test_a_name_cannot_forge_a_log_line():
    error = amqpg.NotFound(404, "no queue 'a\nERROR b'")
    assert "\n" not in str(error) and "\n" in error.reply_text
