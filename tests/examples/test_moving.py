"""docs/moving-from-pika-or-kombu.md: its code runs, and the peers do what it says they do."""

import datetime
import decimal
import re
from pathlib import Path

import gevent
import kombu
import pika
import pytest
from gevent.queue import Queue

import amqpg

PAGE = Path(__file__).parents[2] / "docs" / "moving-from-pika-or-kombu.md"
PIKA, KOMBU, AMQPG, DECLARE, DECODE = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)


@pytest.fixture
def channel(url):
    with amqpg.Connection(url) as connection:
        yield connection.channel()


@pytest.mark.parametrize("program", [PIKA, KOMBU, AMQPG], ids=["pika", "kombu", "amqpg"])
def test_each_program_handles_its_own_message_and_ours(program, url, channel, name):
    shop, emails, sent = name("shop"), name("emails"), Queue()
    channel.declare_exchange(shop, "topic")  # The program must agree with these declarations.
    channel.declare_queue(emails)
    program = program.replace('"shop"', repr(shop)).replace('"emails"', repr(emails))
    names = {"url": url, "send_email": sent.put}
    running = gevent.spawn(exec, program, names)
    try:
        assert sent.get(timeout=30) == {"id": 7}
        channel.publish(shop, "order.paid", json={"id": 8})
        assert sent.get(timeout=30) == {"id": 8}
    finally:
        running.kill()
        names["connection"].close()
    assert channel.delete_queue(emails) == 0


def test_kombus_queue_options_are_these_arguments(url, channel, name):
    reports = name("reports")
    with kombu.Connection(url) as connection:
        kombu.Queue(reports, message_ttl=60, max_priority=5)(connection).declare()
    with pytest.raises(amqpg.PreconditionFailed):
        channel.declare_queue(reports)
    exec(DECLARE.replace('"reports"', repr(reports)), {"channel": channel})


def test_kombus_bodies_can_be_decoded(url, channel):
    queue, names = channel.declare_queue(), {}
    exec(DECODE, names)
    order = {"total": decimal.Decimal("9.50"), "at": datetime.datetime(2026, 1, 2)}
    with kombu.Connection(url, transport_options={"confirm_publish": True}) as connection:
        for options in ({}, {"compression": "gzip"}, {"serializer": "pickle"}):
            connection.Producer().publish(order, queue.name, **options)
    plain, compressed, pickled = (channel.get(queue) for _ in range(3))

    assert plain.persistent
    assert plain.json()["total"] == {"__type__": "decimal", "__value__": "9.50"}
    assert names["decode"](plain) == names["decode"](compressed) == order
    with pytest.raises(kombu.exceptions.ContentDisallowed):
        names["decode"](pickled)


@pytest.mark.parametrize("kind", ["memory"])
def test_pikas_defaults_are_transient_and_its_reject_requeues(url, channel):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        theirs = connection.channel()
        theirs.queue_declare("jobs")
        theirs.basic_publish("", "jobs", "work")
        theirs.basic_reject(theirs.basic_get("jobs")[0].delivery_tag)

    with pytest.raises(amqpg.PreconditionFailed):
        channel.declare_queue("jobs")
    delivery = channel.get(channel.declare_queue("jobs", durable=False))
    assert (delivery.redelivered, delivery.persistent) == (True, False)


@pytest.mark.parametrize("rest", ["//", "/?connection_attempts=3", "/?ssl_options=None"])
def test_their_urls_work(url, rest):
    with amqpg.Connection(url.rpartition("/")[0] + rest) as connection:
        assert connection.channel().declare_queue().name
