"""A test that takes `api` runs on our broker and on RabbitMQ, in a virtual host of its own.

RabbitMQ samples its counts, so such a test waits for them.
"""

import contextlib

import pika
import pytest

from tests.support.management import API, escaped
from tests.support.processes import is_listening, reserved_port
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import eventually

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


@pytest.fixture(scope="session")
def rabbitmq():
    with reserved_port() as port:
        config = (
            f"management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {port}\n"
            "collect_statistics_interval = 200\n"
            "management.sample_retention_policies.basic.minute = 1\n"
            "management.sample_retention_policies.detailed.10 = 1\n"
            "management.sample_retention_policies.global.minute = 1"
        )
        plugins = ["rabbitmq_management", "rabbitmq_consistent_hash_exchange"]
        with RabbitMQ(config=config, plugins=plugins) as node:
            eventually(lambda: is_listening(port))
            node.management_port, node.management_url = port, f"http://127.0.0.1:{port}/"
            yield node


@pytest.fixture
def server(kind, request, start):
    if kind == "rabbitmq":
        return request.getfixturevalue("rabbitmq")
    return start(request.getfixturevalue("tmp_path") if kind == "disk" else None, management_port=0)


@pytest.fixture
def api(server, name):
    api = API(server.management_url, vhost=name("a/vhost"))
    api.put("vhosts/{v}")
    yield api
    api.request("DELETE", "vhosts/{v}")


@pytest.fixture
def user(api, name):
    """`user(tags)` is the API as a new user, with `permissions` in the test's virtual host."""
    with contextlib.ExitStack() as users:

        def user(tags, permissions=EVERYTHING):
            new = name("user")
            api.put(f"users/{new}", {"password": "secret", "tags": tags})
            users.callback(api.request, "DELETE", f"users/{new}")
            if permissions:
                api.put(f"permissions/{{v}}/{new}", permissions)
            return api.using(f"{new}:secret")

        yield user


@pytest.fixture
def amqp(server, api):
    """`amqp()` is a channel of a new pika connection; `amqp(api)` logs in as that does."""
    opened = []

    def amqp(api=api, **client_properties):
        url = f"amqp://{api.login}@127.0.0.1:{server.port}/{escaped(api.vhost)}"
        parameters = pika.URLParameters(url)
        parameters.client_properties = client_properties
        opened.append(pika.BlockingConnection(parameters))
        return opened[-1].channel()

    yield amqp
    for connection in opened:
        with contextlib.suppress(pika.exceptions.AMQPError):
            connection.close()


@pytest.fixture
def ours(start):
    """`ours(**options)` is one of our brokers, and its API."""

    def ours(*arguments, **options):
        broker = start(*arguments, management_port=0, **options)
        return broker, API(broker.management_url)

    return ours
