"""A forked child leaves its parent's sockets, work and broker alone."""

import textwrap

import pytest

from tests.support.scripts import Script

pytestmark = pytest.mark.parametrize("mode", ["patched", "unpatched"])

WAIT_FOR_CHILD = """
def reap(pid):
    statuses = []
    def ended():
        done, status = os.waitpid(pid, os.WNOHANG)
        statuses.append(status)
        return done
    until(ended)
    assert statuses[-1] == 0, statuses[-1]
"""


@pytest.fixture
def start(tmp_path, mode, proxy, queue):
    def start(source, **options):
        source = WAIT_FOR_CHILD + textwrap.dedent(source)
        return Script(tmp_path, source, mode=mode, url=proxy.url, queue=queue, **options)

    return start


@pytest.mark.parametrize(
    "farewell",
    [
        "channel.close(); connection.close()",
        "del held, channel, connection; gc.collect()",
        "assert held.ack() is False",
        "pass",
    ],
    ids=["close", "collect", "ack", "exit"],
)
def test_the_child_sends_no_byte_on_the_parents_sockets(start, proxy, take, queue, farewell):
    source = f"""
        import gc
        channel.publish("", QUEUE, b"held")
        held = channel.get(QUEUE)
        say("connected")
        hear("fork")
        pid = os.fork()
        if pid == 0:
            {farewell}
            time.sleep(0.05)  # a turn for any inherited greenlet
            sys.exit()
        reap(pid)
        say("child gone")
        hear("go on")
        assert held.ack()
        channel.publish("", QUEUE, b"after")
        connection.close()
    """
    with start(source) as script:
        script.hear("connected")
        before = [link.sent for link in proxy.links]
        script.tell("fork")
        script.hear("child gone")
        assert [link.sent for link in proxy.links] == before
        assert proxy.open_connections == len(before)
        script.tell("go on")
        script.finish()
    assert proxy.connections == len(before)
    assert take(queue) == ["after"]


def test_the_child_connects_on_first_use(start, proxy, take, queue):
    source = """
        channel.publish("", QUEUE, b"parent")
        pid = os.fork()
        if pid == 0:
            channel.publish("", QUEUE, b"child")
            sys.exit()
        reap(pid)
        channel.publish("", QUEUE, b"parent again")
    """
    with start(source) as script:
        script.finish()
    assert take(queue) == ["parent", "child", "parent again"]
    (childs,) = [link for link in proxy.links if b"child" in link.sent]
    assert b"parent" not in childs.sent


def test_the_child_drops_the_parents_pending_publishes(start, proxy, take, queue):
    source = """
        channel.publish("", QUEUE, b"first")
        say("connected")
        hear("confirms held")
        for number in range(20):
            channel.publish_nowait("", QUEUE, f"pending {number}")
        pid = os.fork()
        if pid == 0:
            channel.wait_for_confirms()
            channel.publish("", QUEUE, b"child")
            sys.exit()
        reap(pid)
        say("child gone")
        channel.wait_for_confirms()
    """
    with start(source, republish_unconfirmed=True) as script:
        script.hear("connected")
        for link in proxy.links:
            link.hold("down")
        script.tell("confirms held")
        script.hear("child gone")
        proxy.restore()
        script.finish()
    expected = ["first", "child", *(f"pending {number}" for number in range(20))]
    assert sorted(take(queue)) == sorted(expected)


def test_consumers_stay_in_the_parent_with_a_warning(start):
    source = """
        handled = []
        def handle(delivery):
            say("handled by", "parent" if os.getpid() == parent else "child")
            handled.append(delivery.body)

        parent = os.getpid()
        channel.consume(QUEUE, handle)
        pid = os.fork()
        if pid == 0:
            for _ in range(10):
                channel.publish("", QUEUE, b"job")
            say("consumers:", channel.declare_queue(QUEUE, passive=True).consumer_count)
            hear("all handled")
            sys.exit()
        until(lambda: len(handled) == 10)
        open("all handled", "w").close()
        reap(pid)
    """
    with start(source) as script:
        assert sorted(script.finish()) == ["consumers: 1"] + ["handled by parent"] * 10
        assert "fork" in script.errors
        assert "consumer" in script.errors


def test_a_handler_that_was_running_does_not_go_on_in_the_child(start, take, queue):
    source = """
        started = []
        def handle(delivery):
            started.append(delivery.body)
            hear("forked")
            say("finished", delivery.text, "in", "parent" if os.getpid() == parent else "child")

        parent = os.getpid()
        channel.publish("", QUEUE, b"running")
        channel.publish("", QUEUE, b"prefetched")
        consumer = channel.consume(QUEUE, handle, concurrency=1, prefetch=2)
        until(lambda: started)
        pid = os.fork()
        if pid == 0:
            open("forked", "w").close()
            time.sleep(0.1)  # many turns for an inherited handler
            sys.exit()
        reap(pid)
        until(lambda: len(started) == 2)
        connection.close()
    """
    with start(source) as script:
        assert script.finish() == ["finished running in parent", "finished prefetched in parent"]
    assert take(queue) == []


def test_neither_a_subprocess_nor_a_fork_without_consumers_warns(start):
    source = """
        import subprocess
        consumer = channel.consume(QUEUE, print)
        subprocess.run([sys.executable, "-c", "pass"], check=True)
        consumer.cancel()
        pid = os.fork()
        if pid == 0:
            sys.exit()
        reap(pid)
    """
    with start(source) as script:
        script.finish()
        assert "consumer" not in script.errors


def test_a_child_does_not_keep_the_parents_connection_alive(start, proxy, eventually):
    source = """
        channel.publish("", QUEUE, b"parent")
        if os.fork() == 0:
            say("forked")
            hear("done")
            say("child done")
            sys.exit()
        hear("crash")
        os._exit(0)
    """
    with start(source) as script:
        script.hear("forked")
        assert proxy.open_connections
        script.tell("crash")
        try:
            eventually(lambda: proxy.open_connections == 0)
        finally:
            script.tell("done")
        eventually(lambda: "child done" in script.said)


@pytest.mark.parametrize("kind", ["memory"])
def test_a_child_neither_serves_the_parents_broker_nor_touches_its_store(start, tmp_path):
    source = """
        import pathlib
        from amqpg.broker import Broker

        def files():
            paths = pathlib.Path("data").rglob("*")
            return {path: path.read_bytes() for path in paths if path.is_file()}

        with Broker("data", port=0) as broker:
            with amqpg.Connection(broker.url) as own:
                own.channel().declare_queue("jobs")
                own.channel().publish("", "jobs", b"parent")
            before = files()
            pid = os.fork()
            if pid == 0:
                sys.exit()  # leaves the `with`, and so calls broker.stop()
            reap(pid)
            assert files() == before

            pid = os.fork()
            if pid == 0:
                for _ in range(10):  # each a chance for an inherited listener to accept
                    with amqpg.Connection(broker.url) as own:
                        own.channel().publish("", "jobs", b"child")
                sys.exit()
            reap(pid)
            with amqpg.Connection(broker.url) as own:
                say(own.channel().declare_queue("jobs").message_count)

        with Broker("data", port=0) as broker, amqpg.Connection(broker.url) as own:
            say(own.channel().declare_queue("jobs").message_count)
    """
    with start(source) as script:
        assert script.finish() == ["11", "11"]
