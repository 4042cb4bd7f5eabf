import pytest
from pika.spec import Basic

from tests.broker.behaviour.outcomes import closes_channel, closes_connection, queue_exists
from tests.support.peer import ChannelClosed, ConnectionClosed
from tests.support.waiting import eventually

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


@pytest.fixture
def user(api, name):
    user = name("app")
    api.put(f"users/{user}", {"password": "secret", "tags": ""})
    api.put(f"permissions/{{v}}/{user}", EVERYTHING)
    return user


@pytest.fixture
def log_in(dial, vhost, user):
    return lambda password="secret": dial().open(vhost, response=f"\0{user}\0{password}".encode())


def is_refused(action):
    try:
        action()
    except (ChannelClosed, ConnectionClosed) as closed:
        return closed.code in (403, 530)
    return False


def test_a_new_password_holds_for_new_logins_and_closes_nothing(api, user, log_in):
    channel = log_in().channel()
    api.put(f"users/{user}", {"password": "changed", "tags": ""})
    with closes_connection(403):
        log_in()
    log_in("changed")
    channel.declare("q", durable=True)


def test_deleting_a_user_closes_their_connections_and_drops_their_permissions(
    api, vhost, user, log_in, channel
):
    theirs = log_in().channel()
    api.delete(f"users/{user}")
    with closes_connection(320, f"user '{user}' is deleted"):
        theirs.receive()
    channel.sync()
    api.put(f"users/{user}", {"password": "secret", "tags": ""})
    with closes_connection(530, f"access to vhost '{vhost}' refused for user '{user}'"):
        log_in()


@pytest.mark.parametrize("kind", ["memory", "disk", "rabbitmq"])
def test_deleting_a_vhost_closes_its_connections_and_drops_all_in_it(api, vhost, channel, dial):
    elsewhere = dial().open().channel()
    channel.fill(channel.declare("q", durable=True), "1")
    channel.bind("q", channel.declare_exchange("x", durable=True))
    channel.bind_exchange("amq.topic", "amq.fanout")
    channel.declare("mine", exclusive=True)
    api.put("policies/{v}/p", {"pattern": "", "definition": {"max-length": 1}})
    api.delete("vhosts/{v}")
    with closes_connection(320):
        channel.receive()
    elsewhere.sync()
    with closes_connection(530, f"vhost {vhost} not found"):
        dial().open(vhost)
    api.put("vhosts/{v}", {})
    assert not queue_exists(dial().open(vhost), "q")
    assert api.get("policies/{v}") == api.get("bindings/{v}") == []


@pytest.mark.parametrize("how", ["narrowed", "deleted"])
def test_a_revoked_permission_stops_an_open_channel_but_not_its_consumers(
    api, user, log_in, channel, rabbitmq_version, how
):
    channel.declare("q", durable=True)
    peer = log_in()
    publisher, getter, consumer = peer.channel(confirm=True), peer.channel(), peer.channel()
    publisher.publish("amq.direct", "key")
    getter.get("q")
    consumer.consume("q")
    if how == "deleted":
        api.delete(f"permissions/{{v}}/{user}")
    else:
        api.put(f"permissions/{{v}}/{user}", dict.fromkeys(EVERYTHING, "^other$"))
    if rabbitmq_version:  # its channels remember what they were allowed, for up to a minute
        publisher, getter = peer.channel(confirm=True), peer.channel()
    with closes_channel(403):
        publisher.publish("amq.direct", "key")
    with closes_channel(403):
        getter.get("q")
    channel.fill("q", "1")
    assert consumer.receive().text == "1"

    api.put(f"permissions/{{v}}/{user}", EVERYTHING)
    assert peer.channel(confirm=True).publish("amq.direct", "key")


def test_a_topic_permission_limits_routing_keys_and_binding_keys(api, vhost, user, log_in, channel):
    patterns = {"write": r"^{username}\.", "read": r"^news\.{vhost}$"}
    for exchange in ("amq.topic", "amq.direct"):
        api.put(f"topic-permissions/{{v}}/{user}", {"exchange": exchange, **patterns})
    channel.declare("q", durable=True)
    channel.declare_exchange("free", "topic")
    peer = log_in()
    theirs = peer.channel(confirm=True)
    for exchange, key in (("amq.topic", f"{user}.1"), ("free", "any"), ("amq.direct", "any")):
        assert theirs.publish(exchange, key)
    theirs.bind("q", "amq.topic", f"news.{vhost}")
    where = f"in exchange 'amq.topic' in vhost '{vhost}' refused for user '{user}'"
    with closes_channel(403) as refusal:
        theirs.publish("amq.topic", "other.1")
    assert refusal.value.text.endswith(f"access to topic 'other.1' {where}")
    with closes_channel(403):
        peer.channel().bind("q", "amq.topic", "#")
    with closes_channel(403):
        peer.channel().bind_exchange("free", "amq.topic", "#")

    api.delete(f"topic-permissions/{{v}}/{user}")
    assert peer.channel(confirm=True).publish("amq.topic", "other.1")


@pytest.mark.parametrize("kind", ["memory"])
@pytest.mark.parametrize("copies", [None, "CC", "BCC"])
def test_a_new_topic_permission_holds_at_once_for_every_key(api, user, log_in, copies):
    theirs = log_in().channel(confirm=True)
    key, headers = ("mine", {copies: ["other"]}) if copies else ("other", None)
    assert theirs.publish("amq.topic", key, headers=headers)
    body = {"exchange": "amq.topic", "write": "^mine$", "read": ""}
    api.put(f"topic-permissions/{{v}}/{user}", body)
    with closes_channel(403, "access to topic 'other'..."):
        theirs.publish("amq.topic", key, headers=headers)


@pytest.mark.parametrize("kind", ["memory"])
def test_a_name_in_a_topic_permission_is_text_and_no_pattern(api, vhost, dial):
    api.put("users/a.b%7C", {"password": "secret", "tags": ""})
    api.put("permissions/{v}/a.b%7C", EVERYTHING)
    body = {"exchange": "amq.topic", "write": "^{username}$", "read": ""}
    api.put("topic-permissions/{v}/a.b%7C", body)
    theirs = dial().open(vhost, response=b"\0a.b|\0secret").channel(confirm=True)
    assert theirs.publish("amq.topic", "a.b|")
    with closes_channel(403):
        theirs.publish("amq.topic", "aXb")


def test_a_vhosts_limit_on_queues(api, vhost, peer, channel):
    api.put("vhost-limits/{v}/max-queues", {"value": 1})
    for _ in range(2):
        channel.declare("first", durable=True)
    text = f"cannot declare queue 'second': queue limit in vhost '{vhost}' (1) is reached"
    with closes_channel(406, text):
        peer.channel().declare("second", durable=True)
    channel.delete("first")
    channel.declare("second", durable=True)
    api.put("vhost-limits/{v}/max-queues", {"value": -1})
    channel.declare("third", durable=True)


@pytest.mark.parametrize("owner", ["vhost", "user"])
def test_a_limit_on_connections_counts_those_that_are_open(api, user, log_in, dial, owner):
    first = log_in()
    path = f"{owner}-limits/{'{v}' if owner == 'vhost' else user}/max-connections"
    api.put(path, {"value": 1})
    with closes_connection(530) as refusal:
        eventually(lambda: log_in().close())  # RabbitMQ counts a moment later
    assert refusal.value.text.endswith("connection limit (1) is reached")
    dial().open()
    first.close()
    eventually(lambda: not is_refused(log_in))
    api.put(path, {"value": 0})
    assert is_refused(log_in)
    api.delete(path)
    log_in()


def test_a_users_limit_on_channels_spans_their_connections(api, user, log_in, rabbitmq_version):
    api.put(f"user-limits/{user}/max-channels", {"value": 2})
    first, second = log_in(), log_in()
    first.channel()
    for _ in range(1 if rabbitmq_version else 3):  # a closed one does not count
        first.channel().close()
    with closes_connection(530, "number of channels opened for user '...") as closed:
        eventually(lambda: not second.channel())
    named = user if not rabbitmq_version else ""  # RabbitMQ 4.0 writes its node's name there
    assert f"{named}' has reached the maximum allowed user limit of " in closed.value.text
    if not rabbitmq_version:
        first.channel().call(Basic.Qos())
