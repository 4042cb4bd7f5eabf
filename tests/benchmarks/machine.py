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


def cpu_seconds(*pids):
    """What those of these processes that still live have used, in all their threads."""
    nanoseconds = 0
    for pid in pids:
        with contextlib.suppress(OSError):  # Linux numbers a process's CPU clock so
            nanoseconds += time.clock_gettime_ns(~pid << 3 | 2)
    return nanoseconds / 1e9


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
