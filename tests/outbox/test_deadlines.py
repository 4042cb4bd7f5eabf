"""Each driver has its own way to reach its socket, and to limit a connect."""

import contextlib
import os
import socket
import types
import warnings

import gevent
import pytest
import sqlalchemy as sa

from amqpg_outbox.db import deadlines, dialects
from tests.outbox.conftest import on_postgresql
from tests.support.proxy import Proxy


@on_postgresql
def test_pg8000_has_deadlines_for_a_connect_and_a_statement(database_url, make_engine):
    with Proxy(database_url.replace("psycopg", "pg8000")) as proxy, gevent.Timeout(60):
        engine = make_engine(proxy.url)
        dialects.adapt(engine)
        with deadlines.deadline(), warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", UserWarning)
            connection = engine.connect()
            connection.exec_driver_sql("SELECT 1")
        assert not [each for each in warned if each.category is UserWarning]
        assert connection.connection.driver_connection._usock.gettimeout() is None
        proxy.black_hole()
        with deadlines.deadline(0.2):
            with pytest.raises(sa.exc.OperationalError, match="gave no answer"):
                connection.exec_driver_sql("SELECT 1")
            with pytest.raises((TimeoutError, sa.exc.InterfaceError)):
                engine.connect()


class Exclusive:
    """Like a connection of mysqlclient 2.3, it refuses all other calls while one waits."""

    def __init__(self, wire):
        self.wire, self.is_busy = wire, False

    def fileno(self):
        if self.is_busy:
            raise RuntimeError("another thread uses this connection")
        return self.wire.fileno()

    def wait(self):
        self.is_busy = True
        if not self.wire.recv(1):
            raise ConnectionError


@pytest.fixture
def mysqlclient():
    calls = (*deadlines._CALLS_ON_A_CURSOR, *deadlines._CALLS_ON_A_CONNECTION)
    dialect = types.SimpleNamespace(
        **dict.fromkeys((*calls, "connect", "is_disconnect")),
        driver="mysqldb",
        loaded_dbapi=types.SimpleNamespace(OperationalError=OSError),
    )
    dialect.do_commit, dialect.do_ping = Exclusive.wait, lambda raw: True
    deadlines.install(dialect, dialects.is_unavailable)
    return dialect


def test_a_driver_that_hides_its_socket_while_it_waits_has_deadlines(mysqlclient):
    ours, theirs = socket.socketpair()
    overdue = pytest.raises(OSError, match="gave no answer")
    with ours, theirs, gevent.Timeout(30), deadlines.deadline(0.01), overdue:
        mysqlclient.do_commit(Exclusive(ours))


def test_a_socket_that_got_a_closed_ones_number_is_left_alone(mysqlclient):
    with contextlib.ExitStack() as stack:
        old, _, new, peer = map(stack.enter_context, (*socket.socketpair(), *socket.socketpair()))
        raw = Exclusive(old)
        with deadlines.deadline():
            mysqlclient.do_ping(raw)
        os.dup2(new.fileno(), old.fileno())
        deadlines._shut_down(raw)
        peer.sendall(b"x")
        assert new.recv(1) == b"x"
