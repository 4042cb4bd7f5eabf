"""Vhosts, users, permissions, policies, limits and definitions files."""

import json

import pika
import pytest

from tests.broker.management.conftest import EVERYTHING
from tests.support.management import API

NOT_FOUND = (404, "Object Not Found", "Not Found")


def name_of(api):
    return api.login.partition(":")[0]


def test_a_vhost_has_a_description_and_its_creator_may_use_it(api):
    assert api.put("vhosts/{v}", {"description": "the shop", "tags": "a,b"}) == 204
    shown = api.get("vhosts/{v}")
    assert (shown["name"], shown["description"], shown["tags"]) == (
        api.vhost,
        "the shop",
        ["a", "b"],
    )
    assert {"/", api.vhost} <= {row["name"] for row in api.get("vhosts")}
    assert api.get("vhosts/{v}/permissions") == [
        {"vhost": api.vhost, "user": "guest", **EVERYTHING}
    ]


def test_deleting_a_vhost_closes_its_connections(api, amqp):
    channel = amqp()
    api.declare("jobs")
    assert api.delete("vhosts/{v}") == 204
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="320"):
        channel.connection.sleep(30)
    for method in ("GET", "DELETE"):
        assert api.request(method, "vhosts/{v}").error == NOT_FOUND
    assert api.put("vhosts/{v}") == 201
    assert api.get("queues/{v}") == []


def test_a_user_is_created_changed_and_deleted(api, name):
    ann = name("ann")
    path = f"users/{ann}"
    assert api.request("PUT", path, {"password": "x"}).error[2] == "tags_not_present"
    assert api.put(path, {"password": "pass:wörd", "tags": "management,odd"}) == 201
    shown = api.get(path)
    assert shown in api.get("users") and shown in api.get("users/without-permissions")
    first_hash = shown.pop("password_hash")
    assert shown == {
        "name": ann,
        "tags": ["management", "odd"],
        "hashing_algorithm": "rabbit_password_hashing_sha256",
        "limits": {},
    }
    assert api.using(f"{ann}:pass:wörd").get("whoami")["tags"] == ["management", "odd"]
    assert api.put(path, {"password": "new", "tags": ["management"]}) == 204
    assert api.using(f"{ann}:pass:wörd").request("GET", "whoami").status == 401
    api.put(path, {"password_hash": first_hash, "tags": "management"})
    assert api.using(f"{ann}:pass:wörd").get("whoami")["name"] == ann
    assert api.post("users/bulk-delete", {"users": [ann]}) == 204
    for method in ("GET", "DELETE"):
        assert api.request(method, path).error == NOT_FOUND


def test_permissions_take_effect_on_an_open_channel(api, amqp, user):
    app = user("", permissions=None)
    path, patterns = f"permissions/{{v}}/{name_of(app)}", EVERYTHING | {"configure": "^app"}
    assert api.request("GET", path).error == NOT_FOUND
    assert [api.put(path, each) for each in (EVERYTHING, EVERYTHING)] == [201, 204]
    channel = amqp(app)
    channel.queue_declare("before", durable=True)
    api.put(path, patterns)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="403"):
        channel.queue_declare("after", durable=True)
    expected = {"user": name_of(app), "vhost": api.vhost, **patterns}
    assert [api.get(path)] == api.get(f"users/{name_of(app)}/permissions") == [expected]
    assert expected in api.get("permissions")
    assert api.delete(path) == 204
    assert api.get(f"users/{name_of(app)}/permissions") == []


def test_bad_permissions(api):
    for path in ("permissions/{v}/nobody", "permissions/nowhere/guest"):
        answer = api.request("PUT", path, EVERYTHING)
        assert answer.error == (400, "bad_request", "vhost_or_user_not_found")
    answer = api.request("PUT", "permissions/{v}/guest", {"write": ""})
    assert answer.error == (400, "bad_request", "[{key_missing,configure},{key_missing,read}]")
    assert api.request("PUT", "permissions/{v}/guest", EVERYTHING | {"read": "("}).status == 400
    assert api.get("permissions/{v}/guest")["read"] == ".*"
    assert api.request("GET", "users/nobody/permissions").error == NOT_FOUND


def test_topic_permissions(api, user):
    app = user("management")
    path = f"topic-permissions/{{v}}/{name_of(app)}"
    entry = {"exchange": "amq.topic", "write": "^mine", "read": ".*"}
    assert api.put(path, entry) == 201
    expected = [{"user": name_of(app), "vhost": api.vhost, **entry}]
    assert api.get(path) == api.get("vhosts/{v}/topic-permissions") == expected
    assert app.publish("mine.1", exchange="amq.topic") is False
    with pytest.raises(AssertionError, match="ACCESS_REFUSED"):
        app.publish("yours.1", exchange="amq.topic")
    assert api.delete(f"{path}/amq.topic") == 204
    assert api.request("GET", path).error == NOT_FOUND


@pytest.mark.parametrize("section", ["policies", "operator-policies"])
def test_a_policy_applies_to_a_queue_that_holds_messages(api, section, eventually):
    api.declare("jobs")
    for payload in "abc":
        api.publish("jobs", payload)
    path = f"{section}/{{v}}/short"
    policy = {"pattern": "^jobs$", "definition": {"max-length": 1}, "apply-to": "queues"}
    assert [api.put(path, policy) for _ in range(2)] == [201, 204]
    expected = {"vhost": api.vhost, "name": "short", "priority": 0, **policy}
    assert [api.get(path)] == api.get(f"{section}/{{v}}") == [expected]
    field = "policy" if section == "policies" else "operator_policy"
    eventually(lambda: api.get("queues/{v}/jobs").get(field) == "short")
    assert api.get("queues/{v}/jobs")["effective_policy_definition"] == {"max-length": 1}
    assert api.payloads("jobs") == ["c"]
    assert api.delete(path) == 204
    assert api.request("GET", path).error == api.request("DELETE", path).error == NOT_FOUND


def test_bad_policies(api):
    good = {"pattern": "", "definition": {"max-length": 1}}
    for bad in ({"pattern": "("}, {"definition": {"odd": 1}}, {"definition": {"max-length": -1}}):
        assert api.request("PUT", "policies/{v}/p", good | bad).error[:2] == (400, "bad_request")
    answer = api.request("PUT", "policies/{v}/p", {})
    assert answer.error[2] == "[{key_missing,pattern},{key_missing,definition}]"
    answer = api.request("PUT", "policies/nowhere/p", good)
    assert answer.error == (404, "not_found", "vhost_not_found")
    assert api.get("policies/{v}") == []


def test_limits(api, user):
    assert api.put("vhost-limits/{v}/max-queues", {"value": 1}) == 204
    assert api.get("vhost-limits/{v}") == [{"vhost": api.vhost, "value": {"max-queues": 1}}]
    [parameter] = api.get("parameters/vhost-limits/{v}")
    assert (parameter["name"], parameter["value"]) == ("limits", {"max-queues": 1})
    api.declare("one")
    assert api.request("PUT", "queues/{v}/two", {"durable": True}).status == 400
    assert api.request("PUT", "vhost-limits/{v}/odd", {"value": 1}).status == 400
    assert api.delete("vhost-limits/{v}/max-queues") == 204
    assert api.declare("two") == 201

    app = name_of(user(""))
    assert api.put(f"user-limits/{app}/max-channels", {"value": 5}) == 204
    assert api.get(f"user-limits/{app}") == [{"user": app, "value": {"max-channels": 5}}]
    assert api.get(f"users/{app}")["limits"] == {"max-channels": 5}
    assert api.delete(f"user-limits/{app}/max-channels") == 204
    assert api.get(f"user-limits/{app}") == []


def test_global_parameters(api, name):
    parameter = {"name": name(), "value": {"a": [1]}}
    path = f"global-parameters/{parameter['name']}"
    assert api.put(path, parameter) == 201
    assert api.get(path) == parameter and parameter in api.get("global-parameters")
    assert api.delete(path) == 204
    assert api.request("GET", path).error == NOT_FOUND


def test_one_vhosts_definitions_go_into_another(api, name):
    api.declare("jobs", x_max_length=5)
    api.put("exchanges/{v}/shop", {"type": "topic", "durable": True})
    api.post("bindings/{v}/e/shop/q/jobs", {"routing_key": "order.#"})
    api.put("policies/{v}/ttl", {"pattern": "", "definition": {"message-ttl": 60000}})
    exported = api.get("definitions/{v}")
    assert [queue["name"] for queue in exported["queues"]] == ["jobs"]
    for policy in exported["policies"]:
        policy.pop("vhost", None)

    other = API(api.url, vhost=name())
    other.put("vhosts/{v}")
    assert other.post("definitions/{v}", exported) == 204
    assert other.publish("order.new", exchange="shop")
    assert [policy["name"] for policy in other.get("policies/{v}")] == ["ttl"]
    other.delete("vhosts/{v}")


def test_all_definitions_go_out_and_come_back_as_an_upload(api, user):
    app = user("management")
    api.declare("jobs")
    exported = api.get("definitions")
    api.delete("vhosts/{v}")
    api.delete(f"users/{name_of(app)}")
    form = (
        '--cut\r\nContent-Disposition: form-data; name="file"; filename="d.json"\r\n'
        f"Content-Type: application/json\r\n\r\n{json.dumps(exported)}\r\n--cut--\r\n"
    )
    headers = {"Content-Type": "multipart/form-data; boundary=cut"}
    assert api.request("POST", "definitions", form, headers).status in (201, 204)
    assert app.publish("jobs")


def test_bad_definitions(api):
    status, _, reason = api.request("POST", "definitions", b'{"queues": [').error
    assert (status, reason[:20]) == (400, "failed_to_parse_json")
    queues = [{"name": "jobs", "vhost": "nowhere", "durable": True}]
    answer = api.request("POST", "definitions", {"queues": queues})
    assert answer.status == 400 and "nowhere" in str(answer.json["reason"])
