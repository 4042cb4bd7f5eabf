import subprocess
import sys
import textwrap
import time

import gevent
import pytest

from amqpg.net import hub


def run_script(source):
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", textwrap.dedent(source)],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_a_patched_process_does_io_on_the_main_hub_whoever_asks():
    assert hub.io_hub().hub is gevent.get_hub()
    assert gevent.get_hub().threadpool.apply(hub.io_hub) is hub.io_hub()


def test_io_thread_is_one_private_thread():
    private = hub.io_hub(io_thread=True)
    assert private is hub.io_hub(io_thread=True)
    assert private.run(hub.thread_id) == private.thread != hub.thread_id()
    assert not private.is_current()


@pytest.mark.parametrize("io_thread", [False, True])
def test_run_returns_or_raises_in_the_caller(io_thread):
    io = hub.io_hub(io_thread)
    assert io.run(divmod, 7, 2) == (3, 1)
    assert gevent.get_hub().threadpool.apply(io.run, (divmod, 7, 2)) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        io.run(divmod, 7, 0)


@pytest.mark.parametrize("io_thread", [False, True])
def test_run_finishes_although_its_caller_gave_up(io_thread):
    go, finished = hub.Signal(), hub.Signal()
    with pytest.raises(gevent.Timeout), gevent.Timeout(0.01):
        hub.io_hub(io_thread).run(lambda: (go.wait(), finished.set()))
    go.set()
    assert finished.wait(30)


def test_call_soon_keeps_order_across_threads():
    io, seen = hub.io_hub(io_thread=True), []
    for number in range(2000):
        io.call_soon(seen.append, number)
    assert io.run(seen.copy) == list(range(2000))


def test_another_thread_leaves_the_loops_count_of_watchers_alone():
    """The loop changes that count without the GIL, so a second writer would corrupt it."""
    io, signal, crossed = hub.io_hub(), hub.Signal(), hub.native_lock()
    waiting = gevent.spawn(signal.wait)
    gevent.sleep(0)
    before = io.hub.loop.activecnt
    crossed.acquire()
    hub.start_native_thread(lambda: (io.call_soon(int), signal.set(), crossed.release()))
    crossed.acquire()
    assert io.hub.loop.activecnt == before
    assert waiting.get(timeout=30)


def test_a_signal_wakes_greenlets_and_threads_alike():
    signal = hub.Signal()
    waiting = [gevent.spawn(signal.wait), gevent.get_hub().threadpool.spawn(signal.wait)]
    assert not signal.wait(0.01)
    hub.start_native_thread(signal.set)
    assert [each.get(timeout=30) for each in waiting] == [True, True]


def test_no_wake_up_is_lost_between_threads():
    pairs = [(hub.Signal(), hub.Signal()) for _ in range(2000)]
    hub.start_native_thread(lambda: [(ping.wait(), pong.set()) for ping, pong in pairs])
    for ping, pong in pairs:
        ping.set()
        assert pong.wait(30)


def test_a_wait_is_not_shortened_by_the_computing_before_it():
    busy_until = time.monotonic() + 0.06
    while time.monotonic() < busy_until:
        pass
    assert not hub.Signal().wait(0.05)
    assert time.monotonic() - busy_until >= 0.045


def test_an_unpatched_process_gets_threads_and_ctrl_c():
    assert run_script("""
        import os, signal
        from amqpg.net import hub
        go = hub.Signal()
        print(hub.io_hub().is_current())
        hub.spawn_worker(lambda: os.kill(os.getpid(), signal.SIGINT) if go.wait() else None)
        try:
            go.set()
            hub.Signal().wait()
        except KeyboardInterrupt:
            print("interrupted")
    """) == ["False", "interrupted"]


@pytest.mark.parametrize("patch", ["", "from gevent import monkey; monkey.patch_all()"])
def test_a_forked_child_gets_a_new_hub_and_no_workers(patch):
    assert run_script(f"""
        {patch}
        import os
        from amqpg.net import hub
        io, started, go, ran = hub.io_hub(), hub.Signal(), hub.Signal(), hub.Signal()
        hub.spawn_worker(lambda: (started.set(), go.wait(), ran.set()))
        started.wait()
        if not (child := os.fork()):
            print(hub.io_hub() is not io, hub.io_hub().run(int, "7"))
            go.set()
            print(ran.wait(0.05), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        go.set()
        print(ran.wait(30))
    """) == ["True", "7", "False", "True"]
