import os

import pika
import pytest

from tests.support.management import escaped

only_ours = pytest.mark.parametrize("kind", ["memory"])


def shows(api, path, expected, field=None):
    row = api.get(path)
    row = row.get(field, {}) if field else row
    assert {key: row.get(key) for key in expected} == expected
    return True


@pytest.fixture
def traffic(api, amqp):
    """Six messages came. Two are gone, one is held, and one of the three ready ones came back."""
    api.declare("jobs")
    channel = amqp()
    channel.queue_bind("jobs", "amq.direct", "k")
    channel.confirm_delivery()
    for _ in range(6):
        channel.basic_publish("amq.direct", "k", b"12345")
    channel.basic_publish("amq.direct", "nobody", b"")
    with pytest.raises(pika.exceptions.UnroutableError):
        channel.basic_publish("amq.direct", "nobody", b"", mandatory=True)
    channel.basic_get("jobs", auto_ack=True)
    channel.basic_ack(channel.basic_get("jobs")[0].delivery_tag)
    channel.basic_nack(channel.basic_get("jobs")[0].delivery_tag)
    channel.basic_qos(prefetch_count=1)
    channel.basic_consume("jobs", lambda *_: None, consumer_tag="worker", arguments={"a": "b"})
    channel.queue_declare("jobs", passive=True)
    return channel


DEPTH = {"messages": 4, "messages_ready": 3, "messages_unacknowledged": 1}
OUT = {"get_no_ack": 1, "get": 2, "deliver": 1, "deliver_no_ack": 0, "deliver_get": 4}
OUT |= {"redeliver": 1, "ack": 1}
IN = {"publish": 8, "confirm": 8, "drop_unroutable": 1, "return_unroutable": 1}


def test_counts(api, traffic, eventually):
    queue = DEPTH | {"consumers": 1, "message_bytes_ready": 15}
    eventually(lambda: shows(api, "queues/{v}/jobs", queue))
    eventually(lambda: shows(api, "queues/{v}/jobs", OUT | {"publish": 6}, "message_stats"))
    eventually(lambda: shows(api, "vhosts/{v}", DEPTH))
    eventually(lambda: shows(api, "vhosts/{v}", IN | OUT, "message_stats"))
    exchange = {"publish_in": 8, "publish_out": 6}
    eventually(lambda: shows(api, "exchanges/{v}/amq.direct", exchange, "message_stats"))
    [channel] = eventually(lambda: api.get("vhosts/{v}/channels"))
    path = f"channels/{escaped(channel['name'])}"
    eventually(lambda: shows(api, path, IN | OUT, "message_stats"))
    state = {"confirm": True, "transactional": False, "prefetch_count": 1, "consumer_count": 1}
    state |= {"messages_unacknowledged": 1, "messages_unconfirmed": 0, "number": 1}
    eventually(lambda: shows(api, path, state))


def test_the_overview_sums_what_the_user_may_see(api, traffic, user, eventually):
    viewer = user("management")
    eventually(lambda: shows(viewer, "overview", DEPTH, "queue_totals"))
    eventually(lambda: shows(viewer, "overview", IN | OUT, "message_stats"))
    totals = {"queues": 1, "connections": 0, "channels": 0}
    assert shows(viewer, "overview", totals, "object_totals")
    assert "listeners" not in viewer.get("overview")


@only_ours
def test_counts_are_current(api, traffic):
    assert shows(api, "queues/{v}/jobs", DEPTH)
    totals = {"queues": 1, "connections": 1, "channels": 1, "consumers": 1}
    assert shows(api, "overview", totals, "object_totals")
    assert api.fetch("jobs") and api.fetch("jobs") == []
    assert shows(api, "queues/{v}/jobs", {"get_empty": 2}, "message_stats")
    api.delete("queues/{v}/jobs")
    assert shows(api, "overview", {"messages": 0}, "queue_totals")
    assert shows(api, "overview", {"publish": 8}, "message_stats")


def test_a_rate_rises_and_falls(ours, monkeypatch, eventually):
    def rates():
        queue = api.get("queues/{v}/jobs")
        return queue["message_stats"]["publish_details"]["rate"], queue["messages_details"]["rate"]

    monkeypatch.setattr("amqpg.broker.http.api.rates.INTERVAL", 1000.0)
    _, api = ours()
    api.declare("jobs")
    for _ in range(100):
        api.publish("jobs")
    assert rates() == (0.1, 0.1)

    monkeypatch.setattr("amqpg.broker.http.api.rates.INTERVAL", 0.1)
    _, api = ours()
    api.declare("jobs")
    eventually(lambda: api.publish("jobs") and min(rates()) > 0)
    eventually(lambda: rates() == (0, 0))


def test_consumers(api, traffic, eventually):
    [consumer] = eventually(lambda: api.get("consumers/{v}"))
    expected = {"consumer_tag": "worker", "ack_required": True, "exclusive": False, "active": True}
    expected |= {"prefetch_count": 1, "arguments": {"a": "b"}}
    expected["queue"] = {"name": "jobs", "vhost": api.vhost}
    assert {key: consumer[key] for key in expected} == expected
    [channel] = eventually(lambda: api.get("vhosts/{v}/channels"))
    for path in ("queues/{v}/jobs", f"channels/{escaped(channel['name'])}"):
        [shown] = eventually(lambda path=path: api.get(path)["consumer_details"])
        assert shown["channel_details"]["name"] == channel["name"]


def test_only_one_of_single_active_consumers_is_active(api, amqp, eventually):
    api.declare("jobs", x_single_active_consumer=True)
    channel = amqp()
    for tag in "ab":
        channel.basic_consume("jobs", lambda *_: None, consumer_tag=tag)

    def statuses():
        return {c["consumer_tag"]: c["activity_status"] for c in api.get("consumers/{v}")}

    eventually(lambda: statuses() == {"a": "single_active", "b": "waiting"})
    eventually(lambda: shows(api, "queues/{v}/jobs", {"single_active_consumer_tag": "a"}))


def test_a_connection_is_shown_and_closed(api, amqp, server, eventually):
    channel = amqp(connection_name="billing", platform="Atari")
    [listed] = eventually(lambda: api.get("vhosts/{v}/connections"))
    assert listed["name"] == f"127.0.0.1:{listed['peer_port']} -> 127.0.0.1:{server.port}"
    path = f"connections/{escaped(listed['name'])}"
    expected = {"user": "guest", "vhost": api.vhost, "state": "running", "channels": 1}
    expected |= {"user_provided_name": "billing", "auth_mechanism": "PLAIN", "ssl": False}
    expected |= {"protocol": "AMQP 0-9-1", "port": server.port, "timeout": 60}
    eventually(lambda: shows(api, path, expected))
    eventually(lambda: min(api.get(path).get(way, 0) for way in ("recv_oct", "send_oct")) > 100)
    assert api.get(path)["client_properties"]["platform"] == "Atari"
    [shown] = eventually(lambda: api.get(f"{path}/channels"))
    assert shown["name"] == f"{listed['name']} (1)"

    assert api.request("DELETE", path, headers={"X-Reason": "enough"}).status == 204
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match=r"320.*FORCED - enough"):
        channel.connection.sleep(30)
    eventually(lambda: api.request("GET", path).status == 404)


def test_a_users_connections_are_closed_together(api, amqp, user, eventually):
    app = user("")
    channels, bystander = [amqp(app), amqp(app)], amqp()
    path = f"connections/username/{app.login.partition(':')[0]}"
    eventually(lambda: len(api.get(path)) == 2)
    assert api.delete(path) == 204
    for channel in channels:
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker):
            channel.connection.sleep(30)
    bystander.basic_qos(prefetch_count=1)


def test_the_node_and_the_clusters_name(api, server, kind, eventually):
    overview = api.get("overview")
    assert {"protocol": "amqp", "port": server.port}.items() <= next(
        each for each in overview["listeners"] if each["protocol"] == "amqp"
    ).items()
    assert [node["name"] for node in api.get("nodes")] == [overview["node"]]
    path = f"nodes/{overview['node']}"
    pid = server.pid if kind == "rabbitmq" else os.getpid()
    eventually(lambda: shows(api, path, {"running": True, "mem_alarm": False, "os_pid": str(pid)}))
    node = api.get(path)
    assert 0 < node["mem_used"] < node["mem_limit"] and 0 < node["fd_used"] < node["fd_total"]
    assert api.put("cluster-name", {"name": "shop"}) == 204
    assert api.get("cluster-name") == {"name": "shop"}
    assert api.get("overview")["cluster_name"] == "shop"


def test_health_checks(api, server, alarm, eventually):
    for path in ["aliveness-test/{v}", "healthchecks/node"] + [
        f"health/checks/{check}"
        for check in (
            "alarms",
            "local-alarms",
            "virtual-hosts",
            "node-is-quorum-critical",
            "certificate-expiration/1/months",
            "protocol-listener/amqp",
            f"port-listener/{server.port}",
        )
    ]:
        assert api.get(path)["status"] == "ok"
    for check in ("port-listener/1", "protocol-listener/mqtt"):
        answer = api.request("GET", f"health/checks/{check}")
        assert (answer.status, answer.json["reason"]) == (503, "No active listener")
    assert api.request("GET", "aliveness-test/nowhere").status == 404
    with alarm():
        eventually(lambda: api.request("GET", "health/checks/alarms").status == 503)
        assert api.request("GET", "health/checks/alarms").json["status"] == "failed"
    eventually(lambda: api.request("GET", "health/checks/alarms").status == 200)
