"""A client that makes one small request after another, and notes what each wait cost the broker.

It is a process of its own, so that whatever loads the broker cannot delay it.
"""

import contextlib
import json
import select
import socket
import struct
import subprocess
import sys
import time

from pika.spec import Basic

from tests.support.peer import ConnectionClosed, HungUp, Peer

_PAUSE = 0.005
_SO_TIMESTAMP = 29


@contextlib.contextmanager
def watching(port, pid):
    """Yield a list that, after the block, holds the seconds of each wait. The broker may die."""
    command = [sys.executable, "-m", __name__, str(port), str(pid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            waits = []
            yield waits
            waits += json.loads(process.communicate(timeout=60)[0])
        finally:
            process.kill()


def _waits(port, pid):
    """Each is the broker's CPU time during the wait, but at most the wait's length.

    So a busy machine adds little, whether it delays the broker or this process.
    """
    cpu_clock = ~pid << 3 | 2  # what clock_getcpuclockid gives on Linux
    with Peer(f"amqp://127.0.0.1:{port}") as peer:
        channel = peer.open().channel()
        peer.socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        print("ready", flush=True)
        with contextlib.suppress(ConnectionError, ConnectionClosed, HungUp):
            while not select.select([sys.stdin], [], [], _PAUSE)[0]:
                channel.send(Basic.Qos())
                cpu, sent = _read(cpu_clock), time.time()
                stamps = peer.socket.recvmsg(1, 64, socket.MSG_PEEK)[1]
                cpu = _read(cpu_clock) - cpu
                seconds, microseconds = struct.unpack("ll", stamps[0][2]) if stamps else (2**62, 0)
                channel.reply()
                yield max(0.0, min(cpu, seconds + microseconds / 1e6 - sent))


def _read(clock):
    try:
        return time.clock_gettime(clock)
    except OSError:
        raise HungUp from None


if __name__ == "__main__":
    print(json.dumps(list(_waits(*map(int, sys.argv[1:])))))
