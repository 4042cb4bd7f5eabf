"""What a piece of work costs our broker and our client when there is ten times as much around it.

Each measure gets a new broker and a size. It returns seconds, by the work and the piece they buy.
"""

import random
import time
from functools import partial

from pika.spec import Basic, Queue

from tests.benchmarks import driver, programs
from tests.benchmarks.driver import QUEUE, Load, Route, open_channel, verify
from tests.benchmarks.results import Growth
from tests.support.peer import method_frame

MEGABYTE = 10**6


def tenfold(measure, size, rig):
    def run(size):
        with programs.served() as broker:
            driver.flow(broker.port, Load(5000))
            return measure(broker.port, size, rig.sized)

    runs = rig.alternate({size: partial(run, size), 10 * size: partial(run, 10 * size)}, 3)
    for label in runs[size][0]:
        yield Growth(*label, {n: [costs[label] for costs in runs[n]] for n in runs})


def topic_routing(port, bindings, sized):
    """Every message has a key of its own, so no cache of routes can answer."""
    load = Load(sized(50_000))
    patterns = [f"shop.{n}.{'#' if n % 2 else '*.created'}" for n in range(bindings)]
    route = Route(exchange="amq.topic", key="shop.%llu.%llu.created", keys=bindings)
    with open_channel(port) as channel:
        channel.declare(QUEUE, durable=True)
        binds = [Queue.Bind(0, QUEUE, "amq.topic", pattern, nowait=True) for pattern in patterns]
        binding = _seconds_for(channel, binds)
    return {
        ("Topic bindings: bind", "binding"): binding / bindings,
        ("Topic bindings: route distinct keys", "message"): 1
        / driver.move(port, load, route).per_second,
    }


def fan_out(port, count, sized):
    queues = _names(count)
    load = Load(sized(300_000) // count, window=10_000 // count)
    with open_channel(port) as channel:
        for queue in queues:
            channel.bind(channel.declare(queue, durable=True), "amq.fanout")
    timing = driver.move(port, load, Route(queues, "amq.fanout", fan_out=True))
    return {("Fan-out to queues", "delivery"): 1 / timing.per_second / count}


def many_queues(port, count, sized):
    queues = _names(count)
    route = Route(queues, key="queue-%llu", keys=count)
    with open_channel(port) as channel:
        declares = [Queue.Declare(0, queue, durable=True, nowait=True) for queue in queues]
        declaring = _seconds_for(channel, declares)
        timing = driver.move(port, Load(sized(100 * count)), route)
        stored = driver.move(port, Load(sized(20 * count), persistent=True), route)
        deleting = _seconds_for(channel, [Queue.Delete(0, queue, nowait=True) for queue in queues])
        verify("a new queue of that name", channel.depth(channel.declare(queues[-1])), 0)
    return {
        ("Queues: declare", "queue"): declaring / count,
        ("Queues: publish to each in turn, and consume", "message"): 1 / timing.per_second,
        ("Queues: the same, persistent", "message"): 1 / stored.per_second,
        ("Queues: delete", "queue"): deleting / count,
    }


def unacked(port, count, sized):
    load = Load(count, persistent=True)
    tags = range(1, count + 1)
    shuffled = random.Random(0).sample(tags, count)

    def settle(methods, left, parts=1, load=load):
        driver.fill(port, load)
        with open_channel(port) as channel:
            consumer = channel.consume(QUEUE)
            channel.take(count)
            channel.cancel(consumer)
            step = len(methods) // parts
            seconds = sum(
                _seconds_for(channel, methods[at : at + step])
                for at in range(0, len(methods), step)
            )
            verify("messages ready", channel.depth(QUEUE), left)
            channel.close()
            verify("messages in all", channel.peer.channel().depth(QUEUE), left)
        return seconds / count

    def requeue(load):
        rejects = [Basic.Reject(tag, requeue=True) for tag in shuffled]
        # Requeues alone need no commit, and it takes one to page them out.
        commit = Queue.Declare(0, f"after-{load.size}", durable=True, nowait=True)
        seconds = settle([*rejects, commit], count, load=load)
        return seconds + 1 / driver.drain(port, load).per_second  # which checks the first order

    acking = settle([Basic.Ack(tag) for tag in shuffled], 0)
    trickling = settle([Basic.Ack(tag) for tag in shuffled], 0, parts=count // 250)
    sweeping = settle([Basic.Ack(tag, multiple=True) for tag in tags], 0)
    requeuing, paging = requeue(load), requeue(Load(count, 2000, persistent=True))
    driver.fill(port, load)
    client = programs.call("client_ours.ack_shuffled", port, QUEUE, count, patched=True)
    with open_channel(port) as channel:
        verify("messages left by the client", channel.depth(QUEUE), 0)
    return {
        ("Unacked: ack in random order", "message"): acking,
        ("Unacked: the same, with a commit after every 250", "message"): trickling,
        ("Unacked: ack in order, with `multiple`", "message"): sweeping,
        ("Unacked: requeue in random order, and redeliver", "message"): requeuing,
        ("Unacked: the same with 2 KB, which the larger size pages out", "message"): paging,
        ("Unacked: our client's CPU to take and ack in random order", "message"): client / count,
    }


def large_bodies(port, megabytes, sized):
    size, count = megabytes * MEGABYTE, max(1, sized(1000) // megabytes)
    transient = driver.flow(port, Load(count, size, window=1))
    persistent = driver.flow(port, Load(count, size, window=1, persistent=True))
    client = programs.call("client_ours.echo_body", port, size, count, patched=True)
    total = count * megabytes
    return {
        ("Body in MB: transient", "MB"): transient.seconds / total,
        ("Body in MB: persistent", "MB"): persistent.seconds / total,
        ("Body in MB: our client's CPU to publish and get", "MB"): client / total,
    }


def _names(count):
    return tuple(f"queue-{number}" for number in range(count))


def _seconds_for(channel, methods):
    """How long the broker takes over methods that have no reply, its store's share included."""
    frames = b"".join(method_frame(channel.number, method) for method in methods)
    started = time.perf_counter()
    channel.peer.write(frames)
    channel.declare_exchange("amq.direct", durable=True)  # answered only after the store's sync
    return time.perf_counter() - started


ROWS = {
    "growth-topic": partial(tenfold, topic_routing, 1000),
    "growth-fanout": partial(tenfold, fan_out, 10),
    "growth-queues": partial(tenfold, many_queues, 1000),
    "growth-unacked": partial(tenfold, unacked, 5000),
    "growth-bodies": partial(tenfold, large_bodies, 10),
}
