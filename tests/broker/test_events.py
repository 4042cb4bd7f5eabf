import dataclasses
import time

import gevent
import pytest
from gevent.event import Event as Gate
from gevent.monkey import get_original

from amqpg.broker import Kind
from amqpg.broker.model import events


@pytest.fixture
def watched(start):
    def watched(*args, kinds=None, **options):
        broker, seen = start(*args, **options), []
        broker.subscribe(seen.append, kinds)
        return broker, seen

    return watched


def test_a_messages_way_is_told_in_order(watched, connect, eventually):
    began = time.time()
    broker, seen = watched()
    peer = connect(broker).open(connection_name="till 4")
    channel = peer.channel(confirm=True)
    channel.publish("", channel.declare("jobs"), "private", message_id="m1")
    channel.consume("jobs", consumer_tag="worker")
    channel.ack(channel.receive().tag)
    peer.close()
    eventually(lambda: seen[-1].kind is Kind.CONNECTION_CLOSED)
    assert [event.kind for event in seen] == [
        "connection.opened",
        "connection.authenticated",
        "channel.opened",
        "message.published",
        "message.enqueued",
        "consumer.registered",
        "message.delivered",
        "message.acked",
        "consumer.cancelled",
        "channel.closed",
        "connection.closed",
    ]
    assert all(began <= event.time <= time.time() for event in seen)
    assert dataclasses.astuple(seen[7])[2:10] == ("/", "", "jobs", "m1", 7, "jobs", 1, 1)
    assert (seen[5].queue, seen[5].consumer_tag) == ("jobs", "worker")
    closed = seen[-1]
    assert (closed.user, closed.name, closed.reason) == ("guest", "till 4", "closed by the client")
    assert "private" not in repr(seen)


def test_every_sad_end_is_told(watched, connect, eventually):
    happy = {Kind.MESSAGE_ENQUEUED, Kind.MESSAGE_DELIVERED, Kind.MESSAGE_PUBLISHED}
    broker, seen = watched(kinds={kind for kind in Kind if kind.startswith("message")} - happy)
    channel = connect(broker).open().channel(confirm=True)
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": channel.declare("dead")}
    channel.fill(channel.declare("full", {"x-max-length": 0, "x-overflow": "reject-publish"}), "a")
    channel.fill(channel.declare("short", {"x-max-length": 0}), "a")
    channel.fill(channel.declare("brief", {"x-message-ttl": 0, **to_dead}), "a")
    channel.nack(channel.get("dead").tag, requeue=True)
    channel.reject(channel.get("dead").tag, requeue=False)
    eventually(lambda: len(seen) == 7)
    assert [(e.kind, e.queue, e.reason, e.requeue) for e in seen] == [
        ("message.refused", "full", "maxlen", False),
        ("message.dropped", "short", "maxlen", False),
        ("message.expired", "brief", None, False),
        ("message.dead_lettered", "brief", "expired", False),
        ("message.nacked", "dead", None, True),
        ("message.rejected", "dead", None, False),
        ("message.dropped", "dead", "rejected", False),
    ]


def test_a_publish_says_whether_it_was_unroutable(watched, connect, eventually):
    broker, seen = watched(kinds=["message.published"])
    channel = connect(broker).open().channel()
    channel.publish("", channel.declare())
    channel.publish("", "nowhere")
    eventually(lambda: [event.unroutable for event in seen] == [False, True])


def test_flushes_and_alarms_are_told(watched, connect, eventually, tmp_path):
    kinds = ["store.flushed", "alarm.raised", "alarm.cleared"]
    broker, seen = watched(tmp_path / "data", kinds=kinds)
    channel = connect(broker).open().channel(confirm=True)
    channel.publish("", channel.declare("jobs", durable=True), bytes(5000))
    eventually(lambda: seen and seen[-1].size > 5000)
    broker.raise_alarm()
    broker.clear_alarm()
    eventually(lambda: [event.kind for event in seen[-2:]] == kinds[1:])


def test_a_slow_handler_loses_the_newest_events_and_holds_up_nothing(start, connect, eventually):
    broker, seen, gate = start(event_buffer=5), [], Gate()
    broker.subscribe(lambda event: (seen.append(event.size), gate.wait()), ["message.published"])
    channel = connect(broker).open().channel(confirm=True)
    channel.publish("", "nowhere")
    eventually(lambda: seen)
    assert channel.fill("nowhere", [bytes(size) for size in range(1, 20)]) == [True] * 19
    assert broker.stats()["events"] == {"emitted": 20, "dropped": 14, "failed": 0}
    gate.set()
    eventually(lambda: seen == [0, 1, 2, 3, 4, 5])


def test_a_handler_that_never_yields_lets_the_broker_run_between_events(start, connect, eventually):
    broker, seen, sleep = start(), [], get_original("time", "sleep")
    slow = broker.subscribe(lambda event: (seen.append(event), sleep(0.01)), "message.published")
    channel = connect(broker).open().channel()
    channel.peer.write(channel.encode("", "nowhere") * 100)
    eventually(lambda: seen)
    channel.sync()
    slow.unsubscribe()
    assert len(seen) < 100


def test_events_go_on_after_a_handler_ends_its_worker(start, connect, eventually):
    def leave(event):
        seen.append(event)
        raise gevent.GreenletExit

    broker, seen = start(), []
    broker.subscribe(leave, "connection.opened")
    for count in (1, 2):
        connect(broker)
        eventually(lambda count=count: len(seen) == count)


@pytest.mark.parametrize("error", [LookupError, gevent.Timeout])
def test_a_raising_handler_is_counted_and_spares_the_others(start, connect, eventually, error):
    def fail(event):
        raise error

    broker, seen = start(), []
    broker.subscribe(fail, ["connection.opened"])
    broker.subscribe(seen.append, ["connection.opened"])
    connect(broker), connect(broker)
    eventually(lambda: len(seen) == 2)
    assert broker.stats()["events"] == {"emitted": 2, "dropped": 0, "failed": 2}


def test_without_subscribers_no_event_is_built(start, connect, monkeypatch):
    built = []
    for record in events.Event.__subclasses__():
        monkeypatch.setattr(record, "__init__", lambda *args, **fields: built.append(args))
    broker = start()
    broker.subscribe(print).unsubscribe()
    channel = connect(broker).open().channel(confirm=True)
    channel.publish("", channel.declare("jobs"))
    channel.ack(channel.get("jobs").tag)
    channel.peer.close()
    assert built == []
    assert broker.stats()["events"]["emitted"] == 0


def test_a_handler_may_call_the_broker_and_hears_the_stop(start, connect, eventually):
    broker, seen = start(close_timeout=0.5), []
    broker.subscribe(lambda event: seen.append(broker.stats()["vhosts"]), ["connection.opened"])
    broker.subscribe(lambda event: seen.append(event.reason), ["connection.closed"])
    connect(broker).open()
    eventually(lambda: seen)
    broker.stop()
    assert seen[0] == ["/"]
    assert "shutdown" in seen[1]


def test_an_unknown_kind_is_an_error(start):
    with pytest.raises(ValueError, match="eaten"):
        start().subscribe(print, ["message.eaten"])
