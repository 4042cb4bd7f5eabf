"""Kills relays, subscribers and the broker at random under load, and then audits the result.

    python -m tests.outbox.chaos --events 100000 --faults 60

runs it on a throwaway PostgreSQL and prints the figures. The seed fixes the order of the faults.
"""

if __name__ == "__main__":
    from gevent import monkey

    monkey.patch_all()

import argparse
import collections
import contextlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import gevent
import sqlalchemy as sa

import amqpg
from tests.outbox.shop import Shop, first_arrivals
from tests.support.databases import PostgreSQL, fresh_database
from tests.support.processes import ProcessGroup, reserved_port
from tests.support.waiting import eventually

EXCHANGE, QUEUE, AUDIT = "chaos.events", "chaos.work", "chaos.audit"
KEYS = 200
WRITERS = 4
PATIENCE = 100.0

SUBSCRIBER = f"""
import sys, time
if sys.argv[3] == "patched":
    from gevent import monkey; monkey.patch_all()
import logging, sqlalchemy as sa, amqpg, amqpg_outbox

def handler(session, event):
    value = " ".join(map(str, event.payload))
    session.execute(sa.text("INSERT INTO effects (value) VALUES (:v)"), dict(v=value))
    time.sleep(0.001)
    if event.attempt == 1 and event.id.endswith(("00", "01", "02", "03")):
        raise RuntimeError("staged")

logging.disable(logging.WARNING)
amqpg_outbox.Subscriber(
    amqpg_outbox.Inbox(sa.MetaData()), sa.create_engine(sys.argv[1]), amqpg.Connection(sys.argv[2]),
    handler, queue={QUEUE!r}, exchange={EXCHANGE!r}, bindings=["#"], retry_delays=[0.1, 0.1],
).run()
"""


class Victim:
    """A process that is killed with SIGKILL and started again."""

    def __init__(self, log, *arguments):
        self._log, self._command = log, [sys.executable, *arguments]
        self.start()

    def start(self):
        self._process = ProcessGroup(self._command, log=self._log)

    def kill(self):
        self._process.kill()


class Writers:
    """Each transaction locks a key's row and adds some events. One in ten is rolled back."""

    def __init__(self, shop, seed):
        self.committed = collections.Counter()
        self.rolled_back = 0
        self._shop, self._random = shop, random.Random(seed)
        self._keys = sa.Table(
            "chaos_keys",
            sa.MetaData(),
            sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
            sa.Column("events", sa.Integer),
        )
        with shop.engine.begin() as connection:
            self._keys.create(connection)
            connection.execute(self._keys.insert(), [{"id": n, "events": 0} for n in range(KEYS)])

    def write(self, events):
        sizes = []
        while left := events - sum(sizes):
            sizes.append(min(left, self._random.randint(1, 6)))
        writers = 1 if self._shop.engine.name == "sqlite" else WRITERS
        gevent.joinall([gevent.spawn(self._work, sizes) for _ in range(writers)], raise_error=True)

    def _work(self, sizes):
        while sizes:
            size = sizes.pop()
            if self._random.random() < 0.1:
                self._transact(size, commit=False)
            self._transact(size, commit=True)
            gevent.sleep(0)

    def _transact(self, size, commit):
        keys, key = self._keys, int(KEYS * self._random.random() ** 3)  # a few keys are hot
        row = keys.c.id == key
        with self._shop.engine.connect() as connection:
            connection.execute(keys.update().where(row).values(events=keys.c.events + size))
            end = connection.scalar(sa.select(keys.c.events).where(row))
            for number in range(end - size, end):
                payload = [key if commit else "rolled-back", number]
                self._shop.outbox.add(connection, "chaos", payload, key=f"key-{key}")
            if commit:
                connection.commit()
                self.committed[key] += size
            else:
                self.rolled_back += size


def run(database_url, directory, *, events, faults, seed, rabbitmq=None):
    """Raise AssertionError if a promise was broken. Otherwise return the figures."""
    started, chance = time.monotonic(), random.Random(seed)
    options = {"connect_args": {"timeout": PATIENCE}} if database_url.startswith("sqlite") else {}
    shop = Shop(sa.create_engine(database_url, **options))
    shop.metadata.create_all(shop.engine)
    writers = Writers(shop, seed)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shop.engine.dispose)
        url, victims = _start(cleanup, database_url, directory, rabbitmq)
        kinds = (["relay", "subscriber", "relay", "subscriber", "broker"] * faults)[:faults]
        chance.shuffle(kinds)
        for step, kind in enumerate(kinds):
            # Each fault falls at a random point in the handling of a fresh share of the events.
            written = writers.committed.total()
            share = events * (step + 1) // faults - written
            writing = gevent.spawn(writers.write, share)
            _await_effects(shop, written + chance.uniform(0.05, 0.6) * share)
            victim = chance.choice(victims[kind])
            victim.kill()
            victim.start()
            writing.get()
        _await_effects(shop, events)
        eventually(lambda: not shop.status().pending, PATIENCE)
        arrivals = _audit(url, shop, writers.committed)
    return {
        "committed": events,
        "rolled back": writers.rolled_back,
        "kills": dict(collections.Counter(kinds)),
        "arrivals at the broker": arrivals,
        "seconds": round(time.monotonic() - started, 1),
    }


def _start(cleanup, database_url, directory, rabbitmq):
    def victim(name, *arguments):
        process = Victim(directory / f"{name}.log", *arguments)
        cleanup.callback(process.kill)
        return process

    if rabbitmq:
        broker, url = rabbitmq, rabbitmq.url
    else:
        port = cleanup.enter_context(reserved_port())
        url = f"amqp://127.0.0.1:{port}/"
        broker = victim("broker", "-m", "amqpg", "serve", "--port", port, "--data-dir", "data")
    with amqpg.Connection(url, timeout=PATIENCE) as connection:
        channel = connection.channel()
        channel.declare_exchange(EXCHANGE, "topic")
        for queue in (QUEUE, AUDIT):
            channel.bind_queue(channel.declare_queue(queue), EXCHANGE, "#")
    relay = ["-m", "amqpg_outbox", "relay", "--database-url", database_url, "--amqp-url", url]
    relay += ["--exchange", EXCHANGE, "--lease", 1, "--poll-interval", 0.1]
    return url, {
        "broker": [broker],
        "relay": [victim(f"relay-{number}", *relay) for number in range(3)],
        "subscriber": [
            victim(mode, "-c", SUBSCRIBER, database_url, url, mode)
            for mode in ("patched", "unpatched")
        ],
    }


def _await_effects(shop, count):
    """It fails only when nothing at all has happened for a long time."""
    while (now := shop.count(shop.effects_table)) < count:
        time.sleep(0.03)  # counting without a rest would starve the work
        eventually(lambda now=now: shop.count(shop.effects_table) > now, PATIENCE, interval=0.03)


def _audit(url, shop, committed):
    with amqpg.Connection(url, timeout=PATIENCE) as connection:
        channel = connection.channel()

        def depth(queue):
            return channel.declare_queue(queue, passive=True).message_count

        # Nobody has consumed from the audit queue, so it has every arrival in order.
        arrivals, count = [], depth(AUDIT)
        for delivery in channel.deliveries(AUDIT, idle_timeout=PATIENCE, prefetch=1000):
            arrivals.append(delivery.json())
            delivery.ack()
            if len(arrivals) == count:
                break
        eventually(lambda: depth(f"{QUEUE}.retry.100") + depth(QUEUE) == 0, PATIENCE)
        assert depth(f"{QUEUE}.dead") == 0
    expected = {key: list(range(count)) for key, count in committed.items()}
    assert first_arrivals(arrivals) == expected
    once = {f"{key} {number}": 1 for key, numbers in expected.items() for number in numbers}
    assert collections.Counter(shop.effects()) == once
    assert shop.status().dead == 0
    return len(arrivals)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    with (
        PostgreSQL() as server,
        fresh_database(server) as database_url,
        tempfile.TemporaryDirectory() as directory,
    ):
        print(json.dumps(run(database_url, Path(directory), **vars(parser.parse_args()))))
