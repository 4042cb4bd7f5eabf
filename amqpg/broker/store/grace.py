"""How long a seal waits for acks, which would spare it the writing of their messages.

Waiting delays confirms. So it is tried only after acks have beaten the disk, and lasts no longer
than a few times what the commit itself would take.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from amqpg.net.timer import LoopTimer

#: If half of a commit's messages were acked before its end, the rest need about as long again.
_COMMITS = 3
#: A smaller commit's time says little about the cost of a byte.
_LARGE_COMMIT = 512 << 10


class Grace:
    def __init__(self, on_time: Callable[[], None]) -> None:
        #: Whether the next seal may wait.
        self.granted = False
        self._timer = LoopTimer(on_time)
        self._began = self._sealed_at = 0.0
        #: What the last commit took, and the last large one for each byte.
        self._seconds = self._seconds_a_byte = 0.0

    def note_seal(self) -> None:
        self.withdraw()
        self._sealed_at = monotonic()

    def note_commit(self, size: int, acks_led: bool) -> None:
        self.granted, self._seconds = acks_led, monotonic() - self._sealed_at
        if size >= _LARGE_COMMIT:
            self._seconds_a_byte = self._seconds / size

    def begin(self) -> bool:
        """Begin a wait, which ends in `on_time`. False means that one is under way."""
        if self._timer.is_pending:
            return False
        self._began = monotonic()
        self._timer.start(_COMMITS * self._seconds)
        return True

    def extend(self, size: int) -> None:
        """The acks are late. Wait on only if so many bytes would take longer to write."""
        left = self._began + _COMMITS * size * self._seconds_a_byte - monotonic()
        if left > 0:
            self._timer.start(left)
        else:
            self.withdraw()

    def withdraw(self) -> None:
        self.granted = False
        self._timer.cancel()
