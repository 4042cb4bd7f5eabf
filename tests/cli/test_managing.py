"""The commands that use the management API, on our broker and on RabbitMQ."""

import json

import pytest
from click.testing import CliRunner

import amqpg
from amqpg.broker import Broker
from amqpg.cli import main
from tests.broker.management.conftest import rabbitmq  # noqa: F401 (it has the plugin)
from tests.support.management import API


@pytest.fixture
def server(kind, request):
    if kind == "rabbitmq":
        yield request.getfixturevalue("rabbitmq")
    else:
        with Broker.in_memory(port=0, management_port=0) as broker:
            yield broker


@pytest.fixture
def url(server):
    return server.url


@pytest.fixture
def cli(server):
    def cli(*arguments, code=0, **env):
        env = {"AMQP_URL": server.url, "AMQP_API_URL": server.management_url} | env
        result = CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return cli


def test_a_queue_is_listed_purged_and_deleted(cli, channel, name, depth, eventually):
    queue = channel.declare_queue(name("a/b ?é")).name
    channel.publish("", queue, "1")
    row = [*queue.split(), "classic", "1", "0", "0", "-"]
    eventually(lambda: row in map(str.split, cli("list", "queues").splitlines()))
    assert "give --yes to discard 1 message of" in cli("purge", queue, code=2)
    assert "with 1 message" in cli("delete", "queue", queue, code=2)
    assert depth(queue) == 1
    cli("purge", queue, "--yes")
    assert depth(queue) == 0
    cli("delete", "queue", queue, "--yes")
    assert "Not Found" in cli("purge", queue, "--yes", code=1)


def test_one_binding_is_removed(cli, channel, filled):
    queue = filled()
    for key, arguments in ("a b/#", {"n": 1}), ("a b/#", {"n": 2}), ("", None):
        channel.bind_queue(queue, "amq.topic", key, arguments=arguments)
    assert "found 2 bindings" in cli("unbind", "amq.topic", queue, "-k", "a b/#", code=1)
    cli("unbind", "amq.topic", queue, "-k", "a b/#", "--arguments", '{"n": 1}')
    cli("unbind", "amq.topic", queue, "-k", "")
    bindings = json.loads(cli("list", "bindings", "--json"))
    left = [b["arguments"] for b in bindings if b["destination"] == queue and b["source"]]
    assert left == [{"n": 2}]


def test_a_consumers_connection_is_found_and_closed(cli, url, filled, eventually):
    queue = filled()
    with amqpg.Connection(url, name="worker\x1b", reconnect=False) as connection:
        connection.channel().consume(queue, print)
        eventually(lambda: queue in cli("list", "consumers", "--all-vhosts"))
        eventually(lambda: r"worker\x1b" in cli("list", "connections"))
        (row,) = (line for line in cli("list", "connections").splitlines() if "worker" in line)
        cli("close", row.split("  ")[0], "--reason", "enough")
        assert "enough" in str(eventually(lambda: connection.last_error))


def test_users_permissions_and_policies_are_set_and_deleted(cli, server, name):
    user, vhost = name("user"), name("a/vhost")
    assert "give a password" in cli("set", "user", user, code=2)
    cli("set", "vhost", vhost)
    cli("set", "user", user, AMQPG_NEW_PASSWORD="first")
    cli("set", "user", user, "--tags", "policymaker")
    assert API(server.management_url, login=f"{user}:first").get("whoami")["name"] == user
    cli("set", "user", user, AMQPG_NEW_PASSWORD="se/cond")
    cli("set", "permissions", user, "^a", ".*", "", "--vhost", vhost)
    assert f"{user} ^a .* -" in " ".join(cli("list", "permissions", "--vhost", vhost).split())
    theirs = {"AMQP_API_URL": server.management_url.replace("//", f"//{user}:se%2Fcond@")}
    cli("set", "policy", "short", "^a", '{"max-length": 1}', "--vhost", vhost, **theirs)
    assert '{"max-length": 1}' in cli("list", "policies", "--vhost", vhost)
    cli("list", "users", code=1, **theirs)
    assert '"password_hash"' not in cli("list", "users", "--json")
    cli("delete", "policy", "short", "--vhost", vhost)
    cli("delete", "permissions", user, "--vhost", vhost)
    cli("delete", "user", user)
    assert "cond" not in cli("list", "queues", code=3, **theirs)
    cli("delete", "vhost", vhost, "--yes")
    assert vhost not in cli("list", "vhosts")


@pytest.mark.parametrize("kind", ["memory"])
def test_a_status_port_is_not_taken_for_the_api(cli):
    with Broker.in_memory(port=0, status_port=0) as other:
        assert "--management-port" in cli("list", "queues", code=1, AMQP_API_URL=other.status_url)
