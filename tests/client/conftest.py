import contextlib

import pytest

import amqpg

QUICK = amqpg.Backoff(initial=0.01, maximum=0.05)


@pytest.fixture
def connect(url):
    """Makes connections, to `url` by default, that retry quickly and close after the test."""
    made = []

    def connect(target=url, **options):
        made.append(amqpg.Connection(target, **{"reconnect": QUICK, **options}))
        return made[-1]

    yield connect
    for connection in made:
        with contextlib.suppress(amqpg.Error):
            connection.close(timeout=0.1)


@pytest.fixture
def channel(connect):
    """A channel straight to the broker."""
    return connect().channel()


@pytest.fixture
def proxied(proxy, connect):
    """A channel through `proxy`."""
    return connect(proxy.url).channel()


@pytest.fixture
def queue(channel, name):
    """The name of a durable queue that `channel` declared."""
    return channel.declare_queue(name("queue")).name


@pytest.fixture
def ready(channel):
    """`ready(queue)` counts the messages that wait in it."""
    return lambda queue: channel.declare_queue(queue, passive=True).message_count


@pytest.fixture
def take(channel):
    """`take(queue)` removes the waiting messages and returns their bodies, as text."""

    def take(queue):
        bodies = []
        while delivery := channel.get(queue):
            bodies.append(delivery.text)
            delivery.ack()
        return bodies

    return take


@pytest.fixture
def fill(channel):
    """`fill(queue, bodies)` publishes each as text."""

    def fill(queue, bodies):
        for body in bodies:
            channel.publish_nowait("", queue, str(body))
        channel.wait_for_confirms()

    return fill


@pytest.fixture
def parked(channel, eventually):
    """Wait for the next message in a queue that may not exist yet."""

    def get(queue):
        # RabbitMQ 4.0 closes the connection on a get from a quorum queue that is half declared.
        try:
            return channel.declare_queue(queue, passive=True).message_count and channel.get(queue)
        except amqpg.NotFound:
            return None

    return lambda queue: eventually(lambda: get(queue))
