import base64
import contextlib
import json
import time

import pytest

import amqpg
from amqpg.broker import Broker
from amqpg.broker.model.timetable import Timetable
from amqpg.broker.store.cache import Cache
from tests.support.management import API

DELAYED = {"arguments": {"x-delayed-type": "direct"}}


class Site:
    def __init__(self, stack, directory, **settings):
        self.broker = stack.enter_context(Broker(directory, port=0, management_port=0, **settings))
        self.api = API(self.broker.management_url)
        self._stack = stack
        self.channel = self.enter("%2F")

    def enter(self, vhost):
        url = self.broker.url.replace("%2F", vhost)
        return self._stack.enter_context(amqpg.Connection(url)).channel()

    def fill(self, queue, count, channel=None, **options):
        channel = channel or self.channel
        channel.declare_queue(queue, **options)
        for number in range(count):
            channel.publish_nowait("", queue, str(number))
        channel.wait_for_confirms()

    def numbers(self, queue, vhost="/"):
        return [int(message.body) for message in self.broker.peek(queue, vhost)]


@pytest.fixture
def old(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Site(stack, tmp_path / "old")


@pytest.fixture
def new():
    with contextlib.ExitStack() as stack:
        yield Site(stack, None, max_message_size=1000)


@pytest.fixture
def env(old, new):
    return {
        "AMQP_URL": old.broker.url,
        "AMQP_API_URL": old.api.url,
        "AMQP_TO_URL": new.broker.url,
        "AMQP_TO_API_URL": new.api.url,
    }


def test_definitions_and_backlogs_arrive_and_applications_start_on_quorum_queues(
    run, env, old, new
):
    old.api.put("vhosts/a%2Fb")
    old.api.put("users/app", {"password": "secret", "tags": "management"})
    old.api.put("policies/%2F/p", {"pattern": "^jobs", "definition": {"max-length": 500}})
    classic = {"arguments": {"x-queue-type": "classic"}}
    old.fill("jobs", 150)
    old.fill("typed", 1, **classic)
    old.fill("far", 2, old.enter("a%2Fb"))
    old.channel.bind_queue("jobs", "amq.topic", "job.#")
    assert "would migrate 3 queues and 153" in run("migrate", "--dry-run", env=env)[1]
    assert new.api.get("queues") == []

    assert json.loads(run("migrate", "--quorum", "--json", env=env)[0])["moved"] == 153
    assert (new.numbers("jobs"), new.numbers("far", "a/b")) == (list(range(150)), [0, 1])
    assert old.broker.stats()["messages"]["ready"] == 0
    found = {queue["name"]: (queue["type"], queue["policy"]) for queue in new.api.get("queues")}
    assert found == {"jobs": ("quorum", "p"), "typed": ("classic", None), "far": ("quorum", None)}
    assert new.api.using("app:secret").get("whoami")["name"] == "app"
    new.channel.declare_queue("jobs")
    new.channel.declare_queue("typed", **classic)
    new.channel.publish("amq.topic", "job.new")


def test_a_message_keeps_its_exchange_if_that_leads_to_its_queue_alone(run, env, old, new):
    for queue, pattern in ("all", "job.#"), ("some", "#.*.urgent"):
        old.fill(queue, 0)
        old.channel.bind_queue(queue, "amq.topic", pattern)
    for key in "job", "job.a.urgent", "mail.urgent":
        old.channel.publish("amq.topic", key)
    run("migrate", env=env)
    found = [m for queue in ("all", "some") for m in new.broker.peek(queue)]
    assert [m.routing_key for m in found] == ["job", "job.a.urgent", "job.a.urgent", "mail.urgent"]
    assert [m.exchange == "amq.topic" for m in found] == [True, False, False, True]


def test_what_would_be_refused_is_listed_and_nothing_changes(run, env, old, new):
    old.fill("ranked", 1, arguments={"x-max-priority": 5})
    old.fill("both", 1)
    new.fill("both", 0, arguments={"x-max-length": 1})
    _, err = run("migrate", "--quorum", env=env, code=1)
    assert "refused: queue 'ranked'" in err and "refused: queue 'both'" in err
    assert (len(new.api.get("queues")), old.broker.stats()["messages"]["ready"]) == (1, 2)


def test_what_stays_behind_is_reported_and_the_rest_goes_on(run, env, old, new):
    for site in old, new:
        site.fill("short", 2, arguments={"x-max-length": 3})
    old.fill("held", 2)
    held = old.channel.get("held")
    old.fill("mixed", 1)
    old.channel.publish("", "mixed", "7".ljust(2000))
    old.fill("mixed", 2)
    out, err = run("migrate", "--json", env=env, code=1)
    named = sorted(line.split("'")[1] for line in json.loads(out)["incomplete"])
    assert named == ["held", "mixed", "short"] and "stays behind: message 2 of 'mixed'" in err
    assert (new.numbers("mixed"), old.numbers("mixed")) == ([0, 0, 1], [7])
    assert new.numbers("short") == old.numbers("short") == [0, 1] and held.ack()


@pytest.fixture
def url(old):
    return old.broker.url


def test_it_goes_on_after_a_kill(spawn, run, env, old, new, proxy, eventually):
    old.fill("jobs", 300)
    proxy.delay(0.03, "down")
    process = spawn("migrate", "--url", proxy.url, env=env)
    eventually(lambda: new.broker.stats()["messages"]["ready"] > 5)
    process.kill()
    eventually(lambda: "amqpg migrate" not in str(old.broker.stats()["connections"]))
    assert old.numbers("jobs")
    run("migrate", env=env)
    assert list(dict.fromkeys(new.numbers("jobs"))) == list(range(300))
    assert len(new.numbers("jobs")) <= 401


def test_a_broker_is_not_migrated_to_itself(run, env, old):
    old.fill("jobs", 1)
    env |= {"AMQP_TO_URL": old.broker.url, "AMQP_TO_API_URL": old.api.url}
    assert "the same broker" in run("migrate", env=env, code=2)[1]


def test_a_message_in_a_delay_queue_waits_only_for_what_is_left(run, env, old, new):
    back = {"x-dead-letter-exchange": "", "x-queue-type": "quorum"}
    old.fill("by-queue", 0, arguments=back | {"x-message-ttl": 3_600_000})
    old.fill("by-own", 1, arguments=back)
    old.fill("plain", 0)
    began = time.monotonic()
    for number in range(600):
        old.channel.publish_nowait("", "by-queue", "0", message_id=str(number))
    for queue in "by-own", "plain":
        old.channel.publish("", queue, "0", expiration=3600)
    time.sleep(0.3)
    run("migrate", env=env)
    most = (time.monotonic() - began) * 1000
    never, *own = new.broker.peek("by-own")
    left = [int(each.properties.expiration) for each in new.broker.peek("by-queue") + own]
    assert len(left) == 601 and all(290 <= 3_600_000 - each <= most for each in left)
    assert never.properties.expiration is None
    assert new.broker.peek("plain")[0].properties.expiration == "3600000"


def test_delayed_messages_keep_their_time(run, env, old, new, monkeypatch):
    monkeypatch.delattr(Cache, "read_now")  # which would hold the hub
    old.channel.declare_exchange("later", "x-delayed-message", **DELAYED)
    old.fill("due", 0)
    old.channel.bind_queue("due", "later", "k")
    began = time.monotonic()
    for number in range(150):
        old.channel.publish_nowait("later", "k", str(number), headers={"x-delay": 3_600_000})
    old.channel.publish("later", "k", "-1", headers={"x-delay": 1000})
    run("migrate", env=env)
    monkeypatch.undo()
    assert new.numbers("due") == [-1]
    path = "exchanges/%2F/later/delayed?count=1000"
    waiting, slack = new.api.get(path), (time.monotonic() - began) * 1000
    assert [int(base64.b64decode(each["payload"])) for each in waiting] == list(range(150))
    assert all(abs(each["delay"] - 3_600_000) <= slack for each in waiting)
    old.broker.restart()
    assert old.api.get("exchanges/%2F/later")["messages_delayed"] == 0


def test_a_timetable_finds_and_removes_among_equal_times():
    rows = [(position % 3, position) for position in range(4000)]
    timetable = Timetable()
    for row in rows:
        timetable.add(*row)
    rows.sort()
    for row in rows[700:3300]:
        timetable.remove(*row)
    timetable.add(1, 4000)
    assert list(timetable.after(*rows[9])) == [*rows[10:700], (1, 4000), *rows[3300:]]
    assert timetable.has(*rows[3300]) and not timetable.has(*rows[3299])
