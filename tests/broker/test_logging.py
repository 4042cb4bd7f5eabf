import logging

import pytest

from amqpg.broker import bounded_log
from tests.support.peer import ChannelClosed, ConnectionClosed, HungUp


@pytest.fixture
def logged(caplog):
    """`logged(text)` is the level of each line that holds it."""
    caplog.set_level(logging.INFO, "amqpg.broker")
    return lambda text: [r.levelname for r in caplog.records if text in r.getMessage()]


def test_logins_errors_and_the_stop_are_logged(start, connect, logged):
    broker = start(close_timeout=0.01)
    peer = connect(broker).open(connection_name="till\n1")
    with pytest.raises(ChannelClosed):
        peer.channel().depth("missing")
    peer.close()
    with pytest.raises(ConnectionClosed):
        connect(broker).open(response=b"\0thief\0sesame").drop()
    with pytest.raises(ConnectionClosed):
        connect(broker).open("nowhere")
    broker.stop()
    assert logged(r"logged in: user 'guest', vhost '/', name 'till\n1'") == ["INFO"]
    assert logged("closed by the client") == logged("stopped") == ["INFO"]
    for text in ("no queue 'missing'", "login of 'thief'", "vhost nowhere not found"):
        assert logged(text) == ["WARNING"]
    assert not logged("sesame")


def test_missed_heartbeats_are_logged_and_a_port_probe_is_not(start, connect, logged):
    broker = start()
    connect(broker).drop()
    with pytest.raises(HungUp):
        connect(broker).open(heartbeat=1).read_method()
    broker.stop()
    assert logged("missed heartbeats") == ["WARNING", "INFO"]
    assert not logged("connection 1 ")


def test_a_flood_of_one_kind_is_bounded_counted_and_hides_no_other(
    start, connect, logged, monkeypatch
):
    def fail():
        with pytest.raises(ChannelClosed):
            peer.channel().depth("missing")

    monkeypatch.setattr(bounded_log, "monotonic", lambda: 0)
    broker = start()
    peer = connect(broker).open()
    for _ in range(200):
        fail()
    connect(broker).open()
    assert (len(logged("missing")), len(logged("logged in"))) == (bounded_log.BURST, 2)
    monkeypatch.setattr(bounded_log, "monotonic", lambda: 1)
    fail()
    assert logged("(150 lines like this were left out)")
