import gevent
from pika.spec import Queue

from tests.broker.behaviour.outcomes import closes_channel

REPLY_TO = "amq.rabbitmq.reply-to"


def ask(caller, server, queue):
    """Send a request, and return the address that the server sees."""
    caller.publish("", queue, "question", reply_to=REPLY_TO, correlation_id="7", type="ask")
    request = server.get(queue, no_ack=True)
    assert (request.properties.correlation_id, request.properties.type) == ("7", "ask")
    return request.properties.reply_to


def test_a_reply_reaches_its_caller_alone(peer, stranger, queue):
    callers = {body: peer.channel(confirm=True) for body in "ab"}
    addresses = {}
    for body, caller in callers.items():
        caller.consume(REPLY_TO, no_ack=True, consumer_tag=body)
        addresses[body] = ask(caller, stranger, queue)
        assert addresses[body].startswith(f"{REPLY_TO}.")
    for body, address in addresses.items():
        assert stranger.publish("", address, body, correlation_id="7")
    for body, caller in callers.items():
        reply = caller.receive()
        assert (reply.text, reply.method.consumer_tag) == (body, body)
        assert (reply.method.routing_key, reply.properties.correlation_id) == (addresses[body], "7")


def test_a_reply_to_a_caller_that_left_is_dropped(channel, stranger, queue):
    consumer = channel.consume(REPLY_TO, no_ack=True)
    old = ask(channel, stranger, queue)
    channel.cancel(consumer)
    channel.consume(REPLY_TO, no_ack=True)
    assert stranger.publish("", old, "late")
    stranger.publish("", ask(channel, stranger, queue), "fresh")
    assert channel.receive().text == "fresh"


def test_a_mandatory_reply_is_also_returned_until_4_3(channel, stranger, queue, rabbitmq_version):
    channel.consume(REPLY_TO, no_ack=True)
    stranger.publish("", ask(channel, stranger, queue), "answer", mandatory=True)
    assert channel.receive().text == "answer"
    returned = [message.text for message in stranger.inbox]  # a return comes before the confirm
    assert returned == ([] if rabbitmq_version >= (4, 3) else ["answer"])


def test_a_reply_with_a_copy_reaches_both(channel, stranger, queue):
    channel.consume(REPLY_TO, no_ack=True)
    stranger.publish("", ask(channel, stranger, queue), "answer", headers={"CC": [queue]})
    assert channel.receive().text == stranger.get(queue).text == "answer"


def test_the_pseudo_queue_can_be_declared(channel):
    reply = channel.call(Queue.Declare(queue=REPLY_TO))
    assert (reply.queue, reply.message_count, reply.consumer_count) == (REPLY_TO, 0, 1)


def test_a_declare_tells_whether_the_caller_still_waits(channel, stranger, queue):
    consumer = channel.consume(REPLY_TO, no_ack=True)
    address = ask(channel, stranger, queue)
    assert stranger.call(Queue.Declare(queue=address, passive=True)).consumer_count == 1
    channel.cancel(consumer)
    with closes_channel(404, f"no queue '{address}' in vhost '/'"):
        stranger.depth(address)


def test_a_request_needs_a_reply_consumer_on_its_channel(peer, channel, queue):
    peer.channel().consume(REPLY_TO, no_ack=True)
    with closes_channel(406, "fast reply consumer does not exist"):
        channel.publish("", queue, reply_to=REPLY_TO)


def test_a_reply_consumer_cannot_ack(channel):
    with closes_channel(406, "reply consumer cannot acknowledge"):
        channel.consume(REPLY_TO)


def test_a_channel_has_one_reply_consumer(channel):
    channel.consume(REPLY_TO, no_ack=True)
    with closes_channel(406, "reply consumer already set"):
        channel.consume(REPLY_TO, no_ack=True)


def test_a_caller_that_reads_late_gets_every_reply(channel, stranger, queue):
    channel.consume(REPLY_TO, no_ack=True)
    address = ask(channel, stranger, queue)
    replies = [b"%2d" % number * 500_000 for number in range(40)]
    responding = gevent.spawn(stranger.fill, address, replies)
    responding.join(1)
    assert [reply.body for reply in channel.take(40)] == replies
    assert all(responding.get())
