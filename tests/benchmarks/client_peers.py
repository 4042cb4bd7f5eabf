"""The client rows as py-amqp and pika do them. Each returns CPU seconds."""

from functools import partial

import amqp
import pika
from gevent.event import AsyncResult
from pika.adapters.thread_safe_connection import Connection as ThreadSafeConnection

from tests.benchmarks import client_work as work
from tests.benchmarks.client_work import BODY
from tests.benchmarks.driver import verify


def publish(port, count):
    def publish_all(queue, count):
        with connection.channel() as channel:
            for number in range(count):
                message = amqp.Message(
                    BODY,
                    delivery_mode=1,
                    application_headers=work.headers(number),
                    message_id=work.message_id(number),
                )
                channel.basic_publish(message, "", queue)

    with amqp.Connection(f"127.0.0.1:{port}") as connection:
        return work.cpu_seconds(publish_all, count)


def consume(port, count):
    def consume_all(queue, count):
        numbers = []

        def handle(message):
            numbers.append(message.headers["number"])
            channel.basic_ack(message.delivery_tag)

        with connection.channel() as channel:
            channel.basic_qos(0, work.PREFETCH, False)
            channel.basic_consume(queue, callback=handle)
            while len(numbers) < count:
                connection.drain_events()
        verify("the headers", numbers, list(range(count)))

    with amqp.Connection(f"127.0.0.1:{port}") as connection:
        return work.cpu_seconds(consume_all, count)


def confirm(port, count):
    """pika leaves it to the caller to match confirms with publishes. Its threads are greenlets."""
    waiting = {}  # in the order of their tags

    def on_confirm(frame):
        method = frame.method
        tags = [method.delivery_tag]
        if method.multiple:
            tags = [t for t in range(next(iter(waiting)), method.delivery_tag + 1) if t in waiting]
        for tag in tags:
            waiting.pop(tag).set(isinstance(method, pika.spec.Basic.Ack))

    def publish_one(queue, number):
        outcome = AsyncResult()
        properties = pika.BasicProperties(
            delivery_mode=1, headers=work.headers(number), message_id=work.message_id(number)
        )
        channel.basic_publish(
            *("", queue, BODY, properties),
            mandatory=True,
            on_publish=lambda tag: waiting.setdefault(tag, outcome),
        )
        if not outcome.get():
            raise RuntimeError(f"message {number} was nacked")

    with ThreadSafeConnection(pika.ConnectionParameters("127.0.0.1", port)) as connection:
        channel = connection.channel()
        channel.confirm_delivery(on_confirm)
        return work.cpu_seconds(partial(work.side_by_side, publish_one), count)
