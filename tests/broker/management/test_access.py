"""Logins, and what tags and permissions let a user see and do."""

import logging

import pytest

from amqpg.broker import User
from tests.support.management import API, escaped, message
from tests.support.peer import ConnectionClosed

TAGS = ["management", "policymaker", "monitoring", "administrator"]
POLICY = {"pattern": "^none$", "definition": {"max-length": 1}}
GET = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}


def test_every_request_needs_a_login(api, user):
    for path in ("overview", "whoami", "health/checks/alarms", "aliveness-test/{v}", "definitions"):
        answer = api.using(None).request("GET", path)
        assert (answer.status, answer.phrase) == (401, "Unauthorized")
        assert answer.headers["WWW-Authenticate"].startswith("Basic ")
    for login in ("guest:wrong", "nobody:guest", "guest:"):
        assert api.using(login).request("GET", "whoami").status == 401
    answer = user("").request("GET", "whoami")
    assert answer.error == (401, "not_authorised", "Not management user")


def test_what_each_tag_may_do(api, user, name):
    users = [user(tag) for tag in TAGS]
    everyone, administrator = TAGS, ["administrator"]
    for method, path, body, allowed in [
        ("GET", "overview", None, everyone),
        ("GET", "queues/{v}", None, everyone),
        ("GET", "policies/{v}", None, everyone),
        ("GET", "vhost-limits/{v}", None, everyone),
        ("GET", "health/checks/alarms", None, everyone),
        ("PUT", "queues/{v}/jobs", {"durable": True}, everyone),
        ("GET", "nodes", None, ["monitoring", "administrator"]),
        ("PUT", "policies/{v}/p", POLICY, ["policymaker", "administrator"]),
        ("GET", "parameters", None, ["policymaker", "administrator"]),
        ("GET", "users", None, administrator),
        ("GET", "users/guest", None, administrator),
        ("GET", "permissions", None, administrator),
        ("GET", "definitions", None, administrator),
        ("POST", "definitions/{v}", {"queues": []}, administrator),
        ("PUT", "vhosts/{v}", {}, administrator),
        ("PUT", "operator-policies/{v}/p", POLICY, administrator),
        ("PUT", "vhost-limits/{v}/max-queues", {"value": 9}, administrator),
        ("PUT", "cluster-name", {"name": "shop"}, administrator),
        ("PUT", f"users/{name()}", {"password": "x", "tags": "administrator"}, administrator),
        ("DELETE", "permissions/{v}/guest", None, administrator),
    ]:
        statuses = [each.request(method, path, body).status for each in users]
        got = [status if status >= 300 else "done" for status in statuses]
        assert got == ["done" if tag in allowed else 401 for tag in TAGS], (method, path)


@pytest.mark.parametrize("tag", ["management", "policymaker"])
def test_a_vhost_without_permissions_is_hidden(api, user, tag, rabbitmq_version):
    refusals = (401, 404) if rabbitmq_version >= (4, 0) else (401,)
    api.declare("jobs")
    api.put("policies/{v}/p", POLICY)
    stranger = user(tag, permissions=None)
    for path in ("vhosts", "queues", "exchanges", "bindings", "policies", "consumers"):
        assert stranger.get(path) == []
    for method, path, body in [
        ("GET", "queues/{v}", None),
        ("GET", "queues/{v}/jobs", None),
        ("GET", "queues/{v}/none", None),
        ("GET", "queues/{v}/jobs/bindings", None),
        ("GET", "exchanges/{v}/amq.topic", None),
        ("GET", "policies/{v}", None),
        ("DELETE", "queues/{v}/jobs", None),
        ("POST", "queues/{v}/jobs/get", GET),
        ("POST", "exchanges/{v}/amq.default/publish", message("jobs")),
        ("PUT", "policies/{v}/p", POLICY),
    ]:
        assert stranger.request(method, path, body).status in refusals, (method, path)


def test_an_administrator_sees_every_vhost_but_needs_permissions_to_act(api, user):
    api.declare("jobs")
    api.publish("jobs")
    outsider = user("administrator", permissions=None)
    assert [queue["name"] for queue in outsider.get("queues/{v}")] == ["jobs"]
    for method, path in [("PUT", "new"), ("DELETE", "jobs/contents"), ("POST", "jobs/get")]:
        assert outsider.request(method, "queues/{v}/" + path, GET).status == 401
    assert api.payloads("jobs") == ["hello"]


def test_a_monitor_sees_every_vhosts_totals(api, user):
    assert api.vhost in [vhost["name"] for vhost in user("monitoring", None).get("vhosts")]


def test_permissions_decide_within_a_vhost(api, user):
    api.declare("jobs")
    api.publish("jobs")
    app = user("management", dict.fromkeys(["configure", "write", "read"], "^app"))
    assert app.declare("app.jobs") == 201
    for method, path, status in [
        ("PUT", "queues/{v}/other", 401),
        ("DELETE", "queues/{v}/jobs", 401),
        ("DELETE", "queues/{v}/jobs/contents", 401),
        ("POST", "queues/{v}/jobs/get", 401),
        ("POST", "bindings/{v}/e/amq.topic/q/app.jobs", 401),
        ("POST", "exchanges/{v}/amq.default/publish", 400),
    ]:
        assert app.request(method, path, GET | message("jobs")).status == status, path
    assert api.payloads("jobs") == ["hello"]


def test_other_users_connections_take_a_tag(api, amqp, user, eventually):
    owner, other, monitor = user("management"), user("management"), user("monitoring")
    api.declare("jobs")
    amqp(owner).basic_consume("jobs", lambda *_: None)
    for path in ("connections", "channels", "consumers"):
        eventually(lambda path=path: len(owner.get(path)) == 1)
        assert other.get(path) == [] and monitor.get(path) != []
    path = f"connections/{escaped(owner.get('connections')[0]['name'])}"
    assert [each.request("GET", path).status for each in (other, monitor)] == [401, 200]
    statuses = [each.request("DELETE", path).status for each in (other, monitor, owner)]
    assert statuses == [401, 401, 204]


# What only our broker promises


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://127.0.0.1:1"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Referer": "http://other.example/page"},
    ],
    ids=str,
)
def test_another_site_cannot_use_a_visitors_login(ours, headers):
    _, api = ours()
    api.declare("jobs")
    api.publish("jobs")
    form = headers | {"Content-Type": "text/plain"}
    for method, path in [("POST", "queues/{v}/jobs/get"), ("GET", "users"), ("OPTIONS", "users")]:
        answer = api.request(method, path, GET, form)
        assert answer.status == 403 and "Access-Control-Allow-Origin" not in answer.headers
    assert api.payloads("jobs") == ["hello"]


def test_its_own_pages_may_ask_also_behind_a_proxy(ours):
    _, api = ours(users=[User("root", "secret", tags=("administrator",))])
    api = api.using("root:secret")
    for headers in [
        {"Sec-Fetch-Site": "none"},
        {"Sec-Fetch-Site": "same-origin", "Origin": "https://mq.example"},
        {"Origin": api.url.rstrip("/")},
        {"Origin": "http://mq.example", "X-Forwarded-Host": "mq.example"},
        {"Host": "mq.default.svc:15672"},
    ]:
        assert api.request("PUT", "vhosts/shop", {}, headers).status < 300


def test_guest_must_really_be_on_this_machine(ours):
    _, api = ours()
    for headers in ({"X-Forwarded-For": "192.0.2.1"}, {"Host": "rebound.example"}):
        assert api.request("GET", "whoami", headers=headers).status == 401


def test_the_applications_hooks_decide_here_too(ours):
    _, api = ours(
        users=[User("ann", tags=("management",))],
        authenticator=lambda login: login.password == "token",
        authorizer=lambda access: access.name != "secrets",
    )
    assert api.using("ann:wrong").request("GET", "whoami").status == 401
    assert api.using("bob:token").request("GET", "whoami").json["reason"] == "Not management user"
    assert api.using("ann:token").declare("jobs") == 201
    assert api.using("ann:token").request("PUT", "queues/{v}/secrets").status == 401


def test_deleting_a_user_whom_the_authenticator_admits_shuts_them_out(ours, connect, tmp_path):
    def log_in(user):
        return connect(broker).open(response=f"\0{user}\0token".encode()).channel()

    broker, api = ours(
        tmp_path,
        close_timeout=0.1,
        users=[User("root", tags=("administrator",))],
        authenticator=lambda login: login.password == "token",
    )
    api = api.using("root:token")
    api.put("users/ann", {"password_hash": "", "tags": ""})
    api.put("permissions/{v}/ann", {"configure": "^ann$", "write": "", "read": ""})
    log_in("ann").declare("ann")
    assert api.request("DELETE", "users/ann").status == 204
    exported = api.request("GET", "definitions").json
    assert [name for name, entries in exported.items() if "'ann'" in str(entries)] == ["queues"]
    with pytest.raises(ConnectionClosed, match="530"):
        log_in("ann")
    log_in("bob").declare("anything")

    broker.restart()
    with pytest.raises(ConnectionClosed, match="530"):
        log_in("ann")
    api = API(broker.management_url).using("root:token")
    api.put("users/ann", {"password_hash": "", "tags": ""})
    api.put("permissions/{v}/ann", {"configure": "^ann$", "write": "", "read": ""})
    log_in("ann").declare("ann")


def test_changes_are_logged_with_their_user_and_secrets_never(ours, caplog):
    caplog.set_level(logging.DEBUG)
    broker, api = ours(users=[User("root", "hush-1", tags=("administrator",))])
    api = api.using("root:hush-1")
    for method, path, body, subject in [
        ("PUT", "users/ann", {"password": "hush-2", "tags": ""}, "'ann'"),
        ("PUT", "vhosts/shop", {}, "'shop'"),
        ("PUT", "policies/{v}/short", POLICY, "'short'"),
        ("PUT", "global-parameters/key", {"value": "hush-3"}, "'key'"),
        ("PUT", "queues/{v}/two%0Alines", {}, "'two\\nlines'"),
        ("POST", "bindings/{v}/e/amq.fanout/q/two%0Alines", {}, "'amq.fanout'"),
        ("POST", "exchanges/{v}/amq.fanout/publish", message("", "hush-4"), "'amq.fanout'"),
        ("POST", "queues/{v}/two%0Alines/get", GET, "ack_requeue_false"),
        ("DELETE", "queues/{v}/two%0Alines/contents", None, "purged"),
        ("POST", "definitions", {"users": [{"name": "b", "password": "hush-5"}]}, "imported"),
        ("DELETE", "users/b", None, "'b'"),
    ]:
        before = len(caplog.messages)
        assert api.request(method, path, body).status < 300
        assert [line for line in caplog.messages[before:] if "'root'" in line and subject in line]
    API(broker.management_url, login="ann:hush-6").request("GET", "whoami")
    api.request("PUT", "users/ann", b'{"password": "hush-7",,')
    assert "refused the management login of 'ann'" in caplog.text
    assert "hush" not in caplog.text
    assert api.get("users/ann")["password_hash"] not in caplog.text
