import itertools
import logging
from datetime import datetime, timezone
from decimal import Decimal

import gevent
import pytest

import amqpg
from amqpg.codec.frames import encode_content
from amqpg.codec.methods import BasicAck, BasicNack, BasicQosOk, BasicReturn, ChannelClose
from amqpg.codec.properties import encode_header
from tests.client.puppet import Puppet

FULL_AT_ONE = {"x-max-length": 1, "x-overflow": "reject-publish"}


def outcome(confirmation):
    try:
        confirmation.wait()
    except amqpg.Error as error:
        return type(error)


def test_every_property_arrives(channel, queue):
    properties = {
        "content_type": "text/plain",
        "content_encoding": "utf-8",
        "headers": {"n": 1, "f": 0.1, "b": b"\xff", "d": Decimal("-1.50"), "t": {"l": [None]}},
        "delivery_mode": 1,
        "priority": 3,
        "correlation_id": "c",
        "reply_to": "r",
        "expiration": "600000",
        "message_id": "m",
        "timestamp": datetime(2030, 1, 2, tzinfo=timezone.utc),
        "type": "t",
        "user_id": "guest",
        "app_id": "a",
        "cluster_id": "k",
    }
    channel.publish("", queue, "kia ora ✓", **properties)
    delivery = channel.get(queue)
    assert {name: getattr(delivery, name) for name in properties} == properties
    assert delivery.properties == amqpg.Properties(**properties)
    assert (delivery.text, delivery.exchange, delivery.routing_key) == ("kia ora ✓", "", queue)
    assert (delivery.queue, delivery.tag, delivery.redelivered) == (queue, 1, False)


def test_defaults_and_conveniences(channel, queue):
    channel.publish("", queue)
    channel.publish("", queue, json=None, persistent=False, expiration=90.5)
    plain, rich = channel.get(queue), channel.get(queue)
    assert (plain.body, plain.headers, plain.persistent) == (b"", {}, True)
    assert plain.properties == amqpg.Properties(delivery_mode=2)
    assert (rich.json(), rich.content_type) == (None, "application/json")
    assert (rich.persistent, rich.expiration) == (False, "90500")


@pytest.mark.parametrize("size", [8184, 8185, 3_000_000])
def test_bodies_are_split_and_joined(connect, url, queue, size):
    channel = connect(url + "?frame_max=8192").channel()
    body = bytearray((bytes(range(251)) * (size // 251 + 1))[:size])
    sent = bytes(body)
    confirmation = channel.publish_nowait("", queue, body)
    body[:] = b"changed by the caller"
    confirmation.wait()
    assert channel.get(queue).body == sent


def test_a_header_over_our_frame_max_is_still_received(connect, url, channel, queue):
    channel.publish("", queue, headers={"big": "x" * 10_000})
    assert len(connect(url + "?frame_max=8192").channel().get(queue).headers["big"]) == 10_000


@pytest.mark.parametrize("confirm", [True, False])
def test_what_cannot_be_sent_is_named_and_the_channel_stays_usable(
    proxy, connect, queue, take, eventually, confirm
):
    channel = connect(proxy.url).channel(confirm=confirm)
    channel.publish("", queue, "before")
    for words, arguments in {
        "routing_key is 300 bytes": {"routing_key": "k" * 300},
        r"headers\['tags'\] is a set": {"headers": {"tags": {1}}},
        "message_id must be a str": {"message_id": 7},
        "priority": {"priority": 256},
        "expiration": {"expiration": "soon"},
        "expiration must": {"expiration": -1},
        "'CC'.* must be a list": {"headers": {"CC": "one"}},
        "fit a frame": {"headers": {"big": "x" * 200_000}},
        "use json=": {"body": {"a": 1}},
        "not both": {"json": 1},
        "no JSON form": {"body": b"", "json": float("nan")},
        "body has no UTF-8": {"body": "\ud800"},
    }.items():
        with pytest.raises(amqpg.EncodeError, match=words):
            channel.publish(**{"exchange": "", "routing_key": queue, "body": "bad", **arguments})
    with pytest.raises(TypeError, match="mesage_id"):
        channel.publish("", queue, mesage_id="typo")
    channel.publish("", queue, "after")
    channel.close()
    assert take(queue) == ["before", "after"]
    assert b"bad" not in proxy.sent.replace(queue.encode(), b"")


def test_greenlets_share_a_channel_and_each_gets_its_own_outcome(channel, queue, name, ready):
    full = channel.declare_queue(name(), arguments=FULL_AT_ONE).name
    channel.publish("", full)
    routes = {
        None: ("", queue),
        amqpg.Unroutable: ("", name()),
        amqpg.Nacked: ("", full),
        amqpg.NotFound: (name(), queue),
    }

    def publish(route):
        try:
            channel.publish(*route, b"the same body")
        except amqpg.Error as error:
            return type(error)

    plan = list(routes) * 50
    publishers = [gevent.spawn(publish, routes[expected]) for expected in plan]
    assert [each.get() for each in publishers] == plan
    assert ready(queue) == 50


def test_publishes_are_pipelined(proxy, proxied, queue, ready, eventually):
    proxied.publish("", queue)
    proxy.hold("down")
    publishers = [gevent.spawn(proxied.publish, "", queue) for _ in range(100)]
    eventually(lambda: ready(queue) == 101)
    assert not any(each.ready() for each in publishers)
    proxy.restore()
    gevent.joinall(publishers, raise_error=True)


def test_a_return_is_matched_on_its_properties_and_ignores_bcc(
    proxy, proxied, channel, queue, name
):
    channel.declare_exchange(exchange := name(), "headers")
    channel.bind_queue(queue, exchange, arguments={"keep": True})
    plan = [number % 3 == 0 for number in range(90)]
    confirmations = [
        proxied.publish_nowait(exchange, "", b"same", headers={"z": 1, "BCC": ["b"], "keep": keep})
        for keep in plan
    ]
    assert [outcome(each) for each in confirmations] == [
        None if keep else amqpg.Unroutable for keep in plan
    ]
    assert channel.get(queue).headers == {"z": 1, "keep": True}


def test_a_message_that_is_not_mandatory_takes_no_ones_return(channel, name):
    key = name()
    plan = [False, True, False, True]
    confirmations = [channel.publish_nowait("", key, mandatory=each) for each in plan]
    assert [outcome(each) for each in confirmations] == [None, amqpg.Unroutable] * 2


def test_confirms_out_of_order_and_cumulative_after_a_nack():
    with Puppet() as puppet, amqpg.Connection(puppet.url) as connection:
        channel, order = connection.channel(), []
        confirmations = [channel.publish_nowait("", "q") for _ in range(7)]
        for each in confirmations:
            each.add_callback(lambda confirmation: order.append(confirmation.sequence))
        puppet.await_publishes(7)
        puppet.say(BasicAck(4), BasicNack(2), BasicAck(3, True), BasicNack(6, True))
        assert outcome(confirmations[5]) is amqpg.Nacked
        with pytest.raises(amqpg.Timeout):
            confirmations[6].wait(0.01)
        puppet.say(BasicAck(0, True))
        channel.wait_for_confirms()
        assert order == [4, 2, 1, 3, 5, 6, 7]
        nacked = [each.sequence for each in confirmations if outcome(each) is amqpg.Nacked]
        assert nacked == [2, 5, 6]


def test_a_return_whose_properties_the_broker_changed_is_never_taken_for_a_confirm():
    def stamped(body):
        header = encode_header(len(body), amqpg.Properties(timestamp=1))
        return BasicReturn(312, "NO_ROUTE", "", "q"), encode_content(1, header, body, 4096)

    with Puppet() as puppet, amqpg.Connection(puppet.url) as connection:
        channel = connection.channel()
        confirmations = [
            channel.publish_nowait("", "q", body, message_id=str(number))
            for number, body in enumerate([b"alone", b"twin", b"twin", b"routed"])
        ]
        puppet.await_publishes(4)
        puppet.say(*stamped(b"alone"), *stamped(b"twin"), BasicAck(4, True))
        expected = [amqpg.Unroutable, amqpg.Unconfirmed, amqpg.Unconfirmed, None]
        assert [outcome(each) for each in confirmations] == expected


def test_a_return_that_only_bcc_could_place_is_never_taken_for_a_confirm():
    def returned(**properties):
        header = encode_header(1, amqpg.Properties(delivery_mode=2, **properties))
        return BasicReturn(312, "NO_ROUTE", "", "q"), encode_content(1, header, b".", 4096)

    with Puppet() as puppet, amqpg.Connection(puppet.url) as connection:
        channel = connection.channel()

        def outcomes(*identities):
            confirmations = [
                channel.publish_nowait("", "q", b".", headers={"BCC": [bcc]}, message_id=identity)
                for bcc, identity in zip(["routed", "dropped"], identities, strict=True)
            ]
            puppet.await_publishes(2)
            puppet.say(*returned(message_id=identities[1]), BasicAck(0, True))
            return [outcome(each) for each in confirmations]

        assert outcomes(None, None) == [amqpg.Unconfirmed] * 2
        assert outcomes("1", "2") == [None, amqpg.Unroutable]


@pytest.mark.parametrize("nonsense", [b"\x09" * 20, BasicQosOk(), b"\x03\0\x01\0\0\0\0\xce"])
def test_a_broker_that_breaks_the_protocol_is_dropped(nonsense):
    with Puppet() as puppet, amqpg.Connection(puppet.url) as connection:
        confirmation = connection.channel().publish_nowait("", "q")
        puppet.await_publishes(1)
        puppet.say(nonsense)
        assert outcome(confirmation) is amqpg.Unconfirmed
        assert isinstance(connection.last_error.__cause__, amqpg.ProtocolError)


def test_what_made_the_broker_close_the_wire_is_not_republished():
    with Puppet() as puppet, amqpg.Connection(puppet.url, republish_unconfirmed=True) as connection:
        confirmation = connection.channel().publish_nowait("", "q")
        puppet.await_publishes(1)
        puppet.say(ChannelClose(406, "too large"))
        assert outcome(confirmation) is amqpg.Unconfirmed
        assert isinstance(confirmation.error.__cause__, amqpg.PreconditionFailed)


def test_callbacks_run_in_arrival_order_and_may_block_or_raise(connect, queue, name, caplog):
    events = []
    channel = connect().channel(on_return=lambda message: events.append(f"{message.text} is back"))

    def note(confirmation):
        channel.publish("", queue)
        events.append(confirmation.sequence)
        raise RuntimeError("in the callback")

    channel.publish_nowait("", name(), "lost").add_callback(note)
    channel.wait_for_confirms()
    late = channel.publish_nowait("", queue)
    late.wait()
    late.add_callback(note)
    channel.wait_for_confirms()
    assert events == ["lost is back", 1, 3]
    assert "in the callback" in caplog.text


@pytest.mark.parametrize("finish", ["wait_for_confirms", "close", "connection"])
def test_a_failure_that_nobody_looked_at_is_raised_once(channel, queue, name, finish):
    finish = channel.connection.close if finish == "connection" else getattr(channel, finish)
    assert outcome(channel.publish_nowait("", "looked at")) is amqpg.Unroutable
    channel.publish_nowait("", "called back").add_callback(lambda confirmation: None)
    with pytest.raises(amqpg.Unroutable):
        channel.publish("", "waited for")
    for _ in range(1500):
        channel.publish_nowait("", "ignored")
    channel.publish_nowait("", queue)
    with pytest.raises(amqpg.Unroutable, match=r"'ignored'.*1499 more"):
        finish()
    finish()


def test_an_exchange_that_we_deleted_is_not_found_again(channel, name):
    channel.declare_exchange(exchange := name())
    channel.publish(exchange, "", mandatory=False)
    channel.delete_exchange(exchange)
    with pytest.raises(amqpg.NotFound):
        channel.publish(exchange, "")


def test_an_exchange_deleted_behind_our_back_fails_what_was_written_and_the_wire_reopens(
    proxied, channel, queue, name, take
):
    channel.declare_exchange(exchange := name())
    proxied.publish(exchange, "", mandatory=False)
    channel.delete_exchange(exchange)
    written = [proxied.publish_nowait(exchange, ""), proxied.publish_nowait("", queue)]
    for each in written:
        assert outcome(each) is amqpg.Unconfirmed
        assert isinstance(each.error.__cause__, amqpg.NotFound) and exchange in str(each.error)
    with pytest.raises(amqpg.NotFound):
        proxied.publish(exchange, "")
    proxied.publish("", queue, "after")
    assert take(queue) == ["after"]


def test_a_publish_to_an_internal_exchange_names_the_refusal_and_the_wire_reopens(
    channel, queue, name, take
):
    channel.declare_exchange(exchange := name(), internal=True)
    with pytest.raises(amqpg.Unconfirmed, match="internal") as caught:
        channel.publish(exchange, "")
    assert isinstance(caught.value.__cause__, amqpg.AccessRefused)
    channel.publish("", queue, "after")
    assert take(queue) == ["after"]


def test_without_confirms_a_publish_waits_for_no_answer(
    proxy, connect, queue, name, ready, eventually, caplog
):
    channel = connect(proxy.url).channel(confirm=False)
    with pytest.raises(amqpg.NotFound):
        channel.publish(name(), "")
    channel.publish("", "nowhere")
    eventually(lambda: "no queue took" in caplog.text)
    assert caplog.records[-1].levelno == logging.WARNING
    proxy.hold("down")
    for _ in range(600):
        channel.publish("", queue)
    eventually(lambda: ready(queue) == 600)


def test_the_buffer_is_bounded(proxy, connect, queue, ready):
    channel = connect(proxy.url, max_buffer=100_000).channel()
    channel.publish("", queue, bytes(300_000))  # one message may be larger
    proxy.hold("down")
    for _ in range(10):
        channel.publish_nowait("", queue, bytes(10_000))
    with pytest.raises(amqpg.NotSent, match="buffer stayed full"):
        channel.publish_nowait("", queue, timeout=0.05)
    waiting = gevent.spawn(channel.publish, "", queue)
    proxy.restore()
    waiting.get()
    assert ready(queue) == 12


def test_a_flood_does_not_starve_other_publishers(connect, queue):
    channel = connect(max_buffer=5000).channel()

    def flood():
        while True:
            channel.publish_nowait("", "nowhere", mandatory=False)

    flooding = gevent.spawn(flood)
    gevent.sleep(0)
    turns = [channel.publish_nowait("", queue).sequence for _ in range(20)]
    flooding.kill()
    assert max(later - earlier for earlier, later in itertools.pairwise([0, *turns])) < 50


def test_a_close_ends_the_wait_for_room(proxy, connect, queue):
    channel = connect(proxy.url, max_buffer=1).channel()
    proxy.black_hole()
    channel.publish_nowait("", queue)
    waiting = gevent.spawn(pytest.raises, amqpg.Closed, channel.publish, "", queue, timeout=600)
    gevent.idle()
    with pytest.raises(amqpg.NotSent):
        channel.close(timeout=0.01)
    waiting.get(timeout=10)


def test_what_a_full_socket_holds_back_is_not_sent(proxy, connect, queue, ready):
    channel = connect(proxy.url, max_buffer=2**30).channel()
    channel.publish("", queue)
    proxy.hold("up")
    big = channel.publish_nowait("", queue, bytes(16_000_000))
    with pytest.raises(amqpg.NotSent):
        channel.publish("", queue, timeout=0.05)
    behind = channel.publish_nowait("", queue)
    proxy.restore()
    assert (outcome(big), outcome(behind), ready(queue)) == (None, None, 3)
