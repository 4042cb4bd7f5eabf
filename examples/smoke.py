"""Check that a broker does what applications rely on. The exit code is 1 if anything fails.

    AMQP_URL='amqps://user:password@host/vhost?cacertfile=ca.pem' python smoke.py

It touches only an exchange and queues of its own, named amqpg.smoke.<random>, and deletes them.
"""

from gevent import monkey

monkey.patch_all()

import contextlib
import os
import socket
import sys
import uuid
from urllib.parse import urlsplit

import gevent
from gevent.event import Event
from gevent.pool import Pool
from gevent.queue import Queue
from gevent.server import StreamServer

import amqpg
from amqpg.broker import Broker

EXCHANGE = f"amqpg.smoke.{uuid.uuid4().hex[:12]}"
PLAIN, SHORT_LIVED, RANKED = (f"{EXCHANGE}.{name}" for name in ("plain", "short-lived", "ranked"))
QUEUES = {
    PLAIN: {},
    SHORT_LIVED: {
        "x-message-ttl": 50,
        "x-dead-letter-exchange": EXCHANGE,
        "x-dead-letter-routing-key": PLAIN,
    },
    RANKED: {"x-max-priority": 5},
}
SECONDS = 30  # For each check.


def expect(found, wanted):
    if found != wanted:
        raise AssertionError(f"expected {wanted!r}, found {found!r}")


def expect_error(kind, action):
    with contextlib.suppress(kind):
        action()
        raise AssertionError(f"expected {kind.__name__}, but it worked")


def take_all(channel, queue):
    texts = []
    while delivery := channel.get(queue):
        texts.append(delivery.text)
        delivery.ack()
    return texts


def topology(channel):
    channel.declare_exchange(EXCHANGE)
    for queue, arguments in QUEUES.items():
        # Should this program be killed, the broker deletes the queues after ten minutes.
        channel.declare_queue(queue, arguments=arguments | {"x-expires": 600_000})
        channel.bind_queue(queue, EXCHANGE, queue)


def confirms(channel):
    for number in range(20):
        channel.publish_nowait(EXCHANGE, PLAIN, str(number))
    channel.wait_for_confirms()
    expect_error(amqpg.Unroutable, lambda: channel.publish(EXCHANGE, "nowhere"))


def get(channel):
    expect(take_all(channel, PLAIN), [str(number) for number in range(20)])


def concurrent_consume(channel):
    started, all_started = Queue(), Event()

    def handle(delivery):
        started.put(delivery.json())
        all_started.wait(SECONDS)

    with channel.consume(PLAIN, handle, concurrency=10):
        try:
            Pool().map(lambda number: channel.publish(EXCHANGE, PLAIN, json=number), range(10))
            expect(sorted(started.get() for _ in range(10)), list(range(10)))
        finally:
            all_started.set()


def ttl_and_dead_lettering(channel):
    dead = Queue()
    with channel.consume(PLAIN, dead.put):
        channel.publish(EXCHANGE, SHORT_LIVED, "stale")
        delivery = dead.get()
    expect((delivery.text, delivery.headers["x-death"][0]["reason"]), ("stale", "expired"))


def priority(channel):
    for level in (1, 5, 3):
        channel.publish(EXCHANGE, RANKED, str(level), priority=level)
    expect(take_all(channel, RANKED), ["5", "3", "1"])


def reconnection(url):
    """Connect through a forwarder on loopback, cut that, and expect the consumer to come back."""
    parts, links = urlsplit(url), Pool()
    host, is_tls = parts.hostname or "localhost", parts.scheme == "amqps"

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    def forward(client, _):
        with socket.create_connection((host, parts.port or (5671 if is_tls else 5672))) as broker:
            links.spawn(pump, broker, client)
            pump(client, broker)

    with StreamServer(("127.0.0.1", 0), forward, spawn=links) as forwarder:
        forwarder.start()
        login, at, _ = parts.netloc.rpartition("@")
        detour = parts._replace(netloc=f"{login}{at}127.0.0.1:{forwarder.server_port}").geturl()
        tls = amqpg.TLS(server_name=host) if is_tls else None
        reconnected, received = Event(), Queue()
        with amqpg.Connection(detour, tls=tls, on_reconnect=reconnected.set) as connection:
            channel = connection.channel()
            channel.consume(PLAIN, received.put)
            links.kill()
            reconnected.wait()
            channel.publish(EXCHANGE, PLAIN, "back again")
            expect(received.get().text, "back again")


def teardown(channel):
    for queue in QUEUES:
        channel.delete_queue(queue)
    channel.delete_exchange(EXCHANGE)
    expect_error(amqpg.NotFound, lambda: channel.declare_queue(PLAIN, passive=True))
    expect_error(amqpg.NotFound, lambda: channel.declare_exchange(EXCHANGE, passive=True))


def handshake(url):
    amqpg.Connection(url, reconnect=False).open().close()


def passes(check, subject):
    name = check.__name__.replace("_", " ")
    try:
        with gevent.Timeout(SECONDS, TimeoutError(f"nothing came for {SECONDS} s")):
            check(subject)
    except Exception as error:
        print(f"FAIL {name}: {type(error).__name__}: {error}")
        return False
    print(f"ok   {name}")
    return True


def main(url):
    if not passes(handshake, url):
        return 1
    with amqpg.Connection(url) as connection:
        channel = connection.channel()
        results = [passes(topology, channel)]
        try:
            if all(results):
                for check in (confirms, get, concurrent_consume, ttl_and_dead_lettering, priority):
                    results.append(passes(check, channel))
                results.append(passes(reconnection, url))
        finally:
            results.append(passes(teardown, channel))
    return 0 if all(results) else 1


if __name__ == "__main__":
    if url := os.environ.get("AMQP_URL"):
        sys.exit(main(url))
    with Broker.in_memory(port=0) as broker:
        sys.exit(main(broker.url))
