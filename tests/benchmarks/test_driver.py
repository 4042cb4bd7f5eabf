"""The load driver fails a run whose messages are not exactly those that were published."""

import contextlib
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from pika.spec import Basic, Channel, Connection

from tests.benchmarks import driver
from tests.benchmarks.driver import QUEUE, Load, Route, WorkNotDone, open_channel
from tests.benchmarks.rig import Rig
from tests.support.peer import frame, header_frame, method_frame

pytestmark = pytest.mark.interop  # it needs a C compiler, which the quick tests must not

REAL = Load(messages=50, size=16, real=True)
OPENING = [
    method_frame(0, Connection.Start(server_properties={})),
    method_frame(0, Connection.Tune()),
    method_frame(0, Connection.OpenOk()),
    *(method_frame(1, reply) for reply in (Channel.OpenOk(), Basic.QosOk(), Basic.ConsumeOk("0"))),
]
CLOSING = [method_frame(1, Channel.CloseOk()), method_frame(0, Connection.CloseOk())]


@pytest.fixture(scope="module")
def served():
    with Rig(quick=True, rounds=1) as rig:
        yield rig.broker


def body(number):
    return number.to_bytes(8, "big") + bytes(range(8, 16))


def drain_three(bodies):
    """Play a broker that delivers `bodies` and then ends. Return what the driver sent."""
    deliveries = [
        method_frame(1, Basic.Deliver("0", tag, False, "", QUEUE))
        + header_frame(1, len(content))
        + frame(3, 1, content)
        for tag, content in enumerate(bodies, 1)
    ]

    def play():
        with listener.accept()[0] as broker, contextlib.suppress(ConnectionError):
            broker.sendall(b"".join(OPENING + deliveries + CLOSING))
            broker.shutdown(socket.SHUT_WR)
            return b"".join(iter(lambda: broker.recv(4096), b""))

    driver.compiled_pump()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        sent = pool.submit(play)
        driver.pump(listener.getsockname()[1], Load(messages=3, size=16), Route(), publish=False)
        return sent.result()


def test_each_message_in_its_place_gets_its_own_ack():
    acks = b"".join(method_frame(1, Basic.Ack(tag)) for tag in (1, 2, 3))
    assert acks in drain_three([body(0), body(1), body(2)])


@pytest.mark.parametrize(
    ("bodies", "complaint"),
    [
        pytest.param([body(0), body(2)], "message 2 came where 1 was due", id="lost"),
        pytest.param([body(0), body(1)], "after 0 confirms and 2 deliveries", id="last lost"),
        pytest.param([body(1), body(0), body(2)], "1 came where 0 was due", id="reordered"),
        pytest.param([body(0), body(0), body(1)], "0 came where 1 was due", id="repeated"),
        pytest.param([body(0), body(1), body(2), body(2)], "was not due", id="last repeated"),
        pytest.param([body(0), body(1)[:-1] + b"!", body(2)], "1 is damaged", id="damaged"),
        pytest.param([body(0), body(1)[:-1], body(2)], "15 bytes, not 16", id="cut short"),
    ],
)
def test_a_wrong_delivery_fails_the_run(bodies, complaint):
    with pytest.raises(WorkNotDone, match=complaint):
        drain_three(bodies)


def test_real_traffic_has_its_own_key_and_properties_in_each_message(served):
    driver.fill(served.port, REAL)
    with open_channel(served.port) as channel:
        messages = channel.drain(QUEUE)
    for message in messages:
        assert message.method.exchange == "amq.topic"
        verb = re.fullmatch(r"load\.\d{1,5}\.([a-z]+)", message.method.routing_key)[1]
        assert message.headers == {
            "trace": message.properties.message_id,
            "tenant": "acme",
            "event": verb,
            "origin": "web-1",
            "retries": 0,
            "eta": None,
        }
    assert len({message.method.routing_key for message in messages}) == REAL.messages
    assert len({message.properties.message_id for message in messages}) == REAL.messages


@pytest.mark.parametrize(("suffix", "complaint"), [("", "other properties"), (".x", "another key")])
def test_real_traffic_that_was_changed_fails_the_run(served, suffix, complaint):
    load = replace(REAL, messages=1)
    driver.fill(served.port, load)
    with open_channel(served.port, confirm=True) as channel:
        [message] = channel.drain(QUEUE)
        channel.publish("amq.topic", message.method.routing_key + suffix, message.body)
    with pytest.raises(WorkNotDone, match=complaint):
        driver.drain(served.port, load)


def test_many_connections_reach_every_queue_over_tls(served):
    load = replace(REAL, size=200_000, window=4, pairs=3, queues=6, lead_in=12)
    with driver.routed(served.port, load) as route, open_channel(served.port) as channel:
        channel.bind(channel.declare("copies", exclusive=True), "amq.topic", "#")
        driver.move(served.port, load, route, tls_port=served.tls_port)
        keys = [message.method.routing_key for message in channel.drain("copies")]
    assert len(keys) == load.lead_in + load.messages
    assert {key.split(".")[0] for key in keys} == set(route.queues)
