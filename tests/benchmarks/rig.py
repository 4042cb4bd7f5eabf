"""What the rows of one run share: servers, sizes, and the taking of turns."""

import contextlib
import functools
import tempfile
from pathlib import Path

import sqlalchemy as sa
import trustme

from tests.benchmarks import machine
from tests.benchmarks.programs import served
from tests.support import rabbitmq
from tests.support.databases import PostgreSQL
from tests.support.waiting import eventually

US = "amqpg"
RELEASES = None, "sid"  # of Debian, which give this system's RabbitMQ and the newest


def rabbitmqs():
    """For each RabbitMQ's name, a function that makes a node of it."""
    node = functools.partial(rabbitmq.RabbitMQ, stock=True)
    return {_name(release): functools.partial(node, release=release) for release in RELEASES}


def _name(release):
    return "RabbitMQ {}.{}".format(*rabbitmq.version(release))


class Rig(contextlib.ExitStack):
    """Each server starts when a row first asks for it, and stops when the rig closes."""

    def __init__(self, *, quick, rounds):
        super().__init__()
        self._quick, self._rounds = quick, rounds
        self.versions = {}  # of the peers' servers that were started
        self._nodes = {}

    @functools.cached_property
    def broker(self):
        _, certificate, key = self._certificates
        tls = "--tls-port=0", "--tls-certificate", certificate, "--tls-key", key
        return self.enter_context(served(*tls))

    @property
    def brokers(self):
        """Ours and every RabbitMQ, by name."""
        return {US: self.broker} | {_name(release): self._node(release) for release in RELEASES}

    @property
    def rabbitmq(self):
        """This system's, for rows in which the broker is no contestant."""
        return self._node(None)

    def _node(self, release):
        if release not in self._nodes:
            node = rabbitmq.RabbitMQ(stock=True, release=release, tls=self._certificates)
            self._nodes[release] = self.enter_context(node)
            self.versions[_name(release)] = machine.rabbitmq_version(node.url)
        return self._nodes[release]

    @functools.cached_property
    def _certificates(self):
        """The paths of a CA's certificate, and of a server's certificate and key."""
        directory = self.enter_context(tempfile.TemporaryDirectory(prefix="amqpg-tls-"))
        authority = trustme.CA()
        server = authority.issue_cert("127.0.0.1")
        paths = [Path(directory, f"{name}.pem") for name in ("ca", "certificate", "key")]
        contents = authority.cert_pem, server.cert_chain_pems[0], server.private_key_pem
        for path, content in zip(paths, contents, strict=True):
            content.write_to_path(path)
        return paths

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
