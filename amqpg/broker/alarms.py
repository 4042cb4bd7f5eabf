"""Alarms, which pause publishers while memory or disk runs short."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from amqpg.broker.model.emitter import Emitter
from amqpg.broker.model.events import AlarmEvent, Kind

log = logging.getLogger("amqpg.broker")

CHECK_INTERVAL = 0.2
_MEMORY_SHARE = 0.6
_M_ARENA_MAX = -8


class Alarms:
    def __init__(self, events: Emitter, on_change: Callable[[], None]) -> None:
        self._events = events
        self._on_change = on_change
        #: What to tell publishers, by the name of each raised alarm.
        self.raised: dict[str, str] = {}

    @property
    def reason(self) -> str:
        return " & ".join(dict.fromkeys(self.raised.values()))

    def set(self, name: str, reason: str | None) -> None:
        """Raise an alarm, or with None clear it."""
        if (reason is not None) == (name in self.raised):
            return
        if reason is None:
            del self.raised[name]
            log.warning("the %s alarm is cleared", name)
        else:
            self.raised[name] = reason
            log.warning("the %s alarm is raised, so publishers are paused: %s", name, reason)
        kind = Kind.ALARM_CLEARED if reason is None else Kind.ALARM_RAISED
        self._events.emit(AlarmEvent, kind, name)
        self._on_change()


class Resources:
    """Measures the process's memory and the data directory's disk, and sets their alarms."""

    def __init__(
        self, alarms: Alarms, memory_limit: int, directory: Path | None, disk_limit: int
    ) -> None:
        self._alarms = alarms
        self._process = psutil.Process()
        self._directory = directory
        self.memory_limit = memory_limit
        self.disk_free_limit = disk_limit
        self.memory = 0
        self.disk_free: int | None = None

    def check(self, excused: int = 0) -> None:
        """`excused` bytes of memory do not count, since pausing publishers could not free them."""
        try:
            self.memory = self._process.memory_info().rss
            if self.memory - excused > self.memory_limit:
                _return_freed_memory()
                self.memory = self._process.memory_info().rss
            if self._directory is not None:
                self.disk_free = psutil.disk_usage(str(self._directory)).free
        except OSError as error:  # out of descriptors, say; the last figures stand
            log.debug("cannot measure memory and disk: %s", error)
        high = self.memory - excused > self.memory_limit
        self._alarms.set("memory", "low on memory" if high else None)
        short = self.disk_free is not None and self.disk_free < self.disk_free_limit
        self._alarms.set("disk", "low on disk" if short else None)


def default_memory_limit() -> int:
    return int(available_memory() * _MEMORY_SHARE)


def available_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of a control group that this process is in."""
    limits = [psutil.virtual_memory().total]
    mount, membership = root / "sys/fs/cgroup", root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            top, name = mount, "memory.max"
        elif "memory" in controllers.split(","):
            top, name = mount / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for file in (top / folder / name for folder in (group, *group.parents)):
            if file.exists() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)


def use_one_heap() -> None:
    """For a process that is only a broker. Call it before any thread starts.

    glibc gives each thread a heap, and `malloc_trim` leaves the top of all but the first. Tens of
    megabytes can stay there, which under a small limit would hold the alarm up for ever.
    """
    if hasattr(libc := _libc(), "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)


def _return_freed_memory() -> None:
    """glibc keeps freed memory resident, which would raise the alarm, or hold it up."""
    if hasattr(libc := _libc(), "malloc_trim"):
        libc.malloc_trim(0)


@cache  # each handle is a cycle
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None) if psutil.LINUX else None
