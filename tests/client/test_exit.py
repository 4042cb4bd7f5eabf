"""How a program ends: a stop request from a signal handler, and the flush at exit."""

import signal
import subprocess
import sys

import pytest

from tests.support.scripts import Script

pytestmark = pytest.mark.parametrize("mode", ["patched", "unpatched"])


@pytest.fixture
def start(tmp_path, mode, proxy, queue):
    return lambda source, **options: Script(
        tmp_path, source, mode=mode, url=proxy.url, queue=queue, **options
    )


@pytest.mark.parametrize("confirm", [True, False], ids=["confirms", "no confirms"])
def test_the_last_publishes_are_flushed_at_exit(start, proxy, take, queue, confirm):
    proxy.delay(0.01)  # so the script ends before it has even connected
    source = f"""
        def main():  # The program keeps no reference to the connection.
            own = amqpg.Connection(URL).channel(confirm={confirm})
            for number in range(100):
                own.publish_nowait("", QUEUE, str(number))
        main()
    """
    with start(source) as script:
        script.finish()
        assert script.errors == ""
    assert take(queue) == [str(number) for number in range(100)]


def test_they_are_flushed_after_an_uncaught_exception_too(start, take, queue):
    source = """
        channel.publish_nowait("", QUEUE, "last words")
        raise RuntimeError
    """
    with start(source) as script:
        assert script.process.wait(60) == 1
    assert take(queue) == ["last words"]


def test_a_first_publish_may_come_from_the_programs_own_exit_hook(start, take, queue):
    with start(
        'import atexit; atexit.register(channel.publish_nowait, "", QUEUE, "bye")'
    ) as script:
        script.finish()
    assert take(queue) == ["bye"]


def test_a_multiprocessing_child_flushes_too(start, take, queue):
    # Such a child leaves through os._exit, past atexit.
    source = """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(
            target=channel.publish_nowait, args=("", QUEUE, "from the child")
        )
        child.start()
        child.join()
    """
    with start(source) as script:
        script.finish()
    assert take(queue) == ["from the child"]


def test_the_last_acks_are_flushed_at_exit(start, proxy, channel, take, queue, eventually):
    for text in ("acked", "left"):
        channel.publish("", queue, text)
    with start("acked, left = channel.get(QUEUE), channel.get(QUEUE); acked.ack()") as script:
        script.finish()
    assert eventually(lambda: take(queue)) == ["left"]


def test_the_flush_is_bounded_and_says_what_it_dropped(start, proxy):
    source = """
        channel.publish("", QUEUE, b"connects")
        say("connected")
        hear("black hole")
        channel.publish_nowait("", QUEUE, b"never confirmed", timeout=600)
    """
    with start(source, exit_timeout=0.3, timeout=600) as script:
        script.hear("connected")
        proxy.black_hole()
        script.tell("black hole")
        script.finish()
        assert "may or may not have arrived" in script.errors


def test_a_running_consumer_does_not_keep_the_process_alive(
    start, channel, take, queue, eventually
):
    channel.publish("", queue, "stuck")
    source = """
        started = []
        channel.consume(QUEUE, lambda delivery: (started.append(1), time.sleep(600)))
        until(lambda: started)
    """
    with start(source, exit_timeout=0.3) as script:
        script.finish()
    assert eventually(lambda: take(queue)) == ["stuck"]


def test_a_signal_handler_may_request_a_stop(start, channel, take, queue, eventually):
    for text in ("running", "unstarted"):
        channel.publish("", queue, text)
    source = """
        def on_sigterm(*_):
            connection.request_stop()
            say("stop requested")

        def handle(delivery):
            say("handling", delivery.text)
            hear("finish")
            channel.publish("", QUEUE, "published while stopping")

        signal.signal(signal.SIGTERM, on_sigterm)
        channel.declare_queue(QUEUE)  # which shows that it has no single active consumer
        channel.consume(QUEUE, handle, concurrency=1).wait()
        connection.close()
    """
    with start(source) as script:
        script.hear("handling running")
        script.process.terminate()
        script.hear("stop requested")
        eventually(lambda: channel.declare_queue(queue).consumer_count == 0)
        script.tell("finish")
        assert script.finish() == ["handling running", "stop requested"]
    assert sorted(take(queue)) == ["published while stopping", "unstarted"]


def test_a_stop_request_may_interrupt_the_library_anywhere(start, channel, queue):
    source = """
        signal.signal(signal.SIGALRM, lambda *_: connection.request_stop())
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for number in range(200):
            channel.publish_nowait("", QUEUE, b"")
            if number % 10 == 0:
                channel.declare_queue(QUEUE)
        connection.close()
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    with start(source) as script:
        script.finish()
    assert channel.declare_queue(queue).message_count == 200


def test_no_signal_handler_is_installed(start):
    source = """
        def handlers():
            return [signal.getsignal(number) for number in sorted(signal.valid_signals())]

        before = handlers()
        consumer = channel.consume(QUEUE, lambda delivery: say(handlers() == before))
        channel.publish("", QUEUE, b"")
        consumer.wait()
    """
    with start(source) as script:
        script.hear("True")
        script.process.terminate()
        assert script.process.wait(60) == -signal.SIGTERM


SLOW_EXIT = """
    import ctypes, resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    libc = ctypes.CDLL(None)  # An exit handler in C runs after the interpreter has gone.
    libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(400_000), None)
"""
STILL_RUNNING = {
    "consumer": """
    channel.publish("", QUEUE)
    started = []
    channel.consume(QUEUE, lambda delivery: (started.append(1), time.sleep(600)))
    until(lambda: started)
    """,
    "broker": """
    from amqpg.broker import Broker
    Broker.in_memory(port=0, io_thread=True).start()
    """,
}


@pytest.mark.parametrize("what", STILL_RUNNING)
@pytest.mark.parametrize("kind", ["memory"])
def test_the_private_thread_does_not_outlive_the_interpreter(start, what):
    with start(SLOW_EXIT + STILL_RUNNING[what], io_thread=True) as script:
        script.finish()


def test_an_exit_hook_from_before_the_import_may_publish(tmp_path, mode, url, take, queue):
    source = f"""
import atexit
{"from gevent import monkey; monkey.patch_all()" if mode == "patched" else ""}
atexit.register(lambda: channel.publish("", {queue!r}, "last"))
import amqpg
channel = amqpg.Connection({url!r}, io_thread=True).channel()
channel.publish("", {queue!r}, "first")

class Owner:
    def __init__(self):
        self.channel = amqpg.Connection({url!r}, io_thread=True).channel()
    def __del__(self):
        self.channel.close()

owner = Owner()
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, timeout=20)
    assert (done.returncode, done.stderr) == (0, b"") and take(queue) == ["first", "last"]
