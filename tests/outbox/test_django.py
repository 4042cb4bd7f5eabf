"""Django has one configuration for each process, so its project runs in others."""

import contextlib
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import gevent.pool
import pytest
import sqlalchemy as sa

from amqpg_outbox import Inbox, Outbox
from tests.outbox.conftest import on_our_broker, on_postgresql, on_sqlite
from tests.support.processes import ProcessGroup, is_listening, reserved_port

PROJECT = "tests.outbox.django_shop"
MANAGE = [sys.executable, "-m", PROJECT]


@pytest.fixture
def environment(database_url):
    with reserved_port() as closed:
        yield os.environ | {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "DJANGO_SETTINGS_MODULE": f"{PROJECT}.settings",
            "DATABASE_URL": database_url,
            "AMQP_URL": f"amqp://127.0.0.1:{closed}/",
        }


@pytest.fixture
def manage(environment, tmp_path):
    def manage(*arguments):
        command = [*MANAGE, *arguments]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return manage


@pytest.mark.timeout(300)
def test_the_cases_pass_under_djangos_runner(manage, dialect):
    options = ["--exclude-tag=server"] if dialect == "sqlite" else []
    assert "Ran 0 tests" not in manage("test", f"{PROJECT}.cases", "--noinput", *options)


@pytest.mark.interop
@pytest.mark.timeout(300)
@on_sqlite
def test_those_that_commit_pass_under_gevent_too(manage, environment):
    environment["SHOP_PATCHED"] = "1"
    assert "Ran 0 tests" not in manage(
        "test", f"{PROJECT}.cases.Committing", "--exclude-tag=server"
    )


def described(engine, names):
    inspector = sa.inspect(engine)
    kinds = (inspector.get_columns, inspector.get_pk_constraint, inspector.get_indexes)
    return {name: repr([kind(name) for kind in kinds]) for name in names}


@on_sqlite
def test_missing_tables_name_migrate(manage, engine):
    engine.connect().close()
    with pytest.raises(AssertionError, match=r"no table outbox_events.*`manage.py migrate`"):
        manage("outbox", "status")


def test_migrations_make_the_same_tables_and_adopt_existing_ones(manage, engine, dialect):
    metadata = sa.MetaData()
    outbox, _ = Outbox(metadata), Inbox(metadata)
    metadata.create_all(engine)
    expected = described(engine, metadata.tables)
    with engine.begin() as connection:
        outbox.add(connection, "a", 1)
    metadata.drop_all(engine, [t for t in metadata.sorted_tables if t is not outbox.tables.events])
    manage("migrate", "amqpg_outbox")
    assert described(engine, metadata.tables) == expected
    with engine.connect() as connection:
        assert len(outbox.pending(connection)) == 1


def invoices(engine):
    with engine.connect() as connection:
        return list(connection.scalars(sa.text("SELECT text FROM django_shop_invoice ORDER BY id")))


@pytest.mark.interop
@on_sqlite
@on_our_broker
def test_outbox_run_works_until_sigterm(manage, environment, engine, url, tmp_path, eventually):
    environment["AMQP_URL"] = url
    manage("migrate", "--run-syncdb")
    with engine.begin() as connection:
        Outbox(sa.MetaData()).add(connection, "order.created", "a")
    command = [*MANAGE, "outbox", "run", "--grace", "20", "--settings", f"{PROJECT}.settings"]
    with subprocess.Popen(command, env=environment, cwd=tmp_path) as process:
        try:
            eventually(lambda: invoices(engine) == ["a"], 60)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.interop
@on_sqlite
def test_greenlets_that_would_share_djangos_connection_are_refused(environment, tmp_path):
    source = (
        "import django; django.setup()\n"
        "from gevent import monkey; monkey.patch_all()\n"
        "from amqpg_outbox.django import services\n"
        "services()['subscriber shop.billing']()"
    )
    command = [sys.executable, "-c", source]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert "SetupError: django.db was imported before gevent patched" in done.stderr


@on_postgresql
@on_our_broker
def test_gunicorns_gevent_workers_keep_order_and_leak_no_connection(
    manage, environment, engine, url, tmp_path, eventually
):
    environment["AMQP_URL"] = url
    manage("migrate", "--run-syncdb")
    orders, changes, workers = 4, 30, 2
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"

    def query(sql):
        with engine.begin() as connection:
            return connection.exec_driver_sql(sql).scalar()

    query(f"INSERT INTO django_shop_order SELECT generate_series(1, {orders}), 0 RETURNING 1")

    def change_all(rounds):
        def change(number):
            urllib.request.urlopen(f"http://127.0.0.1:{port}/orders/{number}", timeout=60).close()

        gevent.pool.Pool(8).map(change, [*range(1, orders + 1)] * changes)
        eventually(lambda: invoices(engine).count("hook") == rounds * orders * changes, 90)

    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserved_port())
        command = [sys.executable, "-m", "gunicorn", "-c", "python:amqpg.gunicorn", "-k", "gevent"]
        command += ["-w", workers, "-b", f"127.0.0.1:{port}", f"{PROJECT}.wsgi"]
        stack.enter_context(ProcessGroup(command, log=tmp_path / "log", env=environment))
        stack.callback(lambda: print((tmp_path / "log").read_text()))
        eventually(lambda: is_listening(port), 60)
        change_all(1)
        query(f"SELECT count(pg_terminate_backend(pid)) {others}")
        change_all(2)
        # Each worker has a relay's, a subscriber's, and a handler's for each key.
        eventually(lambda: query(f"SELECT count(*) {others}") <= workers * (2 + orders))
    for number in range(1, orders + 1):
        seen = [text for text in invoices(engine) if text.startswith(f"{number} ")]
        assert seen == [f"{number} {version}" for version in range(1, 2 * changes + 1)]
