import contextlib

import pytest

from amqpg.broker import Broker
from tests.support.peer import Peer


@pytest.fixture
def start():
    """`start(**options)` is a running broker, in memory unless given a directory."""
    with contextlib.ExitStack() as brokers:
        yield lambda data_dir=None, **options: brokers.enter_context(
            Broker(data_dir, **{"port": 0, **options})
        )


@pytest.fixture
def connect(start):
    """`connect(broker)` is a `Peer` that has sent nothing yet."""
    with contextlib.ExitStack() as peers:
        yield lambda broker: peers.enter_context(Peer(broker.url))
