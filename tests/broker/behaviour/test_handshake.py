import socket
import time

import pika.data
import pytest
from pika.spec import Basic, Channel, Connection, Exchange

from tests.broker.behaviour.outcomes import closes_channel, closes_connection
from tests.support.peer import ConnectionClosed, HungUp, frame, header_frame, method_frame


def test_the_broker_introduces_itself(dial, kind, rabbitmq_version):
    start = dial().greet()
    assert (start.version_major, start.version_minor) == (0, 9)
    anonymous = {b"ANONYMOUS"} if not (3,) < rabbitmq_version < (4,) else set()
    assert set(start.mechanisms.split()) == {b"PLAIN", b"AMQPLAIN", *anonymous}
    assert start.server_properties["product"] == ("RabbitMQ" if kind == "rabbitmq" else "amqpg")
    # Each of these has tests in this folder.
    assert start.server_properties["capabilities"] == {
        "authentication_failure_close": True,
        "basic.nack": True,
        "connection.blocked": True,
        "consumer_cancel_notify": True,
        "consumer_priorities": True,
        "direct_reply_to": True,
        "exchange_exchange_bindings": True,
        "per_consumer_qos": True,
        "publisher_confirms": True,
    }


def test_the_default_limits_are_offered(dial):
    tune = dial().log_in()
    assert (tune.channel_max, tune.frame_max, tune.heartbeat) == (2047, 131072, 60)


def amqplain(password):
    pieces = []
    pika.data.encode_table(pieces, {"LOGIN": "guest", "PASSWORD": password})
    return {"mechanism": "AMQPLAIN", "response": b"".join(pieces)[4:]}


def plain(password):
    return {"mechanism": "PLAIN", "response": f"\0guest\0{password}".encode()}


@pytest.mark.parametrize("login", [plain, amqplain])
def test_the_password_decides(dial, login):
    dial().open(**login("guest")).channel().sync()
    mechanism = login("")["mechanism"]
    text = f"Login was refused using authentication mechanism {mechanism}. ..."
    with closes_connection(403, text):
        dial().log_in(**login("wrong"))


def test_a_client_that_cannot_hear_a_refusal_is_just_cut_off(dial):
    with pytest.raises(HungUp):
        dial().log_in(**plain("wrong"), capabilities={})


def test_a_missing_vhost_is_refused(dial):
    with closes_connection(530, "vhost nowhere not found"):
        dial().open("nowhere")


@pytest.mark.parametrize(
    "asked", [{"frame_max": 4095}, {"frame_max": 131073}, {"channel_max": 2048}], ids=str
)
def test_a_client_cannot_tune_beyond_the_offer(dial, asked):
    with pytest.raises((HungUp, ConnectionClosed)):
        dial().open(**asked)


def test_frames_keep_to_the_smallest_frame_max(dial, channel, queue, rabbitmq_version):
    smallest = 8192 if rabbitmq_version >= (4, 3) else 4096
    body = bytes(range(256)) * 1200
    channel.publish("", queue, body)
    small = dial().open(frame_max=smallest)
    narrow = small.channel(confirm=True)
    assert narrow.get(queue, no_ack=True).body == body
    narrow.publish("", queue, body)
    assert channel.get(queue, no_ack=True).body == body
    narrow.publish("amq.direct", queue, body, mandatory=True)
    assert narrow.receive(Basic.Return).body == body
    assert small.largest_frame == smallest


def test_heartbeats_keep_an_idle_connection_open(dial):
    peer = dial().open(heartbeat=1)
    outlast = time.monotonic() + 3.2
    while time.monotonic() < outlast:
        assert peer.read_frame() == (8, 0, b"")
        peer.write(frame(8, 0, b""))
    peer.channel().sync()


def test_a_silent_client_is_cut_off_and_its_deliveries_return(dial, channel, queue):
    channel.publish("", queue, "a")
    start = time.monotonic()
    silent = dial().open(heartbeat=1)
    silent.channel().get(queue)
    with pytest.raises((HungUp, ConnectionClosed)):
        silent.read_method()
    assert time.monotonic() - start > 1.9
    channel.consume(queue)
    assert channel.receive().method.redelivered


@pytest.mark.parametrize("secret", ["guest", "not the password"])
def test_a_secret_can_be_renewed(peer, secret):
    reply = peer.call(Connection.UpdateSecret(secret, "renewal"))
    assert isinstance(reply, Connection.UpdateSecretOk)


def test_a_close_is_answered(peer):
    assert isinstance(peer.call(Connection.Close(200, "bye", 0, 0)), Connection.CloseOk)


def test_a_repeated_close_meets_no_reset(peer):
    close = Connection.Close(200, "bye", 0, 0)
    peer.call(close)
    for _ in range(3):
        peer.send(close)
    assert peer.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0


def test_all_that_came_before_a_close_takes_effect(dial, queue, arrivals):
    hasty = dial().open()
    hasty.channel().fill(queue, [str(number) for number in range(100)])
    hasty.close()
    assert arrivals(queue, 100)[-1].text == "99"


def test_a_channel_error_closes_only_that_channel(peer, channel, name):
    with closes_channel(404) as caught:
        peer.channel(2047).get(name())
    assert caught.value.cause == (60, 70)
    channel.sync()
    peer.channel(2047).sync()


def test_a_failed_channel_ignores_all_until_its_close_is_answered(peer, channel, queue, name):
    failing = peer.channel()
    peer.write(failing.encode(name(), "", "lost") + failing.encode("", queue, "ignored"))
    with closes_channel(404):
        failing.sync()
    assert channel.get(queue) is None


def test_closes_that_cross_leave_the_channel_number_usable(peer, name):
    crossing = peer.channel(9)
    peer.write(
        method_frame(9, Exchange.Declare(exchange=name(), passive=True))
        + method_frame(9, Channel.Close(200, "bye", 0, 0))
    )
    with closes_channel(404):
        crossing.reply()
    assert peer.read_frame() == (1, 9, method_frame(9, Channel.CloseOk())[7:-1])
    peer.channel(9).sync()


def test_flow_may_be_switched_on(channel):
    assert channel.call(Channel.Flow(True)).active


@pytest.mark.parametrize(
    ("method", "text"),
    [
        (Channel.Flow(False), "active=false"),
        (Basic.Qos(prefetch_size=1), "prefetch_size!=0 (1)"),
        (Basic.Recover(requeue=False), "requeue=false"),
    ],
)
def test_what_rabbitmq_does_not_implement_closes_the_connection(channel, method, text):
    with closes_connection(540, text) as caught:
        channel.call(method)
    assert caught.value.cause == divmod(method.INDEX, 0x10000)


def test_immediate_closes_the_connection(peer, channel):
    channel.send(Basic.Publish(routing_key="a", immediate=True))
    peer.write(header_frame(channel.number, 0))
    with closes_connection(540, "immediate=true"):
        peer.read_method()
