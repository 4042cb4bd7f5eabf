"""Loads any broker on 127.0.0.1, and fails if a message is lost, repeated, reordered or damaged.

    python -m tests.benchmarks.driver flow|fill|drain PORT [options]

`flow` publishes and consumes at once. `fill` leaves its messages in the queue, and `drain`, given
the same number and size, takes them out. Confirms are on, and each delivery gets its own ack.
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

from pika.spec import Basic

from tests.support.peer import Peer

QUEUE = "load"


class WorkNotDone(Exception):
    """A run did not do what it was measured for, so its figure means nothing."""


def verify(what, found, expected):
    if found != expected:
        raise WorkNotDone(f"{what}: found {found!r:.200}, expected {expected!r:.200}")


@dataclass(frozen=True)
class Load:
    messages: int = 200_000
    size: int = 100
    window: int = 1000  # messages under way at once, and the prefetch
    batch: int = 100  # messages in one write
    persistent: bool = False


@dataclass(frozen=True)
class Route:
    """Message n goes to queue n % len(queues), or with `fan_out` to them all.

    With several `keys`, `key` is a C format that is given n % keys and then n, each for `%llu`.
    """

    queues: tuple = (QUEUE,)
    exchange: str = ""
    key: str = QUEUE
    keys: int = 1
    fan_out: bool = False

    @classmethod
    def to(cls, queue):
        return cls((queue,), key=queue.replace("%", "%%"))


@dataclass(frozen=True)
class Timing:
    messages: int
    seconds: float
    driver_cpu_seconds: float

    @property
    def per_second(self):
        return self.messages / self.seconds


def flow(port, load, queue=QUEUE):
    with open_channel(port) as channel:
        _declare_empty(channel, queue)
        timing = move(port, load, Route.to(queue))
        channel.delete(queue)
    return timing


def fill(port, load, queue=QUEUE):
    with open_channel(port, confirm=True) as channel:
        _declare_empty(channel, queue)
        timing = pump(load, Route.to(queue), publisher=channel.peer.socket)
        verify("messages waiting", channel.depth(queue), load.messages)
    return timing


def drain(port, load, queue=QUEUE):
    with open_channel(port) as channel:
        verify("messages waiting", channel.depth(queue), load.messages)
        with _consuming(port, load, [queue]) as consumer:
            timing = pump(load, Route.to(queue), consumer=consumer)
        channel.delete(queue)
    return timing


def move(port, load, route):
    """Publish and consume at once, along a route that exists already."""
    with (
        open_channel(port, confirm=True) as channel,
        _consuming(port, load, route.queues) as consumer,
    ):
        return pump(load, route, publisher=channel.peer.socket, consumer=consumer)


@contextlib.contextmanager
def open_channel(port, *, confirm=False):
    with Peer(f"amqp://127.0.0.1:{port}") as peer:
        yield peer.open().channel(confirm=confirm)
        peer.close()


def pump(load, route, *, publisher=None, consumer=None):
    """Run pump.c on sockets that are ready for it."""
    descriptors = [side.fileno() if side else -1 for side in (publisher, consumer)]
    consumers = len(route.queues)
    arguments = [
        *(*descriptors, route.exchange, route.key),
        *(load.messages, load.size, load.window, load.batch, 2 if load.persistent else 1),
        *(consumers, consumers if route.fan_out else 1, route.keys),
    ]
    done = subprocess.run(
        [compiled_pump(), *map(str, arguments)],
        pass_fds=[descriptor for descriptor in descriptors if descriptor >= 0],
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise WorkNotDone(done.stderr or f"the pump ended with {done.returncode}")
    return Timing(load.messages, *map(float, done.stdout.split()))


def _declare_empty(channel, queue):
    channel.declare(queue, durable=True)
    channel.purge(queue)


@contextlib.contextmanager
def _consuming(port, load, queues):
    """Yield a socket with a consumer on each queue, and see afterwards that its acks counted."""
    with open_channel(port) as channel:
        channel.qos(load.window)
        for tag, queue in enumerate(queues):
            # Reading a reply here could swallow the first deliveries.
            channel.send(Basic.Consume(queue=queue, consumer_tag=str(tag), nowait=True))
        if len(queues) > 1:  # they are empty, and starting so many takes time
            channel.sync()
        yield channel.peer.socket
        channel.close()  # which puts back whatever is still unacked
        verify("deliveries beyond the last message", len(channel.inbox), 0)
        verify("messages left", sum(map(channel.peer.channel().depth, queues)), 0)


@functools.cache
def compiled_pump():
    if not shutil.which("cc"):
        raise FileNotFoundError("the load driver needs a C compiler named cc; install gcc")
    directory = tempfile.mkdtemp(prefix="amqpg-pump-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    program = Path(directory, "pump")
    subprocess.run(["cc", "-O2", "-o", program, Path(__file__).with_name("pump.c")], check=True)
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
    parser.add_argument("-q", "--queue", default=QUEUE)
    options = parser.parse_args()
    load = Load(options.messages, options.size, options.window, options.batch, options.persistent)
    if min(load.messages, load.window, load.batch) < 1 or load.window > 65535:
        parser.error("messages, window and batch must be 1 or more, and the window at most 65535")
    try:
        timing = modes[options.mode](options.port, load, options.queue)
    except WorkNotDone as error:
        sys.exit(f"the run failed: {error}")
    print(json.dumps({**vars(timing), "per_second": round(timing.per_second)}))


if __name__ == "__main__":
    main()
