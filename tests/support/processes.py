"""Ports and process groups for throwaway servers."""

import contextlib
import os
import signal
import socket
import subprocess


@contextlib.contextmanager
def reserved_port():
    """Yield a loopback port that refuses connections until a server listens on it.

    The socket stays bound, so the kernel gives the port to nobody else while a slow server
    starts or restarts. A server that sets SO_REUSEADDR can still listen on it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class ProcessGroup:
    """A command and its children, which cannot outlive this process even if it is killed.

    A shell in the group reads a pipe that only we hold, and kills the group when the pipe
    closes or the command ends.
    """

    _GUARD = '{ "$@" </dev/null; kill -KILL 0; } & read _; kill -KILL 0'

    def __init__(self, command, *, log, env=None):
        with open(log, "ab") as output:
            self._guard = subprocess.Popen(
                ["sh", "-c", self._GUARD, "guard", *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=os.path.dirname(log),
                env=env,
                start_new_session=True,
            )

    @property
    def pid(self):
        return self._guard.pid

    @property
    def is_running(self):
        return self._guard.poll() is None

    def kill(self):
        if self.is_running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.wait()
        self._guard.stdin.close()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
