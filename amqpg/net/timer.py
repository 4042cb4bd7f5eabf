"""A timer on the event loop that can be set again and again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gevent


class LoopTimer:
    """Has the hub call `callback`, which must not block. Use it from that hub's thread only.

    Without `ref`, a pending timer does not keep an otherwise idle hub running.
    """

    __slots__ = ("_callback", "_ref", "_watcher")

    def __init__(self, callback: Callable[[], object], *, ref: bool = True) -> None:
        self._callback = callback
        self._ref = ref
        self._watcher: Any = None

    @property
    def is_pending(self) -> bool:
        return self._watcher is not None

    def start(self, seconds: float, *, repeat: bool = False) -> None:
        """Call back in `seconds`, or every `seconds`, in place of any earlier start."""
        self.cancel()
        loop: Any = gevent.get_hub().loop
        seconds = max(0.0, seconds)
        self._watcher = loop.timer(seconds, seconds if repeat else 0.0, ref=self._ref)
        # The loop's clock is stale if this greenlet has been computing.
        self._watcher.start(self._callback if repeat else self._fire, update=True)

    def cancel(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.stop()
            watcher.close()

    def _fire(self) -> None:
        self.cancel()
        self._callback()
