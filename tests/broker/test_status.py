import base64
import http.client
import json
import socket
import ssl
import subprocess
import sys

import psutil
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

import amqpg
from amqpg.broker import BrokerError, BrokerTLS, Permissions, User

PATHS = ["/", "/stats.json", "/history.json", "/metrics", "/definitions.json"]
USERS = [
    User("guest", "guest"),
    User("root", "pass:wörd"),
    User("ann", "secret", permissions={"ann": Permissions(".*", ".*", ".*")}),
    User("nowhere", "secret", permissions={}),
]


def get(broker, path, login=None, method="GET", context=None, **headers):
    if login:
        headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
    if context:
        client = http.client.HTTPSConnection("127.0.0.1", broker.status_port, context=context)
    else:
        client = http.client.HTTPConnection("127.0.0.1", broker.status_port)
    try:
        client.request(method, path, headers=headers)
        response = client.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        client.close()


def samples(response):
    families = text_string_to_metric_families(response.text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}


@pytest.fixture
def broker(start):
    broker = start(status_port=0)
    with amqpg.Connection(broker.url) as connection:
        channel = connection.channel()
        channel.declare_queue("jobs")
        for _ in range(3):
            channel.publish("", "jobs", b"a private body")
        channel.get("jobs").ack()
    return broker


def test_it_is_off_unless_asked_for_and_then_on_loopback(start):
    before = listening()
    plain, watched = start(), start(status_port=0)
    ports = plain.port, watched.port, watched.status_port
    assert listening() - before == {("127.0.0.1", port) for port in ports}
    assert watched.status_url == f"http://127.0.0.1:{watched.status_port}/"
    with pytest.raises(BrokerError, match="status_port="):
        _ = plain.status_url


def test_a_broker_without_it_loads_no_web_server():
    source = (
        "import sys; from amqpg.broker import Broker; Broker.in_memory(port=0).start();"
        "sys.exit(bool({'gevent.pywsgi', 'prometheus_client'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


def test_a_stop_frees_the_port_and_drops_visitors_and_a_restart_keeps_it(broker):
    port = broker.status_port
    with socket.create_connection(("127.0.0.1", port)) as idle:
        assert get(broker, "/healthz").text == "ok\n"  # which the idle one does not hold up
        broker.stop()
        assert idle.recv(1) == b""
    assert ("127.0.0.1", port) not in listening()
    broker.start()
    assert (broker.status_port, get(broker, "/healthz").status) == (port, 200)


def test_a_taken_port_stops_the_start_and_leaves_nothing_open(start, broker):
    before = listening()
    with pytest.raises(BrokerError, match=f"{broker.status_port}: the port is in use"):
        start(status_port=broker.status_port)
    with pytest.raises(BrokerError, match=f"{broker.port}: the port is in use"):
        start(status_port=0, port=broker.port)
    assert listening() == before


def test_a_visitor_who_never_finishes_is_cut_off(broker, monkeypatch):
    monkeypatch.setattr("amqpg.broker.http.server._VISIT_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", broker.status_port)) as slow:
        slow.sendall(b"GET / HTTP/1.1\r\nHost: local")
        assert slow.recv(100) == b""


def test_what_is_not_http_gets_a_refusal_and_no_traceback(broker, capfd):
    with socket.create_connection(("127.0.0.1", broker.status_port)) as wrong:
        wrong.sendall(b"AMQP\x00\x00\x09\x01\x1b[2J\r\n\r\n")
        assert b" 400 " in wrong.recv(100)
    assert capfd.readouterr().err == ""


def test_the_json_is_the_brokers_stats(broker):
    served, stats = json.loads(get(broker, "/stats.json").text), broker.stats()
    assert served.keys() == stats.keys()
    assert served["queues"] == stats["queues"]
    counts = {"ready": 2, "unacked": 0, "published": 3, "delivered": 1, "acked": 1}
    assert served["messages"] == counts


def test_the_history_follows_the_counts(broker, eventually):
    eventually(lambda: json.loads(get(broker, "/history.json").text)["ready"][-1] == 2)
    history = json.loads(get(broker, "/history.json").text)
    assert (history["published"][0], history["published"][-1]) == (0, 3)
    assert history["age"] == sorted(history["age"], reverse=True)


def test_metrics_give_queues_totals_and_alarms(broker):
    broker.raise_alarm()
    metrics = samples(get(broker, "/metrics"))
    assert metrics["amqpg_queue_messages_ready", "jobs", "/"] == 2
    assert metrics["amqpg_queue_ready_bytes", "jobs", "/"] == 28
    assert metrics["amqpg_queue_messages_acked_total", "jobs", "/"] == 1
    assert metrics["amqpg_messages_published_total",] == 3
    assert (metrics["amqpg_alarm", "manual"], metrics["amqpg_alarm", "memory"]) == (1, 0)
    assert get(broker, "/healthz").status == 200  # a restart would not mend an alarm


def test_odd_names_stay_labels(broker):
    name = 'a"} 1 amqpg_forged{b="\\n é'
    with amqpg.Connection(broker.url) as connection:
        connection.channel().declare_queue(name)
        connection.channel().declare_queue("not UTF-8 \udcff")
    queues = {key[1] for key in samples(get(broker, "/metrics")) if "queue_consumers" in key[0]}
    assert queues == {"jobs", name, r"not UTF-8 \udcff"}
    assert get(broker, "/stats.json").status == 200
    assert get(broker, "/definitions.json").status == 409


def test_long_answers_are_whole(broker, connect):
    channel = connect(broker).open().channel()
    names = {channel.declare(f"{number:0200}") for number in range(450)}
    for name in names:
        channel.bind(name, "amq.direct", name)
    assert json.loads(get(broker, "/stats.json").text)["bindings"] == broker.stats()["bindings"]
    assert json.loads(get(broker, "/definitions.json").text) == broker.export_definitions()
    response = get(broker, "/metrics")
    assert {key[1] for key in samples(response) if "queue_consumers" in key[0]} == {"jobs", *names}
    assert response.text.count("# TYPE amqpg_queue_consumers ") == 1


def test_health_fails_with_the_store(start, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(5, "Input/output error")

    broker = start(tmp_path, status_port=0)
    assert get(broker, "/healthz").status == 200
    monkeypatch.setattr("os.fdatasync", fail)
    with pytest.raises(amqpg.Error), amqpg.Connection(broker.url, reconnect=False) as connection:
        connection.channel().declare_queue("jobs")
    assert get(broker, "/healthz").status == 503


@pytest.mark.parametrize("path", PATHS)
def test_it_is_read_only_and_shows_no_body(broker, path):
    assert get(broker, path).status == 200
    assert "private" not in get(broker, path).text
    assert get(broker, path, method="HEAD").status == 200
    assert {get(broker, path, method=verb).status for verb in ("POST", "PUT", "DELETE")} == {405}


def test_a_probe_may_give_any_host(broker):
    for host in ("broker.internal:8000", "", "[x"):
        assert get(broker, "/healthz", Host=host).text == "ok\n"


@pytest.mark.parametrize("path", PATHS)
def test_a_strange_host_is_refused(broker, path):
    for host in ("other.example", "localhost.other.example:80", "127.0.0.1.example", "", "[x"):
        assert get(broker, path, Host=host).status == 421
    for host in ("localhost", "LOCALHOST:8000", "[::1]:80"):
        assert get(broker, path, Host=host).status == 200


@pytest.mark.parametrize("path", PATHS)
def test_away_from_loopback_it_wants_a_login(start, path):
    broker = start(status_port=0, status_host="0.0.0.0", users=USERS)
    for wrong in (None, "root:wrong", "root", "stranger:secret"):
        response = get(broker, path, wrong)
        assert (response.status, response.headers["WWW-Authenticate"][:5]) == (401, "Basic")
    assert get(broker, path, Authorization="Basic é").status == 401
    assert get(broker, path, "nowhere:secret").status == 403
    assert get(broker, path, "root:pass:wörd").status == 200
    assert get(broker, "/healthz").status == 200


@pytest.mark.parametrize("header", [{"Host": "Status.example"}, {"X-Forwarded-For": "192.0.2.1"}])
def test_through_a_proxy_it_wants_a_login_other_than_guest(start, header):
    broker = start(status_port=0, status_names=["status.example"], users=USERS)
    logins = None, "guest:guest", "root:pass:wörd"
    assert [get(broker, "/", login, **header).status for login in logins] == [401, 401, 200]


def test_a_user_sees_only_their_vhosts(start, eventually):
    broker = start(status_port=0, status_host="0.0.0.0", users=USERS, vhosts=["ann", "hidden"])
    with amqpg.Connection(broker.url.replace("%2F", "hidden"), name="hidden") as connection:
        channel = connection.channel()
        channel.declare_exchange("hidden")
        for queue in ("hidden", "hidden-idle"):
            channel.bind_queue(channel.declare_queue(queue), "hidden", queue)
        channel.consume("hidden-idle", print)
        channel.publish("hidden", "hidden")
        with amqpg.Connection(broker.url.replace("%2F", "ann")) as other:
            other.channel().declare_queue("visible")

        def read(path, login="ann:secret"):
            return json.loads(get(broker, path, login).text)

        eventually(lambda: any(read("/history.json", "root:pass:wörd")["ready"]))
        for path in ("/stats.json", "/metrics", "/definitions.json"):
            text = get(broker, path, "ann:secret").text
            assert ("visible" in text, "hidden" in text) == (True, False)
            assert "hidden" in get(broker, path, "root:pass:wörd").text
        assert not any(read("/stats.json")["messages"].values())
        assert not any(read("/history.json")["ready"] + read("/history.json")["published"])
        assert read("/definitions.json", "root:pass:wörd")["users"] == []


def test_the_applications_own_judges_decide(start):
    broker = start(
        status_port=0,
        status_host="0.0.0.0",
        vhosts=["a", "b"],
        authenticator=lambda login: login.password == "sesame",
        authorizer=lambda access: access.vhost == access.username,
    )
    assert get(broker, "/stats.json", "a:wrong").status == 401
    assert json.loads(get(broker, "/stats.json", "b:sesame").text)["vhosts"] == ["b"]


def test_a_broker_with_tls_takes_no_login_in_the_clear(start, tmp_path, capfd):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    broker = start(status_port=0, status_host="0.0.0.0", tls=BrokerTLS(tmp_path / "pem", port=0))
    assert broker.status_url.startswith("https://")
    assert get(broker, "/metrics", "guest:guest", context=context).status == 200
    with pytest.raises(ConnectionError):
        get(broker, "/metrics", "guest:guest")
    assert capfd.readouterr().err == ""
