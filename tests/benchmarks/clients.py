"""Our client beside py-amqp and pika, on RabbitMQ: messages for each second of the client's CPU."""

import contextlib
from functools import partial

from tests.benchmarks import client_work as work
from tests.benchmarks import programs
from tests.benchmarks.client_work import BODY
from tests.benchmarks.driver import open_channel, verify
from tests.benchmarks.results import Comparison
from tests.benchmarks.rig import US
from tests.support.waiting import eventually

MESSAGES = 20_000

# Whether each peer's process is monkey-patched. py-amqp runs both ways, and its better one counts.
PY_AMQP = {"py-amqp": False, "py-amqp, patched": True}
PIKA = {"pika": True}


def compare(description, job, peers, target, rig):
    run = partial(_rate, job, rig.rabbitmq.port, rig.sized(MESSAGES))
    contestants = {US: partial(run, "client_ours", True)}
    contestants |= {name: partial(run, "client_peers", patched) for name, patched in peers.items()}
    samples = rig.alternate(contestants, 5)
    yield Comparison(f"Client: {description}", samples, "messages/CPU s", target)


def _rate(job, port, count, module, patched):
    queues = {work.WARM_UP_QUEUE: work.WARM_UP, work.QUEUE: count}
    with open_channel(port) as channel:
        for queue, messages in queues.items():
            channel.delete(queue)
            channel.declare(queue, durable=True)
            if job == "consume":
                _publish(channel, queue, messages)
        seconds = programs.call(f"{module}.{job}", port, count, patched=patched)
        for queue, messages in queues.items():
            _await_depth(channel, queue, 0 if job == "consume" else messages)
            if job != "consume":
                _verify_published(channel, queue, messages, in_order=job == "publish")
            channel.delete(queue)
    return count / seconds


def _publish(channel, queue, count):
    encode = partial(channel.encode, "", queue, BODY, delivery_mode=1)
    frames = (encode(headers=work.headers(n), message_id=work.message_id(n)) for n in range(count))
    channel.peer.write(b"".join(frames))
    _await_depth(channel, queue, count)


def _await_depth(channel, queue, count):
    """RabbitMQ's count can lag behind publishes that nobody had confirmed."""
    with contextlib.suppress(AssertionError):
        eventually(lambda: channel.depth(queue) == count)
    verify(f"messages in {queue}", channel.depth(queue), count)


def _verify_published(channel, queue, count, in_order):
    channel.consume(queue, no_ack=True)
    messages = channel.take(count)
    if not in_order:
        messages.sort(key=lambda message: message.headers["number"])
    for number, message in enumerate(messages):
        found = message.body, message.headers, message.properties.message_id
        verify("a message", found, (BODY, work.headers(number), work.message_id(number)))


ROWS = {
    "client-publish": partial(compare, "publish with two headers and an id", "publish", PY_AMQP, 6),
    "client-consume": partial(compare, "consume, read a header and ack", "consume", PY_AMQP, 6),
    "client-confirm": partial(compare, "200 greenlets with confirms", "confirm", PIKA, 2),
}
