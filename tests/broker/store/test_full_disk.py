"""Another program has filled the disk. Consumers can still drain the broker, which frees it."""

import errno
import os
from types import SimpleNamespace

import pytest

from amqpg.broker.store import directory, space
from tests.broker.store.bursts import TO_DEAD, burst, flush, numbered, take_all
from tests.broker.store.driver import disk_use, logs

BODIES = numbered(200, 20_000)
SEGMENT = 1 << 20


class SmallDisk:
    """It stands in for the `os` module under the store, and never syncs."""

    def __init__(self, path):
        self.path, self.capacity = path, 1 << 30

    def __getattr__(self, name):
        return getattr(os, name)

    def fill(self):
        self.capacity = disk_use(self.path)

    def pwritev(self, descriptor, parts, offset):
        growth = offset + sum(map(len, parts)) - os.fstat(descriptor).st_size
        if growth > self.fstatvfs(descriptor).f_bavail:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return os.pwritev(descriptor, parts, offset)

    def fstatvfs(self, descriptor):
        return SimpleNamespace(f_bavail=max(0, self.capacity - disk_use(self.path)), f_frsize=1)

    def fsync(self, descriptor):
        pass

    fdatasync = fsync


@pytest.fixture
def small_disk(path, monkeypatch):
    monkeypatch.setattr(space, "SEGMENT_SIZE", SEGMENT)
    monkeypatch.setattr(directory, "os", small_disk := SmallDisk(path))
    return small_disk


@pytest.fixture
def broker(small_disk, path, start, connect, eventually):
    """It has a backlog that expires once its first message is taken."""
    broker = start(path)
    channel = connect(broker).open().channel()
    channel.declare("dead", durable=True)
    channel.declare("q", TO_DEAD, durable=True)
    channel.declare("backlog", durable=True)
    burst(channel, "q", ["first"])
    for queue, options in [("q", {"expiration": "1"}), ("backlog", {})]:
        for low in range(0, len(BODIES), 10):
            burst(channel, queue, BODIES[low : low + 10], **options)
            flush(channel)
    eventually((path / space.RESERVE).exists)
    channel.peer.close()
    return broker


@pytest.mark.parametrize("while_stopped", [False, True])
def test_a_backlog_is_drained_and_its_room_freed(
    small_disk, path, broker, connect, eventually, while_stopped
):
    if while_stopped:
        broker.stop()
    small_disk.fill()
    if while_stopped:
        broker.start()
    channel = connect(broker).open().channel(confirm=True)
    assert take_all(channel, "backlog", 200) == BODIES
    eventually(lambda: disk_use(path) < small_disk.capacity - 2.5 * SEGMENT)
    eventually(lambda: channel.publish("", "dead", "there is room again"))
    channel.peer.close()
    broker.restart()
    assert broker.peek("backlog") == []


def test_a_backlog_expires_no_faster_than_there_is_room(small_disk, path, broker, connect):
    broker.stop()
    small_disk.fill()
    broker.start()
    channel = connect(broker).open().channel()
    channel.get("q", no_ack=True)
    assert channel.get("q") is None
    flush(channel)  # so the writer is not stuck on dead letters
    assert channel.depth("dead") < 10
    assert take_all(channel, "dead", 200) == BODIES


@pytest.mark.parametrize("way_out", ["consume", "delete the target"])
def test_a_deleted_queues_dead_letters_do_not_keep_the_disk_full(
    small_disk, path, broker, connect, eventually, way_out
):
    broker.stop()
    small_disk.fill()
    broker.start()
    channel = connect(broker).open().channel()
    channel.get("q", no_ack=True)
    assert channel.delete("q") == 0
    channel.peer.close()
    broker.restart()
    [remainder] = broker.stats()["remainders"]
    assert remainder["messages"] > 150
    channel = connect(broker).open().channel()
    if way_out == "consume":
        assert take_all(channel, "dead", 200) == BODIES
    else:
        channel.delete("dead")
    eventually(lambda: disk_use(path) < small_disk.capacity - 2 * SEGMENT)
    eventually(lambda: not broker.stats()["remainders"])


def test_without_a_reserve_it_starts_and_delivers_and_writes_when_it_can(
    small_disk, path, broker, connect, eventually
):
    broker.stop()
    (path / space.RESERVE).unlink()
    with logs(path)[-1].open("ab") as head:
        head.write(b"a torn commit")
    small_disk.fill()
    broker.start()
    channel = connect(broker).open().channel(confirm=True)
    assert take_all(channel, "backlog", 200) == BODIES
    assert not channel.publish("", "backlog", "refused")
    small_disk.capacity += 100_000
    eventually(lambda: channel.publish("", "backlog", "accepted"))
    channel.peer.close()
    broker.restart()
    assert [found.body for found in broker.peek("backlog")] == [b"accepted"]
    assert [cut.read_bytes() for cut in path.glob("*.cut")] == [b"a torn commit"]


def test_a_quorum_queue_refuses_a_transient_message_that_it_cannot_keep(
    small_disk, broker, connect
):
    channel = connect(broker).open().channel(confirm=True)
    channel.declare("quorum", {"x-queue-type": "quorum"}, durable=True)
    channel.peer.close()
    broker.stop()
    small_disk.fill()
    broker.start()
    channel = connect(broker).open().channel(confirm=True)
    assert not channel.publish("", "quorum", "x", delivery_mode=1)
    assert channel.publish("", "dead", "x", delivery_mode=1)
