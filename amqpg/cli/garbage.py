"""Keeps Python's cycle collector from stalling a large broker.

A full collection visits every object, and stops all threads meanwhile. So once one has taken long,
its survivors are frozen, and later ones pass them over. Reference counting still frees a frozen
object. Only if it dies in a cycle does it wait for a thaw, which visits everything again. So
there is a thaw only when the process has grown, or memory is short.
"""

from __future__ import annotations

import gc
import resource
import time

from amqpg.broker import AlarmEvent, Broker, Event, Kind

#: The next one takes this long, and as long again for the objects that are new.
_LONG_COLLECTION = 0.003
_SECONDS_BETWEEN_THAWS = 600
_GROWTH_BETWEEN_THAWS = 1.5
#: Most memory alarms clear sooner than this. A longer one may be waiting for frozen garbage.
_LONG_ALARM = 5


class Collector:
    #: Seconds between calls of `tick`.
    INTERVAL = 10.0

    def __init__(self, broker: Broker) -> None:
        self._began = 0.0
        #: When objects were first frozen since the last thaw.
        self._grown_at: float | None = None
        #: As it was after the last thaw, or at the start.
        self._peak = _peak_memory()
        #: When the memory alarm was raised, if it is on.
        self._alarm_at: float | None = None
        broker.subscribe(self._on_alarm, [Kind.ALARM_RAISED, Kind.ALARM_CLEARED])
        gc.freeze()  # the modules alone make a collection long
        gc.set_threshold(*gc.get_threshold()[:2], 1)  # so that fewer gather between two full ones
        gc.callbacks.append(self._on_collection)

    def tick(self) -> None:
        if _age(self._alarm_at) > _LONG_ALARM or (
            _age(self._grown_at) > _SECONDS_BETWEEN_THAWS
            and _peak_memory() > _GROWTH_BETWEEN_THAWS * self._peak
        ):
            gc.unfreeze()
            gc.collect()
            self._grown_at, self._peak = None, _peak_memory()

    def _on_alarm(self, event: Event) -> None:
        if isinstance(event, AlarmEvent) and event.alarm == "memory":
            self._alarm_at = time.monotonic() if event.kind is Kind.ALARM_RAISED else None

    def _on_collection(self, phase: str, about: dict[str, int]) -> None:
        if about["generation"] < 2:
            return
        if phase == "start":
            self._began = time.thread_time()
        elif time.thread_time() - self._began > _LONG_COLLECTION:
            gc.freeze()
            self._grown_at = self._grown_at or time.monotonic()


def _age(moment: float | None) -> float:
    return 0.0 if moment is None else time.monotonic() - moment


def _peak_memory() -> int:
    """Unlike the present size, it is read without a file descriptor, of which none may be free."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
