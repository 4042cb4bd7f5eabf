"""Whether a second subscriber process doubles the rate, when handlers wait on I/O."""

import contextlib
import time
from functools import partial

import sqlalchemy as sa

import amqpg
from amqpg_outbox import Subscriber
from tests.benchmarks import programs
from tests.benchmarks.results import Comparison
from tests.benchmarks.rig import US
from tests.outbox.shop import Shop
from tests.support.databases import fresh_database
from tests.support.waiting import eventually

QUEUE = "subscribed"
HANDLER_SECONDS = 0.1


def compare(rig):
    count = rig.sized(1200)
    for keys in (20, count):
        rate = partial(_rate, rig, count, keys)
        samples = rig.alternate({US: partial(rate, 2), "one process": partial(rate, 1)}, rounds=3)
        yield Comparison(f"Two subscriber processes, {keys:,} keys", samples, "events/s", 1.7)


def subscribe(database_url, broker_url):
    def handler(session, event):
        time.sleep(HANDLER_SECONDS)
        shop.record(session, event)

    shop = Shop(sa.create_engine(database_url, pool_size=10))
    with Subscriber(shop.inbox, shop.engine, amqpg.Connection(broker_url), handler, queue=QUEUE):
        programs.report("started")
        time.sleep(programs.PATIENCE)


def _rate(rig, count, keys, processes):
    broker_url = f"amqp://127.0.0.1:{rig.broker.port}/"
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(fresh_database(rig.postgresql))
        shop = Shop(sa.create_engine(url))
        stack.callback(shop.engine.dispose)
        shop.metadata.create_all(shop.engine)
        channel = stack.enter_context(amqpg.Connection(broker_url)).channel()
        stack.callback(channel.delete_queue, QUEUE)
        for _ in range(processes):
            child = programs.start("subscribers.subscribe", url, broker_url, patched=True)
            stack.enter_context(child).next_report()
        started = time.monotonic()
        for number in range(count):
            key = {"event-key": str(number % keys)}
            channel.publish_nowait("", QUEUE, json=number, message_id=str(number), headers=key)
        done = partial(shop.count, shop.effects_table)
        eventually(lambda: done() >= count, programs.PATIENCE, interval=0.05)
        seconds = time.monotonic() - started
        by_key = partial(sorted, key=lambda number: number % keys)
        assert by_key(map(int, shop.effects())) == by_key(range(count)), "an effect is out of order"
    return count / seconds


ROWS = {"subscriber-processes": compare}
