"""How far a connection, a channel or a subscription has come in closing."""

from __future__ import annotations

from enum import IntEnum

from amqpg.net.hub import Signal


class Phase(IntEnum):
    """Each phase implies those before it. `ConnectionState._close` goes through them."""

    OPEN = 0
    #: Consumers take no more work.
    STOPPING = 1
    #: Running handlers finish, and may still publish. No consumer starts; no outage is waited out.
    DRAINING = 2
    #: No publish is taken, and those under way get their confirms.
    FLUSHING = 3
    #: No request is taken, and the wire channels close.
    CLOSED = 4
    #: After a reset, a fork or the flush at exit: the handles start anew at their next use.
    DISCARDED = 5


class Closing:
    __slots__ = ("phase", "done")

    def __init__(self) -> None:
        self.phase = Phase.OPEN
        self.done = Signal()

    def advance(self, phase: Phase) -> None:
        """Never go back. From any thread or signal handler: neither can run between these lines."""
        if self.phase < phase:
            self.phase = phase
