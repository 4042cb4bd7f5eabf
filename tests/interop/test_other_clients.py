"""Other clients, unchanged and each in a process of its own, talk to ours through our broker.

Each answers one request: it sends the body back reversed, with the headers and the id it read.
"""

import subprocess
import sys
from decimal import Decimal

import pytest

import amqpg

PIKA = """
import sys, pika

url, queue = sys.argv[1:]
with pika.BlockingConnection(pika.URLParameters(url)) as connection:
    channel = connection.channel()
    channel.confirm_delivery()
    channel.queue_declare(queue, durable=True)
    channel.basic_qos(prefetch_count=1)
    method, request, body = next(channel.consume(queue))
    answer = pika.BasicProperties(headers=request.headers, correlation_id=request.message_id)
    channel.basic_publish("amq.topic", request.reply_to, body[::-1], answer, mandatory=True)
    channel.basic_ack(method.delivery_tag)
"""

PY_AMQP = """
import sys, urllib.parse, amqp

url, queue = sys.argv[1:]
host = urllib.parse.urlsplit(url).netloc.rpartition("@")[2]
with amqp.Connection(host, confirm_publish=True) as connection:
    channel = connection.channel()
    channel.queue_declare(queue, durable=True, auto_delete=False)
    requests = []
    channel.basic_consume(queue, callback=requests.append)
    while not requests:
        connection.drain_events()
    [request] = requests
    answer = amqp.Message(
        bytes(request.body[::-1]),
        application_headers=request.headers,
        correlation_id=request.message_id,
    )
    channel.basic_publish(answer, "amq.topic", request.reply_to, mandatory=True)
    channel.basic_ack(request.delivery_tag)
"""

AIO_PIKA = """
import asyncio, sys, aio_pika

async def main(url, queue):
    async with await aio_pika.connect_robust(url) as connection:
        channel = await connection.channel(on_return_raises=True)
        exchange = await channel.get_exchange("amq.topic")
        queue = await channel.declare_queue(queue, durable=True)
        async with queue.iterator() as requests:
            request = await anext(requests)
            answer = aio_pika.Message(
                request.body[::-1], headers=request.headers, correlation_id=request.message_id
            )
            await exchange.publish(answer, request.reply_to)
            await request.ack()

asyncio.run(main(*sys.argv[1:]))
"""

HEADERS = {
    "text": "é",
    "numbers": [-1000, 2**40, 1.5, Decimal("2.25")],
    "table": {"yes": True, "nothing": None},
}


@pytest.mark.parametrize("kind", ["memory"])
@pytest.mark.parametrize("program", [PIKA, PY_AMQP, AIO_PIKA], ids=["pika", "py-amqp", "aio-pika"])
def test_another_client_answers_ours(url, program):
    body = bytes(range(256)) * 2000
    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        channel.declare_queue("requests")
        channel.bind_queue(channel.declare_queue("answers"), "amq.topic", "answer.#")
        channel.publish("", "requests", body, headers=HEADERS, message_id="7", reply_to="answer.7")

        subprocess.run([sys.executable, "-c", program, url, "requests"], check=True, timeout=60)

        answer = channel.get("answers")
        assert answer.body == body[::-1]
        assert (answer.headers, answer.correlation_id) == (HEADERS, "7")
        assert channel.get("requests") is None
