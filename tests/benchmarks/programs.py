"""The processes that a benchmark starts: our broker, and single functions.

A contestant gets a process of its own, since each needs its own patching or event loop, and its
CPU time must hold nobody else's. It reports in lines of JSON.
"""

import contextlib
import importlib
import json
import select
import subprocess
import sys
import tempfile
from urllib.parse import urlsplit

PATIENCE = 300.0


class Program:
    """`python ARGUMENTS`, killed at the end of a `with` block or of this process."""

    def __init__(self, *arguments):
        self._process = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", sys.executable, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,  # or a report could wait in our buffer while we select on the pipe
        )
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        with self._process:
            self._process.kill()

    def next_report(self):
        if not select.select([self._process.stdout], [], [], PATIENCE)[0]:
            raise TimeoutError(f"a benchmark's process said nothing for {PATIENCE:.0f} s")
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise ChildProcessError(f"a benchmark's process ended with {self._process.wait()}")

    def nudge(self):
        """Make its standard input readable."""
        self._process.stdin.close()


@contextlib.contextmanager
def served(*flags):
    """Yield `amqpg serve` on a new data directory, with the ports, `url` and `pid` of a node."""
    serve = "-m", "amqpg", "serve", "--port=0", "--json", "--log-level=error", *flags
    with (
        tempfile.TemporaryDirectory(prefix="amqpg-data-") as directory,
        Program(*serve, "--data-dir", directory) as broker,
    ):
        ready = broker.next_report()
        broker.port, broker.status_address = ready["port"], urlsplit(ready["status_url"]).netloc
        broker.management_url = ready["management_url"]
        broker.url = f"amqp://guest:guest@127.0.0.1:{broker.port}/"
        broker.tls_port = urlsplit(ready["tls_url"]).port
        yield broker


def start(function, *arguments, patched):
    """Begin to call "module.function" of this package. What it returns is its last report."""
    patching = ["-m", "gevent.monkey", "--module"] if patched else ["-m"]
    return Program(*patching, __name__, function, json.dumps(arguments))


def call(function, *arguments, patched):
    with start(function, *arguments, patched=patched) as program:
        return program.next_report()


def report(value):
    print(json.dumps(value), flush=True)


if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    function = getattr(importlib.import_module(f"tests.benchmarks.{module}"), function)
    report(function(*json.loads(sys.argv[2])))
