"""Bad bytes close the connection that sent them, with the right code, and no other."""

import contextlib
import socket
import struct

import pytest
from pika.spec import Basic, Channel, Connection

from tests.broker.behaviour.outcomes import closes_connection
from tests.support.peer import (
    PROTOCOL_HEADER,
    ConnectionClosed,
    HungUp,
    frame,
    header_frame,
    method_frame,
)

PUBLISH = method_frame(1, Basic.Publish())
QOS = method_frame(1, Basic.Qos())
DECLARE_UP_TO_ARGUMENTS = struct.pack(">HHH", 50, 10, 0) + b"\x01q\x00"


def sized(data):
    return struct.pack(">I", len(data)) + data


def header(flags, properties=b"", class_id=60):
    return frame(2, 1, struct.pack(">HHQH", class_id, 0, 0, flags) + properties)


ANSWERED = {
    "bad frame end": (501, frame(8, 0, b"", end=b"\x00")),
    "unknown frame type": (501, frame(9, 1, b"")),
    "oversized frame, before its payload": (501, struct.pack(">BHI", 1, 1, 2**31)),
    "oversized body frame": (501, PUBLISH + header_frame(1, 140000) + frame(3, 1, bytes(140000))),
    "method without its numbers": (501, frame(1, 1, b"\x00")),
    "method without its arguments": (501, frame(1, 1, struct.pack(">HH", 60, 10))),
    "method with bytes to spare": (501, frame(1, 1, QOS[7:-1] + b"zz")),
    "truncated table": (501, frame(1, 1, DECLARE_UP_TO_ARGUMENTS + b"\x00\x00\x00\x09\x01aI")),
    "truncated content header": (501, PUBLISH + frame(2, 1, b"\x00")),
    "method that only a broker sends": (503, method_frame(1, Basic.QosOk())),
    "connection method on a channel": (503, method_frame(1, Connection.Open())),
    "unopened channel": (504, method_frame(5, Basic.Qos())),
    "channel opened twice": (504, method_frame(1, Channel.Open())),
    "channel method on channel 0": (504, method_frame(0, Basic.Qos())),
    "heartbeat on a channel": (505, frame(8, 1, b"")),
    "content on channel 0": (505, frame(3, 0, b"a")),
    "header without publish": (505, header_frame(1, 1)),
    "body without publish": (505, frame(3, 1, b"a")),
    "body before header": (505, PUBLISH + frame(3, 1, b"a")),
    "method before header": (505, PUBLISH + QOS),
    "publish before header": (505, PUBLISH + PUBLISH),
    "ack before header": (505, PUBLISH + method_frame(1, Basic.Ack(0, True))),
    "two headers": (505, PUBLISH + header_frame(1, 1) * 2),
    "method before body": (505, PUBLISH + header_frame(1, 1) + QOS),
    "method inside body": (505, PUBLISH + header_frame(1, 2) + frame(3, 1, b"a") + QOS),
}

# On these RabbitMQ crashes the connection, waits for more, or hangs up without a word.
ANSWERED_BY_AMQPG = {
    "unknown method": ({501, 503, 540}, frame(1, 1, struct.pack(">HH", 60, 999))),
    "unknown class": ({501, 503, 540}, frame(1, 1, struct.pack(">HH", 999, 10))),
    "truncated field": ({501}, frame(1, 1, DECLARE_UP_TO_ARGUMENTS + sized(b"\x01aI"))),
    "unknown field type": ({501}, frame(1, 1, DECLARE_UP_TO_ARGUMENTS + sized(b"\x01a?"))),
    "missing property": ({501}, PUBLISH + header(0x8000)),
    "missing last property": ({501}, PUBLISH + header(0x0008)),
    "truncated headers": ({501}, PUBLISH + header(0x2000, sized(b"\x01aI"))),
    "truncated nested headers": ({501}, PUBLISH + header(0x2000, sized(b"\x01aA" + sized(b"I")))),
    "header of another class": ({501, 505}, PUBLISH + header(0, class_id=50)),
    "body longer than announced": ({501, 505}, PUBLISH + header_frame(1, 1) + frame(3, 1, b"ab")),
    "channel above channel-max": ({504, 530}, method_frame(2048, Channel.Open())),
}


@pytest.mark.parametrize("case", ANSWERED)
def test_the_close_names_the_fault(peer, channel, stranger, case):
    code, data = ANSWERED[case]
    peer.write(data)
    with closes_connection(code):
        peer.read_method()
    stranger.sync()


@pytest.mark.parametrize("kind", ["memory", "disk"])
@pytest.mark.parametrize("case", ANSWERED_BY_AMQPG)
def test_the_close_names_the_fault_where_rabbitmq_does_not(peer, channel, stranger, case):
    codes, data = ANSWERED_BY_AMQPG[case]
    peer.write(data)
    with pytest.raises(ConnectionClosed) as caught:
        peer.read_method()
    assert caught.value.code in codes
    stranger.sync()


@pytest.mark.parametrize("greeting", [b"GET / HT", b"AMQP\x00\x00\x09\x02", bytes(8)])
def test_a_wrong_protocol_header_is_answered_with_the_right_one(dial, rabbitmq_version, greeting):
    peer = dial()
    peer.write(greeting)
    offers_amqp_1_0 = rabbitmq_version >= (4, 0) and not greeting.startswith(b"AMQP")
    assert peer.read_bytes(8) == (b"AMQP\x03\x01\x00\x00" if offers_amqp_1_0 else PROTOCOL_HEADER)
    with pytest.raises(HungUp):
        peer.read_bytes(1)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(method_frame(0, Connection.Open()), id="open"),
        pytest.param(method_frame(1, Channel.Open()), id="channel"),
        pytest.param(method_frame(0, Connection.StartOk({}, "NONE", b"", "")), id="mechanism"),
    ],
)
def test_the_login_cannot_be_skipped(dial, data):
    peer = dial()
    peer.greet()
    peer.write(data)
    with pytest.raises((HungUp, ConnectionClosed)):
        peer.pump()


def test_an_answered_close_ends_the_connection(peer, channel):
    with closes_connection(504):
        channel.call(Channel.Open())
    with contextlib.suppress(ConnectionError):
        peer.send(Connection.CloseOk())
    with pytest.raises(HungUp):
        peer.read_frame()


def test_a_closed_connection_gives_back_its_deliveries_before_it_answers(channel, stranger, queue):
    channel.publish("", queue, "held")
    stranger.get(queue)
    with closes_connection(504):
        stranger.call(Channel.Open())
    channel.consume(queue)
    assert channel.receive().method.redelivered


def test_half_a_message_is_never_delivered(peer, dial, channel, queue, arrivals):
    torn = dial().open()
    sender = torn.channel()
    torn.write(sender.encode("", queue, "torn")[:-3])
    torn.socket.shutdown(socket.SHUT_WR)
    with pytest.raises(HungUp):
        torn.read_frame()
    channel.publish("", queue, "whole")
    assert arrivals(queue, 1)[0].text == "whole"


def test_content_may_interleave_across_channels_and_heartbeats(peer, channel, queue, arrivals):
    one, two = peer.channel().number, peer.channel().number
    publish = Basic.Publish(routing_key=queue)
    for data in [
        method_frame(one, publish),
        method_frame(two, publish),
        header_frame(one, 2),
        frame(8, 0, b""),
        header_frame(two, 2),
        frame(3, one, b"a"),
        frame(3, two, b"x"),
        frame(3, one, b""),
        frame(3, one, b"b"),
        frame(3, two, b"y"),
    ]:
        peer.write(data)
    assert {message.text for message in arrivals(queue, 2)} == {"ab", "xy"}
