"""One API, whether the process is patched, patched late or never, from threads or greenlets."""

import signal
import textwrap

import pytest

from tests.support.scripts import Script

MODES = ["patched", "late", "unpatched"]
DEBUG_LOGGING = "import logging; logging.basicConfig(level=logging.DEBUG)\n"


@pytest.fixture
def start(tmp_path, proxy, name):
    def start(source, mode, query="", **options):
        source = DEBUG_LOGGING + textwrap.dedent(source)
        url = proxy.url + query
        return Script(tmp_path, source, mode=mode, url=url, queue=name("threads"), **options)

    return start


@pytest.mark.parametrize("io_thread", [False, True], ids=["", "io_thread"])
@pytest.mark.parametrize("mode", MODES)
def test_native_threads_and_greenlets_share_one_channel(start, mode, io_thread):
    source = """
        import gevent, gevent.monkey
        start_native = gevent.monkey.get_original("_thread", "start_new_thread")
        handled, finished = [], []

        def work(who):
            own = channel.declare_queue()
            for number in range(10):
                text = f"{who} {number}"
                channel.publish("", QUEUE, text)
                channel.publish_nowait("", own.name, text).wait()
                delivery = channel.get(own)
                assert delivery.text == text and delivery.ack()
                assert channel.call("", QUEUE, text).text == text.upper()
            try:
                channel.publish("", "no such queue", who)
            except amqpg.Unroutable:
                finished.append(who)

        def handle(delivery):
            if delivery.reply_to:
                delivery.reply(delivery.text.upper())
            else:
                handled.append(delivery.text)

        def thread_with_greenlets(who):
            gevent.joinall([gevent.spawn(work, f"{who}.{n}") for n in range(2)], raise_error=True)

        channel.declare_queue(QUEUE)
        channel.consume(QUEUE, handle)
        for n in range(2):
            start_native(work, (f"native{n}",))
            start_native(thread_with_greenlets, (f"hub{n}",))
            threading.Thread(target=work, args=(f"threading{n}",)).start()
        pooled = [gevent.get_hub().threadpool.spawn(work, f"pool{n}") for n in range(2)]
        gevent.joinall([gevent.spawn(work, f"greenlet{n}") for n in range(2)], raise_error=True)
        for job in pooled:
            job.get()
        until(lambda: len(finished) == 12 and len(handled) >= 120)
        connection.close()
        say(len(handled), len(set(handled)))
    """
    with start(source, mode, io_thread=io_thread) as script:
        assert script.finish() == ["120 120"]
        assert "guest:guest" not in script.errors


def test_a_connection_that_was_in_use_goes_on_after_patching(start, proxy):
    source = """
        handled = []
        channel.declare_queue(QUEUE)
        channel.consume(QUEUE, lambda delivery: handled.append(delivery.text))
        channel.publish("", QUEUE, "before")
        until(lambda: handled)

        import gevent, gevent.monkey
        gevent.monkey.patch_all()
        jobs = [gevent.spawn(channel.publish, "", QUEUE, "after") for _ in range(20)]
        gevent.joinall(jobs, raise_error=True)
        until(lambda: len(handled) == 21)
        say("patched")
        hear("cut")
        channel.publish("", QUEUE, "recovered")
        until(lambda: "recovered" in handled)
        connection.close()
    """
    with start(source, "unpatched", republish_unconfirmed=True) as script:
        script.hear("patched")
        proxy.cut()
        script.tell("cut")
        script.finish()


def test_a_connection_first_used_in_a_pool_thread_outlives_the_job(start):
    source = """
        import gevent
        handled = []
        def subscribe():
            channel.declare_queue(QUEUE)
            channel.consume(QUEUE, lambda delivery: handled.append(delivery.text))

        gevent.get_hub().threadpool.apply(subscribe)
        channel.publish("", QUEUE, "from the main thread")
        until(lambda: handled)
        say(*handled)
    """
    with start(source, "patched") as script:
        assert script.finish() == ["from the main thread"]


@pytest.mark.parametrize("mode", MODES)
def test_handlers_run_side_by_side(start, mode):
    source = """
        together, met = threading.Barrier(5), []
        channel.declare_queue(QUEUE)
        channel.consume(QUEUE, lambda delivery: met.append(together.wait(60)), concurrency=5)
        for _ in range(5):
            channel.publish("", QUEUE, b"")
        until(lambda: len(met) == 5)
        say(*sorted(met))
    """
    with start(source, mode) as script:
        assert script.finish() == ["0 1 2 3 4"]


@pytest.mark.parametrize(
    ("mode", "io_thread"), [("patched", False), ("unpatched", False), ("patched", True)]
)
def test_heartbeats_go_on_under_a_sleeping_handler_and_an_idle_publisher(
    start, proxy, mode, io_thread
):
    # With io_thread the sleep is the native one, which stops the main thread's hub altogether.
    source = f"""
        import gevent.monkey
        sleep = gevent.monkey.get_original("time", "sleep") if {io_thread} else time.sleep
        acked = []
        def handle(delivery):
            sleep(3.3)
            acked.append(delivery.ack())

        channel.declare_queue(QUEUE)
        channel.publish("", QUEUE, b"slow")
        consumer = channel.consume(QUEUE, handle, ack="manual")
        until(lambda: acked)
        consumer.cancel()
        channel.publish("", QUEUE, b"after the pause")
        say(acked, channel.get(QUEUE).text, connection.last_error)
    """
    with start(source, mode, "?heartbeat=1", io_thread=io_thread) as script:
        assert script.finish() == ["[True] after the pause None"]
    assert proxy.connections == 2
    assert all(b"\x08\0\0\0\0\0\0\xce" in link.sent for link in proxy.links)


@pytest.mark.parametrize("mode", ["patched", "unpatched"])
def test_ctrl_c_interrupts_each_kind_of_wait_and_breaks_nothing(start, proxy, mode):
    source = """
        def interrupted(name, wait):
            hear(name)
            try:
                threading.Timer(0.1, say, ["waiting in", name]).start()
                wait()
            except KeyboardInterrupt:
                say("interrupted", name)

        channel.declare_queue(QUEUE)
        unread = channel.declare_queue()
        channel.publish("", unread.name, b"connects")
        consumer = channel.consume(QUEUE, print)
        interrupted("consumer", consumer.wait)
        interrupted("deliveries", lambda: next(iter(channel.deliveries(QUEUE))))
        interrupted("call", lambda: channel.call("", unread.name, b"", timeout=600))
        interrupted("publish", lambda: channel.publish("", unread.name, b"", timeout=600))
        interrupted("declare", lambda: channel.declare_queue(QUEUE, timeout=600))
        hear("restored")
        channel.publish("", unread.name, b"still works")
        until(lambda: channel.declare_queue(QUEUE).consumer_count == 1)
        connection.close()
    """
    with start(source, mode) as script:
        for wait in ("consumer", "deliveries", "call", "publish", "declare"):
            if wait == "publish":
                proxy.hold("down")
            script.tell(wait)
            script.hear(f"waiting in {wait}")
            script.process.send_signal(signal.SIGINT)
            script.hear(f"interrupted {wait}")
        proxy.restore()
        script.tell("restored")
        # gevent prints a KeyboardInterrupt that arrives while its hub runs.
        script.finish(tracebacks=mode == "patched")
    assert proxy.connections == 2


def test_ctrl_c_in_the_middle_of_a_write_costs_a_reconnect_and_no_more(start):
    # A patched process hears a signal in whichever greenlet runs, most often as `send` returns.
    source = """
        import _socket
        class Socket(_socket.socket):
            def send(self, data):
                sent = super().send(data)
                if b"interrupted" in bytes(data) and not signalled:
                    signalled.append(True)
                    signal.raise_signal(signal.SIGINT)
                return sent

        signalled, _socket.socket = [], Socket
        channel.declare_queue(QUEUE)
        try:
            channel.publish("", QUEUE, "interrupted")
        except KeyboardInterrupt:
            channel.publish("", QUEUE, "next")
        connection.close()
        say("closed")
    """
    with start(source, "patched", republish_unconfirmed=True) as script:
        assert script.finish(tracebacks=True) == ["closed"]
        assert "KeyboardInterrupt" in script.errors


@pytest.mark.parametrize("kind", ["memory"])
def test_wherever_ctrl_c_lands_in_the_bookkeeping_a_close_can_finish(start):
    # Python runs signal handlers as a function starts and as a built-in returns. Each round
    # interrupts the first such place that no earlier round did.
    source = """
        import gevent, itertools
        logging.disable()
        gevent.get_hub().exception_stream = None
        files = ("workers.py", "confirms.py", "confirmation.py", "amqpg/net/hub.py", "transport.py")
        places = set()

        def interrupt(frame, event, arg):
            if event in ("call", "c_return") and frame.f_code.co_filename.endswith(files):
                place = (frame.f_code, frame.f_lineno, frame.f_back and frame.f_back.f_code)
                if place not in places and gevent.getcurrent().parent is not None:
                    places.add(place)
                    raise KeyboardInterrupt

        for round in itertools.count():
            connection = amqpg.Connection(URL, timeout=600)
            channel, handled = connection.channel(), amqpg.Signal()
            queue = channel.declare_queue()

            def handle(delivery, channel=channel, handled=handled):
                channel.publish("", "nowhere", mandatory=False)
                if delivery.text == "last":
                    handled.set()

            consumer = channel.consume(queue, handle, concurrency=1)
            channel.publish("", "nowhere", mandatory=False)
            try:
                sys.setprofile(interrupt)
                for text in ("first", "second", "last"):
                    channel.publish("", queue.name, text)
                handled.wait(20)
            except KeyboardInterrupt:
                pass
            sys.setprofile(None)
            connection.close(timeout=20)
            assert consumer.wait(0), places
            if len(places) == round:
                break
        say(round > 40)
    """
    with start(source, "patched") as script:
        assert script.finish() == ["True"]


def test_a_signal_handler_that_raises_during_a_write_damages_no_message(start):
    # A body of frame-end bytes would pass for whole if half of it were followed by another frame.
    # Each round raises at the next place where a handler can run. Compiled code has few or none.
    source = """
        import gevent, itertools
        logging.disable()
        gevent.get_hub().exception_stream = None
        body = b"\\xce" * 200_000

        def interrupt(frame, event, arg):
            callers = [frame.f_back, frame.f_back and frame.f_back.f_back]
            if any(caller and caller.f_code.co_name == "_write_queued" for caller in callers):
                if event in ("call", "c_return") and next(calls) == round:
                    raise TimeoutError

        for round in itertools.count():
            calls = itertools.count()
            with amqpg.Connection(URL) as connection:
                channel = connection.channel()
                queue = channel.declare_queue(f"{QUEUE}-{round}")
                channel.publish("", queue.name, b"first")
                sys.setprofile(interrupt)
                sent = channel.publish_nowait("", queue.name, body)
                gevent.sleep(0)
                sys.setprofile(None)
                last = channel.publish_nowait("", queue.name, b"last")
                expected = {b"first"}
                for confirmation, content in ((sent, body), (last, b"last")):
                    try:
                        confirmation.wait()
                        expected.add(content)
                    except amqpg.Unconfirmed:
                        pass
                arrived = [delivery.body for delivery in iter(lambda: channel.get(queue), None)]
                channel.delete_queue(queue)
            assert expected <= set(arrived) <= {b"first", body, b"last"}, round
            assert len(arrived) == len(set(arrived)), round
            if next(calls) <= round:
                break
        say("whole")
    """
    with start(source, "patched") as script:
        assert script.finish() == ["whole"]
