"""Keeps Python's cycle collector from stalling a large broker.

A full collection visits every object, and stops all threads meanwhile. So once one has taken long,
its survivors are frozen, and no later one visits them. Reference counting still frees a frozen
object, but one that died in a cycle would stay for ever. Two rules keep that from happening:

- Nothing that outlasts a callback of the hub dies in a cycle. What ends lets go of its owner.
- Full collections run between those callbacks. Python's own may begin anywhere, and libraries make
  cycles that last for one call, as Werkzeug's router does.
"""

from __future__ import annotations

import gc
import time

from amqpg.net.hub import IOHub

#: The next one takes this long, and as long again for the objects that are new.
_LONG_COLLECTION = 0.003
_NEW_OBJECTS_BETWEEN_COLLECTIONS = 16_000
_NEVER = 1 << 30


class Collector:
    """For a process that runs nothing but a broker, on `io`. Others' code keeps no such rules."""

    def __init__(self, io: IOHub) -> None:
        self._io = io
        #: How many new objects make Python collect the youngest generation.
        self._threshold = gc.get_threshold()[0]
        self._new_objects = 0
        self._is_due = False

    def start(self) -> None:
        gc.set_threshold(self._threshold, _NEVER, _NEVER)
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase: str, about: dict[str, int]) -> None:
        if phase == "stop" and not self._is_due:
            self._new_objects += self._threshold
            if self._new_objects >= _NEW_OBJECTS_BETWEEN_COLLECTIONS:
                self._is_due = True
                self._io.call_soon(self._collect)

    def _collect(self) -> None:
        began = time.thread_time()
        gc.collect()
        if time.thread_time() - began > _LONG_COLLECTION:
            gc.freeze()
        self._new_objects, self._is_due = 0, False
