"""Loads any broker on 127.0.0.1, and fails if a message is lost, repeated, reordered or damaged.

    python -m tests.benchmarks.driver flow|fill|drain PORT [options]

`flow` publishes and consumes at once. `fill` leaves its messages in the queue, and `drain`, given
the same options, takes them out. Confirms are on, and each delivery gets its own ack.
This module sets up and checks afterwards; pump.c moves the messages.
"""

import argparse
import atexit
import contextlib
import functools
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pika.spec import Queue

from tests.support.peer import Peer

QUEUE = "load"
OPTIONS = "messages", "size", "window", "batch", "persistent", "real"


class WorkNotDone(Exception):
    """A run did not do what it was measured for, so its figure means nothing."""


def verify(what, found, expected):
    if found != expected:
        raise WorkNotDone(f"{what}: found {found!r:.200}, expected {expected!r:.200}")


@dataclass(frozen=True)
class Load:
    messages: int = 200_000
    size: int = 100
    window: int = 1000  # one publisher's messages under way at once, and the prefetch
    batch: int = 100  # messages in one write
    persistent: bool = False
    real: bool = False  # keys for a topic exchange, and properties that differ in every message
    pairs: int = 1  # of a publisher's connection and a consumer's; several need `real`
    queues: int = 1  # a multiple of that; several need `real`
    lead_in: int = 0  # untimed messages that go first, on the same connections


@dataclass(frozen=True)
class Route:
    """Message n goes to queue n % len(queues), or with `fan_out` to them all.

    With several `keys`, `key` is a C format that is given n % keys and then n, each for `%llu`.
    Real traffic has keys of its own, which begin with the queue's name.
    """

    queues: tuple = (QUEUE,)
    exchange: str = ""
    key: str = QUEUE
    keys: int = 1
    fan_out: bool = False


@dataclass(frozen=True)
class Timing:
    messages: int
    seconds: float
    driver_cpu_seconds: float
    broker_cpu_seconds: float | None = None

    @property
    def per_second(self):
        return self.messages / self.seconds


def flow(port, load, queue=QUEUE):
    with routed(port, load, queue) as route:
        return move(port, load, route)


def fill(port, load, queue=QUEUE):
    route = _route(load, queue)
    with open_channel(port) as channel:
        _declare_empty(channel, route)
        timing = pump(port, load, route, consume=False)
        verify("messages waiting", channel.depth(queue), load.messages)
    return timing


def drain(port, load, queue=QUEUE):
    with open_channel(port) as channel:
        verify("messages waiting", channel.depth(queue), load.messages)
        timing = pump(port, load, _route(load, queue), publish=False)
        verify("messages left", channel.delete(queue), 0)
    return timing


def move(port, load, route, *, tls_port=None, pid=None):
    """Publish and consume at once, along a route that exists already."""
    timing = pump(tls_port or port, load, route, tls=bool(tls_port), pid=pid)
    with open_channel(port) as channel:
        verify("messages left", sum(map(channel.depth, route.queues)), 0)
    return timing


@contextlib.contextmanager
def routed(port, load, queue=QUEUE):
    """Yield a route for this load, whose queues are empty and are deleted afterwards."""
    route = _route(load, queue)
    with open_channel(port) as channel:
        _declare_empty(channel, route)
        yield route
        for name in route.queues:
            channel.delete(name)


@contextlib.contextmanager
def open_channel(port, *, confirm=False):
    with Peer(f"amqp://127.0.0.1:{port}") as peer:
        yield peer.open().channel(confirm=confirm)
        peer.close()


def pump(port, load, route, *, publish=True, consume=True, tls=False, pid=None):
    """Run pump.c. Given the broker's `pid`, it reads the broker's CPU time too."""
    numbers = [
        *(port, tls, pid or 0, publish * load.pairs, consume * load.pairs, load.lead_in),
        *(load.messages, load.size, load.window, load.batch, 1 + load.persistent, load.real),
        *(len(route.queues) if route.fan_out else 1, route.keys),
    ]
    arguments = [*(f"{number:d}" for number in numbers), route.exchange, route.key, *route.queues]
    done = subprocess.run([compiled_pump(), *arguments], capture_output=True, text=True)
    if done.returncode:
        raise WorkNotDone(done.stderr or f"the pump ended with {done.returncode}")
    return Timing(load.messages, *map(float, done.stdout.split()))


def _route(load, queue):
    if not load.real:
        return Route((queue,), key=queue.replace("%", "%%"))
    return Route((queue, *(f"{queue}-{n}" for n in range(1, load.queues))), "amq.topic")


def _declare_empty(channel, route):
    for queue in route.queues:
        if channel.call(Queue.Declare(queue=queue, durable=True)).message_count:
            channel.purge(queue)
        if route.exchange:
            channel.bind(queue, route.exchange, f"{queue}.*.#")


@functools.cache
def compiled_pump():
    if not shutil.which("cc"):
        raise FileNotFoundError(
            "the load driver needs a C compiler named cc; install gcc and libssl-dev"
        )
    directory = tempfile.mkdtemp(prefix="amqpg-pump-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    program = Path(directory, "pump")
    source = Path(__file__).with_name("pump.c")
    subprocess.run(["cc", "-O2", "-o", program, source, "-lssl", "-lcrypto"], check=True)
    return program


def main():
    modes = {"flow": flow, "fill": fill, "drain": drain}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=modes)
    parser.add_argument("port", type=int)
    parser.add_argument("-n", "--messages", type=int, default=Load.messages)
    parser.add_argument("-s", "--size", type=int, default=Load.size, help="bytes, 8 or more")
    parser.add_argument("-w", "--window", type=int, default=Load.window, help="messages under way")
    parser.add_argument("-b", "--batch", type=int, default=Load.batch, help="messages in a write")
    parser.add_argument("-p", "--persistent", action="store_true")
    parser.add_argument("-r", "--real", action="store_true", help="varied keys and properties")
    parser.add_argument("-q", "--queue", default=QUEUE)
    options = parser.parse_args()
    load = Load(*(getattr(options, name) for name in OPTIONS))
    if min(load.messages, load.window, load.batch) < 1 or load.window > 65535:
        parser.error("messages, window and batch must be 1 or more, and the window at most 65535")
    try:
        timing = modes[options.mode](options.port, load, options.queue)
    except WorkNotDone as error:
        sys.exit(f"the run failed: {error}")
    print(json.dumps({**vars(timing), "per_second": round(timing.per_second)}))


if __name__ == "__main__":
    main()
