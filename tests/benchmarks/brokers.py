"""Our broker beside each RabbitMQ: messages a second, and memory."""

import contextlib
import time
from dataclasses import replace
from functools import partial

import psutil

from tests.benchmarks import driver
from tests.benchmarks.driver import Load
from tests.benchmarks.programs import served
from tests.benchmarks.results import Comparison, Cost
from tests.benchmarks.rig import US, rabbitmqs
from tests.support.peer import Peer

WARM_UP_MILLISECONDS, TURN_MILLISECONDS = 500, 2000
SETTLING = 2.0  # seconds for a broker to finish starting, or to collect its garbage


def throughput(work, load, target, rig, *, tls=False):
    with contextlib.ExitStack() as routes:
        contestants = {
            name: routes.enter_context(_warmed_up(rig, broker, load, tls))
            for name, broker in rig.brokers.items()
        }
        runs = rig.alternate(contestants, 5)
    rates = {name: [timing.per_second for timing in timings] for name, timings in runs.items()}
    yield Comparison(f"Broker: {work}", rates, "messages/s", target)


def alone(work, load, target, rig, *, tls=False):
    with _warmed_up(rig, rig.broker, load, tls) as turn:
        timing = turn()
    cpu = {"broker": timing.broker_cpu_seconds, "driver": timing.driver_cpu_seconds}
    yield Cost(work, timing.messages, timing.seconds, cpu)


@contextlib.contextmanager
def _warmed_up(rig, broker, load, tls):
    """Yield a function that takes one turn, which lasts about as long on every broker."""
    with driver.routed(broker.port, load) as route:

        def move(messages):
            options = {"tls_port": broker.tls_port if tls else None, "pid": broker.pid}
            return driver.move(broker.port, replace(load, messages=messages), route, **options)

        def lasting(milliseconds, rate):
            return 1 + int(rate * rig.sized(milliseconds) / 1000)

        first = move(load.messages)
        second = move(lasting(WARM_UP_MILLISECONDS, first.per_second))
        yield partial(move, lasting(TURN_MILLISECONDS, second.per_second))


def through_the_disk(rig):
    """A consumer that keeps up can spare a broker its writes, so here it comes afterwards."""
    for work, load in {
        "real traffic, 900 B persistent": replace(STORED, messages=rig.sized(30_000)),
        "200 KB persistent": Load(rig.sized(2000), 200_000, 100, persistent=True),
    }.items():
        turns = {name: partial(_fill_and_drain, b.port, load) for name, b in rig.brokers.items()}
        runs = rig.alternate(turns, 3)
        for step, label in enumerate((f"{work}, with no consumer", "the same, drained afterwards")):
            rates = {name: [steps[step].per_second for steps in runs[name]] for name in runs}
            yield Comparison(f"Broker: {label}", rates, "messages/s", None)


def _fill_and_drain(port, load):
    return driver.fill(port, load), driver.drain(port, load)


def memory(rig):
    count = rig.sized(5000)
    brokers = {US: served} | rabbitmqs()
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


# A load's `messages` are those of its first run, which gives a rough rate.
REAL = Load(10_000, 137, window=800, real=True)
STORED = replace(REAL, size=900, persistent=True)
THROUGHPUT = {
    "real-transient": ("real traffic, 137 B transient, window 800", REAL, 10),
    "real-persistent": ("real traffic, 900 B persistent", STORED, 7),
    "real-narrow": (
        "the same, window 16, one message per write",
        replace(STORED, messages=2000, window=16, batch=1),
        3,
    ),
    "real-wide": (
        "real traffic, 200 connections over 1,000 queues, persistent",
        replace(STORED, window=16, pairs=100, queues=1000, lead_in=3000),
        5,
    ),
    "real-tls": ("real traffic over TLS, 137 B transient", REAL, 4),
    "20kb": ("20 KB persistent, window 800", Load(2000, 20_000, 800, persistent=True), 2),
    "200kb": ("200 KB persistent, window 100", Load(400, 200_000, 100, persistent=True), 1.2),
    "transient": ("100 B transient, window 1,000", Load(20_000), 3),
    "unbatched": ("the same, one message per write", Load(20_000, batch=1), 2.5),
    "persistent": ("1 KB persistent", Load(10_000, size=1000, persistent=True), 2.5),
    "single-transient": ("one at a time, transient", Load(1000, window=1), 1),
    "single-persistent": ("one at a time, persistent", Load(500, window=1, persistent=True), 1),
    "large": ("200 KB transient, window 100", Load(1000, size=200_000, window=100), 1),
}


def _rows(measure):
    return {
        f"broker-{name}": partial(measure, *row, tls=name.endswith("tls"))
        for name, row in THROUGHPUT.items()
    }


ROWS = _rows(throughput) | {"broker-disk": through_the_disk, "broker-memory": memory}
ALONE = _rows(alone)
