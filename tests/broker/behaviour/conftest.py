import contextlib

import pytest

from tests.support.peer import Peer
from tests.support.rabbitmq import RabbitMQ, version


@pytest.fixture(params=["memory", "disk", pytest.param("rabbitmq", marks=pytest.mark.interop)])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def rabbitmq(request):
    """These tests cover transient queues, which 4.3 refuses unless it is told otherwise."""
    if version() < (4, 3):
        yield request.getfixturevalue("default_rabbitmq")
    else:
        with RabbitMQ(transient_queues=True) as node:
            yield node


@pytest.fixture
def dial(url):
    """Makes a `Peer` that has sent nothing yet."""
    with contextlib.ExitStack() as peers:
        yield lambda: peers.enter_context(Peer(url))


@pytest.fixture
def peer(dial):
    return dial().open()


@pytest.fixture
def channel(peer):
    """In confirm mode, so a message is in its queues when `publish` returns."""
    return peer.channel(confirm=True)


@pytest.fixture
def stranger(dial):
    """Like `channel`, on another connection."""
    return dial().open().channel(confirm=True)


@pytest.fixture
def new_queue(channel, name):
    """Declares a durable queue, so that a broker with a data directory puts it there."""
    return lambda arguments=None: channel.declare(name("queue"), arguments, durable=True)


@pytest.fixture
def queue(new_queue):
    return new_queue()


@pytest.fixture
def new_exchange(channel, name):
    def new_exchange(kind="direct", arguments=None, **flags):
        return channel.declare_exchange(name("exchange"), kind, arguments, durable=True, **flags)

    return new_exchange


@pytest.fixture
def dead(new_queue):
    """The queue that `to_dead` names."""
    return new_queue()


@pytest.fixture
def to_dead(dead):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}


@pytest.fixture
def arrivals(peer):
    """`arrivals(queue, count)` waits for that many messages, and checks that no more are ready."""

    def arrivals(queue, count):
        channel = peer.channel()
        consumer = channel.consume(queue, no_ack=True)
        messages = channel.take(count)
        channel.cancel(consumer)
        assert not channel.inbox
        assert channel.get(queue) is None
        return messages

    return arrivals
