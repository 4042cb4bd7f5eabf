import pytest

from tests.broker.behaviour.outcomes import closes_channel, queue_exists
from tests.support.peer import texts
from tests.support.waiting import eventually

QUORUM = {"x-queue-type": "quorum"}
TO_DEAD = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}


@pytest.fixture
def policy(api):
    def policy(name, pattern, definition, *, operator=False, priority=0, apply_to="all"):
        body = {"pattern": pattern, "definition": definition, "priority": priority}
        path = "operator-policies" if operator else "policies"
        api.put(f"{path}/{{v}}/{name}", body | {"apply-to": "queues" if operator else apply_to})

    return policy


@pytest.fixture
def capacity(channel):
    """How many of six messages a new queue keeps."""

    def capacity(queue, arguments=None):
        channel.fill(channel.declare(queue, arguments, durable=True), "123456")
        return len(channel.drain(queue))

    return capacity


def test_a_pattern_is_searched_for_and_the_highest_priority_holds_alone(policy, capacity):
    policy("wide", "jobs", {"max-length": 1})
    policy("narrow", r"^jobs\.big$", {"max-length": 4}, priority=1)
    policy("other", r"\.free$", {"expires": 600_000}, priority=2)
    policy("fallback", "", {"max-length": 5}, priority=-1)
    queues = ["my.jobs.1", "jobs.big", "jobs.free", "mail"]
    assert [capacity(queue) for queue in queues] == [1, 4, 6, 5]


def test_apply_to_tells_queues_from_exchanges(policy, capacity, channel):
    channel.bind(channel.declare("lost", durable=True), "amq.fanout")
    keys = {"max-length": 2, "alternate-exchange": "amq.fanout"}
    for target in ("queues", "exchanges", "all"):
        policy(target, f"^{target}$", keys, apply_to=target)
        channel.publish(channel.declare_exchange(target), "", target)
    assert [capacity(queue) for queue in ("queues", "exchanges", "all")] == [2, 6, 2]
    assert channel.bodies("lost") == ["exchanges", "all"]


@pytest.mark.parametrize(
    "kind", ["memory", pytest.param("rabbitmq", marks=pytest.mark.rabbitmq(since=(4, 0)))]
)
def test_apply_to_tells_types_of_queue_apart(policy, capacity):
    policy("classic", "", {"max-length": 1}, apply_to="classic_queues")
    policy("quorum", "", {"max-length": 2}, apply_to="quorum_queues")
    policy("stream", "", {"max-length-bytes": 0}, apply_to="streams", priority=9)
    assert (capacity("a"), capacity("b", QUORUM)) == (1, 2)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("delivery-limit", 3, (5, 2)),
        ("dead-letter-strategy", "at-most-once", (5, 2)),
        ("queue-mode", "lazy", (2, 5)),
        ("max-age", "1h", (5, 5)),
    ],
)
def test_a_key_for_another_type_passes_a_queue_over(policy, capacity, key, value, expected):
    policy("first", "", {"max-length": 2, key: value}, priority=1)
    policy("second", "", {"max-length": 5})
    assert (capacity("classic"), capacity("quorum", QUORUM)) == expected


def test_a_mirroring_policy_is_kept_and_its_other_keys_hold(
    api, policy, capacity, rabbitmq_version
):
    keys = {"max-length": 2} | ({} if rabbitmq_version >= (4, 0) else {"ha-mode": "all"})
    policy("mirror", "", keys)
    assert api.get("policies/{v}/mirror")["definition"] == keys
    assert capacity("q") == 2


@pytest.mark.parametrize("key", ["max-length", "max-length-bytes"])
def test_the_lowest_of_argument_policy_and_operator_policy_holds(policy, capacity, key):
    policy("users", "p", {key: 3})
    policy("low", "low", {key: 2}, operator=True)
    policy("high", "high", {key: 5}, operator=True)
    assert [capacity(queue) for queue in ("p.low", "p.high", "high")] == [2, 3, 5]
    assert [capacity(f"p{n}", {f"x-{key}": n}) for n in (1, 4)] == [1, 3]


def test_an_argument_comes_before_the_policy_for_what_is_no_number(policy, channel):
    policy("p", "^own", {"max-length": 1, "overflow": "reject-publish", **TO_DEAD})
    policy("x", "^exchange$", {"alternate-exchange": "amq.fanout"})
    for queue in ("dead", "elsewhere"):
        channel.declare(queue, durable=True)
    channel.bind("dead", "amq.fanout")
    channel.bind("elsewhere", "amq.topic", "#")
    own = {"x-overflow": "drop-head", "x-dead-letter-exchange": "amq.topic"}
    assert channel.fill(channel.declare("own", own, durable=True), "12") == [True, True]
    assert channel.fill(channel.declare("own.not", durable=True), "12") == [True, False]
    eventually(lambda: channel.depth("elsewhere"))
    channel.declare_exchange("exchange", arguments={"alternate-exchange": "amq.topic"})
    channel.publish("exchange", "key", "unrouted")
    found = [(m.text, m.method.routing_key) for m in channel.drain("elsewhere")]
    assert found == [("1", "dead"), ("unrouted", "key")]
    assert channel.bodies("dead") == []


def test_a_quorum_queues_overflow_follows_the_policy(policy, channel):
    policy("p", "", {"max-length": 2, "overflow": "reject-publish"})
    channel.declare("q", QUORUM | {"x-overflow": "drop-head"}, durable=True)
    assert channel.fill("q", "123456")[-1] is False
    assert channel.bodies("q")[0] == "1"


@pytest.mark.parametrize("kind", ["memory", "disk", "rabbitmq"])
def test_a_policy_applies_to_waiting_messages_and_ends_when_deleted(api, policy, channel):
    channel.declare("dead", durable=True)
    channel.fill(channel.declare("q", durable=True), "12345")
    policy("cap", "^q$", {"max-length": 2, **TO_DEAD})
    eventually(lambda: channel.depth("dead") == 3)
    assert channel.bodies("dead") == list("123")
    api.delete("policies/{v}/cap")
    channel.fill("q", "678")
    assert channel.bodies("q") == list("45678")
    channel.declare("q", durable=True)  # the declaration has not changed


def test_a_ttl_can_be_set_and_changed_while_publishers_run(policy, channel):
    for queue in ("dead", "q"):
        channel.declare(queue, durable=True)
    policy("ttl", "^q$", {"message-ttl": 1, **TO_DEAD})
    channel.fill("q", "1")
    letter = eventually(lambda: channel.get("dead", no_ack=True))
    assert (letter.text, letter.headers["x-first-death-reason"]) == ("1", "expired")
    policy("ttl", "^q$", {"message-ttl": 600_000, **TO_DEAD})
    channel.fill("q", "2")
    channel.fill(channel.declare("clock", {"x-message-ttl": 30}, durable=True), "x")
    eventually(lambda: not channel.depth("clock"))
    assert channel.bodies("q") == ["2"]


@pytest.mark.parametrize("kind", ["memory", "disk"])  # RabbitMQ fixes a deadline on arrival
def test_a_ttl_expires_the_messages_that_wait(policy, channel):
    channel.declare("dead", durable=True)
    channel.fill(channel.declare("q", durable=True), "123")
    policy("ttl", "^q$", {"message-ttl": 1, **TO_DEAD})
    eventually(lambda: channel.depth("dead") == 3)
    assert (channel.depth("q"), channel.bodies("dead")) == (0, list("123"))


def test_expires_counts_from_the_policy_and_ends_with_it(api, policy, channel, peer):
    for queue in ("spared", "doomed"):
        channel.declare(queue, durable=True)
    policy("spared", "spared", {"expires": 1500})
    api.delete("policies/{v}/spared")
    policy("doomed", "doomed", {"expires": 1500})
    assert queue_exists(peer, "doomed")
    eventually(lambda: [queue["name"] for queue in api.get("queues/{v}")] != ["doomed", "spared"])
    assert (queue_exists(peer, "spared"), queue_exists(peer, "doomed")) == (True, False)


def test_a_delivery_limit_applies_to_a_quorum_queue_that_holds_messages(policy, channel):
    channel.declare("dead", durable=True)
    channel.fill(channel.declare("q", QUORUM, durable=True), "1")
    policy("limit", "^q$", {"delivery-limit": 1, **TO_DEAD})
    for _ in range(2):
        channel.reject(eventually(lambda: channel.get("q")).tag, requeue=True)
    letter = eventually(lambda: channel.get("dead"))
    assert letter.headers["x-first-death-reason"] == "delivery_limit"


def test_an_alternate_exchange_reaches_a_publisher_that_is_running(api, policy, channel):
    channel.bind(channel.declare("lost", durable=True), "amq.fanout")
    channel.declare_exchange("orders")
    channel.publish("orders", "key", "before")
    policy("ae", "^orders$", {"alternate-exchange": "amq.fanout"})
    channel.publish("orders", "key", "during")
    api.delete("policies/{v}/ae")
    channel.publish("orders", "key", "after")
    assert channel.bodies("lost") == ["during"]


@pytest.mark.parametrize("kind", ["memory"])  # RabbitMQ looks only once a minute
@pytest.mark.parametrize("by", ["policy", "later policy", "argument"])
def test_a_consumer_time_out_holds_for_its_own_queue(policy, channel, peer, by):
    channel.fill(channel.declare("patient", durable=True), "1")
    arguments = {"x-consumer-timeout": 50} if by == "argument" else None
    channel.fill(channel.declare("strict", arguments, durable=True), "2")
    if by == "policy":
        policy("timeout", "strict", {"consumer-timeout": 50})
    bystander, holder = peer.channel(), peer.channel()
    channel.fill("patient", "3")
    assert bystander.get("patient").text == "1"
    assert texts([holder.get("patient"), holder.get("strict")]) == ["3", "2"]
    if by == "later policy":
        policy("timeout", "strict", {"consumer-timeout": 50})
    with closes_channel(
        406, "delivery acknowledgement on channel 3 timed out. Timeout value used: 50 ms..."
    ):
        holder.receive()
    bystander.sync()
    assert (channel.bodies("patient"), channel.bodies("strict")) == (["3"], ["2"])


@pytest.mark.parametrize(
    "body",
    [
        {"pattern": "(", "definition": {"max-length": 1}},
        {"pattern": "", "definition": {}},
        {"pattern": "", "definition": {"max-lenght": 1}},
        {"pattern": "", "definition": {"max-length": "1"}},
        {"pattern": "", "definition": {"message-ttl": -1}},
        {"pattern": "", "definition": {"expires": 0}},
        {"pattern": "", "definition": {"overflow": "drop-tail"}},
        {"pattern": "", "definition": {"dead-letter-exchange": 1}},
        {"pattern": "", "definition": {"max-length": 1}, "apply-to": "some"},
        {"pattern": "", "definition": {"max-length": 1}, "priority": "1"},
    ],
    ids=range(10),
)
def test_a_bad_policy_is_refused(api, body):
    assert api.request("PUT", "policies/{v}/p", body).status == 400
    assert api.get("policies/{v}") == []


def test_an_operator_policy_cannot_redirect_messages(api):
    body = {"pattern": "", "definition": TO_DEAD, "apply-to": "queues"}
    assert api.request("PUT", "operator-policies/{v}/p", body).status == 400


@pytest.mark.parametrize(
    "kind", ["memory", pytest.param("rabbitmq", marks=pytest.mark.rabbitmq(since=(4, 0)))]
)
def test_a_vhosts_default_queue_type(api, channel):
    api.put("vhosts/{v}", {"default_queue_type": "quorum"})
    for _ in range(2):
        channel.declare("plain", durable=True)
    channel.declare("plain", QUORUM, durable=True)
    channel.declare("classic", {"x-queue-type": "classic"}, durable=True)
    channel.declare("mine", exclusive=True)
    types = {queue["name"]: queue["type"] for queue in api.get("queues/{v}")}
    assert types == {"plain": "quorum", "classic": "classic", "mine": "classic"}


@pytest.mark.parametrize("kind", ["memory"])
def test_a_queue_that_is_older_than_the_default_type_is_declared_as_ever(api, channel):
    channel.declare("old", durable=True)
    api.put("vhosts/{v}", {"default_queue_type": "quorum"})
    channel.declare("old", durable=True)
    api.put("vhosts/copy", {"default_queue_type": "quorum"})
    api.post("definitions/copy", api.get("definitions/{v}"))
    assert api.get("queues/copy/old")["type"] == "classic"
