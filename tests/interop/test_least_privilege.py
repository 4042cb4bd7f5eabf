"""A user who may only publish needs no permission on the queues that its messages reach."""

import contextlib

import pytest

import amqpg

pytestmark = pytest.mark.rabbitmq


def test_a_publisher_needs_no_permission_for_a_passive_declare(rabbitmq, name):
    user, queue = name("user"), name("queue")
    rabbitmq.ctl("add_user", user, "secret")
    rabbitmq.ctl("set_permissions", user, "^$", r"^amq\.default$", "^$")
    url = rabbitmq.url.replace("guest:guest", f"{user}:secret")
    with amqpg.Connection(rabbitmq.url) as owner, amqpg.Connection(url) as publisher:
        owner.channel().declare_queue(queue)
        channel = publisher.channel()
        refused = rabbitmq.version >= (4, 3)
        with pytest.raises(amqpg.AccessRefused) if refused else contextlib.nullcontext():
            channel.declare_queue(queue, passive=True)
        channel.publish("", queue, "hello")
        assert owner.channel().get(queue).body == b"hello"
