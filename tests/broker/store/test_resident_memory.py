"""A real `amqpg serve` stays within its memory limit, with several times as much in its queues."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import gevent
import pytest

from tests.broker.store.bursts import TO_DEAD, burst, flush, numbered, subscribe
from tests.broker.store.driver import logs
from tests.support.peer import Peer

pytestmark = pytest.mark.interop

LIMIT = 150_000_000
SERVE = [sys.executable, "-m", "amqpg", "serve", "--port=0", "--json", f"--memory-limit={LIMIT}"]


@contextlib.contextmanager
def serving(path):
    """Yield a channel, which has the `url`. Afterwards check the peak, and kill the broker."""
    with subprocess.Popen([*SERVE, "--data-dir", path], stdout=subprocess.PIPE) as process:
        try:
            with Peer(url := json.loads(process.stdout.readline())["url"]) as peer:
                channel = peer.open().channel()
                channel.url = url
                yield channel
                flush(channel)
            status = Path(f"/proc/{process.pid}/status").read_text()
            assert 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < LIMIT
        finally:
            process.kill()


def fill(channel, queue, megabytes, **properties):
    for _ in range(megabytes // 10):
        burst(channel, queue, [bytes(100_000)] * 100, **properties)


@pytest.mark.parametrize("mode", [1, 2], ids=["transient", "persistent"])
def test_a_consumer_without_prefetch_takes_a_backlog_and_gives_it_back(path, mode):
    with serving(path) as channel:
        channel.declare("q", durable=True)
        fill(channel, "q", 300, delivery_mode=mode)
        for again in (False, True):
            consumer = channel.peer.channel()
            consumer.consume("q")
            for _ in range(3000):
                assert consumer.receive().method.redelivered == again
            consumer.close()


def test_many_idle_queues_with_large_messages_and_a_restart(path):
    names = numbered(200)
    with serving(path) as channel:
        for name in names:
            channel.declare(name, durable=True)
            burst(channel, name, [bytes(1_000_000)] * 2)
    with serving(path) as channel:
        assert {len(channel.get(name).body) for name in names} == {1_000_000}


def test_a_backlog_expires_into_a_dead_letter_queue_in_bounded_segments(path, eventually):
    with serving(path) as channel:
        channel.declare("dead", durable=True)
        channel.declare("q", TO_DEAD, durable=True)
        channel.publish("", "q", "holds the others back")
        fill(channel, "q", 300, expiration="1")
    with serving(path) as channel:
        channel.get("q", no_ack=True)
        eventually(lambda: channel.depth("dead") == 3000, 100)
    assert max(log.stat().st_size for log in logs(path)) < 32 << 20


def test_a_burst_to_a_wide_fan_out(path):
    names = numbered(1000)
    with serving(path) as channel:
        subscribe(channel, names)
        channel.peer.socket.settimeout(100)
        burst(channel, "", numbered(600), "amq.fanout")
        assert channel.depth(names[-1]) == 600


@pytest.mark.parametrize(
    ("publishers", "size", "each"), [(200, 100_000, 15), (60, 5_000_000, 1)], ids=["many", "large"]
)
def test_publishers_that_all_send_at_once(path, publishers, size, each):
    with serving(path) as channel, contextlib.ExitStack() as stack:
        data = channel.encode("", channel.declare("q", durable=True), bytes(size)) * each
        peers = [stack.enter_context(Peer(channel.url)) for _ in range(publishers)]
        channels = [peer.open().channel() for peer in peers]
        for peer in peers:
            peer.socket.settimeout(100)
        gevent.joinall([gevent.spawn(peer.write, data) for peer in peers], raise_error=True)
        for publishing in channels:
            publishing.sync()
        assert channel.depth("q") == publishers * each
