"""Gives an example a broker to run on. Your own program needs only a URL."""

import contextlib
import os

import amqpg
from amqpg.broker import Broker


@contextlib.contextmanager
def scratch_broker(queues=(), exchanges=()):
    """Yield AMQP_URL if it is set, and otherwise the URL of a broker inside this process.

    On AMQP_URL, the example's queues and exchanges are deleted before and after it runs.
    """
    url = os.environ.get("AMQP_URL")
    if url:
        delete(url, queues, exchanges)
        yield url
        delete(url, queues, exchanges)
    else:
        with Broker.in_memory(port=0) as broker:
            yield broker.url


def delete(url, queues, exchanges):
    with amqpg.Connection(url, reconnect=False) as connection:
        channel = connection.channel()
        for queue in queues:
            channel.delete_queue(queue)
        for exchange in exchanges:
            channel.delete_exchange(exchange)
