"""Runs the examples as a user would: `python example.py`, in a process of its own."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


class Checkout:
    """A copy of the examples, which is also their working, home and temporary directory."""

    def __init__(self, directory):
        self.directory = directory / "examples"
        self._logs = directory
        self._programs = []
        shutil.copytree(EXAMPLES, self.directory, ignore=shutil.ignore_patterns("__pycache__"))

    def files(self):
        return set(self.directory.rglob("*"))

    def start(self, script, *arguments, url=None):
        home = str(self.directory)
        environment = {name: value for name, value in os.environ.items() if name != "AMQP_URL"}
        environment |= {"HOME": home, "TMPDIR": home}
        environment |= {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
        environment |= {"AMQP_URL": url} if url else {}
        log = self._logs / f"program-{len(self._programs)}"
        self._programs.append(Program([script, *arguments], self.directory, environment, log))
        return self._programs[-1]

    def run(self, script, *arguments, url=None):
        return self.start(script, *arguments, url=url).finish()

    def close(self):
        for program in self._programs:
            program.kill()
            print(program.output, program.errors)  # pytest shows this if the test failed


class Program:
    def __init__(self, command, directory, environment, log):
        self._out, self._err = log.with_suffix(".out"), log.with_suffix(".err")
        self._read = 0
        with open(self._out, "wb") as out, open(self._err, "wb") as err:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                cwd=directory,
                env=environment,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._out.read_text()

    @property
    def errors(self):
        return self._err.read_text()

    def enter(self, line, expect):
        """Type a line, and return the first one printed after it that contains `expect`."""
        self._read = len(self.output)
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()
        return self.shows(expect)

    def shows(self, text):
        """Wait for a whole line with `text` in it, printed since the last `enter`."""

        def find():
            has_ended = self.process.poll() is not None
            lines = self.output[self._read :].split("\n")[:-1]
            return next((line for line in lines if text in line), has_ended)

        line = eventually(find, 60)
        assert line is not True, f"it ended without showing {text!r}"
        return line

    def finish(self, code=0):
        """End its input, wait for it to exit, and return its lines."""
        self.process.stdin.close()
        assert self.process.wait(100) == code
        assert "Traceback" not in self.errors
        return self.output.splitlines()

    def kill(self):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.process.stdin.close()
