"""A large body passes through the client, the broker and the store with few copies."""

import os
import tracemalloc

import amqpg
from amqpg.broker import Broker

SIZE = 40_000_000


def test_client_broker_and_store_make_one_copy_between_them(tmp_path):
    body = os.urandom(SIZE)
    with Broker(tmp_path, port=0) as broker, amqpg.Connection(broker.url) as connection:
        channel = connection.channel()
        channel.declare_queue("q")
        tracemalloc.start()
        try:
            channel.publish("", "q", body)
            publishing = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert publishing < 1.3 * SIZE
    with Broker(tmp_path, port=0) as broker, amqpg.Connection(broker.url) as connection:
        channel = connection.channel()
        assert channel.get("q").body == body
