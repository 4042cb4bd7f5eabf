"""Kills and freezes the parts of an application under load, and then audits the effects.

    python -m tests.outbox.chaos --events 100000 --faults 60

runs it on a throwaway PostgreSQL, with failovers, and prints the figures. The seed fixes the order
of the faults.
"""

if __name__ == "__main__":
    from gevent import monkey

    monkey.patch_all()

import argparse
import collections
import contextlib
import itertools
import json
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import gevent
import psutil
import sqlalchemy as sa

import amqpg
from amqpg_outbox.db import dialects
from tests.outbox.shop import Shop, first_arrivals
from tests.support.databases import MariaDBOrMySQL, PostgreSQL, fresh_database
from tests.support.processes import ProcessGroup, reserved_port
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

EXCHANGE, QUEUE, AUDIT = "chaos.events", "chaos.work", "chaos.audit"
FAULTS = ["kill relay", "kill subscriber", "kill broker", "freeze relay", "freeze subscriber"]
KEYS = 200
WRITERS = 4
LEASE = 2
PATIENCE = 100.0

SUBSCRIBER = f"""
import sys, time
if sys.argv[3] == "patched":
    from gevent import monkey; monkey.patch_all()
import logging, sqlalchemy as sa, amqpg, amqpg_outbox

def handler(session, event):
    key, serial = event.payload
    value = f"{{key}} {{serial}}"
    session.execute(sa.text("INSERT INTO effects (value) VALUES (:v)"), dict(v=value))
    time.sleep(0.001)
    if event.attempt <= (serial % 40 == 0) + (serial % 200 == 0):
        raise RuntimeError("staged")

router = amqpg_outbox.Router()
if sys.argv[3] == "patched":
    router.add(["#"], lambda session, events: [handler(session, e) for e in events], batch=20)
else:
    router.add(["#"], handler)

logging.disable(logging.WARNING)
amqpg_outbox.Subscriber(
    amqpg_outbox.Inbox(sa.MetaData()), sa.create_engine(sys.argv[1]), amqpg.Connection(sys.argv[2]),
    router, queue={QUEUE!r}, exchange={EXCHANGE!r}, retry_delays=[0.1] * 4,
    lease={LEASE}, max_crashes=20,
).run()
"""

DJANGO_SUBSCRIBER = f"""
from gevent import monkey; monkey.patch_all()
import logging, os, sys, time, django
from django.conf import settings
sys.path.append({str(Path(__file__).parents[2])!r})
os.environ.update(DATABASE_URL=sys.argv[1], AMQP_URL=sys.argv[2])
from tests.outbox.django_shop.settings import DATABASES

options = dict(retry_delays=[0.1] * 4, lease={LEASE}, max_crashes=20)
outbox = dict(AMQP_URL=sys.argv[2], EXCHANGE={EXCHANGE!r}, SUBSCRIBERS={{{QUEUE!r}: options}})
settings.configure(DATABASES=DATABASES, INSTALLED_APPS=["amqpg_outbox.django"], AMQPG_OUTBOX=outbox)
django.setup()
from amqpg_outbox.django import services, subscribe

class Effect(django.db.models.Model):
    value = django.db.models.TextField()
    class Meta:
        app_label, db_table = "chaos", "effects"

@subscribe("#", queue={QUEUE!r})
def handler(event):
    key, serial = event.payload
    Effect.objects.create(value=f"{{key}} {{serial}}")
    time.sleep(0.001)
    if event.attempt <= (serial % 40 == 0) + (serial % 200 == 0):
        raise RuntimeError("staged")

logging.disable(logging.WARNING)
services()["subscriber " + {QUEUE!r}]().run()
"""


class Victim:
    """A process that is killed and started again, or frozen."""

    def __init__(self, log, *arguments):
        self._log, self._command = log, [sys.executable, *arguments]
        self.start()

    def start(self):
        self._logged_before = self._log.stat().st_size if self._log.exists() else 0
        self._group = ProcessGroup(self._command, log=self._log)

    def kill(self):
        self._group.kill()

    def has_said(self, text):
        """Whether it has since it last started."""
        return text.encode() in self._log.read_bytes()[self._logged_before :]

    def assert_running(self):
        assert self._group.is_running, self._log.read_text()[-4000:]

    @contextlib.contextmanager
    def frozen(self):
        def programs():
            children = psutil.Process(self._group.pid).children(recursive=True)
            return [child for child in children if child.cmdline()[:1] == self._command[:1]]

        [program] = eventually(programs)
        program.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            program.send_signal(signal.SIGCONT)


class ReplicatedPostgreSQL:
    """A primary on one of two ports, and for each failover a new standby on the other."""

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            self._ports = [cleanup.enter_context(reserved_port()) for _ in range(2)]
            self._primary = PostgreSQL(port=self._ports[0])
            cleanup.enter_context(self._primary)
            self._cleanup = cleanup.pop_all()
        hosts = "".join(f"host=127.0.0.1:{port}&" for port in self._ports)
        self.url = f"postgresql+psycopg://postgres@/postgres?{hosts}target_session_attrs=read-write"
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def add_standby(self):
        self.stream = self._cleanup.enter_context(Proxy(self._primary.url))
        self._standby = PostgreSQL(standby_of=self.stream.url, port=self._ports[1])
        self._cleanup.enter_context(self._standby)
        with sa.create_engine(self._primary.url, poolclass=sa.NullPool).connect() as connection:
            streaming = sa.text("SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'")
            eventually(lambda: connection.rollback() or connection.scalar(streaming), PATIENCE)

    def fail_over(self):
        self._primary.crash()
        self.stream.close()
        self.stream.links.clear()  # they keep a record of all that passed
        self._standby.promote()
        self._primary = self._standby
        self._ports.reverse()


class Writers:
    """Each transaction changes a key's row, and adds some events before or after that.

    It also logs them, numbered by that row. So the log has the true order, and after a failover
    has just the events that survived. One transaction in ten is rolled back.
    """

    def __init__(self, shop, seed):
        self.rolled_back = set()
        self.committed = set()  # of which a failover loses some
        self._shop, self._random, self._serials = shop, random.Random(seed), itertools.count(1)
        metadata = sa.MetaData()
        self._keys = sa.Table(
            "chaos_keys",
            metadata,
            sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
            sa.Column("events", sa.Integer),
        )
        columns = (sa.Column(name, sa.Integer) for name in ("key_id", "number", "serial"))
        self.log = sa.Table("chaos_log", metadata, *columns)
        with shop.engine.begin() as connection:
            metadata.create_all(connection)
            connection.execute(self._keys.insert(), [{"id": n, "events": 0} for n in range(KEYS)])

    def write(self, events):
        """It writes fewer if the database fails."""
        sizes = []
        while (left := events - sum(sizes)) > 0:
            sizes.append(min(left, self._random.randint(1, 6)))
        writers = 1 if self._shop.engine.name == "sqlite" else WRITERS
        gevent.joinall([gevent.spawn(self._work, sizes) for _ in range(writers)], raise_error=True)

    def survivors(self):
        """For each key, the serials of its events, in order."""
        ordered = sa.select(self.log.c.key_id, self.log.c.serial).order_by(self.log.c.number)
        with self._shop.engine.connect() as connection:
            return first_arrivals(connection.execute(ordered))

    def _work(self, sizes):
        while sizes:
            size = sizes.pop()
            try:
                if self._random.random() < 0.1:
                    self._transact(size, commit=False)
                self._transact(size, commit=True)
            except sa.exc.DBAPIError as error:
                if not (error.connection_invalidated or dialects.is_from_connecting(error)):
                    raise  # such as a deadlock
                sizes.clear()
            gevent.sleep(0)

    def _transact(self, size, commit):
        keys, key = self._keys, int(KEYS * self._random.random() ** 3)  # a few keys are hot
        serials = list(itertools.islice(self._serials, size))

        def add():
            for serial in serials:
                self._shop.outbox.add(connection, "chaos", [key, serial], key=f"key-{key}")

        def change():
            row = keys.c.id == key
            connection.execute(keys.update().where(row).values(events=keys.c.events + size))
            end = connection.scalar(sa.select(keys.c.events).where(row))
            numbered = enumerate(serials, end - size)
            rows = [{"key_id": key, "number": n, "serial": serial} for n, serial in numbered]
            connection.execute(self.log.insert(), rows)

        with self._shop.engine.connect() as connection:
            for step in self._random.sample([add, change], 2):
                step()
            (self.committed if commit else self.rolled_back).update(serials)
            if commit:
                connection.commit()


def run(database, directory, *, events, faults, seed, rabbitmq=None):
    """Raise AssertionError if a promise was broken. Otherwise return the figures.

    `database` is a URL, or for failovers a `ReplicatedPostgreSQL`.
    """
    started, chance = time.monotonic(), random.Random(seed)
    kinds = FAULTS if isinstance(database, str) else [*FAULTS, "failover"]
    plan = chance.sample((kinds * faults)[:faults], faults)
    database_url = database if isinstance(database, str) else database.url
    options = {"connect_args": {"timeout": PATIENCE}} if database_url.startswith("sqlite") else {}
    shop = Shop(sa.create_engine(database_url, **options))
    dialects.adapt(shop.engine)  # so that a wait for SQLite's lock lets us thaw its holder
    shop.metadata.create_all(shop.engine)
    writers = Writers(shop, seed)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shop.engine.dispose)
        url, victims = _start(cleanup, database_url, directory, rabbitmq)
        for step, fault in enumerate(plan, 1):
            if fault == "failover":
                database.add_standby()
                # The command exits if it finds no database when it starts.
                eventually(lambda: all(r.has_said("relaying") for r in victims["relay"]), PATIENCE)
            # Each fault falls at a random point in the handling of a fresh share of the events.
            written = shop.count(writers.log)
            share = events * step // (faults + 1) - written
            writing = gevent.spawn(writers.write, share)
            _await_effects(shop, written + chance.uniform(0.05, 0.6) * share)
            if fault == "failover":
                _fail_over(database, shop, writers, writing)
            else:
                action, part = fault.split()
                victim = chance.choice(victims[part])
                if action == "kill":
                    victim.kill()
                    victim.start()
                else:
                    _freeze(victim, shop, writers, writing)
            writing.get()
        writers.write(events - shop.count(writers.log))
        _await_all_effects(shop, writers)
        figures = _audit(url, shop, writers)
        for victim in victims["relay"] + victims["subscriber"]:
            victim.assert_running()
    seconds = round(time.monotonic() - started, 1)
    return figures | {"faults": dict(collections.Counter(plan)), "seconds": seconds}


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
    relay += ["--exchange", EXCHANGE, "--lease", LEASE, "--poll-interval", 0.1]
    return url, {
        "broker": [broker],
        "relay": [victim(f"relay-{number}", *relay) for number in range(3)],
        "subscriber": [
            victim(f"subscriber-{number}", "-c", source, database_url, url, mode)
            for number, (source, mode) in enumerate(
                [(SUBSCRIBER, "patched"), (SUBSCRIBER, "unpatched"), (DJANGO_SUBSCRIBER, "patched")]
            )
        ],
    }


def _freeze(victim, shop, writers, writing):
    """Until the others have done all its work. On SQLite it may hold the only lock, though."""
    with victim.frozen():
        if shop.engine.name == "sqlite":
            time.sleep(1.5 * LEASE)
        else:
            writing.get()
            _await_all_effects(shop, writers)


def _fail_over(database, shop, writers, writing):
    """The standby misses some commits, and some effects."""
    database.stream.hold()
    effects = shop.count(shop.effects_table)
    writers.write(20)
    _await_effects(shop, effects + 10)
    database.fail_over()
    writing.get()
    shop.engine.dispose()


def _await_effects(shop, count):
    """It fails only when nothing at all has happened for a long time."""
    while (now := shop.count(shop.effects_table)) < count:
        time.sleep(0.03)  # counting without a rest would starve the work
        eventually(lambda now=now: shop.count(shop.effects_table) > now, PATIENCE, interval=0.03)


def _await_all_effects(shop, writers):
    wanted = {f"{key} {n}" for key, serials in writers.survivors().items() for n in serials}
    _await_effects(shop, len(wanted))
    while missing := wanted.difference(effects := shop.effects()):  # lost events have effects too
        _await_effects(shop, len(effects) + len(missing))


def _waiting(shop):
    with shop.engine.connect() as connection:
        return sum(status.waiting for status in shop.inbox.status(connection))


def _audit(url, shop, writers):
    eventually(lambda: not shop.status().pending, PATIENCE)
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
        eventually(lambda: not _waiting(shop), PATIENCE)
        assert depth(f"{QUEUE}.dead") == 0
    expected = writers.survivors()
    survived = {serial for serials in expected.values() for serial in serials}
    effects = [tuple(map(int, effect.split())) for effect in shop.effects()]
    assert [effect for effect, times in collections.Counter(effects).items() if times > 1] == []
    for seen in (arrivals, effects):
        assert {serial for _, serial in seen} <= writers.committed
        assert first_arrivals(pair for pair in seen if pair[1] in survived) == expected
    assert shop.status().dead == 0
    return {
        "committed": len(survived),
        "rolled back": len(writers.rolled_back),
        "commits that failovers lost": len(writers.committed - survived),
        "of those, had left and took effect": len(effects) - len(survived),
        "second copies at the broker": len(arrivals) - len({serial for _, serial in arrivals}),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--database", choices=["postgresql", "mariadb", "sqlite"], default="postgresql"
    )
    options = vars(parser.parse_args())
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kind = options.pop("database")
        if kind == "postgresql":
            database = stack.enter_context(ReplicatedPostgreSQL())
        elif kind == "mariadb":
            database = stack.enter_context(fresh_database(stack.enter_context(MariaDBOrMySQL())))
        else:
            database = f"sqlite:///{directory}/shop.db"
        print(json.dumps(run(database, directory, **options)))


if __name__ == "__main__":
    main()
