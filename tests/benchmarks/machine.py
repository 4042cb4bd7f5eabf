"""The hardware and the versions that a run's figures belong to."""

import contextlib
import platform
import re
import subprocess
import sys
import tempfile
import time
from importlib import metadata

import psutil
import sqlalchemy as sa

from tests.support.peer import Peer

LIBRARIES = (
    *("gevent", "SQLAlchemy", "psycopg"),
    *("amqp", "pika", "txoutbox", "faststream-outbox", "faststream", "aiormq", "asyncpg", "uvloop"),
)


def describe():
    processor = " ".join(re.findall(r"(?m)^(?:Architecture|Model name): +(.+)", _output("lscpu")))
    installed = {found.name.lower(): found.version for found in metadata.distributions()}
    return {
        "Processor": f"{processor}, {psutil.cpu_count()} cores",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "File system": _output("findmnt", "-no", "FSTYPE", "--target", tempfile.gettempdir()),
        "System": f"{platform.system()} {platform.release()}",
        "Load average before the run": f"{psutil.getloadavg()[0]:.2f}",
        "Python": f"{platform.python_implementation()} {platform.python_version()}",
        "amqpg": _output(sys.executable, "-m", "amqpg", "--version"),
        "Libraries": ", ".join(f"{n} {installed.get(n.lower(), 'missing')}" for n in LIBRARIES),
    }


def rabbitmq_version(url):
    with Peer(url) as peer:
        properties = peer.greet().server_properties
    return f"{properties['version']} on {properties['platform']}"


def postgresql_version(url):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as database:
        return database.exec_driver_sql("SHOW server_version").scalar_one()


def watch_cpu(pid, database):
    """Return a function that gives the CPU seconds since now: of that process, and of PostgreSQL.

    PostgreSQL's are those of the other connections to this one's database, if they are still open.
    """
    own, servers = _cpu_seconds(pid), _backends(database)
    return lambda: (
        _cpu_seconds(pid) - own,
        sum(used - servers.get(backend, 0) for backend, used in _backends(database).items()),
    )


def _backends(database):
    others = "datname = current_database() AND pid != pg_backend_pid()"
    used = {}
    for pid in database.scalars(sa.text(f"SELECT pid FROM pg_stat_activity WHERE {others}")):
        with contextlib.suppress(OSError):  # it has just ended
            used[pid] = _cpu_seconds(pid)
    return used


def _cpu_seconds(pid):
    """In all its threads. This is how Linux numbers a process's clock."""
    return time.clock_gettime(~pid << 3 | 2)


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
