"""Where amqpg means to differ from RabbitMQ. Each test shows both sides."""

import pytest
from pika.spec import Tx

from tests.broker.behaviour.outcomes import closes_channel, closes_connection
from tests.support.peer import texts


def test_an_unknown_exchange_type_closes_only_the_channel(channel, name, rabbitmq_version):
    closes = closes_connection(503) if () < rabbitmq_version < (4, 0) else closes_channel(406)
    with closes as caught:
        channel.declare_exchange(name(), "x-unheard-of")
    assert "exchange type 'x-unheard-of'" in caught.value.text


@pytest.mark.parametrize("kind", ["memory", "disk"])
def test_a_stream_is_refused(new_queue):
    with closes_channel(406) as caught:
        new_queue({"x-queue-type": "stream"})
    assert "stream" in caught.value.text


def test_a_transaction_is_also_routed_at_its_commit(peer, channel, queue, new_exchange, kind):
    exchange, tx = new_exchange("fanout"), peer.channel()
    tx.call(Tx.Select())
    tx.publish(exchange, "", "a")
    tx.bind(queue, exchange)
    tx.call(Tx.Commit())
    assert channel.bodies(queue) == ([] if kind == "rabbitmq" else ["a"])


def test_py_amqp_can_change_the_prefetch_of_a_running_consumer(dial, channel, queue, kind):
    channel.fill(queue, "abcde")
    celery = dial().open(product="py-amqp").channel()
    celery.qos(1)
    celery.consume(queue)
    celery.qos(3)
    expected = ["a"] if kind == "rabbitmq" else ["a", "b", "c"]
    assert texts(celery.take(len(expected))) == expected
    assert celery.depth(queue) == 5 - len(expected)


@pytest.mark.parametrize(
    "steps",
    ["qos declare", "declare qos", "declare qos declare qos", "qos qos"],
    ids=["as Celery", "as kombu", "as Nameko", "twice"],
)
def test_py_amqp_shares_a_prefetch_that_it_asks_for_as_celery_does(
    dial, channel, new_queue, kind, steps
):
    queues = [new_queue() for _ in range(3)]
    worker = dial().open(product="py-amqp").channel()
    for step in steps.split():
        worker.qos(1) if step == "qos" else worker.depth(queues[0])
    for queue in queues:
        channel.fill(queue, "ab")
        worker.consume(queue)
    # Celery knows RabbitMQ by its name, and sets the `global` flag there.
    held = 1 if steps == "qos declare" and kind != "rabbitmq" else 3
    worker.take(held)
    assert sum(map(worker.depth, queues)) == 6 - held
