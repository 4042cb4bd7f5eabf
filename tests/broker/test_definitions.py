import json
from decimal import Decimal
from pathlib import Path

import pytest

import amqpg
from amqpg.broker import Broker, BrokerError, Permissions, User
from tests.support.rabbitmq import RabbitMQ

#: Written by rabbitmqctl 3.10, and given a cluster id. The password of till is till-secret.
EXPORT = Path(__file__).with_name("definitions.json")


@pytest.fixture
def document():
    return json.loads(EXPORT.read_bytes())


def login(port, user="till:till-secret", vhost="shop"):
    return amqpg.Connection(f"amqp://{user}@127.0.0.1:{port}/{vhost}", reconnect=False)


def check_the_shop(port):
    """What the export describes, as a client sees it on either broker."""
    with login(port) as connection:
        channel = connection.channel()
        channel.publish("orders", "order.created", b"low")
        channel.publish("amq.topic", "mail.sent", b"high", priority=5)
        assert [channel.get("emails").body for _ in range(2)] == [b"high", b"low"]
        channel.declare_queue("till.1")
        with pytest.raises(amqpg.AccessRefused):
            channel.declare_queue("other")
    with login(port, "guest:guest") as connection:
        connection.channel().declare_queue("ledger", arguments={"x-queue-type": "quorum"})
    for wrong in (login(port, "till:wrong"), login(port, vhost="%2F")):
        with pytest.raises(amqpg.AuthenticationError), wrong:
            pass


def test_an_export_loads_with_its_users_permissions_and_routes(start, caplog):
    check_the_shop(start(definitions=EXPORT).port)
    assert caplog.text.count("skipping the binding from 'orders' to 'excl'") == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads_the_same(start, tmp_path, document, encoding):
    document["queues"][0]["name"] = "café"
    saved = tmp_path / "windows.json"
    saved.write_text(json.dumps(document, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    expected = start(definitions=document).export_definitions()
    assert start(definitions=saved).export_definitions() == expected
    assert expected["queues"][0]["name"] == "café"


def test_the_forms_of_other_versions_and_of_hand_written_files_load(start):
    md5 = User("old", "secret", algorithm="md5").password_hash
    everything = {"vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}
    broker = start(
        definitions={
            "rabbitmq_definition_format": "cluster",
            "explanation": "Definitions of cluster 'rabbit@one'",
            "vhosts": [{"name": "/", "metadata": {"default_queue_type": "undefined"}}],
            "global_parameters": [{"name": "cluster_tags", "value": []}],
            "users": [
                {"name": "plain", "password": "secret", "tags": "management, impersonator"},
                {
                    "name": "old",
                    "password_hash": md5,
                    "hashing_algorithm": "rabbit_password_hashing_md5",
                },
                {"name": "none", "password_hash": "", "limits": {}},
            ],
            "permissions": [{"user": name, **everything} for name in ("plain", "old", "none")],
            "queues": [{"vhost": "/", "name": "q", "type": "quorum", "arguments": []}],
        }
    )
    for user in ("plain:secret", "old:secret"):
        login(broker.port, user, "%2F").open().close()
    for user in ("none:", "guest:guest"):
        with pytest.raises(amqpg.AuthenticationError), login(broker.port, user, "%2F"):
            pass
    assert broker.export_definitions()["users"][0]["tags"] == ["management", "impersonator"]
    assert [(q["type"], q["durable"]) for q in broker.stats()["queues"]] == [("quorum", True)]


def test_the_export_of_one_vhost_loads_into_it(start):
    broker = start(definitions={"original_vhost_name": "shop", "queues": [{"name": "q"}]})
    assert [(q["vhost"], q["name"]) for q in broker.stats()["queues"]] == [("shop", "q")]


def policy(definition):
    return {"vhost": "/", "name": "p", "pattern": "", "definition": definition}


def binding(source, destination="emails", kind="queue"):
    return {"vhost": "shop", "source": source, "destination": destination, "destination_type": kind}


@pytest.mark.parametrize(
    ("section", "entry", "complaint"),
    [
        ("policies", {"vhost": "/", "name": "p"}, r"policies\[0\] \(name 'p', vhost '/'\): 'patt"),
        ("policies", policy({"message-ttl": "1"}), "'p'.*'1' is not a valid message TTL"),
        ("policies", policy({"shards-per-node": 2}), "'p'.*sharding"),
        ("parameters", {"component": "shovel", "name": "out"}, "'shovel', name 'out'"),
        ("parameters", {"component": "federation-upstream", "name": "up"}, "name 'up'"),
        ("global_parameters", {"name": "g", "value": json.loads("[" * 40 + "]" * 40)}, "'g'.*deep"),
        ("vhosts", {"name": "v", "limits": [["max-queues", "5"]]}, "'v'.*an integer"),
        ("vhosts", {"name": "v", "metadata": {"default_queue_type": "stream"}}, "'v'.*stream"),
        ("exchanges", {"vhost": "/", "name": "x", "type": "x-recent-history"}, "'x'.*x-recent"),
        ("exchanges", {"vhost": "/", "name": "x", "type": "x-delayed-message"}, "'x'.*x-delayed"),
        ("queues", {"vhost": "/", "name": "s", "type": "stream"}, "'s'.*stream"),
        ("queues", {"vhost": "/", "name": "q", "durable": "no"}, "'q'.*'durable' must be true or"),
        ("queues", {"vhost": "/", "name": "q" * 256}, "256 bytes"),
        ("queues", {"vhost": "/", "name": "q", "arguments": {"n": 2**70}}, "'q'"),
        ("queues", {"vhost": "typo", "name": "q"}, "vhost 'typo'"),
        ("queues", {"name": "q"}, "'q'.*'vhost' is missing"),
        ("queues", "q", "'queues' must be a list of objects"),
        ("bindings", binding(""), "the default exchange"),
        ("bindings", binding("amq.match") | {"arguments": {"x-match": "some"}}, "'some'"),
        ("bindings", binding("orders", "inner", "exchange"), "no exchange 'inner'.*internal"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(start, document, section, entry, complaint):
    document.setdefault(section, []).append(entry)
    with pytest.raises(BrokerError, match=complaint) as caught:
        start(definitions=document)
    assert "secret" not in str(caught.value)


def test_one_error_names_every_refusal(document):
    document["policies"] = [{"name": f"p{n}"} for n in range(23)]
    with pytest.raises(BrokerError, match=r"'p0'.*'p19'.*and 3 more$"):
        Broker.in_memory(definitions=document)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b'{\n"queues": [}', "not valid JSON.*line 2"),
        (b"", "not valid JSON"),
        (b'{"queues": [{"name": "caf\xe9"}]}', "not valid JSON.*utf-8"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"queues": [{"name": "q"}], "queues": []}', "'queues' stands twice"),
        (b"[]", "not a JSON object"),
        (b'{"name": "another-kind-of-file"}', "it has none of vhosts"),
        (None, "No such file"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(BrokerError, match=f"bad.json: .*{complaint}"):
        Broker.in_memory(definitions=tmp_path / "bad.json")


def test_a_misspelt_field_is_logged(start, caplog):
    start(definitions={"queues": [{"name": "q", "argumets": {}}]})
    assert "unknown field 'argumets' of queue 'q'" in caplog.text


def test_users_may_come_from_both_places_but_not_twice(start):
    broker = start(definitions=EXPORT, users=[User("extra", "secret")])
    login(broker.port, "extra:secret").open().close()
    check_the_shop(broker.port)
    with pytest.raises(BrokerError, match="'till' is in the definitions too"):
        start(definitions=EXPORT, users=[User("till", "secret")])


def test_every_start_declares_them_again_and_keeps_the_messages(start, tmp_path):
    broker = start(tmp_path, definitions=EXPORT)
    before = broker.export_definitions()
    with login(broker.port, "guest:guest") as connection:
        connection.channel().publish("", "emails", b"kept")
        connection.channel().delete_queue("scratch")
    broker.restart()
    assert broker.export_definitions() == before
    assert [message.body for message in broker.peek("emails", "shop")] == [b"kept"]


def test_a_clash_with_what_is_stored_stops_the_start_and_changes_nothing(start, tmp_path):
    start(tmp_path, definitions={"queues": [{"name": "old"}]}).stop()
    clash = {"queues": [{"name": "new"}, {"name": "old", "arguments": {"x-max-length": 1}}]}
    with pytest.raises(BrokerError, match=r"queue 'old'.*x-max-length"):
        start(tmp_path, definitions=clash)
    assert [queue["name"] for queue in start(tmp_path).stats()["queues"]] == ["old"]


def test_an_export_leaves_out_the_default_guest_and_what_belongs_to_one_client(start):
    broker = start()
    with amqpg.Connection(broker.url) as connection:
        channel = connection.channel()
        for queue in ("shared", ""):
            channel.bind_queue(channel.declare_queue(queue), "amq.fanout")
        channel.bind_queue(channel.declare_queue("mine", exclusive=True), "amq.fanout")
        exported = broker.export_definitions()
    assert exported["users"] == exported["permissions"] == exported["exchanges"] == []
    assert [queue["name"] for queue in exported["queues"]] == ["shared"]
    assert [binding["destination"] for binding in exported["bindings"]] == ["shared"]
    assert start(definitions=exported).export_definitions() == exported


@pytest.mark.parametrize("value", [b"\xff", Decimal("1.5"), float("nan"), "\udcff"], ids=ascii)
def test_an_export_refuses_what_json_would_change(start, value):
    broker = start()
    with amqpg.Connection(broker.url) as connection:
        connection.channel().declare_queue("odd", arguments={"note": value})
    with pytest.raises(BrokerError, match="queue 'odd' in vhost '/' has a name or argument"):
        broker.export_definitions()


@pytest.mark.rabbitmq
def test_rabbitmq_imports_our_export_and_we_load_its_own(start, tmp_path, document):
    document["users"] = [user for user in document["users"] if user["name"] == "guest"]
    document["permissions"] = [p for p in document["permissions"] if p["user"] == "guest"]
    permissions = {"shop": Permissions(r"^till\.", ".*", ".*")}
    till = User("till", "till-secret", permissions=permissions, tags=("x",))
    ours = start(definitions=document, users=[till])
    with login(ours.port, "guest:guest") as connection:
        channel = connection.channel()
        channel.declare_exchange("région", "headers")
        channel.bind_exchange("région", "orders", "#")
        channel.bind_queue("ledger", "région", arguments={"x-match": "any", "n": 1, "on": True})
    exported = ours.export_definitions()
    (tmp_path / "ours.json").write_text(json.dumps(exported))

    with RabbitMQ() as rabbitmq:
        if rabbitmq.version >= (4, 3):  # It skips a transient queue, and fails on its binding.
            with pytest.raises(RuntimeError, match=r"resources_missing.*scratch"):
                rabbitmq.ctl("import_definitions", tmp_path / "ours.json")
            for queue in exported["queues"]:
                queue["durable"] = True
            (tmp_path / "ours.json").write_text(json.dumps(exported))
        rabbitmq.ctl("import_definitions", tmp_path / "ours.json")
        rabbitmq.ctl("set_cluster_name", "shops")
        check_the_shop(rabbitmq.port)
        with login(rabbitmq.port, "guest:guest") as connection:
            channel = connection.channel()
            channel.delete_queue("till.1")
            channel.bind_queue(channel.declare_queue(), "orders", "a client's own")
            rabbitmq.ctl("export_definitions", tmp_path / "theirs.json")

    back = start(definitions=tmp_path / "theirs.json")
    returned = back.export_definitions()
    assert {"name": "cluster_name", "value": "shops"} in returned.pop("global_parameters")
    returned["vhosts"] = [{"name": vhost["name"]} for vhost in returned["vhosts"]]
    exported["vhosts"] = [{"name": vhost["name"]} for vhost in exported["vhosts"]]
    if rabbitmq.version >= (4, 0):  # It writes the default type among a queue's arguments.
        for queue in [*exported["queues"], *returned["queues"]]:
            queue["arguments"] = {"x-queue-type": "classic"} | queue["arguments"]
    for section, entries in returned.items():
        assert len(entries) == len(exported[section])
        assert all(entry in exported[section] for entry in entries)
    check_the_shop(back.port)
