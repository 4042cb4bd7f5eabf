import base64
import hashlib

import gevent
import pytest
from gevent.event import Event
from pika.spec import Connection

from amqpg.broker import Access, BrokerError, Login, Permissions, User
from amqpg.broker.access.control import AccessControl
from amqpg.broker.definitions.entries import define_user
from amqpg.broker.model.registry import Origin, Registry
from tests.support.peer import ChannelClosed, ConnectionClosed


def as_user(name, password="secret"):
    return {"response": f"\0{name}\0{password}".encode()}


def test_configured_users_replace_guest(start, connect):
    broker = start(users=[User("app", "secret")])
    connect(broker).open(**as_user("app"))
    for login in (as_user("guest", "guest"), as_user("app", "wrong"), as_user("app", "")):
        with pytest.raises(ConnectionClosed, match="403"):
            connect(broker).open(**login)


@pytest.mark.parametrize("algorithm", ["sha256", "sha512", "md5"])
def test_a_hash_in_rabbitmqs_format_is_understood(start, connect, algorithm):
    salt = bytes.fromhex("908dc60a")
    digest = hashlib.new(algorithm, salt + "pässword".encode()).digest()
    hashed = base64.b64encode(salt + digest).decode()
    broker = start(users=[User("app", password_hash=hashed, algorithm=algorithm)])
    connect(broker).open(**as_user("app", "pässword"))
    with pytest.raises(ConnectionClosed, match="403"):
        connect(broker).open(**as_user("app", hashed))


def test_a_user_without_a_password_cannot_log_in_with_an_empty_one(start, connect):
    broker = start(users=[User("none"), User("empty", "")])
    for name in ("none", "empty"):
        with pytest.raises(ConnectionClosed, match="403"):
            connect(broker).open(**as_user(name, ""))


def test_bad_users_are_refused_at_once():
    with pytest.raises(BrokerError, match="password_hash is not base64"):
        User("app", password_hash="secret")
    with pytest.raises(BrokerError, match=r"the read pattern '\(' is invalid"):
        Permissions(read="(")


@pytest.mark.parametrize(
    ("host", "admitted"),
    [("127.0.0.1", True), ("::1", True), ("::ffff:127.0.0.1", True), ("192.0.2.1", False)],
)
@pytest.mark.parametrize("authenticator", [None, lambda login: True])
def test_guest_works_only_from_loopback(host, admitted, authenticator):
    registry = Registry()
    registry.put(*define_user(User("guest", "guest"), Origin.GIVEN))
    access = AccessControl(registry, authenticator, None, timeout=30)
    assert access.admits(Login("guest", "guest", host)) is admitted


def test_no_password_shows_in_a_log_or_a_repr(start, connect, caplog):
    def broken(login):
        raise LookupError(login)

    caplog.set_level("DEBUG", "amqpg")
    with pytest.raises(ConnectionClosed, match="403"):
        connect(start(authenticator=broken)).open(**as_user("a\nb", "hunter2"))
    assert "LookupError" in caplog.text
    assert "hunter2" not in caplog.text + repr(User("app", "hunter2"))
    assert "a\nb" not in caplog.text


@pytest.mark.parametrize("answer", [False, None, "yes"])
def test_only_true_admits(start, connect, answer):
    with pytest.raises(ConnectionClosed, match="403"):
        connect(start(authenticator=lambda login: answer)).open()


def test_a_blocking_authenticator_or_authorizer_stalls_no_one_else(start, connect, eventually):
    database, asked = Event(), []

    def judge(question):
        if question.username == "slow" or getattr(question, "name", "") == "slow":
            asked.append(question)
            database.wait()
        return True

    broker = start(authenticator=judge, authorizer=judge)
    logging_in = gevent.spawn(connect(broker).open, **as_user("slow"))
    declaring = gevent.spawn(connect(broker).open().channel().declare, "slow")
    eventually(lambda: len(asked) == 2)
    assert connect(broker).open(**as_user("quick")).channel().declare("quick") == "quick"
    assert not logging_in.ready()
    assert not declaring.ready()
    database.set()
    logging_in.get()
    assert declaring.get() == "slow"
    assert Login("slow", "secret", "127.0.0.1") in asked
    assert Access("guest", "/", "configure", "queue", "slow") in asked


def test_an_authorizer_that_hangs_refuses(start, connect):
    released = Event()
    broker = start(
        authorizer=lambda access: access.kind == "vhost" or released.wait(), handshake_timeout=1
    )
    with pytest.raises(ChannelClosed, match="403"):
        connect(broker).open().channel().declare("jobs")
    released.set()


def test_a_new_secret_is_checked_by_the_authenticator(start, connect):
    broker = start(authenticator=lambda login: login.password == "guest")
    with pytest.raises(ConnectionClosed, match="530"):
        connect(broker).open().call(Connection.UpdateSecret("wrong", "renewal"))


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        ("^[[:alpha:]]+[[:digit:]]$", "jobs1", "jobs:]"),
        (r"^(?!audit\.)", "jobs", "audit.jobs"),
        (r"^app\.([a-z0-9]+\.?)+$", "app.orders.7", "app." + "a" * 200 + "_"),
        ("^(a|aa)+$", "a" * 200, "a" * 200 + "b"),
    ],
    ids=["classes", "look-ahead", "nested", "exponential"],
)
def test_patterns_of_every_kind_get_an_answer(start, connect, pattern, allowed, refused):
    broker = start(users=[User("guest", "guest", permissions={"/": Permissions(pattern)})])
    channel = connect(broker).open().channel()
    assert channel.declare(allowed) == allowed
    with pytest.raises(ChannelClosed, match="403"):
        channel.declare(refused)


def test_an_anonymous_login_needs_the_default_guest(start, connect):
    connect(start()).open(mechanism="ANONYMOUS", response=b"")
    with pytest.raises(ConnectionClosed, match="403"):
        connect(start(users=[User("app", "secret")])).open(mechanism="ANONYMOUS", response=b"")


@pytest.fixture
def limited(start, connect):
    """Makes channels of a user who may configure `c…`, write to `w…` and read from `r…`."""
    permissions = {"/": Permissions(configure="^c", write="^w", read="^r")}
    broker = start(
        vhosts=["/", "other"],
        users=[User("admin", "secret"), User("app", "secret", permissions=permissions)],
    )
    admin = connect(broker).open(**as_user("admin")).channel()
    for name in "cwr":
        admin.declare(name)
        admin.declare_exchange(name, "fanout")
    return lambda vhost="/": connect(broker).open(vhost, **as_user("app")).channel(confirm=True)


def test_a_vhost_without_permissions_is_closed(limited):
    with pytest.raises(ConnectionClosed, match="access to vhost 'other' refused for user 'app'"):
        limited("other")


def test_what_the_patterns_allow_works(limited):
    channel = limited()
    channel.delete(channel.declare("c2"))
    channel.declare_exchange("c2")
    channel.bind("w", "r")
    channel.bind_exchange("w", "r")
    assert channel.publish("w", "")
    assert channel.get("r") is None
    assert channel.purge("r") == channel.depth("w") == 0


@pytest.mark.parametrize(
    ("act", "subject"),
    [
        (lambda c: c.declare("w2"), "queue 'w2'"),
        (lambda c: c.declare(), "queue 'amq.gen-.*'"),
        (lambda c: c.delete("r"), "queue 'r'"),
        (lambda c: c.declare_exchange("r2"), "exchange 'r2'"),
        (lambda c: c.declare("c2", {"x-dead-letter-exchange": "w"}), "queue 'c2'"),
        (lambda c: c.declare_exchange("c2", "topic", {"alternate-exchange": "w"}), "exchange 'c2'"),
        (lambda c: c.bind("r", "r"), "queue 'r'"),
        (lambda c: c.bind("w", "w"), "exchange 'w'"),
        (lambda c: c.unbind("w", "w"), "exchange 'w'"),
        (lambda c: c.bind_exchange("c", "r"), "exchange 'c'"),
        (lambda c: c.publish("w", "") and c.publish("r", ""), "exchange 'r'"),
        (lambda c: c.publish("", "w"), "exchange 'amq.default'"),
        (lambda c: c.get("w"), "queue 'w'"),
        (lambda c: c.consume("w"), "queue 'w'"),
        (lambda c: c.purge("w"), "queue 'w'"),
    ],
)
def test_what_the_patterns_forbid_is_refused(limited, act, subject):
    text = f"ACCESS_REFUSED - access to {subject} in vhost '/' refused for user 'app'"
    with pytest.raises(ChannelClosed, match=text):
        act(limited())


def test_an_empty_pattern_allows_nothing(start, connect):
    broker = start(users=[User("app", "secret", permissions={"/": Permissions(configure="")})])
    with pytest.raises(ChannelClosed, match="403"):
        connect(broker).open(**as_user("app")).channel().declare("jobs")


def test_an_impersonator_may_give_any_user_id(start, connect):
    broker = start(users=[User("app", "secret", tags=("impersonator",))])
    channel = connect(broker).open(**as_user("app")).channel(confirm=True)
    assert channel.publish("", "nowhere", user_id="another")


def test_a_permission_that_is_not_given_is_not_held(start, connect):
    reader = User("app", "secret", permissions={"/": Permissions(read=".*")})
    peer = connect(start(users=[reader])).open(**as_user("app"))
    with pytest.raises(ChannelClosed, match="403"):
        peer.channel().delete("jobs")
    with pytest.raises(ChannelClosed, match="403"):
        peer.channel(confirm=True).publish("", "jobs")
