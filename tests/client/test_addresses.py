"""Each IP address of a broker's name is an attempt of its own."""

import _socket
import contextlib
from urllib.parse import urlsplit

import gevent
import pytest
from gevent import monkey, socket
from gevent.server import StreamServer

import amqpg

pytestmark = pytest.mark.parametrize("kind", ["memory"])


class Hosts:
    """Stands in for DNS. Each address is a port on loopback, so nothing is looked up."""

    def __init__(self, url, cleanup):
        self.names = {}
        self.healthy = urlsplit(url).port
        self._cleanup = cleanup

    def url(self, *ports):
        name = f"broker-{len(self.names)}.test"
        self.names[name] = ports
        return f"amqp://{name}"

    def resolve(self, host, *_):
        ports = self.names[host]
        if not ports:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port)) for port in ports]

    def _bound(self):
        bound = self._cleanup.enter_context(socket.socket())
        bound.bind(("127.0.0.1", 0))
        return bound

    def refusing(self):
        return self._bound().getsockname()[1]

    def frozen(self):
        """The kernel accepts, and nobody speaks."""
        listener = self._bound()
        listener.listen(100)
        return listener.getsockname()[1]

    def off(self):
        """A listener with a full backlog answers no SYN."""
        listener = self._bound()
        listener.listen(0)
        for _ in range(3):
            filler = self._cleanup.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        return listener.getsockname()[1]

    def hanging_up(self):
        server = StreamServer(("127.0.0.1", 0), lambda *_: None)
        server.start()
        self._cleanup.callback(server.stop)
        return server.server_port


@pytest.fixture
def hosts(url, monkeypatch):
    with contextlib.ExitStack() as cleanup:
        hosts = Hosts(url, cleanup)
        real = _socket.getaddrinfo

        def getaddrinfo(host, *rest):
            return (hosts.resolve if host in hosts.names else real)(host, *rest)

        monkeypatch.setattr(_socket, "getaddrinfo", getaddrinfo)
        yield hosts


@pytest.mark.parametrize("trouble", ["off", "frozen", "hanging_up"])
def test_a_name_works_if_one_of_its_addresses_does(hosts, connect, queue, eventually, trouble):
    failures = []
    target = hosts.url(getattr(hosts, trouble)(), getattr(hosts, trouble)(), hosts.healthy)
    channel = connect(target, connect_timeout=0.2, on_attempt_failed=failures.append).channel()
    channel.declare_queue(queue)
    eventually(lambda: len(failures) >= 2)
    count = len(failures)
    channel.publish("", queue)  # the second socket goes straight to where the first is
    assert len(failures) == count and "(at 127.0.0.1)" in str(failures[0])


def test_a_name_of_dead_addresses_or_of_none_gives_way_to_the_next_url(hosts, connect, url):
    urls = [hosts.url(hosts.off(), hosts.off()), hosts.url(), url]
    assert connect(urls, connect_timeout=0.2, reconnect=False).open().is_ready


def test_a_look_up_that_hangs_keeps_the_deadline(hosts, connect, monkeypatch):
    release = monkey.get_original("_thread", "allocate_lock")()
    monkeypatch.setattr(hosts, "resolve", lambda *_: release.acquire(True, 60))
    with release, pytest.raises(amqpg.ConnectError, match="not resolved within"):
        connect(hosts.url(), connect_timeout=0.05, reconnect=False).open()


def test_an_address_with_no_listener_is_passed_over_quietly(hosts, connect):
    connection = connect(hosts.url(hosts.refusing(), hosts.healthy)).open()
    assert connection.last_error is None


def test_an_address_that_failed_is_tried_last(hosts, connect, proxy, eventually):
    failures = []
    target = hosts.url(hosts.hanging_up(), proxy.port)
    connection = connect(target, on_attempt_failed=failures.append).open()
    proxy.cut()
    eventually(lambda: proxy.connections == 2 and connection.is_ready and failures)
    assert len(failures) == 1


def test_a_round_goes_on_after_its_caller_has_given_up(hosts, connect, url, eventually):
    connection = connect([hosts.url(hosts.frozen()), url], connect_timeout=0.2)
    with pytest.raises(amqpg.Timeout):
        connection.open(timeout=0.01)
    eventually(lambda: connection.is_ready)


def test_a_close_lets_the_first_round_get_past_a_dead_host(hosts, connect, url, queue, take):
    connection = connect([hosts.url(hosts.hanging_up()), url])
    connection.channel().publish_nowait("", queue, "flushed")
    with gevent.Timeout(20):
        connection.close()
    assert take(queue) == ["flushed"]
