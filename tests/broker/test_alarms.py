import subprocess
import sys
from types import SimpleNamespace

import gevent
import psutil
import pytest
from gevent.queue import Queue
from pika.spec import Basic, Connection, Tx

from amqpg.broker import alarms
from amqpg.broker.alarms import available_memory
from tests.support.peer import ConnectionClosed, Peer, texts


def test_an_alarm_pauses_publishers_while_consumers_go_on(start, connect):
    broker = start()
    publisher, consumer = (connect(broker).open().channel(confirm=True) for _ in range(2))
    publisher.fill(publisher.declare("jobs"), "ab")
    broker.raise_alarm("for a test")
    publisher.peer.write(b"".join(publisher.encode("", "jobs", body) for body in "cd"))
    assert publisher.peer.read_method().reason == "for a test"

    consumer.qos(1)
    consumer.consume("jobs")
    consumer.ack(consumer.receive().tag)
    consumer.ack(consumer.receive().tag)
    assert consumer.depth("jobs") == 0
    assert [c["blocked"] for c in broker.stats()["connections"]] == [True, False]

    broker.clear_alarm()
    assert isinstance(publisher.peer.read_method(), Connection.Unblocked)
    assert publisher.receive(Basic.Ack).delivery_tag == 4
    consumer.ack(consumer.receive().tag)
    assert consumer.receive().text == "d"


def test_an_alarm_drops_nothing_of_a_publisher_that_has_left(start, connect, eventually):
    broker = start()
    channel = connect(broker).open(capabilities={}).channel()
    channel.declare("jobs")
    broker.raise_alarm()
    channel.fill("jobs", "abc")
    eventually(lambda: broker.stats()["connections"][0]["blocked"])
    channel.peer.drop()
    broker.clear_alarm()
    eventually(lambda: [m.body for m in broker.peek("jobs")] == [b"a", b"b", b"c"])


def test_a_paused_publisher_is_not_blamed_for_its_silence(start, connect):
    broker = start()
    peer = connect(broker).open(heartbeat=1)
    channel = peer.channel(confirm=True)
    broker.raise_alarm()
    peer.write(channel.encode("", "nowhere"))
    assert isinstance(peer.read_method(), Connection.Blocked)
    assert [peer.read_frame()[0] for _ in range(6)] == [8] * 6  # three heartbeat periods
    broker.clear_alarm()
    assert channel.receive(Basic.Ack).delivery_tag == 1


def test_a_transaction_under_way_may_finish_during_a_memory_alarm(start, connect, monkeypatch):
    broker = start()
    channel = connect(broker).open().channel()
    channel.call(Tx.Select())
    channel.fill(channel.declare("jobs"), "a")
    channel.sync()
    raised = Queue()
    broker.subscribe(raised.put, "alarm.raised")
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=2**60))
    assert raised.get(timeout=30).alarm == "memory"
    channel.fill("jobs", "b")
    channel.call(Tx.Commit())
    assert channel.depth("jobs") == 2
    channel.fill("jobs", "c")
    assert isinstance(channel.peer.read_method(), Connection.Blocked)


def test_an_open_transaction_does_not_hold_up_the_alarm_that_blocks_its_commit(
    start, connect, monkeypatch, eventually
):
    limit, used = 2**40, SimpleNamespace(rss=0)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: used)
    broker = start(memory_limit=limit)
    peer = connect(broker).open()
    in_transaction, other = peer.channel(), peer.channel()
    in_transaction.call(Tx.Select())
    in_transaction.publish("", in_transaction.declare("jobs"), bytes(100_000))
    in_transaction.sync()
    used.rss = limit + 200_000
    eventually(lambda: broker.stats()["alarms"])
    other.publish("", "jobs")
    assert isinstance(peer.read_method(), Connection.Blocked)
    used.rss = limit + 100_000
    in_transaction.call(Tx.Commit())
    assert other.depth("jobs") == 2
    eventually(lambda: broker.stats()["alarms"])  # committed, the message counts


@pytest.mark.parametrize("mode", [1, 2], ids=["transient", "persistent"])
def test_unacked_messages_do_not_hold_up_the_alarm_that_blocks_their_acks(
    start, connect, tmp_path, monkeypatch, eventually, mode
):
    limit, used = 2**40, SimpleNamespace(rss=0)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: used)
    monkeypatch.setattr("amqpg.broker.node.CHECK_INTERVAL", 0.01)
    broker = start(tmp_path / "data", memory_limit=limit)
    worker = connect(broker).open().channel()
    worker.consume(worker.declare("jobs", durable=True))
    worker.publish("", "jobs", bytes(100_000), delivery_mode=mode)
    job = worker.receive()
    used.rss = limit + 200_000
    eventually(lambda: broker.stats()["alarms"])
    worker.publish("", "nowhere")
    worker.ack(job.tag)
    assert isinstance(worker.peer.read_method(), Connection.Blocked)
    used.rss = limit + 50_000
    assert isinstance(worker.peer.read_method(), Connection.Unblocked)
    eventually(lambda: broker.stats()["alarms"])  # acked, it excuses nothing


def test_unsent_deliveries_do_not_hold_up_the_alarm_that_keeps_their_reader_writing(
    start, connect, monkeypatch, eventually
):
    limit, used = 2**40, SimpleNamespace(rss=0)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: used)
    monkeypatch.setattr("amqpg.broker.node.CHECK_INTERVAL", 0.01)
    broker = start(memory_limit=limit)
    worker, other = (connect(broker).open().channel() for _ in range(2))
    worker.consume(worker.declare("jobs"), no_ack=True)
    other.publish("", "jobs", bytes(30_000_000))
    other.declare("results")
    used.rss = limit + 30_000_000
    eventually(lambda: broker.stats()["alarms"])
    worker.publish("", "results")
    eventually(lambda: other.depth("results") == 1)


def test_workers_that_are_busy_with_large_messages_are_sent_few_ahead(start, connect, monkeypatch):
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=0))
    broker, body = start(memory_limit=60_000_000), bytes(20_000_000)
    publisher, busy, worker = (connect(broker).open().channel() for _ in range(3))
    busy.consume(busy.declare("slow"))
    worker.consume(worker.declare("jobs"))
    for queue in "slow", "jobs", "jobs", "jobs":
        publisher.publish("", queue, body)
    first = worker.receive()
    worker.sync()
    assert publisher.depth("jobs") == 2
    worker.ack(first.tag)
    worker.receive()
    busy.peer.drop()
    worker.receive()


def test_a_broker_stops_during_an_alarm(start, connect):
    broker = start(close_timeout=0.1)
    channel = connect(broker).open().channel()
    broker.raise_alarm()
    channel.publish("", "nowhere")
    assert isinstance(channel.peer.read_method(), Connection.Blocked)
    broker.stop()
    with pytest.raises(ConnectionClosed, match="320"):
        channel.peer.read_method()


@pytest.mark.parametrize("size", [2_000, 100_000])
def test_the_memory_alarm_rises_with_a_backlog_and_clears_as_it_drains(size):
    script = """if True:
        import sys, psutil
        from amqpg.broker import Broker

        limit = psutil.Process().memory_info().rss + 30_000_000
        with Broker.in_memory(port=0, memory_limit=limit) as broker:
            kinds = ["alarm.raised", "alarm.cleared"]
            broker.subscribe(lambda event: print(event.kind, flush=True), kinds)
            print(broker.url, flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as server:
        url = server.stdout.readline().strip()
        with Peer(url) as first, Peer(url) as second:
            publisher, consumer = first.open().channel(), second.open().channel()
            count = 40_000_000 // size
            data = publisher.encode("", publisher.declare("jobs"), "x" * size) * count
            writing = gevent.spawn(first.write, data)
            assert server.stdout.readline() == "alarm.raised\n"
            consumer.consume("jobs", no_ack=True)
            assert texts(consumer.take(count)) == ["x" * size] * count
            assert server.stdout.readline() == "alarm.cleared\n"
            writing.get()


def test_memory_is_measured_by_what_is_read_and_not_only_by_the_clock(start, connect, monkeypatch):
    limit, used = 8_000_000, SimpleNamespace(rss=0)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: used)
    monkeypatch.setattr("amqpg.broker.node.CHECK_INTERVAL", 3600)
    broker = start(memory_limit=limit)
    channel = connect(broker).open().channel()
    used.rss = limit + 1
    channel.publish("", channel.declare("jobs"), bytes(limit // 4))
    channel.sync()
    assert broker.stats()["alarms"]


@pytest.mark.parametrize("leaves", [False, True])
def test_publishers_that_stop_within_a_body_do_not_hold_up_others(
    start, connect, monkeypatch, leaves
):
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=0))
    monkeypatch.setattr("amqpg.broker.protocol.arrivals._TURN_SECONDS", 3600 if leaves else 0.05)
    broker = start(memory_limit=2_000_000)
    *stopping, channel = (connect(broker).open().channel() for _ in range(3))
    data = channel.encode("", channel.declare("jobs"), bytes(400_000))
    writing = [gevent.spawn(each.peer.write, data[:-10]) for each in stopping]
    gevent.joinall(writing, raise_error=True)
    for each in stopping if leaves else ():
        each.peer.drop()
    channel.peer.write(data)
    assert channel.depth("jobs") == 1
    for each in () if leaves else stopping:
        each.peer.write(data[-10:])
        each.sync()
    assert channel.depth("jobs") == (1 if leaves else 3)


def test_memory_that_is_free_but_resident_raises_no_alarm(monkeypatch):
    used = SimpleNamespace(rss=150)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: used)
    monkeypatch.setattr(alarms, "_return_freed_memory", lambda: setattr(used, "rss", 90))
    calls = []
    resources = alarms.Resources(SimpleNamespace(set=lambda *a: calls.append(a)), 100, None, 0)
    resources.check()
    assert ("memory", None) in calls and resources.memory == 90


def test_with_one_heap_an_alarm_returns_what_any_thread_has_freed():
    script = """if True:
        import threading, psutil
        from amqpg.broker import alarms

        def churn():
            bytes(16 << 20)  # as reading a segment does, this raises glibc's thresholds
            [b"x" * size for size in [10**6] * 25]

        alarms.use_one_heap()
        before = psutil.Process().memory_info().rss
        (thread := threading.Thread(target=churn)).start()
        thread.join()
        alarms._return_freed_memory()
        print(psutil.Process().memory_info().rss - before)
    """
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 10_000_000


def test_the_disk_alarm_follows_the_free_space(start, connect, tmp_path, monkeypatch):
    broker = start(tmp_path / "data")
    assert broker.stats()["alarms"] == {}
    usage = psutil.disk_usage(str(tmp_path))
    raised = Queue()
    broker.subscribe(raised.put, "alarm.raised")
    with monkeypatch.context() as patch:
        patch.setattr(psutil, "disk_usage", lambda path: usage._replace(free=100_000_000))
        assert raised.get(timeout=30).alarm == "disk"
        channel = connect(broker).open().channel(confirm=True)
        channel.peer.write(channel.encode("", "nowhere"))
        assert channel.peer.read_method().reason == "low on disk"
    assert channel.receive(Basic.Ack).delivery_tag == 1


def test_the_memory_alarm_is_on_by_default(start):
    assert start().stats()["memory"]["limit"] == int(0.6 * available_memory())


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "500000000"}, 500_000_000),
        ("0::/a/b", {"a/memory.max": "400000000", "a/b/memory.max": "max"}, 400_000_000),
        ("4:memory:/host/path", {"memory/memory.limit_in_bytes": "300000000"}, 300_000_000),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_a_containers_memory_limit_counts(tmp_path, membership, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_memory(tmp_path) == limit
