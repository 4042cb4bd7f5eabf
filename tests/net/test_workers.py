import gevent
import pytest

from amqpg.net import hub, workers
from amqpg.net.workers import Workers

SIZE = 10


class Meeting:
    """Items that each wait until all of them have started."""

    def __init__(self, size):
        self._size, self._started, self._ended = size, [], []
        self._full, self.over = hub.Signal(), hub.Signal()

    def attend(self):
        self._started.append(None)
        if len(self._started) == self._size:
            self._full.set()
        if self._full.wait(30):
            self._ended.append(None)
        if len(self._ended) == self._size:
            self.over.set()


def meet(pool, size):
    meeting = Meeting(size)
    for _ in range(size):
        pool.submit(meeting.attend)
    assert meeting.over.wait(30)


@pytest.fixture
def pool():
    pool = Workers(lambda item: item(), SIZE)
    yield pool
    pool.finish()


@pytest.mark.parametrize("spawn", [hub.spawn_worker, hub.start_native_thread])
def test_each_item_of_a_burst_gets_a_worker_if_they_wait(pool, spawn, monkeypatch):
    monkeypatch.setattr(workers, "spawn_worker", spawn)
    for _ in range(5):
        for size in range(1, SIZE + 1):
            meet(pool, size)


def test_a_burst_of_items_that_never_wait_wakes_two_workers(pool, monkeypatch):
    meet(pool, SIZE)
    gevent.idle()
    rests, done = [], []
    monkeypatch.setattr(workers, "_TURN", 600)
    monkeypatch.setattr(workers, "Signal", lambda: rests.append(None) or hub.Signal())
    for _ in range(100):
        pool.submit(lambda: done.append(None))
    gevent.idle()
    assert (len(done), len(rests)) == (100, 2)


def test_a_worker_that_is_killed_as_it_wakes_leaves_the_item_to_another(pool):
    seen = []
    pool.submit(lambda: seen.append(gevent.getcurrent()))
    gevent.idle()
    seen[0].kill(block=False)
    meet(pool, SIZE)
    assert seen[0].dead
