"""What is stored, what belongs to a file or an option, and when there is a guest."""

import json
import os
import subprocess
import sys

import pytest

from amqpg.broker import BrokerError, User
from amqpg.broker.store import check
from tests.support.management import API
from tests.support.peer import ChannelClosed, ConnectionClosed, Peer
from tests.support.waiting import eventually

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
ADMIN = User("admin", "secret", tags=("administrator",))
NEW_USER = {"password": "secret", "tags": "administrator"}


def logs_in(broker, name, password="secret", vhost="/"):
    with Peer(broker.url) as peer:
        try:
            peer.open(vhost, response=f"\0{name}\0{password}".encode())
        except ConnectionClosed:
            return False
    return True


def add_user(api, name):
    api.put(f"users/{name}", NEW_USER)
    api.put(f"permissions/%2F/{name}", EVERYTHING)


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def write(tmp_path):
    """Writes the definitions file with these users, and returns its path."""

    def write(*names, **sections):
        users = [{"name": name, **NEW_USER} for name in names]
        permissions = [{"user": name, "vhost": "/", **EVERYTHING} for name in names]
        document = {"vhosts": [], "users": users, "permissions": permissions} | sections
        (tmp_path / "definitions.json").write_text(json.dumps(document))
        return tmp_path / "definitions.json"

    return write


@pytest.fixture(params=["restart", "reload_definitions"])
def anew(request):
    return lambda broker: getattr(broker, request.param)()


def in_order(document):
    return {k: sorted(map(str, v)) if isinstance(v, list) else v for k, v in document.items()}


def fill(api):
    api.put("vhosts/v", {"description": "déjà", "tags": "a,b", "default_queue_type": "quorum"})
    api.put("vhosts/%2F", {"default_queue_type": "quorum"})
    api.put("users/app", NEW_USER)
    api.put("permissions/v/app", EVERYTHING)
    api.put("topic-permissions/v/app", {"exchange": "amq.topic", "write": "^a", "read": ""})
    for length in (9, 2):
        api.put("policies/v/p", {"pattern": "", "definition": {"max-length": length}})
    api.put("operator-policies/v/p", {"pattern": "", "definition": {"message-ttl": 600_000}})
    api.put("vhost-limits/v/max-queues", {"value": 5})
    api.put("user-limits/app/max-channels", {"value": 5})
    api.put("cluster-name", {"name": "shop"})
    api.put("queues/v/q", {"durable": True})
    api.put("vhosts/gone")
    api.put("queues/gone/q", {"durable": True})
    api.delete("vhosts/gone")


def test_every_kind_of_definition_is_on_disk_before_the_answer(ours, data):
    serve = [sys.executable, "-m", "amqpg", "serve", "--port=0", "--management-port=0", "--json"]
    with subprocess.Popen([*serve, "--data-dir", data], stdout=subprocess.PIPE) as process:
        try:
            api = API(json.loads(process.stdout.readline())["management_url"])
            fill(api)
            before = api.get("definitions")
        finally:
            process.kill()
    once = ["policies", "operator_policies", "vhost_limits", "user_limits", "global_parameters"]
    counts = dict.fromkeys([*once, "permissions", "topic_permissions"], 1)
    assert check(data).definitions == counts | {"vhosts": 2, "users": 2}
    broker, api = ours(data)
    for _ in range(2):  # from the log, and then from the manifest
        assert in_order(api.get("definitions")) == in_order(before)
        broker.restart()
    assert logs_in(broker, "app", vhost="v")


def test_export_has_the_stored_definitions(ours, data):
    broker, api = ours(data)
    fill(api)
    running = broker.export_definitions()
    broker.stop()
    command = [sys.executable, "-m", "amqpg", "export", "--data-dir", data]
    stopped = json.loads(subprocess.check_output(command))
    assert in_order(stopped) == in_order(running)
    assert [user["name"] for user in stopped["users"]] == ["app"]


def test_a_change_that_cannot_be_synced_is_answered_with_an_error(ours, data, monkeypatch):
    def fail(descriptor):
        raise OSError(5, "Input/output error")

    _, api = ours(data)
    monkeypatch.setattr(os, "fdatasync", fail)
    assert api.request("PUT", "users/first", NEW_USER).status >= 500
    assert api.request("PUT", "users/second", NEW_USER).status >= 500
    assert api.request("GET", "users/second").status == 404


def test_a_policy_is_in_force_before_a_stored_message_expires(ours, data, connect):
    broker, api = ours(data, close_timeout=0.01)
    keys = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
    api.put("policies/%2F/p", {"pattern": "^q$", "definition": keys})
    channel = connect(broker).open().channel(confirm=True)
    channel.declare("dead", durable=True)
    channel.declare("q", durable=True)
    channel.consume("q")
    channel.fill("q", "1", expiration="0")  # held by the consumer, so it expires at the next start
    channel.receive()
    broker.restart()
    eventually(lambda: [message.body for message in broker.peek("dead")] == [b"1"])


# The default guest


def test_guest_stays_until_it_is_deleted_and_then_never_comes_back(ours, data):
    broker, api = ours(data)
    add_user(api, "admin")
    broker.restart()
    assert logs_in(broker, "guest", "guest")
    api.delete("users/guest")
    broker.restart()
    assert (logs_in(broker, "guest", "guest"), logs_in(broker, "admin")) == (False, True)


@pytest.mark.parametrize("had_guest", [True, False])
def test_guest_does_not_come_back_beside_stored_users_when_the_option_goes(ours, data, had_guest):
    if had_guest:
        broker, api = ours(data)
        add_user(api, "early")
        broker.stop()
    broker, api = ours(data, users=[ADMIN])
    assert not logs_in(broker, "guest", "guest")
    add_user(api.using("admin:secret"), "app")
    broker.stop()
    broker, _ = ours(data)
    assert [logs_in(broker, name) for name in ("admin", "app")] == [False, True]
    assert not logs_in(broker, "guest", "guest")


def test_changes_to_guest_are_stored(ours, data):
    broker, api = ours(data)
    api.put("vhosts/open")
    api.delete("permissions/%2F/guest")
    api.put("users/guest", NEW_USER)
    broker.restart()
    assert not logs_in(broker, "guest", "guest", "open")
    assert [logs_in(broker, "guest", vhost=vhost) for vhost in ("/", "open")] == [False, True]


# What a file gives


def test_a_user_taken_out_of_the_file_is_gone_with_all_that_was_theirs(ours, data, write, anew):
    broker, api = ours(data, definitions=write("admin", "app"))
    api = api.using("admin:secret")
    add_user(api, "stored")
    api.put("users/app", {"password": "changed", "tags": ""})
    api.put("vhosts/v")
    api.put("permissions/v/app", EVERYTHING)
    assert logs_in(broker, "app", "changed", "v")
    write("admin")
    anew(broker)
    assert sorted(user["name"] for user in api.get("users")) == ["admin", "stored"]
    write("admin", "app")
    anew(broker)
    assert [logs_in(broker, "app", vhost=vhost) for vhost in ("/", "v")] == [True, False]


def test_the_file_takes_back_what_it_gives(ours, data, write, anew, caplog):
    policy = {"vhost": "/", "name": "p", "pattern": "", "definition": {"max-length": 1}}
    broker, api = ours(data, definitions=write("admin", "app", policies=[policy]))
    api = api.using("admin:secret")
    api.delete("users/app")
    api.put("policies/%2F/p", policy | {"definition": {"max-length": 2}})
    assert "policies (vhost '/', name 'p') comes from the definitions file" in caplog.text
    anew(broker)
    assert logs_in(broker, "app")
    assert api.get("policies/%2F/p")["definition"] == {"max-length": 1}
    write("admin")
    anew(broker)
    assert api.get("policies") == []


def test_a_vhost_taken_out_of_the_file_stays_only_if_it_holds_something(ours, data, write, anew):
    vhosts, queues = [{"name": "empty"}, {"name": "used"}], [{"vhost": "used", "name": "q"}]
    broker, _ = ours(data, definitions=write("admin", vhosts=vhosts, queues=queues))
    write("admin")
    anew(broker)
    assert sorted(broker.stats()["vhosts"]) == ["/", "used"]
    assert [queue["name"] for queue in broker.stats()["queues"]] == ["q"]


def test_a_reload_reaches_open_connections_and_closes_only_a_removed_users(ours, write, connect):
    broker, _ = ours(definitions=write("stays", "goes", queues=[{"vhost": "/", "name": "q"}]))
    stays, goes = (
        connect(broker).open(response=f"\0{name}\0secret".encode()).channel(confirm=True)
        for name in ("stays", "goes")
    )
    stays.fill("q", "123")
    policy = {"vhost": "/", "name": "p", "pattern": "", "definition": {"max-length": 1}}
    permission = {"user": "stays", "vhost": "/", **EVERYTHING, "write": ""}
    write("stays", policies=[policy], permissions=[permission])
    broker.reload_definitions()
    with pytest.raises(ConnectionClosed, match="320"):
        goes.receive()
    assert stays.bodies("q") == ["3"]
    with pytest.raises(ChannelClosed, match="403"):
        stays.fill("q", "4")


def test_a_bad_file_changes_nothing_at_a_reload(ours, write):
    queue = {"vhost": "/", "name": "q"}
    broker, _ = ours(definitions=write("app", queues=[queue]))
    before = broker.export_definitions()
    clash = [queue | {"name": "new"}, queue | {"auto_delete": True}]
    path = write("other", queues=clash)
    with pytest.raises(
        BrokerError, match=r"'auto_delete'.*delete it, or make the definitions agree"
    ):
        broker.reload_definitions()
    path.write_text("{")
    with pytest.raises(BrokerError, match="not valid JSON"):
        broker.reload_definitions()
    assert broker.export_definitions() == before


@pytest.mark.parametrize(
    "flaw",
    [
        {"queues": [{"vhost": "/", "name": "q", "arguments": {"x-message-ttl": "soon"}}]},
        {"queues": [{"vhost": "missing", "name": "q"}]},
        {"queues": [{"vhost": "/", "name": name} for name in "abc"]},
        {"permissions": [{"vhost": "/", "user": "missing", **EVERYTHING}]},
        {"permissions": [{"vhost": "/", "user": "new", **EVERYTHING, "read": "("}]},
        {"policies": [{"vhost": "/", "name": "p", "pattern": "", "definition": {"typo": 1}}]},
    ],
    ids=["argument", "vhost", "limit", "user", "pattern", "key"],
)
def test_an_import_with_a_flaw_changes_nothing(ours, flaw):
    _, api = ours()
    api.put("vhost-limits/%2F/max-queues", {"value": 2})
    before = api.get("definitions")
    sound = {
        "vhosts": [{"name": "new"}],
        "users": [{"name": "new", **NEW_USER}],
        "exchanges": [{"vhost": "/", "name": "x", "type": "direct"}],
    }
    assert api.request("POST", "definitions", sound | flaw).status == 400
    assert api.get("definitions") == before
