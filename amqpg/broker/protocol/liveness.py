"""Whether a client still lives, while the broker is not reading from it."""

from __future__ import annotations

import fcntl
import select
import sys
import termios
from time import monotonic

from gevent import monkey

from amqpg.codec.frames import HEARTBEAT_FRAME
from amqpg.net.transport import Transport

_poll = monkey.get_original("select", "poll")
#: Linux reports a peer's close only if asked to. Other systems report it as POLLHUP.
_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)
#: With fewer unread bytes than this in our socket, nothing keeps the client from sending.
_ROOM_TO_SEND = 32 * 1024


class Stopwatch:
    """How long a count has stood still."""

    def __init__(self) -> None:
        self._count: int | None = None
        self._since = 0.0

    def since_change(self, count: int) -> float:
        now = monotonic()
        if count != self._count:
            self._count, self._since = count, now
        return now - self._since


def has_left(transport: Transport) -> bool:
    if transport.error is not None:
        return True
    poller = _poll()
    poller.register(transport.fileno(), _HUNG_UP)
    return bool(poller.poll(0))


def probe(transport: Transport, silence: Stopwatch, heartbeat: int) -> None:
    """Bring to light a death that `has_left` cannot see by itself. Call it again and again."""
    if transport.error is not None:
        return
    count = fcntl.ioctl(transport.fileno(), termios.FIONREAD, bytes(4))
    unread = int.from_bytes(count, sys.byteorder)
    silent_for = silence.since_change(unread)
    if unread < _ROOM_TO_SEND:
        if 0 < 2 * heartbeat < silent_for:
            text = f"missed heartbeats: nothing heard for {2 * heartbeat} s"
            transport.hang_up(TimeoutError(text))
    elif silent_for and not transport.pending:
        # Its close may be stuck behind what we have not read. If so, this draws a reset.
        transport.write(HEARTBEAT_FRAME)
