"""A patched application that embeds a durable broker, and notes how late its own timer fires."""

import select
import sys
import tempfile
import time

import gevent

from amqpg.broker import Broker
from tests.benchmarks.programs import report

TICK = 0.001


def watch_hub():
    """Report the port. Return each tick's lateness, from then until a nudge."""
    lateness = []

    def tick():
        while True:
            due = time.perf_counter() + TICK
            gevent.sleep(TICK)
            lateness.append(max(0.0, time.perf_counter() - due))

    with tempfile.TemporaryDirectory() as directory, Broker(directory, port=0) as broker:
        report(broker.port)
        ticker = gevent.spawn(tick)
        select.select([sys.stdin], [], [])
        ticker.kill()
    return lateness
