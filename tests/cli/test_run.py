import http.client
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import reserved_port

pytestmark = pytest.mark.parametrize("kind", ["memory"])

WORKER = """
import os, time
from gevent import monkey
import amqpg

WAS_PATCHED = monkey.is_module_patched("socket")
connection = amqpg.Connection(os.environ["AMQP_URL"], reconnect="GIVE_UP" not in os.environ)
channel = connection.channel()

def work(delivery):
    print("patched" if WAS_PATCHED else "threads", flush=True)
    while not os.path.exists("finish"):
        time.sleep(0.01)

def jobs():
    return channel.consume(os.environ["QUEUE"], work)
"""

OWN_PROVIDER = """
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider

metrics.set_meter_provider(MeterProvider())
"""

SHOP = """
import os
import sqlalchemy as sa
import amqpg
from amqpg_outbox import *

engine, metadata = sa.create_engine("sqlite:///shop.db"), sa.MetaData()
outbox, inbox = Outbox(metadata), Inbox(metadata)
metadata.create_all(engine)
connection = amqpg.Connection(os.environ["AMQP_URL"])
router = Router()
router.on("order.#")(lambda session, event: 1 / event.payload)
relay = Relay(outbox, engine, AmqpSink(connection, "shop"))
subscriber = Subscriber(
    inbox, engine, connection, router, queue="billing", exchange="shop", retry_delays=[], lease=4
)
subscriber.declare()
services = [relay, subscriber]
with engine.begin() as transaction:
    outbox.add(transaction, "order.created", 1)
"""


@pytest.fixture
def worker(spawn, tmp_path, url, filled):
    """A process whose handler has begun, and its queue."""
    (tmp_path / "worker.py").write_text(WORKER)

    def worker(*flags, **env):
        queue = filled(1)
        process = spawn("run", "worker:jobs", *flags, env={"AMQP_URL": url, "QUEUE": queue, **env})
        mode = b"threads\n" if "--no-patch" in flags else b"patched\n"
        assert process.stdout.readline() == mode
        return process, queue

    return worker


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def test_sigterm_lets_a_running_handler_finish(worker, tmp_path, depth, eventually):
    with reserved_port() as port:
        process, queue = worker("--no-patch", "--health-port", port)
    eventually(lambda: get(port, "/readyz") == (200, "ok\n"))
    process.send_signal(signal.SIGTERM)
    eventually(lambda: get(port, "/readyz") == (503, "worker:jobs: it is stopping\n"))
    (tmp_path / "finish").touch()
    assert (process.wait(60), depth(queue)) == (0, 0)


def test_a_handler_that_outlasts_the_grace_fails_the_exit(worker, depth, eventually):
    process, queue = worker("--grace", 0.1)
    process.send_signal(signal.SIGTERM)
    assert process.wait(20) == 1
    assert b"worker:jobs was still busy" in process.stderr.read()
    eventually(lambda: depth(queue) == 1)


def test_a_service_that_ends_by_itself_ends_the_process(worker, server, tmp_path):
    (tmp_path / "finish").touch()
    process, _ = worker(GIVE_UP="1")
    server.close_connections()
    assert process.wait(60) == 1
    assert b"worker:jobs ended without being told to" in process.stderr.read()


@pytest.mark.interop  # it waits for several of the subscriber's looks
def test_the_probes_show_held_keys_and_an_outage(spawn, tmp_path, server, channel, eventually):
    (tmp_path / "shop.py").write_text(SHOP)

    def sample(name, **labels):
        families = text_string_to_metric_families(get(port, "/metrics")[1])
        samples = (each for family in families for each in family.samples if each.name == name)
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    with reserved_port() as port:
        arguments = "run", "shop:services", "shop:relay", "--health-port", port
        process = spawn(*arguments, env={"AMQP_URL": server.url})
        eventually(lambda: get(port, "/readyz")[0] == 200, 60)
    eventually(lambda: sample("amqpg_subscriber_events_total", result="done") == 1)
    assert sample("messaging_process_duration_seconds_bucket", le="+Inf") == 1
    channel.publish("shop", "order.paid", json=0, message_id="1", headers={"event-key": "k"})
    eventually(lambda: "holds 1 key" in get(port, "/readyz")[1])
    assert sample("amqpg_subscriber_held_keys", cause="parked") == 1
    assert sample("amqpg_service_healthy") == 1  # the relay
    server.stop()
    eventually(lambda: "shop:relay: the relay has no connection" in get(port, "/readyz")[1])
    assert [get(port, path)[0] for path in ("/healthz", "/readyz", "/")] == [200, 503, 404]
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0


def test_the_applications_own_meter_provider_takes_no_metrics_away(worker, tmp_path, eventually):
    with open(tmp_path / "worker.py", "a") as module:
        module.write(OWN_PROVIDER)
    with reserved_port() as port:
        worker("--health-port", port)
    (tmp_path / "finish").touch()
    eventually(lambda: "messaging_process_duration" in get(port, "/metrics")[1])


def test_a_wrong_name_is_one_clear_line(run, kind):
    for target, complaint in [
        ("shop.py", "not like module:name"),
        ("shop.events:relay", "no module shop.events"),
        ("os:relay", "has no relay"),
        ("os:sep", "os:sep is a str"),
    ]:
        assert complaint in run("run", "--no-patch", target, code=2)[1]
