"""The load driver fails a run whose messages are not exactly those that were published."""

import socket

import pytest
from pika.spec import Basic

from tests.benchmarks.driver import Load, Route, WorkNotDone, pump
from tests.support.peer import frame, header_frame, method_frame

pytestmark = pytest.mark.interop  # it needs a C compiler, which the quick tests must not


def body(number):
    return number.to_bytes(8, "big") + bytes(range(8, 16))


def drain_three(bodies):
    """Play a broker that delivers `bodies` and then ends. Return what the driver sent back."""
    broker, consumer = socket.socketpair()
    with broker, consumer:
        for tag, content in enumerate(bodies, 1):
            deliver = method_frame(1, Basic.Deliver("0", tag, False, "", "load"))
            broker.sendall(deliver + header_frame(1, len(content)) + frame(3, 1, content))
        broker.shutdown(socket.SHUT_WR)
        pump(Load(messages=3, size=16), Route(), consumer=consumer)
        return broker.recv(4096)


def test_each_message_in_its_place_gets_its_own_ack():
    acks = b"".join(method_frame(1, Basic.Ack(tag)) for tag in (1, 2, 3))
    assert drain_three([body(0), body(1), body(2)]) == acks


@pytest.mark.parametrize(
    ("bodies", "complaint"),
    [
        pytest.param([body(0), body(2)], "message 2 came where 1 was due", id="lost"),
        pytest.param([body(0), body(1)], "after 0 confirms and 2 deliveries", id="last lost"),
        pytest.param([body(1), body(0), body(2)], "1 came where 0 was due", id="reordered"),
        pytest.param([body(0), body(0), body(1)], "0 came where 1 was due", id="repeated"),
        pytest.param([body(0), body(1)[:-1] + b"!", body(2)], "1 is damaged", id="damaged"),
        pytest.param([body(0), body(1)[:-1], body(2)], "15 bytes, not 16", id="cut short"),
    ],
)
def test_a_wrong_delivery_fails_the_run(bodies, complaint):
    with pytest.raises(WorkNotDone, match=complaint):
        drain_three(bodies)
