import re

import pytest

from amqpg.broker import Broker

ALL_ARRIVED = r"40 of 40 arrived, with \d+ duplicates"


def test_it_restarts_its_own_broker_and_loses_nothing(checkout):
    lines = checkout.run("reliable_publisher.py")
    assert "Reconnected" in lines
    assert re.fullmatch(ALL_ARRIVED, lines[-1])


@pytest.mark.parametrize("kind", ["disk", pytest.param("rabbitmq", marks=pytest.mark.interop)])
def test_it_loses_nothing_when_another_broker_restarts(checkout, server, proxy):
    proxy.cut_at(b"reading-20")  # It cannot get past this message until the restart is over.
    publisher = checkout.start("reliable_publisher.py", url=proxy.url)
    publisher.shows("Sending reading-20 again, after Unconfirmed")
    if isinstance(server, Broker):
        server.restart()
    else:
        server.kill()
        server.start()
    proxy.restore()
    assert re.fullmatch(ALL_ARRIVED, publisher.finish()[-1])
