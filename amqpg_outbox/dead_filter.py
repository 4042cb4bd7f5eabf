"""Choosing and removing dead events, in the dead table and in a dead queue alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from amqpg_outbox.errors import Undeliverable
from amqpg_outbox.router import matches
from amqpg_outbox.telemetry import Progress, quietly

#: How the error starts of an event that no queue took.
UNSUBSCRIBED = Undeliverable.__name__


@dataclass(frozen=True, slots=True)
class DeadFilter:
    """An event must meet every condition that is given.

    `type` is a pattern, as for a router, and `error` a part of the error, in any case. `since` and
    `until` bound when it died. `unsubscribed` is whether no queue took it.
    """

    type: str | None = None
    error: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    unsubscribed: bool | None = None

    def __post_init__(self) -> None:
        if any(time is not None and time.utcoffset() is None for time in (self.since, self.until)):
            raise ValueError("since and until need a time zone")

    def takes(self, type: str | None, error: str | None, died_at: datetime | None) -> bool:
        return (
            (self.type is None or matches(self.type, type or ""))
            and (self.error is None or self.error.casefold() in (error or "").casefold())
            and (self.since is None or (died_at is not None and died_at >= self.since))
            and (self.until is None or (died_at is not None and died_at < self.until))
            and self.unsubscribed in (None, (error or "").startswith(UNSUBSCRIBED))
        )


EVERY = DeadFilter()


class DeadEvents(ABC):
    """`ids` are event ids, and None means all. `progress` is told the size of each batch."""

    def replay(
        self,
        ids: Collection[str] | None = None,
        progress: Progress = quietly,
        *,
        where: DeadFilter = EVERY,
    ) -> int:
        """Send events on their way again."""
        return self._remove(ids, where, progress, replay=True)

    def discard(
        self,
        ids: Collection[str] | None = None,
        progress: Progress = quietly,
        *,
        where: DeadFilter = EVERY,
    ) -> int:
        """Delete events for good, and let the keys that they hold move on."""
        return self._remove(ids, where, progress, replay=False)

    @abstractmethod
    def _remove(
        self, ids: Collection[str] | None, where: DeadFilter, progress: Progress, *, replay: bool
    ) -> int: ...
