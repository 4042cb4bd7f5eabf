"""Throwaway PostgreSQL, MariaDB and MySQL servers that listen on loopback only.

All keep their stock settings for durability, and run in a time zone far from UTC.
`python -m tests.support.databases` runs a pair until Ctrl-C, and prints the variables that spare
each test run their start.

With AMQPG_TEST_MYSQL=1, MySQL from Debian sid takes MariaDB's place in every test.
"""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import sqlalchemy as sa

from tests.support import debian
from tests.support.processes import ProcessGroup, reserved_port
from tests.support.waiting import eventually

USE_MYSQL = os.environ.get("AMQPG_TEST_MYSQL") == "1"
START_TIMEOUT = 100.0


class PostgreSQL:
    """`with PostgreSQL() as url:` gives the superuser's SQLAlchemy URL.

    With `standby_of`, it is a copy of the server at that URL, and streams from there.
    """

    def __init__(self, standby_of=None, port=None):
        self._port = port
        self._primary = standby_of and sa.make_url(standby_of)

    def __enter__(self):
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
        if not found:
            raise FileNotFoundError("no PostgreSQL server; install Debian's postgresql")
        programs = found[-1].parent
        with contextlib.ExitStack() as cleanup:
            place = _Place(cleanup, "postgres")
            place.port = self._port or place.port
            common = ["--pgdata", place.data, "--username=postgres", "--no-sync"]
            if self._primary is None:
                place.run(
                    *(programs / "initdb", *common, "--auth=trust", "--encoding=UTF8", "--locale=C")
                )
            else:
                place.run(
                    *(programs / "pg_basebackup", *common, "--write-recovery-conf"),
                    *("--checkpoint=fast", "--host=127.0.0.1", f"--port={self._primary.port}"),
                )
            self.url = f"postgresql+psycopg://postgres@127.0.0.1:{place.port}/postgres"
            place.serve(
                self.url,
                *(programs / "postgres", "-D", place.data, "-h", "127.0.0.1", "-p", place.port),
                *("--unix_socket_directories=", "--timezone=Pacific/Auckland"),
                "--dynamic_shared_memory_type=mmap",  # so that a kill leaves nothing in /dev/shm
                "--max_connections=200",
            )
            cleanup.callback(_shut_down_postgres, place.data)
            self._cleanup = cleanup.pop_all()
        return self.url

    def __exit__(self, *exc_info):
        self.crash()

    def crash(self):
        """Stop at once, with no checkpoint, and for good."""
        self._cleanup.close()

    def promote(self):
        engine = sa.create_engine(self.url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        with engine.connect() as connection:
            assert connection.scalar(sa.func.pg_promote())


@contextlib.contextmanager
def pgbouncer(database_url, pool_size=20):
    """Yield that database's URL through PgBouncer in transaction mode."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        raise FileNotFoundError("no PgBouncer; install Debian's pgbouncer")
    url = sa.make_url(database_url)
    with contextlib.ExitStack() as cleanup:
        place = _Place(cleanup, "postgres")
        (place.directory / "users").write_text('"postgres" ""\n')
        (place.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={url.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {place.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
            f"default_pool_size = {pool_size}\n"
            "server_round_robin = 1\n"  # so that a client seldom gets the same server twice
        )
        pooled = url.set(port=place.port).render_as_string()
        place.serve(pooled, program, "pgbouncer.ini")
        yield pooled


class MariaDB:
    """`with MariaDB() as url:` gives root's SQLAlchemy URL. The default collation ignores case."""

    def __enter__(self):
        server = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")
        if not server:
            raise FileNotFoundError("no mariadbd; install Debian's mariadb-server")
        with contextlib.ExitStack() as cleanup:
            place = _Place(cleanup, "mysql")
            common = ["--no-defaults", f"--datadir={place.data}", f"--tmpdir={place.directory}"]
            place.run(
                *("mariadb-install-db", *common, "--skip-test-db"),
                "--auth-root-authentication-method=normal",
            )
            url = f"mysql+pymysql://root@127.0.0.1:{place.port}/mysql"
            place.serve(
                url,
                *(server, *common, "--bind-address=127.0.0.1", f"--port={place.port}"),
                *(f"--socket={place.directory}/socket", "--default-time-zone=-08:00"),
            )
            self._cleanup = cleanup.pop_all()
        return url

    def __exit__(self, *exc_info):
        self._cleanup.close()


class MySQL:
    """`with MySQL() as url:` gives root's SQLAlchemy URL. It offers TLS, with its own CA."""

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            place = _Place(cleanup, "nobody", release="sid")
            server = [
                *("/usr/sbin/mysqld", "--no-defaults", f"--datadir={place.data}"),
                *(f"--tmpdir={place.directory}", "--secure-file-priv=NULL"),
            ]
            place.run(*server, "--initialize-insecure")
            url = f"mysql+pymysql://root@127.0.0.1:{place.port}/mysql"
            place.serve(
                url,
                *(*server, "--bind-address=127.0.0.1", f"--port={place.port}"),
                *(f"--socket={place.directory}/socket", "--default-time-zone=-08:00"),
                "--loose-mysqlx=OFF",  # a second protocol, which listens on every interface
            )
            self._cleanup = cleanup.pop_all()
        return url

    def __exit__(self, *exc_info):
        self._cleanup.close()


MariaDBOrMySQL = MySQL if USE_MYSQL else MariaDB


@contextlib.contextmanager
def fresh_database(server_url):
    """Yield the URL of a new, empty database on that server."""
    name = f"test_{uuid.uuid4().hex}"
    server = sa.create_engine(server_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    force = " WITH (FORCE)" if server.name == "postgresql" else ""
    with server.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    try:
        yield server.url.set(database=name).render_as_string(hide_password=False)
    finally:
        with server.connect() as connection:
            connection.exec_driver_sql(f"DROP DATABASE {name}{force}")


class _Place:
    """A server's directory, port and user. No server runs as root."""

    def __init__(self, cleanup, user, release=None):
        self._cleanup = cleanup
        self.directory = Path(tempfile.mkdtemp(prefix=f"amqpg-{user}-"))
        cleanup.callback(shutil.rmtree, self.directory, ignore_errors=True)
        self.data = self.directory / "data"
        self.port = cleanup.enter_context(reserved_port())
        self._as_user = debian.inside(release)
        if os.geteuid() == 0:
            uid, gid = pwd.getpwnam(user)[2:4]
            os.chown(self.directory, uid, gid)
            self._as_user += ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]

    def run(self, *command):
        done = subprocess.run(
            [*self._as_user, *map(str, command)],
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=START_TIMEOUT,
        )
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")

    def serve(self, url, *command):
        log = self.directory / "output.log"
        server = self._cleanup.enter_context(ProcessGroup([*self._as_user, *command], log=log))
        with contextlib.suppress(AssertionError):
            eventually(lambda: not server.is_running or _answers(url), START_TIMEOUT, interval=0.05)
        if not _answers(url):
            raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-4000:]}")


def _answers(url):
    try:
        sa.create_engine(url, poolclass=sa.NullPool).connect().close()
    except sa.exc.OperationalError:
        return False
    return True


def _shut_down_postgres(data):
    """Its children leave the process group, and only the server itself frees its semaphores."""
    pid_file = data / "postmaster.pid"
    os.kill(int(pid_file.read_text().split()[0]), signal.SIGQUIT)
    eventually(lambda: not pid_file.exists())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with (
        contextlib.suppress(KeyboardInterrupt),
        PostgreSQL() as postgresql,
        MariaDBOrMySQL() as mariadb,
    ):
        print(f"export AMQPG_TEST_POSTGRESQL={postgresql}")
        print(f"export AMQPG_TEST_MARIADB={mariadb}", flush=True)
        signal.pause()
