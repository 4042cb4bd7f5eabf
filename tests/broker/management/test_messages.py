import base64
import json
import socket
from datetime import datetime, timezone
from decimal import Decimal

import pika
import pytest

from tests.support.management import message

PUBLISH = "exchanges/{v}/amq.default/publish"
only_ours = pytest.mark.parametrize("kind", ["memory", "disk"])


@pytest.fixture(autouse=True)
def jobs(api):
    api.declare("jobs")


def test_a_published_message_reaches_a_client_with_its_properties(api, amqp):
    headers = {"n": 1, "deep": {"list": [1.5, True, "é"]}}
    properties = {"delivery_mode": 2, "priority": 3, "message_id": "m", "timestamp": 5}
    assert api.publish("jobs", "héllo", headers=headers, user_id="guest", odd=1, **properties)
    assert not api.publish("nobody")
    [shown] = api.fetch("jobs", ackmode="ack_requeue_true")
    assert shown == {
        "exchange": "",
        "routing_key": "jobs",
        "redelivered": False,
        "message_count": 0,
        "properties": {"headers": headers, "user_id": "guest", **properties},
        "payload": "héllo",
        "payload_bytes": 6,
        "payload_encoding": "string",
    }
    method, got, body = amqp().basic_get("jobs")
    assert (body, method.redelivered, got.headers["n"]) == ("héllo".encode(), True, 1)
    assert {name: getattr(got, name) for name in properties} == properties


def test_binary_payloads_travel_in_base64(api):
    body = bytes(range(256)) * 2000
    encoded = base64.b64encode(body).decode()
    assert api.post(PUBLISH, message("jobs", encoded, payload_encoding="base64"))["routed"]
    [whole] = api.fetch("jobs", ackmode="ack_requeue_true")
    assert (whole["payload_encoding"], base64.b64decode(whole["payload"])) == ("base64", body)
    [cut] = api.fetch("jobs", count="1", truncate=2, encoding="base64")
    assert (cut["payload"], cut["payload_bytes"]) == ("AAE=", len(body))


def test_long_text_comes_back_whole(api):
    text = '€"\n😀' * 60_000
    api.publish("jobs", text)
    api.publish("jobs", "")
    assert api.payloads("jobs") == [text, ""]


@pytest.mark.parametrize(
    ("ackmode", "left", "dead"),
    [
        ("ack_requeue_true", "abc", ""),
        ("reject_requeue_true", "abc", ""),
        ("ack_requeue_false", "c", ""),
        ("reject_requeue_false", "c", "ab"),
    ],
)
def test_what_becomes_of_messages_that_were_got(api, eventually, ackmode, left, dead):
    api.declare("work", x_dead_letter_exchange="", x_dead_letter_routing_key="jobs")
    for letter in "abc":
        api.publish("work", letter)
    got = api.fetch("work", 2, ackmode)
    assert [(m["payload"], m["message_count"]) for m in got] == [("a", 2), ("b", 1)]
    eventually(lambda: api.payloads("jobs", ackmode="ack_requeue_true") == list(dead))
    assert api.payloads("work") == list(left)


def test_refused_publishes(api):
    api.declare("full", x_max_length=0, x_overflow="reject-publish")
    api.put("exchanges/{v}/inner", {"type": "fanout", "internal": True})
    for path, body, reason in [
        (PUBLISH, message("full"), "rejected Unable to publish message"),
        (PUBLISH, {"payload": "x"}, "{key_missing,routing_key}"),
        (
            PUBLISH,
            message("jobs", properties={"user_id": "x"}),
            "406 PRECONDITION_FAILED - user_id",
        ),
        (PUBLISH, message("jobs", properties={"expiration": "x"}), "invalid expiration 'x'"),
        (PUBLISH, message("jobs", properties={"delivery_mode": "2"}), "delivery_mode"),
        (PUBLISH, message("jobs", 5), "payload"),
        (PUBLISH, message("jobs", "!", payload_encoding="base64"), "base64"),
        (PUBLISH, message("jobs", payload_encoding="hex"), "encoding"),
        ("exchanges/{v}/inner/publish", message(""), "403 ACCESS_REFUSED - cannot publish to int"),
    ]:
        status, error, text = api.request("POST", path, body).error
        assert (status, error) == (400, "bad_request") and reason in str(text)
    assert api.fetch("jobs") == []


def test_refused_gets(api):
    api.publish("jobs")
    good = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}
    for body in ({}, good | {"count": "many"}, good | {"encoding": "hex"}):
        assert api.request("POST", "queues/{v}/jobs/get", body).status == 400
    assert api.request("POST", "queues/{v}/none/get", good).error[:2] == (404, "not_found")
    assert api.fetch("jobs", count=0) == []
    assert api.payloads("jobs") == ["hello"]


@only_ours
def test_headers_that_json_has_no_type_for(api, amqp):
    when = datetime(2020, 1, 1, tzinfo=timezone.utc)
    headers = {"raw": b"\xff", "text": b"ok", "when": when, "price": Decimal("1.5"), "none": None}
    channel = amqp()
    channel.confirm_delivery()
    channel.basic_publish("", "jobs", b"", pika.BasicProperties(headers=headers))
    assert api.fetch("jobs")[0]["properties"]["headers"] == {
        "raw": "Not UTF-8, base64 is: /w==",
        "text": "ok",
        "when": 1577836800,
        "price": 1.5,
        "none": None,
    }


@only_ours
def test_an_alarm_refuses_publishes_and_lets_gets_drain(api, alarm):
    api.publish("jobs")
    with alarm():
        answer = api.request("POST", PUBLISH, message("jobs"))
        assert answer.status == 503 and "low on memory" in answer.json["reason"]
        assert api.payloads("jobs") == ["hello"]


@only_ours
def test_a_caller_who_hangs_up_during_a_get_loses_nothing(api, amqp, eventually):
    channel = amqp()
    channel.confirm_delivery()
    for _ in range(30):
        channel.basic_publish("", "jobs", b"x" * 1_000_000)
    client = api.connection()
    client.connect()
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    body = json.dumps({"count": 30, "ackmode": "ack_requeue_false", "encoding": "auto"})
    client.request(
        "POST", f"/api/queues/{api.vhost.replace('/', '%2F')}/jobs/get", body, api.headers()
    )
    eventually(lambda: api.get("queues/{v}/jobs")["messages_unacknowledged"])
    client.close()
    eventually(lambda: api.get("queues/{v}/jobs")["messages_ready"] == 30)


@pytest.mark.parametrize("kind", ["disk"])
def test_publishes_and_gets_outlast_a_restart(api, server):
    for payload in "ab":
        api.publish("jobs", payload, delivery_mode=2)
    assert api.payloads("jobs", count=1) == ["a"]
    server.restart()
    assert api.payloads("jobs") == ["b"]
