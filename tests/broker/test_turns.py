"""Who is served first when several clients are ready in one turn of the hub."""

import os

import pytest
from gevent import monkey
from pika.spec import Basic

from amqpg.broker.model.vhost import VirtualHost
from tests.support.peer import method_frame


@pytest.mark.parametrize("place", range(3))
def test_a_request_is_answered_before_the_publishes_of_its_turn(
    start, connect, monkeypatch, eventually, place
):
    def send_in_one_turn():
        for channel, transport in zip(channels, transports, strict=True):
            qos, publish = method_frame(channel.number, Basic.Qos()), channel.encode("", "q", "")
            os.write(channel.peer.socket.fileno(), qos if channel is channels[place] else publish)
            poller = monkey.get_original("select", "poll")()
            poller.register(transport.fileno(), 1)
            assert poller.poll(30_000)

    def look_up(vhost, name):
        answered.append(asker.written - asker.pending > before)
        return vhost.exchanges[name]

    broker, answered = start(), []
    channels = [connect(broker).open().channel() for _ in range(3)]
    transports = [each.client.transport for each in broker._node.connections.values()]
    for channel in channels:  # which makes the others no longer count as asking
        if channel is not channels[place]:
            channel.publish("amq.direct", "nowhere")
    eventually(lambda: broker._node.services.published == 2)
    asker = transports[place]
    before = asker.written
    monkeypatch.setattr(VirtualHost, "exchange", look_up)
    broker._node.io.run(send_in_one_turn)
    eventually(lambda: len(answered) == 2)
    assert answered == [True, True]
