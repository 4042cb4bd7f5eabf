"""Other tests believe the proxy, so it has tests of its own."""

import socket
import time

import pytest
from gevent.server import StreamServer

from tests.support.proxy import Proxy


@pytest.fixture
def proxy():
    def echo(sock, _address):
        while data := sock.recv(1024):
            sock.sendall(data)

    server = StreamServer(("127.0.0.1", 0), echo)
    server.start()
    with Proxy(f"amqp://me:secret@127.0.0.1:{server.server_port}/shop?heartbeat=1") as proxy:
        yield proxy
    server.stop()


def dial(proxy):
    return socket.create_connection(("127.0.0.1", proxy.port), timeout=30)


def echoed(sock, data):
    sock.sendall(data)
    return sock.recv(len(data))


def test_bytes_pass_and_are_recorded(proxy, eventually):
    with dial(proxy) as sock:
        assert echoed(sock, b"a") == b"a"
        assert proxy.open_connections == 1
    eventually(lambda: proxy.open_connections == 0)
    assert (proxy.sent, proxy.received, proxy.connections) == (b"a", b"a", 1)
    assert proxy.url == f"amqp://me:secret@127.0.0.1:{proxy.port}/shop?heartbeat=1"


def test_delay_adds_latency(proxy):
    proxy.delay(0.05)
    with dial(proxy) as sock:
        start = time.monotonic()
        assert echoed(sock, b"a") == b"a"
        assert time.monotonic() - start > 0.09


def test_held_bytes_arrive_later_and_swallowed_bytes_never(proxy, eventually):
    with dial(proxy) as sock:
        proxy.black_hole("down")
        sock.sendall(b"a")
        eventually(lambda: proxy.received == b"a")
        proxy.restore()
        proxy.hold("up")
        sock.sendall(b"b")
        eventually(lambda: proxy.sent == b"ab")
        assert proxy.received == b"a"
        proxy.restore()
        eventually(lambda: proxy.received == b"ab")
        sock.setblocking(False)
        with pytest.raises(BlockingIOError):
            sock.recv(1)
    with dial(proxy) as sock:
        assert echoed(sock, b"c") == b"c"


def test_cut_resets_only_open_connections(proxy):
    with dial(proxy) as sock:
        echoed(sock, b"a")
        proxy.cut()
        with pytest.raises(ConnectionError):
            echoed(sock, b"b")
    with dial(proxy) as sock:
        assert echoed(sock, b"c") == b"c"


def test_cut_at_finds_a_marker_split_over_two_reads(proxy):
    proxy.cut_at(b"ab")
    with dial(proxy) as sock:
        assert echoed(sock, b"a") == b"a"
        with pytest.raises(ConnectionError):
            echoed(sock, b"b")
    assert proxy.received == b"a"


def test_refused_connections_are_counted(proxy):
    proxy.refuse()
    with pytest.raises(ConnectionError), dial(proxy) as sock:
        echoed(sock, b"a")
    assert (proxy.refused, proxy.connections) == (1, 0)
