"""`amqpg migrate` to a RabbitMQ cluster and back, with Celery's delayed tasks waiting."""

import contextlib
import json
import subprocess
import sys

import celery
import kombu
import pytest
import sqlalchemy as sa
from kombu.transport import native_delayed_delivery as delays

import amqpg
import amqpg_outbox
from amqpg.broker import Broker
from tests.support.management import API
from tests.support.processes import is_listening, reserved_port
from tests.support.rabbitmq import cluster
from tests.support.waiting import eventually

pytestmark = [pytest.mark.rabbitmq(since=(4, 0)), pytest.mark.timeout(300)]


def migrate(source, destination, *flags, code=0):
    urls = "--url", source.url, "--api-url", source.management_url
    urls += "--to-url", destination.url, "--to-api-url", destination.management_url
    command = [sys.executable, "-m", "amqpg", "migrate", "--json", *urls, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == code and done.stdout, done.stderr
    return json.loads(done.stdout)


def celery_app(url):
    """It declares what a worker with quorum queues does when it starts."""
    app = celery.Celery(broker=url, set_as_current=False)
    exchange = kombu.Exchange("tasks", "topic")
    queue = kombu.Queue("tasks", exchange, "tasks", queue_arguments={"x-queue-type": "quorum"})
    app.conf.update(task_queues=[queue], task_default_queue="tasks")
    app.conf.broker_transport_options = {"confirm_publish": True}
    with app.connection_for_write() as connection:
        queue(connection.default_channel).declare()
        delays.declare_native_delayed_delivery_exchanges_and_queues(connection, "quorum")
        delays.bind_queue_to_native_delayed_delivery_exchange(connection, queue)
    return contextlib.closing(app)


def start_subscriber(connection, engine):
    inbox = amqpg_outbox.Inbox(metadata := sa.MetaData())
    metadata.create_all(engine)
    topology = {"queue": "events", "exchange": "shop", "bindings": ["#"]}
    amqpg_outbox.Subscriber(inbox, engine, connection, lambda *_: None, **topology).drain()


@pytest.fixture
def nodes():
    with reserved_port() as port:
        config = f"management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {port}\n"
        config += "collect_statistics_interval = 200"
        with cluster(config=config, plugins=["rabbitmq_management"]) as nodes:
            eventually(lambda: is_listening(port))
            nodes[0].management_url = f"http://127.0.0.1:{port}/"
            yield nodes


def test_to_a_cluster_and_back(nodes, tmp_path):
    rabbit, engine = nodes[0], sa.create_engine(f"sqlite:///{tmp_path}/inbox.db")
    with Broker(tmp_path / "old", port=0, management_port=0) as old:
        with amqpg.Connection(old.url) as connection, celery_app(old.url) as app:
            start_subscriber(connection, engine)
            channel = connection.channel()
            channel.declare_queue("jobs")
            for number in range(200):
                body = bytes(17 * 2**20) if number == 100 else str(number)
                channel.publish_nowait("", "jobs", body)
            channel.wait_for_confirms()
            for countdown in 3600, 3600, 3600:
                app.send_task("remind", countdown=countdown)
            assert "1 message over 16 MiB" in str(migrate(old, rabbit, "--dry-run")["notes"])
            soon = {app.send_task("remind", countdown=17).id for _ in range(3)}
        (problem,) = migrate(old, rabbit, "--quorum", code=1)["incomplete"]
        assert "'jobs'" in problem and "refused 1 message" in problem
        assert old.stats()["messages"]["ready"] == 1

    api = API(rabbit.management_url)
    with amqpg.Connection(nodes[2].url) as connection, celery_app(nodes[1].url):
        start_subscriber(connection, engine)
        channel = connection.channel()
        assert channel.declare_queue("jobs").message_count == 199
        assert {queue["type"] for queue in api.get("queues") if queue["durable"]} == {"quorum"}
        eventually(lambda: len(api.get("queues/%2F/jobs").get("members", ())) == 3)
        channel.publish("", "events.dead")
        for _ in range(25):  # past RabbitMQ's default delivery limit
            eventually(lambda: channel.get("events.dead")).reject(requeue=True)
        for number in range(400):
            channel.publish_nowait("", "events", str(number))  # it has a single active consumer
        channel.wait_for_confirms()
        fired = [eventually(lambda: channel.get("tasks"), 60) for _ in soon]
        assert {task.headers["id"] for task in fired if task.ack()} == soon

    with Broker.in_memory(port=0, management_port=0) as back:
        migrate(rabbit, back)
        assert [int(m.body) for m in back.peek("jobs")] == [n for n in range(200) if n != 100]
        assert [int(m.body) for m in back.peek("events")] == list(range(400))
        assert [m.properties.headers["task"] for m in back.peek("celery_delayed_11")] == [
            "remind"
        ] * 3
    engine.dispose()
