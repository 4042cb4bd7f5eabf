"""Stop the disk, and see what the broker says meanwhile."""

import socket

from amqpg.net.hub import Signal


class HeldSync:
    """Within the block, a sync does not return."""

    def __init__(self, disk):
        self.disk, self.reached, self.released = disk, Signal(), Signal()

    def __enter__(self):
        self.disk.before = self._hold
        return self

    def __exit__(self, *_):
        self.released.set()

    def _hold(self, call, role):
        if call == "sync":
            self.reached.set()
            self.released.wait(60)


def is_silent(channel, stranger):
    """Whether the broker has sent nothing on the channel, though it serves others."""
    for _ in range(3):
        stranger.sync()
    channel.peer.socket.settimeout(0)
    try:
        return not channel.peer.socket.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return True
    finally:
        channel.peer.socket.settimeout(30)
