import time

import gevent
from gevent.queue import Queue

from amqpg.net.timer import LoopTimer


def test_a_start_replaces_the_one_before_and_a_cancel_ends_it():
    calls = Queue()
    moved, cancelled = LoopTimer(lambda: calls.put("moved")), LoopTimer(lambda: calls.put("no"))
    moved.start(60)
    moved.start(0.02)
    cancelled.start(0)
    cancelled.cancel()
    assert moved.is_pending and not cancelled.is_pending
    assert calls.get(timeout=10) == "moved"
    assert calls.empty() and not moved.is_pending


def test_its_callback_may_start_it_again_and_it_waits_again():
    calls = Queue()

    def callback():
        calls.put(time.monotonic())
        timer.start(0.02)

    timer = LoopTimer(callback)
    timer.start(0)
    first, second = calls.get(timeout=10), calls.get(timeout=10)
    timer.cancel()
    assert second - first > 0.015


def test_it_repeats_until_cancelled():
    calls = Queue()
    timer = LoopTimer(lambda: calls.put(timer.is_pending))
    timer.start(0.001, repeat=True)
    assert [calls.get(timeout=10) for _ in range(3)] == [True] * 3
    timer.cancel()
    count = len(calls)
    gevent.sleep(0.01)
    assert len(calls) == count
