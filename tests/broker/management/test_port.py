"""The management port itself: where it listens, and what it does with hard requests."""

import datetime
import json
import socket
import ssl
import subprocess
import sys

import psutil
import pytest
import trustme

from amqpg.broker import Broker, BrokerError, BrokerTLS
from tests.support.management import API, message


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def test_it_is_off_unless_asked_for_and_then_on_loopback(start):
    before = listening()
    plain, managed = start(), start(management_port=0)
    ports = plain.port, managed.port, managed.management_port
    assert listening() - before == {("127.0.0.1", port) for port in ports}
    assert managed.management_url == f"http://127.0.0.1:{managed.management_port}/"
    with pytest.raises(BrokerError, match="management_port="):
        _ = plain.management_url
    managed.restart()
    assert managed.management_port == ports[2]
    assert API(managed.management_url).get("whoami")["name"] == "guest"
    managed.stop()
    assert listening() - before == {("127.0.0.1", plain.port)}


def test_a_bad_or_taken_port_leaves_nothing_open(start):
    with pytest.raises(BrokerError, match="management_port must be"):
        Broker.in_memory(management_port="15672")
    taken, before = start().port, listening()
    with pytest.raises(BrokerError, match="in use"):
        start(status_port=0, management_port=taken)
    assert listening() == before


def test_the_status_port_has_no_api_and_loads_none():
    source = (
        "import sys, http.client; from amqpg.broker import Broker\n"
        "with Broker.in_memory(port=0, status_port=0, io_thread=True) as broker:\n"
        "    client = http.client.HTTPConnection('127.0.0.1', broker.status_port)\n"
        "    client.request('GET', '/api/overview')\n"
        "    print(client.getresponse().status, {'werkzeug', 'rapidjson'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "404 set()\n"


def test_away_from_loopback_it_uses_the_brokers_certificate(start, tmp_path, monkeypatch):
    monkeypatch.setattr("amqpg.broker.http.server.is_loopback", lambda address: False)
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    ends = datetime.datetime.now() + datetime.timedelta(days=20)
    certificate = authority.issue_cert("127.0.0.1", not_after=ends)
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "broker.pem")
    broker = start(management_port=0, tls=BrokerTLS(tmp_path / "broker.pem", port=0))
    assert broker.management_url.startswith("https://")
    api = API(broker.management_url, tls=context)
    api.declare("jobs")
    assert api.publish("jobs", "x" * 200_000) and api.payloads("jobs") == ["x" * 200_000]
    listeners = {each["protocol"]: each["port"] for each in api.get("overview")["listeners"]}
    ports = broker.port, broker.tls_port, broker.management_port
    assert listeners == dict(zip(["amqp", "amqp/ssl", "https"], ports, strict=True))
    check = "health/checks/certificate-expiration"
    assert [api.request("GET", f"{check}/{n}/weeks").status for n in (2, 4)] == [200, 503]


def test_bodies_have_a_size_limit(ours):
    _, api = ours()
    body = json.dumps({"arguments": {"note": "x" * (1 << 20)}}).encode()
    for sent in (body, iter([body])):  # with its length, and in chunks
        answer = api.request("PUT", "queues/{v}/jobs", sent)
        assert answer.error == (413, "payload_too_large", "the body may have at most 1048576 bytes")
    for path in ("definitions", "exchanges/{v}/amq.direct/publish"):
        answer = api.request("POST", path, b"", {"Content-Length": str((32 << 20) + 1)})
        assert answer.status == 413
    assert api.get("queues") == []


def test_a_bad_body_is_named_and_changes_nothing(ours):
    _, api = ours()
    for body, cause in [
        (b'{"durable": true "a": 1}', "offset 17: Missing a comma"),
        (b'{"durable": true} {}', "must not be followed"),
        (b'{"durable": true}\0{', "not_json"),
        (b'{"arguments": {"a": NaN}}', "not_json"),
        (b'{"arguments": {"a": 1e999}}', "not_json"),
        (b'{"arguments": {"a": "\xff"}}', "not_json"),
        (b"[" * 4000, "not_json"),
        (b"[" * 100_000, "more than 5000 values"),
        (b'{"a":' * 100 + b"1" + b"}" * 100, "nested more than"),
        ({"arguments": {"a": [0] * 6000}}, "more than 5000 values"),
        ({"arguments": {"a": "x" * 200_000}}, "arguments take more than"),
        ({"arguments": {"a": 2**70}}, "arguments['a']"),
        ({"arguments": "none"}, "arguments must be an object"),
        ({"durable": 1}, "durable must be true or false"),
        ({"exclusive": True}, "over AMQP"),
    ]:
        status, error, reason = api.request("PUT", "queues/{v}/jobs", body).error
        assert (status, error) == (400, "bad_request") and cause in reason, body
    assert api.get("queues") == []


def test_commas_and_escapes_in_text_do_not_count_as_values(ours):
    _, api = ours()
    api.declare("jobs")
    text = '\\",[{x' * 100_000  # its period puts each of these at the end of some read
    assert api.publish("jobs", text) and api.payloads("jobs") == [text]


def test_each_entry_of_an_import_has_the_limits_of_a_put(ours):
    _, api = ours()
    queues = [{"name": "jobs", "vhost": "/"}]
    policy = {"name": "p", "vhost": "/", "pattern": "a" * 5000, "definition": {"max-length": 1}}
    assert "4096 characters" in api.request("PUT", "policies/{v}/p", policy).json["reason"]
    for more, cause in [
        ({"policies": [policy]}, "pattern has more than 4096 characters"),
        ({"users": [{"name": "ann", "tags": ["a"] * 6000}]}, "users[0] holds more than 5000"),
        ({"users": [{"name": "ann", "password": "a" * 2_000_000}]}, "users[0] holds more than"),
        ({"users": [0] * 2000}, "reading stopped after 1000 problems"),
        ({"users": [0] * 2_000_000}, "more than 2000000 values"),
    ]:
        assert cause in api.request("POST", "definitions", {"queues": queues, **more}).error[2]
    assert api.get("queues") == []


def test_a_body_as_editors_save_it_is_taken(ours):
    _, api = ours()
    assert api.put("queues/{v}/jobs", b'\xef\xbb\xbf{\r\n "durable": true\r\n}\r\n') == 201
    assert api.get("queues/{v}/jobs")["durable"]


def test_a_body_that_stops_short_changes_nothing(ours, monkeypatch, capfd):
    monkeypatch.setattr("amqpg.broker.http.server._VISIT_SECONDS", 0.2)
    broker, api = ours()
    login = api.headers()["Authorization"]
    head = f"PUT /api/vhosts/shop HTTP/1.1\r\nHost: localhost\r\nAuthorization: {login}\r\n"
    for rest in ["Content-Length: 9\r\n\r\n{}", "Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n"]:
        for hangs_up in (True, False):
            with socket.create_connection(("127.0.0.1", broker.management_port)) as client:
                client.sendall((head + rest).encode())
                if hangs_up:
                    client.shutdown(socket.SHUT_WR)
                assert client.makefile("rb").read()[:12] in (b"", b"HTTP/1.1 400")
    assert list(broker.stats()["vhosts"]) == ["/"]
    assert capfd.readouterr().err == ""


def test_a_message_over_the_brokers_limit_is_refused(ours):
    _, api = ours(max_message_size=1000)
    answer = api.request("POST", "exchanges/{v}/amq.direct/publish", message("", "x" * 500_000))
    assert answer.status == 400 and "larger than configured max size" in answer.json["reason"]


def test_head_and_doubled_slashes(ours):
    _, api = ours()
    answer = api.request("HEAD", "overview")
    assert (answer.status, answer.data) == (200, b"")
    client = api.connection()
    client.request("GET", "//api/whoami", headers=api.headers())
    assert client.getresponse().status == 200
    client.close()
