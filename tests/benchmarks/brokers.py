"""Our broker beside RabbitMQ: messages a second, and memory."""

import contextlib
import time
from dataclasses import replace
from functools import partial

import psutil

from tests.benchmarks import driver
from tests.benchmarks.driver import Load
from tests.benchmarks.programs import served
from tests.benchmarks.results import Comparison
from tests.benchmarks.rig import US
from tests.support.peer import Peer
from tests.support.rabbitmq import RabbitMQ

SETTLING = 2.0  # seconds for a broker to finish starting, or to collect its garbage


def throughput(work, load, target, rig):
    load = replace(load, messages=rig.sized(load.messages))
    ports = {US: rig.broker.port, "RabbitMQ": rig.rabbitmq.port}
    for port in ports.values():
        driver.flow(port, replace(load, messages=load.messages // 4))
    contestants = {name: partial(_rate, port, load) for name, port in ports.items()}
    yield Comparison(f"Broker: {work}", rig.alternate(contestants, 5), "messages/s", target)


def _rate(port, load):
    return driver.flow(port, load).per_second


def memory(rig):
    count = rig.sized(5000)
    brokers = {US: served, "RabbitMQ": partial(RabbitMQ, stock=True)}
    contestants = {name: partial(_footprint, start, count) for name, start in brokers.items()}
    runs = rig.alternate(contestants, 3)
    idle = {name: [size / 1e6 for size, _ in sizes] for name, sizes in runs.items()}
    each = {name: [size / 1e3 for _, size in sizes] for name, sizes in runs.items()}
    yield Comparison("Broker: memory when idle", idle, "MB", 0.25, cost=True)
    yield Comparison(f"Broker: memory per connection, {count:,} open", each, "KB", 0.5, cost=True)


def _footprint(start, count):
    """The resident bytes of a new broker, and what each connection with a channel adds."""
    with start() as broker, contextlib.ExitStack() as peers:
        idle = _resident(broker)
        url = f"amqp://127.0.0.1:{broker.port}"
        channels = [
            peers.enter_context(Peer(url)).open(heartbeat=60).channel() for _ in range(count)
        ]
        connected = _resident(broker)
        for channel in channels:
            channel.sync()
    return idle, (connected - idle) / count


def _resident(broker):
    time.sleep(SETTLING)
    return psutil.Process(broker.pid).memory_info().rss


ROWS = {
    "broker-transient": partial(throughput, "100 B transient, window 1,000", Load(200_000), 3),
    "broker-unbatched": partial(
        throughput, "the same, one message per write", Load(150_000, batch=1), 2.5
    ),
    "broker-persistent": partial(
        throughput, "1 KB persistent", Load(60_000, size=1000, persistent=True), 2.5
    ),
    "broker-single-transient": partial(
        throughput, "one at a time, transient", Load(15_000, window=1), 1
    ),
    "broker-single-persistent": partial(
        throughput, "one at a time, persistent", Load(5000, window=1, persistent=True), 1
    ),
    "broker-large": partial(
        throughput, "200 KB transient, window 100", Load(8000, size=200_000, window=100), 1
    ),
    "broker-memory": memory,
}
