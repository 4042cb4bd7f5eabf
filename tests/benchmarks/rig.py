"""What the rows of one run share: servers, sizes, and the taking of turns."""

import contextlib
import functools

import sqlalchemy as sa

from tests.benchmarks import machine
from tests.benchmarks.programs import served
from tests.support.databases import PostgreSQL
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import eventually

US = "amqpg"


class Rig(contextlib.ExitStack):
    """Each server starts when a row first asks for it, and stops when the rig closes."""

    def __init__(self, *, quick, rounds):
        super().__init__()
        self._quick, self._rounds = quick, rounds
        self.versions = {}  # of the peers' servers that were started

    @functools.cached_property
    def broker(self):
        return self.enter_context(served())

    @functools.cached_property
    def rabbitmq(self):
        node = self.enter_context(RabbitMQ(stock=True))
        self.versions["RabbitMQ"] = machine.rabbitmq_version(node.url)
        return node

    @functools.cached_property
    def postgresql(self):
        return self._start_postgresql()

    @functools.cached_property
    def postgresql_without_fsync(self):
        url = self._start_postgresql()
        engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        with engine.connect() as database:
            database.exec_driver_sql("ALTER SYSTEM SET fsync = off")
            database.execute(sa.func.pg_reload_conf())
            eventually(lambda: database.scalar(sa.func.current_setting("fsync")) == "off")
        return url

    def _start_postgresql(self):
        url = self.enter_context(PostgreSQL())
        self.versions["PostgreSQL"] = machine.postgresql_version(url)
        return url

    def sized(self, count):
        return count // 10 if self._quick else count

    def alternate(self, contestants, rounds):
        """Call each of the named functions in every round, and return the lists of their results.

        The order is reversed each round, so that a machine which drifts favours nobody.
        """
        results = {name: [] for name in contestants}
        order = list(contestants)
        for _ in range(self._rounds or (1 if self._quick else rounds)):
            for name in order:
                results[name].append(contestants[name]())
            order.reverse()
        return results
