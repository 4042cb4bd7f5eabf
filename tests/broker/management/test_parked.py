"""Looking at messages, and sending parked ones back or discarding them. Only our broker can."""

import base64
from urllib.parse import urlencode

import pytest

import amqpg
from amqpg.broker import Permissions, User
from amqpg.broker.operations import parked
from amqpg.client.consuming import parking
from amqpg.codec.properties import decode_header
from tests.support.waiting import eventually


def look(api, queue="jobs.dead", **query):
    return api.get(f"queues/{{v}}/{queue}/messages?{urlencode(query)}")


def bodies(api, queue="jobs.dead", **query):
    return [message["payload"] for message in look(api, queue, **query)]


def act(api, action, queue="jobs.dead", **selection):
    return api.post(f"queues/{{v}}/{queue}/{action}", selection)


def park(api, body, error, **headers):
    api.publish("jobs.dead", body, delivery_mode=2, headers={"x-error": error, **headers})


@pytest.fixture
def api(ours):
    _, api = ours()
    api.declare("jobs")
    api.declare("jobs.dead")
    return api


def test_looking_leaves_no_mark_and_no_count(api):
    api.declare("limited", x_queue_type="quorum", x_delivery_limit=1)
    api.publish("limited", "é" * 3, message_id="first")
    api.publish("limited", "second")
    for _ in range(3):
        assert bodies(api, "limited") == ["ééé", "second"]
    assert bodies(api, "limited", count=1, truncate=3) == ["é"]
    assert bodies(api, "limited", offset=1) == ["second"]
    header = base64.b64decode(look(api, "limited", encoding="base64")[0]["content_header"])
    assert decode_header(header)[1].message_id == "first"
    assert api.get("queues/{v}/limited")["message_stats"]["deliver_get"] == 0
    got = api.fetch("limited")
    assert [message["redelivered"] for message in got] == [False, False]
    assert got[0]["properties"]["headers"] == {"x-delivery-count": 0}


def test_it_shows_priorities_and_requeued_messages_in_the_order_of_delivery(api):
    api.declare("ranked", x_max_priority=5)
    for body, priority in ("c", 0), ("a", 5), ("d", 0), ("b", 5):
        api.publish("ranked", body, priority=priority)
    api.fetch("ranked", 3, "ack_requeue_true")
    seen = [(message["payload"], message["redelivered"]) for message in look(api, "ranked")]
    assert seen == [("a", True), ("b", True), ("c", True), ("d", False)]


def test_a_paged_backlog_is_seen_whole_and_sifted_for_good(ours, tmp_path):
    broker, api = ours(tmp_path)
    api.declare("jobs")
    api.declare("jobs.dead")
    texts = [f"{number:04}" for number in range(600)]
    with amqpg.Connection(broker.url) as connection:
        channel = connection.channel()
        for number, text in enumerate(texts):
            headers = {"x-error": "odd" if number % 2 else "even"}
            channel.publish_nowait("", "jobs.dead", text.encode().ljust(20_000), headers=headers)
        channel.wait_for_confirms()
    assert bodies(api, count=1000, truncate=4) == texts
    broker.restart()
    assert bodies(api, count=1000, truncate=4) == texts
    assert act(api, "send-back", error="odd", limit=200) == {"done": 200, "left": []}
    for _ in range(2):
        assert bodies(api, "jobs", count=1000, truncate=4) == texts[1:400:2]
        assert bodies(api, count=1000, truncate=4) == texts[:400:2] + texts[400:]
        broker.restart()


def test_what_a_consumer_parked_comes_back_by_its_first_route_with_no_failure(ours):
    broker, api = ours()
    seen = []

    def handle(delivery):
        seen.append((delivery.exchange, delivery.routing_key, dict(delivery.headers)))
        if len(seen) == 1:
            raise KeyError("order 123456")

    with amqpg.Connection(broker.url) as connection:
        channel = connection.channel()
        channel.bind_queue(channel.declare_queue("jobs"), "amq.topic", "#")
        channel.consume("jobs", handle)
        channel.publish("amq.topic", "job.new", b"work")
        eventually(lambda: any(q["name"] == "jobs.dead" for q in api.get("queues")) and look(api))
        [message] = look(api)
        assert (message["error"], message["origin"]) == ("KeyError: 'order …'", "jobs")
        assert "in handle" in message["properties"]["headers"]["x-traceback"]
        assert act(api, "send-back", ids=[message["id"]])["done"] == 1
        eventually(lambda: len(seen) == 2)
    assert seen[1][:2] == ("amq.topic", "job.new")
    assert seen[1][2].keys().isdisjoint(parking.FAILURE_HEADERS)
    assert parked.FAILURE_HEADERS == parking.FAILURE_HEADERS


def test_one_a_group_or_all_go_and_the_others_keep_their_places_unmarked(api):
    for body, error in zip("abcde", ["id 10001", "503", "id 10002", "503", "503"], strict=True):
        park(api, body, error)
    groups = api.get("queues/{v}/jobs.dead/errors")["groups"]
    assert [(g["error"], g["count"], g["origins"]) for g in groups] == [
        ("503", 3, ["jobs"]),
        ("id …", 2, ["jobs"]),
    ]
    one = look(api, error="503")[1]["id"]
    assert [act(api, "discard", ids=[one])["done"] for _ in range(2)] == [1, 0]
    assert act(api, "send-back", error="id …")["done"] == 2
    assert [(m["payload"], m["redelivered"]) for m in look(api)] == [("b", False), ("e", False)]
    assert act(api, "discard", all=True, limit=1)["done"] == 1
    assert act(api, "send-back", all=True)["done"] == 1
    assert (bodies(api, "jobs"), bodies(api)) == (["a", "c", "e"], [])


def test_a_dead_letter_goes_back_unless_its_queue_is_full_or_gone(api):
    api.declare("morgue")
    api.declare(
        "one", x_max_length=1, x_dead_letter_exchange="", x_dead_letter_routing_key="morgue"
    )
    for body in "abc":
        api.publish("one", body)
    api.publish("morgue", "stray")
    assert [m["error"] for m in look(api, "morgue")] == ["maxlen in one", "maxlen in one", ""]
    assert api.payloads("one") == ["c"]
    left = [
        {"reason": "queue 'one' is full", "count": 1},
        {"reason": "nothing says where they came from", "count": 1},
    ]
    assert act(api, "send-back", "morgue", all=True) == {"done": 1, "left": left}
    assert bodies(api, "one") == ["a"]
    api.delete("queues/{v}/one")
    outcome = act(api, "send-back", "morgue", error="maxlen in one")
    assert outcome["left"] == [{"reason": "queue 'one' does not exist", "count": 1}]
    assert bodies(api, "morgue") == ["b", "stray"]


def test_it_waits_its_turn_at_a_subscribers_dead_queue(ours, monkeypatch):
    monkeypatch.setattr(parked, "_LOCK_PATIENCE", 0.02)
    broker, api = ours()
    for name in ("jobs", "jobs.dead", "jobs.released"):
        api.declare(name)
    park(api, "a", "boom")
    with amqpg.Connection(broker.url) as connection:
        connection.channel().declare_queue("jobs.dead.lock", exclusive=True)
        answer = api.request("POST", "queues/{v}/jobs.dead/discard", {"all": True})
        assert "another program" in answer.error[2]
    eventually(lambda: len(api.get("queues")) == 3)
    assert act(api, "discard", all=True)["done"] == 1
    assert len(api.get("queues")) == 3


@pytest.mark.parametrize("selection", [{}, {"all": True, "error": "x"}, {"ids": ["7"]}])
def test_an_unclear_choice_discards_nothing(api, selection):
    park(api, "a", "x")
    assert api.request("POST", "queues/{v}/jobs.dead/discard", selection).status == 400
    assert bodies(api) == ["a"]


def test_looking_takes_read_permission_and_sending_back_write_too(ours):
    def user(name, *patterns):
        return User(name, "x", permissions={"/": Permissions(*patterns)}, tags=("management",))

    users = [user("all", ".*", ".*", ".*"), user("reader", "", "", ".*"), user("none", "", "", "")]
    api = ours(users=users)[1].using("all:x")
    api.declare("jobs")
    api.declare("jobs.dead")
    park(api, "a", "boom")
    path, everything = "queues/{v}/jobs.dead/", {"all": True}
    for method, end in ("GET", "messages"), ("GET", "errors"), ("POST", "discard"):
        body = everything if method == "POST" else None
        assert api.using("none:x").request(method, path + end, body).status == 401
    assert api.using("reader:x").request("POST", path + "send-back", everything).status == 401
    assert bodies(api.using("reader:x")) == ["a"]


def test_with_a_full_store_messages_stay_parked_and_can_be_discarded(ours, tmp_path):
    broker, api = ours(tmp_path, max_store_bytes=1 << 20)
    api.declare("jobs")
    api.declare("jobs.dead")
    with amqpg.Connection(broker.url) as connection, pytest.raises(amqpg.Nacked):
        channel = connection.channel()
        for _ in range(100):
            channel.publish("", "jobs.dead", bytes(200_000))
    count = len(look(api, truncate=0))
    assert api.request("POST", "queues/{v}/jobs.dead/send-back", {"all": True}).status == 503
    assert (len(look(api, truncate=0)), look(api, "jobs")) == (count, [])
    assert act(api, "discard", all=True)["done"] == count > 0
