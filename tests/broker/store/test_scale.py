"""Backlogs live on the disk, and the disk holds little more than the backlogs."""

import gc
import time
import tracemalloc

import gevent
import pytest

from amqpg.broker.model import budget
from amqpg.broker.model.message import Entry
from amqpg.broker.store import admission, directory, paging, space
from amqpg.net.hub import Signal
from tests.broker.store.driver import Driver, disk_use, logs, message, peek, purge

pytestmark = pytest.mark.usefixtures("disk")

SEGMENT = 64 << 10


@pytest.fixture
def modest(monkeypatch):
    monkeypatch.setattr(space, "SEGMENT_SIZE", SEGMENT)
    monkeypatch.setattr(paging, "SUBQUEUE_MEMORY", 64 << 10)
    monkeypatch.setattr(budget, "MOST_CACHE", 256 << 10)


def entries_in_memory(subqueues):
    return sum(type(found) is Entry and found.subqueue in subqueues for found in gc.get_objects())


def numbered(start, stop, size=0):
    return [b"%d" % number + bytes(size) for number in range(start, stop)]


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("durable", [True, False])
def test_a_backlog_is_paged_out_and_comes_back_in_order(modest, path, persistent, durable):
    with Driver(path) as driver:
        subqueue = driver.subqueue(durable=durable)
        for start in range(0, 5000, 500):
            driver.publish(*numbered(start, start + 500), persistent=persistent)
        assert subqueue.count == 5000
        assert entries_in_memory({subqueue}) < 200
        assert driver.drain() == numbered(0, 5000)


def test_a_waiting_message_takes_about_twelve_bytes(path):
    with Driver(path) as driver:
        driver.publish(*numbered(0, 20_000))
        tracemalloc.start()
        try:
            for _ in range(20):
                driver.publish(*numbered(0, 1000))
            grown = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert grown < 20_000 * 16


def test_many_idle_queues_share_one_allowance(modest, path):
    with Driver(path) as driver:
        subqueues = {driver.subqueue(str(number)) for number in range(100)}
        for number in range(100):
            driver.publish(*numbered(0, 100), queue=str(number))
        assert entries_in_memory(subqueues) < 1000
    with Driver(path) as driver:
        subqueues = {driver.subqueue(str(number)) for number in range(100)}
        for subqueue in subqueues:
            peek(subqueue)
        driver.take(driver.subqueue("0"))
        assert entries_in_memory(subqueues) < 300


def test_a_consumer_that_keeps_up_is_served_from_memory(modest, path):
    with Driver(path) as driver:
        for number in range(10):  # these use up the allowance
            driver.publish(*numbered(0, 200), queue=str(number))
        subqueue = driver.subqueue()
        driver.sync()
        driver.flushes.clear()
        for persistent in [False] * 20 + [True] * 20:
            assert persistent or not driver.flushes
            sent = message(bytes(100_000), persistent)
            subqueue.append(sent)
            entry = subqueue.take(True)
            assert entry.message is sent
            driver.sync()
            subqueue.forget(entry)


def test_idle_queues_leave_memory_for_a_consumer_that_lags_a_little(modest, path):
    with Driver(path) as driver:
        for number in range(10):
            driver.publish(*numbered(0, 200), queue=str(number))
        subqueue = driver.subqueue()
        for body in numbered(0, 100):
            subqueue.append(message(body, persistent=False))
        subqueue.take(True)
        driver.sync()
        assert all(peek(subqueue) and subqueue.take(True) for _ in range(99))


def test_a_large_message_in_many_queues_is_written_once_and_read_once(modest, path):
    with Driver(path) as driver:
        large = message(bytes(1 << 20))
        for number in range(50):
            driver.subqueue(str(number)).append(large)
        driver.sync()
        assert disk_use(path) < 1.1 * len(large.body)
    with Driver(path) as driver:
        entries = [driver.take(driver.subqueue(str(number))) for number in range(50)]
        assert len({id(entry.message) for entry in entries}) == 1
        assert entries[0].message.body == large.body


def test_large_and_small_messages_share_a_commit(path, monkeypatch):
    monkeypatch.setattr(directory, "_MOST_PARTS", 3)
    bodies = [bytes([at]) * size for at, size in enumerate([1 << 20, 5, 0, 2 << 20, 1 << 20])]
    with Driver(path) as driver:
        driver.publish(*bodies)
    with Driver(path) as driver:
        assert driver.drain() == bodies


@pytest.mark.parametrize("held_in", ["an idle queue", "the busy queue, unacknowledged"])
def test_old_messages_do_not_pin_what_flows_past_them(modest, path, held_in, eventually):
    name = "idle" if held_in == "an idle queue" else "q"
    with Driver(path) as driver:
        for number in range(150):  # one in every segment
            driver.publish(b"%d" % number, queue=name)
            if name == "q":
                driver.take(driver.subqueue())
            driver.publish(*numbered(0, 16, 4096))
            driver.drain()
        driver.sync()
        eventually(lambda: disk_use(path) < 4 * SEGMENT and len(logs(path)) < 30)
    with Driver(path) as driver:
        assert driver.bodies(name) == numbered(0, 150)


def test_traffic_goes_on_while_a_compaction_is_stuck(modest, disk, path):
    reached, released = Signal(), Signal()
    disk.watch(path)
    disk.before = lambda call, role: role == "compacted" and (reached.set(), released.wait(60))
    with Driver(path) as driver:
        try:
            while not reached.is_set():
                driver.publish(b"settled meanwhile", queue="idle")
                driver.publish(*numbered(0, 16, 4096))
                driver.drain()
            driver.drain("idle")
            for _ in range(5):
                assert driver.publish(*numbered(0, 50, 4096))
                assert driver.drain() == numbered(0, 50, 4096)
        finally:
            released.set()
    with Driver(path) as driver:
        assert driver.bodies("idle") == []


@pytest.mark.parametrize(
    "empty",
    [Driver.drain, lambda driver: purge(driver.subqueue()), lambda driver: driver.delete("q")],
    ids=["drain", "purge", "delete"],
)
def test_space_comes_back_without_copying(modest, path, empty, eventually):
    with Driver(path) as driver:
        for _ in range(40):
            driver.publish(*numbered(0, 16, 4096))
        assert disk_use(path) > 40 * SEGMENT
        empty(driver)
        eventually(lambda: disk_use(path) < 2 * SEGMENT)
        assert driver.store.stats()["compactions"] == 0


def test_restarts_do_not_pile_up_files(path, eventually):
    for number in range(40):
        with Driver(path) as driver:
            driver.publish(b"%d" % number)
    with Driver(path) as driver:
        eventually(lambda: len(logs(path)) < 20)
        assert driver.bodies() == numbered(0, 40)


def test_acks_wait_for_company_and_are_then_written_unasked(path, eventually):
    with Driver(path) as driver:
        driver.publish(*numbered(0, 3))
        for _ in range(3):
            started = time.monotonic()
            gevent.sleep(0.001)  # timers count from the loop's last look at the clock
            driver.subqueue().forget(driver.take(driver.subqueue()))
            eventually(lambda: not driver.store.has_unsynced(), interval=0.001)
            waited = time.monotonic() - started
        assert waited >= 0.05


def test_a_full_store_looks_at_the_disk_only_now_and_then(disk, path, monkeypatch, eventually):
    monkeypatch.setattr(admission, "MEASURE_SECONDS", 0.05)
    looks, look = [], disk.fstatvfs
    monkeypatch.setattr(disk, "fstatvfs", lambda fd: looks.append(time.monotonic()) or look(fd))
    disk.free = 0
    with Driver(path):
        eventually(lambda: len(looks) > 8)
    assert looks[-1] - looks[1] > 0.1
