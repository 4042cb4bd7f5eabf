"""Small programs in processes of their own, for what a patched pytest process cannot show."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

from tests.support.waiting import eventually

_PATCH = "from gevent import monkey; monkey.patch_all()\n"
_PRELUDE = """\
import faulthandler, os, signal, sys, threading, time
faulthandler.register(signal.SIGUSR2)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
import amqpg
URL, QUEUE = sys.argv[1:]
connection = amqpg.Connection(URL, **{options!r})
channel = connection.channel()

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the script waited in vain"
        time.sleep(0.01)

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")

def hear(cue):
    until(lambda: os.path.exists(cue))
"""
PRELUDES = {"patched": _PATCH + _PRELUDE, "unpatched": _PRELUDE, "late": _PRELUDE + _PATCH}


class Script:
    """Runs `source` after a prelude that makes a module-level `connection` and `channel`.

    `mode` says whether the process is "patched" before that, "late" or is left "unpatched". The
    script has URL and QUEUE, `until(condition)`, and `say` and `hear` to talk with the test.
    """

    def __init__(self, directory, source, *, mode, url, queue, **options):
        self._directory = directory
        program = directory / "script.py"
        program.write_text(PRELUDES[mode].format(options=options) + textwrap.dedent(source))
        with open(directory / "out", "wb") as out, open(directory / "err", "wb") as err:
            self.process = subprocess.Popen(
                [sys.executable, program, url, queue],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=directory,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        print(self.said, self.errors, sep="\n")  # pytest shows this if the test failed

    @property
    def said(self):
        return (self._directory / "out").read_text().splitlines()

    @property
    def errors(self):
        return (self._directory / "err").read_text()

    def tell(self, cue):
        (self._directory / cue).touch()

    def hear(self, line):
        eventually(lambda: line in self.said or self.process.poll() is not None, 60)
        assert line in self.said

    def finish(self, *, tracebacks=False):
        """Wait for a clean exit, and return the lines that the script said."""
        try:
            self.process.wait(70)
        except subprocess.TimeoutExpired:
            self.process.send_signal(signal.SIGUSR2)
            eventually(lambda: "most recent call first" in self.errors)
            raise
        assert self.process.returncode == 0
        assert tracebacks or "Traceback" not in self.errors
        return self.said
