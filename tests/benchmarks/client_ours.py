"""The client rows as amqpg does them, in a patched process. Each returns CPU seconds."""

import os
import random
import time
from functools import partial
from itertools import islice

from gevent.event import Event

import amqpg
from tests.benchmarks import client_work as work
from tests.benchmarks.client_work import BODY
from tests.benchmarks.driver import verify


def publish(port, count):
    def publish_all(queue, count):
        # Closing the channel waits until its buffer is written, so that is timed too.
        with connection.channel(confirm=False) as channel:
            for number in range(count):
                channel.publish(
                    "",
                    queue,
                    BODY,
                    persistent=False,
                    mandatory=False,
                    headers=work.headers(number),
                    message_id=work.message_id(number),
                )

    with _connect(port) as connection:
        return work.cpu_seconds(publish_all, count)


def consume(port, count):
    def consume_all(queue, count):
        numbers, finished = [], Event()

        def handle(delivery):
            numbers.append(delivery.headers["number"])
            if len(numbers) == count:
                finished.set()

        with connection.channel() as channel:
            channel.consume(queue, handle, prefetch=work.PREFETCH)
            finished.wait()
        verify("the headers", numbers, list(range(count)))

    with _connect(port) as connection:
        return work.cpu_seconds(consume_all, count)


def confirm(port, count):
    def publish_one(queue, number):
        channel.publish(
            "",
            queue,
            BODY,
            persistent=False,
            headers=work.headers(number),
            message_id=work.message_id(number),
        )

    with _connect(port) as connection, connection.channel() as channel:
        return work.cpu_seconds(partial(work.side_by_side, publish_one), count)


def echo_body(port, size, count):
    """The CPU time to publish and get back `count` bodies, after two that are not timed."""
    body = os.urandom(size)
    with _connect(port) as connection, connection.channel() as channel:
        queue = channel.declare_queue()
        for number in range(-2, count):
            if not number:
                started = time.process_time()
            channel.publish("", queue.name, body, persistent=False)
            delivery = channel.get(queue)
            verify("the body is the same", delivery.body == body, True)
            delivery.ack()
        return time.process_time() - started


def ack_shuffled(port, queue, count):
    """The CPU time to take `count` deliveries, and then ack them in random order."""
    order = random.Random(0).sample(range(count), count)
    with _connect(port) as connection:
        started = time.process_time()
        with connection.channel() as channel:
            stream = channel.deliveries(queue, prefetch=count)
            deliveries = list(islice(stream, count))
            for index in order:
                deliveries[index].ack()
        return time.process_time() - started


def _connect(port):
    return amqpg.Connection(f"amqp://127.0.0.1:{port}")
