"""Files as RabbitMQ's versions export them and as people write them."""

import pytest

from amqpg.broker import User
from tests.support.peer import ChannelClosed, ConnectionClosed

EVERYTHING = {"vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}
APP = {"response": b"\0app\0secret"}


@pytest.fixture
def document():
    return {
        "vhosts": [{"name": "/"}],
        "users": [{"name": "app", "password": "secret", "tags": ""}],
        "permissions": [{"user": "app", **EVERYTHING}],
        "queues": [{"vhost": "/", "name": "jobs"}],
    }


def binding(source, key=""):
    ends = {"source": source, "destination": "jobs", "destination_type": "queue"}
    return {"vhost": "/", **ends, "routing_key": key}


@pytest.mark.parametrize(
    ("section", "entry"),
    [
        ("exchanges", {"vhost": "/", "name": "", "type": "direct"}),
        ("exchanges", {"vhost": "/", "name": "amq.topic", "type": "topic", "durable": False}),
        ("exchanges", {"vhost": "/", "name": "amq.rabbitmq.log", "type": "topic"}),
        ("exchanges", {"vhost": "/", "name": "amq.rabbitmq.event", "type": "topic"}),
        ("bindings", binding("", "jobs")),
        ("bindings", binding("amq.rabbitmq.event", "#")),
        ("queues", {"_comment": "only a remark"}),
        ("queues", {"vhost": "/", "name": "jobs", "durable": "true", "//": "again"}),
        ("comments", "a line"),
        ("unknown_section", {"name": "x"}),
        ("parameters", {"vhost": "/", "component": "notes", "name": "n", "value": {}}),
        ("parameters", {"vhost": "/", "component": "federation-upstream-set", "name": "s"}),
        ("global_parameters", {"name": "internal_cluster_id", "value": "x"}),
        ("permissions", {"user": "nobody", **EVERYTHING}),
        ("permissions", {"user": "app", **EVERYTHING, "vhost": "nowhere"}),
        (
            "policies",
            {"vhost": "nowhere", "name": "p", "pattern": "", "definition": {"expires": 1}},
        ),
        ("vhosts", {"name": "/", "limits": [], "metadata": {"description": "", "tags": []}}),
        ("vhosts", {"name": "/", "limits": {"max-things": 1}, "default_queue_type": "undefined"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_inert_changes_nothing(start, document, section, entry):
    document["users"] = [{"name": "app", "password_hash": User("", "secret").password_hash}]
    expected = start(definitions=document).export_definitions()
    document.setdefault(section, []).append(entry)
    assert start(definitions=document).export_definitions() == expected


def test_comments_and_trailing_commas_are_taken_and_text_is_left_alone(start, tmp_path):
    (tmp_path / "by-hand.json").write_text("""
        // Our queues
        {"//": "one", "//": "two", /* more */
         "queues": [{"name": "a,] // b", "arguments": {"x-max-length": 5,},},],}
    """)
    [queue] = start(definitions=tmp_path / "by-hand.json").export_definitions()["queues"]
    assert (queue["name"], queue["arguments"]) == ("a,] // b", {"x-max-length": 5})


@pytest.mark.parametrize("algorithm", ["md5", "sha256", "sha512"])
@pytest.mark.parametrize("named", [{}, {"hashing_algorithm": None}])
def test_a_hash_whose_algorithm_is_not_named(start, connect, document, algorithm, named):
    salted = User("", "secret", algorithm=algorithm).password_hash
    document["users"] = [{"name": "app", "password_hash": salted, **named}]
    connect(start(definitions=document)).open(**APP)


@pytest.mark.parametrize(
    "flaw",
    [
        {"password_hash": "secret!"},
        {"password_hash": "c2hvcnQ="},
        {"password": "secret", "hashing_algorithm": "rabbit_password_hashing_bcrypt"},
        {"password": 1234},
        {"password": "secret", "tags": 1},
    ],
    ids=range(5),
)
def test_an_unusable_user_spoils_only_that_user(start, connect, document, caplog, flaw):
    document["users"].append({"name": "bad", **flaw})
    document["permissions"].append({"user": "bad", **EVERYTHING})
    broker = start(definitions=document)
    connect(broker).open(**APP)
    with pytest.raises(ConnectionClosed, match="403"):
        connect(broker).open(response=b"\0bad\0secret")
    assert "no password logs in as 'bad'" in caplog.text
    assert "secret" not in caplog.text


def test_the_only_user_being_unusable_lets_no_guest_in(start, connect):
    broker = start(definitions={"users": [{"name": "bad", "password_hash": "!"}]})
    with pytest.raises(ConnectionClosed, match="403"):
        connect(broker).open()


@pytest.mark.parametrize("section", ["permissions", "topic_permissions"])
def test_an_unusable_permission_allows_nothing(start, connect, document, caplog, section):
    document[section] = [{"user": "app", "exchange": "amq.topic", **EVERYTHING, "read": "("}]
    channel = connect(start(definitions=document)).open(**APP).channel(confirm=True)
    with pytest.raises(ChannelClosed, match="403"):
        channel.publish("amq.topic", "key")
    assert "allows nothing: the read pattern '(' is invalid" in caplog.text


@pytest.mark.parametrize(
    ("user", "options"), [("guest", {}), ("vouched", {"authenticator": lambda login: True})]
)
def test_a_permission_holds_for_a_user_that_the_file_does_not_list(start, connect, user, options):
    permission = {"user": user, **EVERYTHING, "configure": "^mine$"}
    broker = start(definitions={"permissions": [permission]}, **options)
    channel = connect(broker).open(response=f"\0{user}\0guest".encode()).channel()
    channel.declare("mine")
    with pytest.raises(ChannelClosed, match="403"):
        channel.declare("other")


def test_policies_limits_and_parameters_load_take_effect_and_export(start, connect, document):
    cap = [["pattern", ""], ["definition", [["max-length", 2]]], ["apply-to", "queues"]]
    mirror = {"ha-mode": "all", "max-length": 3, "federation-upstream-set": "all"}
    document["vhosts"] += [
        {"name": "v", "limits": [["max-queues", 5]], "default_queue_type": "quorum"}
    ]
    document["users"][0]["limits"] = {"max-channels": 1}
    document["queues"] += [
        {"vhost": "v", "name": "a"},
        {"vhost": "v", "name": "b", "type": "classic"},
    ]
    document["policies"] = [{"vhost": "/", "name": "ha", "pattern": ".*", "definition": mirror}]
    document["global_parameters"] = [{"name": "team", "value": {"on call": ["a"]}}]
    document["parameters"] = [
        {"vhost": "/", "component": "operator_policy", "name": "cap", "value": cap},
        {"vhost": "/", "component": "vhost-limits", "name": "limits", "value": {"max-queues": 1}},
    ]
    exported = start(definitions=document).export_definitions()
    assert exported["policies"][0]["definition"] == mirror
    assert exported["global_parameters"] == document["global_parameters"]
    broker = start(definitions=exported)
    assert broker.export_definitions() == exported
    assert [queue["type"] for queue in broker.stats()["queues"]] == ["classic", "quorum", "classic"]
    peer = connect(broker).open(**APP)
    channel = peer.channel(confirm=True)
    channel.fill("jobs", "1234")
    assert channel.bodies("jobs") == ["3", "4"]
    with pytest.raises(ChannelClosed, match="queue limit"):
        channel.declare("another")
    peer.channel()
    with pytest.raises(ConnectionClosed, match="user limit"):
        peer.channel()
