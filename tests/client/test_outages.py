"""What callers, callbacks and health checks see while the broker is away or in alarm."""

import time

import gevent
import psutil
import pytest
from gevent.event import Event
from gevent.server import StreamServer

import amqpg
from tests.client.test_publishing import outcome
from tests.support.processes import reserved_port
from tests.support.proxy import Proxy

CALLBACKS = ("disconnect", "reconnect", "attempt_failed", "give_up", "blocked", "unblocked")


@pytest.fixture
def events():
    return []


@pytest.fixture
def watched(proxy, connect, events):
    """Makes a connection through the proxy whose callbacks add their names to `events`."""
    callbacks = {f"on_{each}": lambda *_, each=each: events.append(each) for each in CALLBACKS}
    return lambda target=proxy.url, **options: connect(target, **callbacks, **options)


def begin_outage(proxy, eventually):
    proxy.refuse()
    proxy.cut()
    eventually(lambda: proxy.refused > 1)


def test_one_outage_of_both_sockets_is_told_once(proxy, watched, events, queue, eventually):
    connection = watched()
    channel = connection.channel()
    channel.publish("", queue)
    channel.get(queue)
    assert connection.is_ready and connection.last_error is None
    begin_outage(proxy, eventually)
    assert not connection.is_ready and isinstance(connection.last_error, amqpg.ConnectError)
    proxy.restore()
    eventually(lambda: "reconnect" in events)
    assert events == ["disconnect", *["attempt_failed"] * proxy.refused, "reconnect"]
    assert connection.is_ready and proxy.open_connections == 2


def test_calls_wait_out_an_outage(proxy, proxied, queue, name, take, eventually):
    proxied.publish("", queue, "0")
    begin_outage(proxy, eventually)
    callers = [gevent.spawn(proxied.publish, "", queue, str(number)) for number in (1, 2, 3)]
    callers.append(gevent.spawn(proxied.declare_queue, name()))
    gevent.idle()
    proxy.restore()
    gevent.joinall(callers, raise_error=True)
    assert take(queue) == ["0", "1", "2", "3"]


def test_a_request_that_a_drop_interrupts_is_made_again(proxy, proxied, name, eventually):
    proxied.connection.open()
    proxy.links[0].cut_at((queue := name()).encode(), "down")
    assert proxied.declare_queue(queue).name == queue and proxy.connections == 2


def test_a_deadline_says_why_it_dropped_and_why_it_is_not_back(
    proxy, proxied, queue, take, eventually
):
    proxied.publish("", queue, "before")
    begin_outage(proxy, eventually)
    why = "lost the connection to 127.*the last attempt failed: cannot connect"
    with pytest.raises(amqpg.NotSent, match=why) as publish:
        proxied.publish("", queue, "expired", timeout=0.05)
    assert isinstance(publish.value.__cause__, amqpg.ConnectError)
    with pytest.raises(amqpg.Timeout, match=f"queue.declare of '{queue}' .*0.05 s: {why}"):
        proxied.declare_queue(queue, timeout=0.05)
    patient = proxied.publish_nowait("", queue, "patient")
    assert outcome(proxied.publish_nowait("", queue, "expired", timeout=0.05)) is amqpg.NotSent
    proxy.restore()
    patient.wait()
    assert take(queue) == ["before", "patient"]


def test_an_outage_is_not_mistaken_for_an_idle_queue(proxy, proxied, queue, fill, eventually):
    fill(queue, ["one"])
    stream = proxied.deliveries(queue, idle_timeout=0.01, timeout=1)
    while next(stream, None) is None:  # a slow machine may find it idle first
        stream = proxied.deliveries(queue, idle_timeout=0.01, timeout=1)
    begin_outage(proxy, eventually)
    with pytest.raises(amqpg.Timeout, match="last attempt"):
        next(stream)


@pytest.mark.parametrize("republish", [False, True])
def test_publishes_that_a_drop_cuts_off(proxy, connect, queue, take, eventually, republish):
    channel = connect(proxy.url, republish_unconfirmed=republish).channel()
    channel.publish("", queue, "0")
    proxy.links[0].black_hole("up")
    written = [channel.publish_nowait("", queue, f"<{number}>") for number in (1, 2, 3)]
    eventually(lambda: b"<3>" in proxy.sent)
    begin_outage(proxy, eventually)
    later = channel.publish_nowait("", queue, "4")
    proxy.restore()
    later.wait()
    assert [each.sequence for each in (*written, later)] == [2, 3, 4, 5]
    assert {outcome(each) for each in written} == {None if republish else amqpg.Unconfirmed}
    assert take(queue) == (["0", "<1>", "<2>", "<3>", "4"] if republish else ["0", "4"])


def test_what_waits_to_be_republished_is_never_called_not_sent(proxy, connect, queue, eventually):
    channel = connect(proxy.url, republish_unconfirmed=True).channel()
    channel.publish("", queue)
    proxy.refuse()
    proxy.cut_at(b"cut here")
    with pytest.raises(amqpg.Unconfirmed, match="last attempt"):
        channel.publish("", queue, "cut here", timeout=0.5)


def test_no_confirmed_message_is_lost_through_many_drops(proxy, proxied, queue, eventually):
    confirmed, handled, numbers = set(), set(), iter(range(10**9))
    proxied.consume(queue, lambda each: handled.add(int(each.text)))

    def publish():
        for number in numbers:
            try:
                proxied.publish("", queue, str(number))
                confirmed.add(number)
            except amqpg.Unconfirmed:
                pass

    publishers = [gevent.spawn(publish) for _ in range(20)]
    for drop in range(8):
        goal = len(confirmed) + 100
        eventually(lambda goal=goal: len(confirmed) > goal)
        live = [link for link in proxy.links if link.is_open]
        for link in (live, live[:1], live[-1:])[drop % 3]:
            link.cut()
    assert not any(each.ready() for each in publishers)
    gevent.killall(publishers)
    eventually(lambda: confirmed <= handled)


def test_heartbeats_find_a_dead_peer(proxy, watched, events, eventually):
    connection = watched(heartbeat=1).open()
    proxy.links[0].black_hole("down")
    eventually(lambda: events == ["disconnect", "reconnect"])
    assert "missed heartbeats" in str(connection.last_error)


def test_both_sockets_move_along_the_list_together(url, proxy, watched, events, queue, eventually):
    with Proxy(url) as spare, reserved_port() as dead:
        channel = watched([f"amqp://127.0.0.1:{dead}", proxy.url, spare.url]).channel()
        seen = []
        channel.consume(queue, seen.append)
        channel.publish("", queue)
        assert events == ["attempt_failed"] and (proxy.connections, spare.connections) == (2, 0)
        proxy.refuse()
        proxy.links[1].cut()
        eventually(lambda: "reconnect" in events)
        assert (proxy.open_connections, spare.open_connections) == (0, 2)
        channel.publish("", queue, "after")
        eventually(lambda: seen and seen[-1].text == "after")


def test_a_function_gives_the_url_for_each_attempt(url, proxy, watched, events, eventually, caplog):
    answers = [url, KeyError("s3cret"), proxy.url]

    def find_url():
        time.sleep(0)
        if isinstance(answer := answers.pop(), Exception):
            raise answer
        return answer

    watched(find_url).open()
    proxy.cut()
    eventually(lambda: events == ["disconnect", "attempt_failed", "reconnect"])
    assert proxy.connections == 1 and "KeyError" in caplog.text and "s3cret" not in caplog.text


@pytest.mark.parametrize("attempts", [0, 3])
def test_giving_up_ends_consumers_and_calls(proxy, watched, events, queue, eventually, attempts):
    reconnect = amqpg.Backoff(initial=0.01, attempts=attempts) if attempts else False
    channel = watched(reconnect=reconnect).channel()
    consumer = channel.consume(queue, print)
    proxy.refuse()
    proxy.cut()
    with pytest.raises(amqpg.ConnectionLost, match="lost the connection"):
        consumer.wait(30)
    eventually(lambda: events == ["disconnect", *["attempt_failed"] * attempts, "give_up"])
    proxy.restore()
    with pytest.raises(amqpg.ConnectionLost):
        channel.get(queue)
    with pytest.raises(amqpg.NotSent):
        channel.publish("", queue)
    assert proxy.refused == attempts and not channel.connection.is_ready


def test_backoff_doubles_to_its_maximum_with_jitter():
    backoff = amqpg.Backoff(initial=1, maximum=6)
    for failures, most in [(0, 1), (1, 2), (2, 4), (3, 6), (10**6, 6)]:
        pauses = {backoff.pause(failures) for _ in range(50)}
        assert len(pauses) == 50 and most / 2 <= min(pauses) and max(pauses) <= most


def test_attempts_are_spaced_by_the_backoff(proxy, connect, eventually):
    times = []
    backoff = amqpg.Backoff(initial=0.04, attempts=4)
    connect(
        proxy.url, reconnect=backoff, on_give_up=lambda _: times.append(time.monotonic())
    ).open()
    proxy.refuse()
    started = time.monotonic()
    proxy.cut()
    assert eventually(lambda: times)[0] - started >= 0.04 * (1 + 2 + 4 + 8) / 2


@pytest.mark.parametrize(
    ("login", "path", "words"),
    [("guest:s3cret@", "", "user name and password"), ("", "nowhere", "vhost 'nowhere'")],
)
def test_a_refused_login_fails_at_once_each_time(proxy, connect, caplog, login, path, words):
    channel = connect(f"amqp://{login}127.0.0.1:{proxy.port}/{path}", timeout=600).channel()
    with pytest.raises(amqpg.AuthenticationError, match=words) as refusal:
        channel.declare_queue()
    with pytest.raises(amqpg.NotSent, match=words):
        channel.publish("", "q")
    assert proxy.connections == 2
    assert "s3cret" not in f"{refusal.value!r} {channel.connection!r} {caplog.text}"


def test_first_use_waits_for_a_broker_unless_told_not_to_retry(proxy, connect, eventually):
    proxy.refuse()
    impatient = connect(proxy.url, reconnect=False, timeout=600)
    with pytest.raises(amqpg.ConnectError):
        impatient.open()
    opening = gevent.spawn(connect(proxy.url).open)
    eventually(lambda: proxy.refused > 2)
    proxy.restore()
    assert opening.get().is_ready and impatient.open().is_ready


def test_a_peer_that_speaks_something_else_fails_at_once():
    def serve(socket, address):
        socket.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        socket.recv(100)

    server = StreamServer(("127.0.0.1", 0), serve)
    server.start()
    with pytest.raises(amqpg.ConnectError, match="does not speak AMQP"):
        amqpg.Connection(f"amqp://127.0.0.1:{server.server_port}", timeout=600).open()
    server.stop()


@pytest.mark.parametrize("fault", ["refuse", "black_hole"])
def test_failed_attempts_leak_no_socket(proxy, watched, events, eventually, fault):
    def ours():
        sockets = psutil.Process().net_connections("tcp")
        return [each for each in sockets if each.raddr and each.raddr.port == proxy.port]

    getattr(proxy, fault)()
    backoff = amqpg.Backoff(initial=0.001, maximum=0.001, attempts=15)
    with pytest.raises(amqpg.ConnectError):
        watched(connect_timeout=0.02, reconnect=backoff).open()
    assert ours() == []
    eventually(lambda: events == [*["attempt_failed"] * 15, "give_up"])


def test_during_an_alarm(watched, events, alarm, queue, name, fill, ready, take, eventually):
    connection, go, handled = watched(), Event(), []
    channel = connection.channel()
    target = channel.declare_queue(name()).name
    fill(queue, range(50))
    channel.consume(queue, lambda each: (go.wait(), handled.append(each)), prefetch=1)
    channel.publish("", target, "before")
    with alarm():
        written = [channel.publish_nowait("", target, "written") for _ in range(2)]
        eventually(lambda: events == ["blocked"] and connection.is_blocked)
        go.set()
        eventually(lambda: len(handled) == 50)  # at prefetch 1, so the acks are getting through
        with pytest.raises(amqpg.NotSent, match="has blocked publishers"):
            channel.publish("", target, "expired", timeout=0.05)
        patient = channel.publish_nowait("", target, "patient")

        closing = watched().channel()
        closing.publish_nowait("", queue, mandatory=False)
        eventually(lambda: closing.connection.is_blocked)
        closing.publish_nowait("", queue)
        with gevent.Timeout(10), pytest.raises(amqpg.PublishError, match="blocked"):
            closing.connection.close(timeout=0.1)
    assert [outcome(each) for each in (*written, patient)] == [None] * 3
    eventually(lambda: events.count("unblocked") == 2 and not connection.is_blocked)
    assert take(target) == ["before", "written", "written", "patient"]


def test_dialling_goes_on_after_ctrl_c_lands_in_it(proxied, queue, monkeypatch):
    def interrupt(address):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr("amqpg.client.wire.handshake.dial", interrupt)
    monkeypatch.setattr(gevent.get_hub(), "exception_stream", None)
    confirmation = proxied.publish_nowait("", queue)
    with pytest.raises(KeyboardInterrupt):
        confirmation.wait()
    confirmation.wait()
