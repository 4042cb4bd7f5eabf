"""The requests of the tools that people point at RabbitMQ."""

import json
import subprocess
from urllib.parse import quote_plus

import pytest

from tests.broker.management.conftest import EVERYTHING
from tests.support.management import API


def test_flowers_broker_tab(api, eventually):
    """For the default vhost, it asks for the queues of all."""
    api.declare("celery")
    api.publish("celery")
    fields = ("name", "messages", "messages_unacknowledged", "messages_ready", "consumers")

    def shown(path):
        queues = [queue for queue in api.get(path) if queue["vhost"] == api.vhost]
        return [[queue.get(field) for field in fields] for queue in queues]

    eventually(lambda: shown("queues/") == shown("queues/{v}") == [["celery", 1, 0, 1, 0]])


def test_kedas_scaler(api, eventually):
    for name in ("jobs.1", "jobs.2", "other"):
        api.declare(name)
        api.publish(name)

    def figures(queue):
        rate = queue.get("message_stats", {}).get("publish_details", {}).get("rate")
        return queue.get("messages"), queue.get("messages_ready"), type(rate)

    eventually(lambda: figures(api.get("queues/{v}/jobs.1")) == (1, 1, float))
    query = f"?page=1&use_regex=true&pagination=false&name={quote_plus('^jobs.+$')}&page_size=100"
    assert api.get("queues/{v}" + query)["page_count"] == 1
    eventually(
        lambda: [*map(figures, api.get("queues/{v}" + query)["items"])] == [(1, 1, float)] * 2
    )


def test_namekos_and_rascals_vhosts(api, amqp, name):
    """Both send a PUT with no body."""
    own = API(api.url, vhost=name("nameko_test"))
    assert [own.put("vhosts/{v}") for _ in range(2)] == [201, 204]
    assert own.get("vhosts/{v}")["name"] == own.vhost
    assert own.put("permissions/{v}/guest", EVERYTHING) == 204
    amqp(own).queue_declare("rpc-service", durable=True)
    assert [queue["name"] for queue in own.get("queues/{v}")] == ["rpc-service"]
    assert own.delete("vhosts/{v}") == 204


@pytest.mark.interop
def test_rabbitmqadmin(api, amqp, server, tmp_path, name, eventually):
    def admin(*words, vhost=api.vhost):
        options = ["-H", "127.0.0.1", "-P", str(server.management_port), "-V", vhost]
        done = subprocess.run(["rabbitmqadmin", *options, *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def rows(*words):
        return json.loads(admin("-f", "raw_json", *words))

    ann, in_vhost = name("ann"), f"vhost={api.vhost}"
    admin("declare", "user", f"name={ann}", "password=secret", "tags=management")
    admin("declare", "permission", in_vhost, f"user={ann}", "configure=.*", "write=.*", "read=.*")
    admin("declare", "exchange", "name=shop", "type=topic")
    admin("declare", "queue", "name=jobs", "queue_type=quorum")
    admin("declare", "binding", "source=shop", "destination=jobs", "routing_key=order.*")
    admin("declare", "policy", "name=p", "pattern=.*", 'definition={"max-length": 9}')
    admin("declare", "vhost_limit", in_vhost, "name=max-queues", "value=9")
    published = admin("publish", "exchange=shop", "routing_key=order.new", "payload=héllo")
    assert published == "Message published\n"
    assert "héllo" in admin("get", "queue=jobs")
    assert "order.*" in admin("list", "bindings") and "jobs" in admin("list", "queues")
    assert "cluster_name" in admin("show", "overview")
    for kind in ("exchanges", "users", "vhosts", "permissions", "nodes", "policies", "parameters"):
        assert admin("list", kind).startswith("+--")
    admin("export", tmp_path / "shop.json")
    admin("purge", "queue", "name=jobs")
    assert rows("get", "queue=jobs") == []
    ends = "source=shop", "destination=jobs", "destination_type=queue"
    admin("delete", "binding", *ends, "properties_key=order.*")
    admin("delete", "queue", "name=jobs")
    admin("import", tmp_path / "shop.json")
    assert api.publish("order.new", exchange="shop")

    amqp(api.using(f"{ann}:secret"))
    [own] = eventually(lambda: [row for row in rows("list", "connections") if row["user"] == ann])
    admin("close", "connection", f"name={own['name']}")
    admin("delete", "user", f"name={ann}")
