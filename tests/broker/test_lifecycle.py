import gc
import socket
import subprocess
import sys

import gevent
import pika
import psutil
import pytest
from pika.spec import Connection

import amqpg
from amqpg.broker import Broker, BrokerError
from tests.support.peer import ChannelClosed, ConnectionClosed, HungUp, Peer


def greenlets():
    return {thing for thing in gc.get_objects() if isinstance(thing, gevent.Greenlet) and thing}


def test_port_zero_picks_a_free_port_and_a_restart_keeps_it(start, connect):
    first, second = start(), start()
    port = first.port
    assert 0 != port != second.port
    first.restart()
    assert first.url == f"amqp://127.0.0.1:{port}/%2F"
    assert connect(first).open().channel().declare("again") == "again"


def test_a_taken_port_is_named_and_the_directory_is_let_go(start, tmp_path):
    port = start().port
    with pytest.raises(BrokerError, match=f"127.0.0.1:{port}: the port is in use"):
        Broker(tmp_path / "data", port=port).start()
    assert start(tmp_path / "data").stats()["queues"] == []


def test_it_listens_on_loopback_only_by_default(start):
    port = start().port
    ours = psutil.Process().net_connections()
    assert [c.laddr.ip for c in ours if c.laddr.port == port] == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"port": 70000}, "port must be a whole number from 0 to 65535, not 70000"),
        ({"frame_max": 100}, "frame_max must be a whole number from 4096"),
        ({"heartbeat": 0.5}, "heartbeat must be a whole number"),
        ({"handshake_timeout": None}, "handshake_timeout must be a number"),
        ({"port": None}, "nothing to listen on"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises(BrokerError, match=complaint):
        Broker.in_memory(**options)


def test_starting_twice_is_an_error_and_stopping_twice_is_not(start):
    broker = start()
    with pytest.raises(BrokerError, match="running already"):
        broker.start()
    broker.stop()
    broker.stop()
    with pytest.raises(BrokerError, match="not running"):
        broker.stats()


@pytest.mark.parametrize("durable", [False, True])
def test_stop_closes_clients_with_320_and_leaves_nothing(tmp_path, durable):
    gc.collect()
    before, descriptors = greenlets(), psutil.Process().num_fds()
    broker = Broker(tmp_path / "data" if durable else None, port=0, close_timeout=0.2)
    broker.subscribe(lambda event: None)
    broker.start()
    with Peer(broker.url) as polite, Peer(broker.url) as deaf, Peer(broker.url) as silent:
        channel = polite.open().channel(confirm=True)
        channel.fill(channel.declare("timed", {"x-message-ttl": 60000}, durable=True), "ab")
        deaf.open()
        silent.greet()
        stopping = gevent.spawn(broker.stop)
        with pytest.raises(ConnectionClosed) as closed:
            polite.read_method()
        polite.send(Connection.CloseOk())
        stopping.get()
        with pytest.raises(HungUp):
            silent.read_method()
    assert closed.value.code == 320
    assert not greenlets() - before
    assert psutil.Process().num_fds() <= descriptors
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", broker.port))


def test_a_stop_does_not_count_as_the_last_consumer_leaving(start, connect, tmp_path):
    broker = start(tmp_path / "data", close_timeout=0.05)
    channel = connect(broker).open().channel(confirm=True)
    channel.fill(channel.declare("jobs", durable=True, auto_delete=True), "a")
    channel.consume("jobs")
    channel.receive()
    broker.restart()
    assert [(m.body, m.redelivered) for m in broker.peek("jobs")] == [(b"a", True)]


def test_a_client_that_never_answers_a_close_is_cut_off(start, connect):
    broker = start(close_timeout=0.05)
    peer = connect(broker).open()
    broker.close_connections("maintenance")
    with pytest.raises(ConnectionClosed, match="CONNECTION_FORCED - maintenance"):
        peer.read_method()
    with pytest.raises(HungUp):
        peer.read_method()


def test_virtual_hosts_share_nothing(start, connect):
    broker = start(vhosts=["red", "blue"])
    red, blue = (connect(broker).open(name).channel(confirm=True) for name in ("red", "blue"))
    for channel in (red, blue):
        channel.bind(channel.declare("jobs"), "amq.fanout")
    red.declare_exchange("only-red")
    red.publish("amq.fanout", "", "a")
    assert (red.bodies("jobs"), blue.bodies("jobs")) == (["a"], [])
    with pytest.raises(ChannelClosed, match="no exchange 'only-red' in vhost 'blue'"):
        blue.publish("only-red", "")
    with pytest.raises(ConnectionClosed, match="vhost / not found"):
        connect(broker).open("/")


def test_the_offer_is_configurable(start, connect):
    tune = connect(start(channel_max=7, frame_max=4096, heartbeat=0)).log_in()
    assert (tune.channel_max, tune.frame_max, tune.heartbeat) == (7, 4096, 0)


def test_io_thread_serves_while_this_hub_is_held(start):
    broker = start(io_thread=True)
    script = f"import pika; pika.BlockingConnection(pika.URLParameters({broker.url!r})).close()"
    system = gevent.monkey.get_original("os", "system")  # blocks the whole thread
    assert system(subprocess.list2cmdline([sys.executable, "-c", script])) == 0


def test_it_serves_a_blocking_client_in_an_unpatched_process_and_writes_no_file(tmp_path):
    script = """if True:
        import pika
        from gevent import monkey
        from amqpg.broker import Broker

        with Broker.in_memory(port=0) as broker:
            with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
                channel = connection.channel()
                channel.queue_declare("jobs", durable=True)
                channel.basic_publish("", "jobs", b"hello", pika.BasicProperties(delivery_mode=2))
                print(channel.basic_get("jobs")[2].decode(), monkey.is_anything_patched())
    """
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output == "hello False\n"
    assert not list(tmp_path.iterdir())


def test_peek_shows_messages_and_leaves_them(start):
    broker = start()
    with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("jobs", arguments={"x-max-priority": 3})
        for priority in (1, 3):
            channel.basic_publish("", "jobs", b"a", pika.BasicProperties(priority=priority))
        assert [message.properties.priority for message in broker.peek("jobs")] == [3, 1]
        assert channel.queue_declare("jobs", passive=True).method.message_count == 2


def test_both_ends_send_without_delay(start):
    broker = start()
    with amqpg.Connection(broker.url) as connection:
        connection.channel().declare_queue("jobs")
        options = {}
        for end in psutil.Process().net_connections():
            if end.raddr and broker.port in (end.laddr.port, end.raddr.port):
                with socket.fromfd(end.fd, end.family, end.type) as copy:
                    options[end] = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    assert len(options) >= 2
    assert all(options.values())
