"""A deleted queue's dead letters stay in the log until they have moved, and nothing else does."""

import gc
import itertools
import random
import sys
import urllib.request

import pytest
from click.testing import CliRunner
from pika.spec import Exchange, Queue

from amqpg.broker import Broker
from amqpg.broker.model import queue as model
from amqpg.broker.store import check, framing, repair
from amqpg.broker.store.backup import back_up
from amqpg.broker.store.cache import Cache
from amqpg.broker.store.disk import DiskStore
from amqpg.broker.store.paging import PagedSubqueue
from amqpg.cli.store import store
from tests.broker.store.bursts import TO_DEAD, burst, flush, numbered, take_all
from tests.broker.store.driver import disk_use, logs, write_files
from tests.broker.store.kills import SERVE, serving
from tests.support.management import API
from tests.support.peer import Peer, texts
from tests.support.waiting import eventually


@pytest.fixture
def room(monkeypatch):
    """As many dead letters move as this list has items."""
    room = []
    monkeypatch.setattr(DiskStore, "has_room_for", lambda *_: bool(room) and room.pop())
    return room


def allow(room, count=100_000):
    room += [True] * count


@pytest.fixture
def broker(disk, room, start, path):
    return start(path, management_port=0, status_port=0)


@pytest.fixture
def channel(broker, connect):
    channel = connect(broker).open().channel()
    channel.declare("dead", durable=True)
    return channel


@pytest.fixture
def crash(path, tmp_path):
    """`crash()` is a copy of the directory as it is now."""
    numbers = itertools.count()

    def crash():
        back_up(path, image := tmp_path / f"image-{next(numbers)}", None)
        return image

    return crash


def reject_all(channel, bodies, arguments=TO_DEAD, **flags):
    """Return the tag of the consumer that did it."""
    channel.declare("q", arguments, durable=True, **flags)
    burst(channel, "q", bodies)
    tag = channel.consume("q")
    channel.take(len(bodies))
    channel.nack(0, requeue=False, multiple=True)
    return tag


def waiting(broker):
    return [(each["name"], each["messages"]) for each in broker.stats()["remainders"]]


def held(report):
    return [(each.name, each.messages) for each in report.remainders]


def once_moved(image, room, *queues):
    """What the queues have when a broker on that directory has finished its moves."""
    allow(room)
    with Broker(image, port=0) as broker, Peer(broker.url) as peer:
        eventually(lambda: not waiting(broker))
        channel = peer.open().channel()
        found = [channel.drain(queue) for queue in queues or ["dead"]]
    room.clear()
    assert check(image).remainders == []
    return found if queues else found[0]


@pytest.mark.parametrize("way", ["delete", "http", "auto-delete", "expires"])
def test_no_deletion_waits_for_room_or_loses_a_dead_letter(broker, channel, room, crash, way):
    api = API(broker.management_url)
    channel.cancel(reject_all(channel, numbered(20), auto_delete=way == "auto-delete"))
    if way == "delete":
        channel.delete("q")
    elif way == "http":
        api.delete("queues/{v}/q")
    elif way == "expires":
        api.put("policies/{v}/p", {"pattern": "^q$", "definition": {"expires": 1}})
    eventually(lambda: waiting(broker) == [("q", 20)])
    assert [each["name"] for each in broker.stats()["queues"]] == ["dead"]
    flush(channel)
    image = crash()
    assert [each.name for each in check(image).queues] == ["dead"]
    assert texts(once_moved(image, room)) == numbered(20)
    allow(room)
    assert take_all(channel, "dead", 20) == numbered(20)
    flush(channel)
    assert waiting(broker) == held(check(crash())) == []


def test_only_what_was_discarded_is_kept(channel, room, crash):
    channel.declare("q", TO_DEAD | {"x-max-priority": 2}, durable=True)
    channel.bind("q", "amq.fanout")
    burst(channel, "q", ["unacked alone"], priority=2)
    burst(channel, "q", ["high"], priority=1)
    burst(channel, "q", ["unacked", "low", "requeued", "lower", "unacked last", "ready"])
    got = {(message := channel.get("q")).text: message.tag for _ in range(7)}
    for body in ("lower", "high", "low"):
        channel.reject(got[body], requeue=False)
    channel.reject(got["requeued"], requeue=True)
    assert channel.delete("q") == 2
    report = check(image := crash())
    assert (held(report), report.bindings) == ([("q", 3)], 0)
    assert texts(once_moved(image, room)) == ["lower", "high", "low"]


def test_each_keeps_its_reason_and_the_route_that_a_policy_gave_it(broker, channel, room, crash):
    def send_to(exchange, **more):
        definition = {"dead-letter-exchange": exchange, "max-length": 1, **more}
        api.put("policies/{v}/p", {"pattern": "^q$", "definition": definition})

    api = API(broker.management_url)
    channel.bind(channel.declare("other", durable=True), "amq.direct", "q")
    channel.declare("q", {"x-queue-type": "quorum", "x-delivery-limit": 0}, durable=True)
    send_to("", **{"dead-letter-routing-key": "dead"})
    burst(channel, "q", ["maxlen", "rejected"], delivery_mode=1)
    channel.reject(channel.get("q").tag, requeue=False)
    channel.sync()
    send_to("amq.direct")
    burst(channel, "q", ["expired"], expiration="0")
    burst(channel, "q", ["delivery_limit"])
    channel.reject(channel.get("q").tag, requeue=True)
    channel.sync()
    api.delete("policies/{v}/p")
    channel.delete("q")
    dead, other = once_moved(crash(), room, "dead", "other")
    assert (texts(dead), texts(other)) == (["maxlen", "rejected"], ["expired", "delivery_limit"])
    for letter in dead + other:
        [death] = letter.headers["x-death"]
        assert (death["queue"], death["reason"], death["count"]) == ("q", letter.text, 1)


def test_the_name_is_free_at_once(broker, channel, room, crash):
    for bodies in ("ab", "cde"):
        channel.cancel(reject_all(channel, bodies, auto_delete=True))
    channel.declare("q", durable=True)
    burst(channel, "q", "z")
    flush(channel)
    assert waiting(broker) == [("q", 2), ("q", 3)]
    dead, new = once_moved(crash(), room, "dead", "q")
    assert (sorted(texts(dead)), texts(new)) == (list("abcde"), ["z"])


def test_transient_ones_leave_gaps_and_moves_go_on_across_restarts(small, broker, channel, room):
    bodies = numbered(600, 100)
    channel.declare("q", TO_DEAD | {"x-max-length": 0}, durable=True)
    modes = itertools.cycle([1, 2, 1])
    channel.peer.write(
        b"".join(channel.encode("", "q", b, delivery_mode=next(modes)) for b in bodies)
    )
    channel.delete("q")
    channel.peer.close()
    for left in (200, 130, 60):
        broker.restart()
        assert waiting(broker) == [("q", left)]
        allow(room, 70)
        eventually(lambda left=left: sum(n for _, n in waiting(broker)) == max(0, left - 70))
    assert [each.body.decode() for each in broker.peek("dead")] == bodies[1::3]
    budget = broker._node.services.budget
    assert (budget.taken, waiting(broker)) == (0, [])


def test_the_rest_of_the_queue_is_freed_and_compaction_keeps_the_remainder(
    small, broker, channel, room, path, crash
):
    bodies = numbered(300, 200)
    channel.declare("q", TO_DEAD, durable=True)
    for low in range(0, 300, 5):
        burst(channel, "q", bodies[low : low + 5])
        flush(channel)
    for number in range(250):
        channel.reject(channel.get("q").tag, requeue=False) if number % 25 == 0 else channel.get(
            "q"
        )
    before = disk_use(path)
    channel.delete("q")
    channel.peer.close()
    eventually(lambda: disk_use(path) < before / 4)
    assert broker.stats()["store"]["compactions"]
    assert texts(once_moved(crash(), room)) == bodies[:250:25]


@pytest.mark.parametrize("behind", [0, 2])
def test_one_that_died_on_arrival_stays_with_its_own_queue(
    small, broker, channel, room, crash, behind
):
    """It waits at the front of the line of the queue that it came from."""
    channel.declare("hop", TO_DEAD | {"x-message-ttl": 0}, durable=True)
    bodies = numbered(1 + behind, 10_000)  # too large to stay in memory
    reject_all(channel, bodies, TO_DEAD | {"x-dead-letter-routing-key": "hop"})
    allow(room, 1)
    eventually(lambda: not room)
    channel.delete("hop")
    channel.delete("q")
    image = crash()
    assert held(check(image)) == [("hop", 1)] + ([("q", behind)] if behind else [])
    assert texts(once_moved(image, room)) == bodies[:1]
    allow(room)
    eventually(lambda: not waiting(broker))
    assert channel.bodies("dead") == bodies[:1]


def test_those_that_are_being_read_back_are_kept(
    small, broker, channel, connect, room, crash, monkeypatch
):
    reads, bodies = [], numbered(3, 10_000)
    channel.declare("q", TO_DEAD, durable=True)
    burst(channel, "q", bodies)
    flush(channel)
    tags = [channel.get("q").tag for _ in bodies]
    with monkeypatch.context() as patch:
        patch.setattr(Cache, "when_steady", lambda _, read: reads.append(read))
        channel.nack(tags[-1], requeue=False, multiple=True)
        eventually(lambda: reads)
        channel.send(Queue.Delete(queue="q"))
        eventually(lambda: waiting(broker))
    flush(connect(broker).open().channel())
    assert texts(once_moved(crash(), room)) == bodies


@pytest.mark.parametrize("recovered", [False, True])
def test_a_remainder_is_freed_without_the_cycle_collector(broker, channel, room, recovered):
    def count():
        return sum(type(each) in (model.Queue, PagedSubqueue) for each in gc.get_objects())

    reject_all(channel, "abc")
    channel.publish("", "dead", "gives it a subqueue")
    channel.delete("q")
    channel.peer.close()
    if recovered:
        broker.restart()
    gc.collect()
    gc.disable()
    try:
        before = count()
        allow(room)
        eventually(lambda: count() <= before - 2)
    finally:
        gc.enable()


@pytest.mark.parametrize("auto_delete", [False, True])
def test_what_is_overdue_at_the_deletion_is_dead_lettered(channel, room, auto_delete):
    """While many wait, a queue that nobody reads may put off expiry."""
    channel.declare("q", TO_DEAD, durable=True, auto_delete=auto_delete)
    burst(channel, "q", ["first"])
    burst(channel, "q", numbered(1100), expiration="0", delivery_mode=1)
    channel.qos(1)
    tag = channel.consume("q")
    channel.receive()
    channel.sync()
    channel.cancel(tag)
    assert channel.delete("q") == 0
    allow(room)
    eventually(lambda: channel.depth("dead") == 1100)


def test_those_that_no_queue_takes_need_no_room(broker, channel, crash):
    channel.declare("stuck", TO_DEAD | {"x-max-length": 0}, durable=True)
    burst(channel, "stuck", "a")
    channel.bind(channel.declare("target", durable=True), "amq.fanout")
    reject_all(channel, numbered(300), {"x-dead-letter-exchange": "amq.fanout"})
    channel.delete("q")
    assert waiting(broker) == [("q", 300)]
    channel.delete("target")
    eventually(lambda: not waiting(broker))
    flush(channel)
    assert (broker.stats()["mishaps"]["/"]["dropped"], held(check(crash()))) == (300, [])


def test_deleting_their_exchange_does_not_wait_for_room(broker, channel):
    channel.declare_exchange("dlx", "fanout")
    channel.bind("dead", "dlx")
    reject_all(channel, numbered(20), {"x-dead-letter-exchange": "dlx"})
    channel.delete("q")
    channel.call(Exchange.Delete(0, "dlx"))
    eventually(lambda: not waiting(broker))


def test_they_go_with_their_vhost(thin_slices, disk, room, start, connect, path, crash):
    broker = start(path, management_port=0)
    api = API(broker.management_url)
    api.put("vhosts/shop", {})
    channel = connect(broker).open("shop").channel()
    channel.declare("dead", durable=True)
    reject_all(channel, numbered(600))
    channel.delete("q")
    channel.peer.close()
    assert held(check(crash())) == [("q", 600)]
    api.delete("vhosts/shop")
    assert held(check(crash())) == []
    eventually(lambda: broker.stats()["store"]["paged_messages"] == 0)


def test_a_vhost_that_is_no_longer_given_does_not_strand_them(disk, room, connect, path):
    with Broker(path, port=0, vhosts=["shop"]) as broker, Peer(broker.url) as peer:
        channel = peer.open("shop").channel()
        channel.declare("dead")
        reject_all(channel, "abc")
        channel.delete("q")
    assert held(check(path)) == [("q", 3)]
    with Broker(path, port=0) as broker:
        eventually(lambda: broker.stats()["mishaps"]["shop"]["dropped"] == 3)
    assert held(check(path)) == []


def test_an_operator_sees_them(broker, channel, crash):
    reject_all(channel, "abc")
    channel.delete("q")
    assert broker.stats()["remainders"] == [{"vhost": "/", "name": "q", "messages": 3}]
    assert API(broker.management_url).get("vhosts/{v}")["messages"] == 3
    with urllib.request.urlopen(f"{broker.status_url.rstrip('/')}/metrics") as answer:
        assert b'amqpg_remainder_messages{vhost="/"} 3.0' in answer.read()
    output = CliRunner().invoke(store, ["check", str(crash())]).output
    assert "deleted queue 'q' in vhost '/': 3 to dead-letter" in output


def damage(image, text, after=0):
    log = logs(image)[-1]
    data = bytearray(log.read_bytes())
    data[data.index(text, after)] ^= 1
    log.write_bytes(data)


def test_repair_keeps_all_but_the_damaged_one(channel, room, crash, tmp_path):
    reject_all(channel, ["one", "spoilt", "three"])
    channel.delete("q")
    flush(channel)
    damage(image := crash(), b"spoilt")
    report = repair(image, tmp_path / "repaired")
    assert ([each.name for each in report.queues], held(report)) == (["dead"], [("q", 2)])
    assert texts(once_moved(tmp_path / "repaired", room)) == ["one", "three"]


def test_repair_moves_again_what_a_damaged_commit_had_moved(
    broker, channel, room, path, crash, tmp_path
):
    reject_all(channel, ["the last"])
    channel.delete("q")
    before = logs(path)[-1].stat().st_size
    allow(room, 1)
    eventually(lambda: not waiting(broker))
    flush(channel)
    damage(image := crash(), b"the last", before + framing.COMMIT_HEADER_SIZE)
    repair(image, tmp_path / "repaired")
    assert texts(once_moved(tmp_path / "repaired", room)) == ["the last"]


@pytest.mark.parametrize("seed", range(3))
def test_a_power_cut_at_any_step_leaves_each_in_one_place(
    small, thin_slices, disk, room, start, connect, path, tmp_path, seed
):
    """The deletion comes in the middle of moves and reads, and takes several slices to record."""
    disk.watch(path)
    chance, bodies = random.Random(seed), numbered(60, 100)
    broker = start(path)
    channel = connect(broker).open().channel()
    channel.declare("dead", durable=True)
    channel.declare("q", TO_DEAD | {"x-max-priority": 1}, durable=True)
    for body in bodies:
        channel.publish("", "q", body, priority=chance.randrange(2))
    flush(channel)
    got = [channel.get("q") for _ in bodies]
    rejected = chance.sample(got, 40)
    for message in rejected:
        channel.reject(message.tag, requeue=False)
    channel.sync()
    first = len(disk.moments)
    allow(room, 30)
    channel.delete("q")
    disk.mark("deleted")
    deleted = next(iter(disk.moments[-1].images(chance)))
    allow(room)
    eventually(lambda: not waiting(broker))
    channel.peer.close()
    broker.stop()
    moments = disk.moments[first:]
    disk.watch(None)
    images = {tuple(sorted(i.items())) for moment in moments for i in moment.images(chance)}
    assert check(write_files(tmp_path / "after", deleted)).remainders
    for image in [deleted, *chance.sample(sorted(images), min(len(images), 20))]:
        after = write_files(tmp_path / "after", dict(image))
        counts = {each.name: each.messages for each in check(after).queues}
        if "q" in counts:
            assert counts["q"] + counts["dead"] == 60
        else:
            assert texts(once_moved(after, room)) == texts(rejected)


WITHOUT_ROOM = """
from gevent import monkey; monkey.patch_all()
import runpy
from amqpg.broker.store.disk import DiskStore
DiskStore.has_room_for = lambda *_: False
runpy.run_module("amqpg", run_name="__main__")
"""


def test_kills_lose_none_and_double_none(path):
    bodies = numbered(3000)
    with (
        serving(path, [sys.executable, "-c", WITHOUT_ROOM, *SERVE[3:]]) as url,
        Peer(url) as peer,
    ):
        channel = peer.open().channel()
        channel.declare("dead", durable=True)
        reject_all(channel, bodies)
        channel.delete("q")
    assert held(check(path)) == [("q", 3000)]
    for goal in (1, 1500, 3000):
        with serving(path) as url, Peer(url) as peer:
            channel = peer.open().channel()
            eventually(lambda channel=channel, goal=goal: channel.depth("dead") >= goal)
            flush(channel)
        report = check(path)
        assert sum(each.messages for each in report.queues + report.remainders) == 3000
    assert texts(once_moved(path, [])) == bodies
