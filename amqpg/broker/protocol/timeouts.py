"""The consumer time-out: a delivery that stays unsettled for too long closes its channel."""

from __future__ import annotations

from collections.abc import Callable

from amqpg.broker.model.message import Entry
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.scheduler import Task
from amqpg.broker.model.services import Services
from amqpg.broker.model.timers import Timer
from amqpg.codec.replies import Reply


class Timeouts:
    """For one channel's unsettled deliveries, each of which has its time in `delivered_at`."""

    __slots__ = (
        "_close",
        "_limit_of",
        "_number",
        "_services",
        "_unsettled",
        "timer",
    )

    def __init__(
        self,
        services: Services,
        number: int,
        unsettled: dict[int, Entry],
        limit_of: Callable[[Entry], int],
        close: Callable[[Refusal], None],
    ) -> None:
        """`limit_of` gives milliseconds, or 0 for none."""
        self._services = services
        self._number = number
        self._unsettled = unsettled
        self._limit_of = limit_of
        #: None once it is cancelled.
        self._close: Callable[[Refusal], None] | None = close
        self.timer = Timer(services.timers, self.check)

    def cancel(self) -> None:
        self._close = None
        self.timer.close()

    def check(self) -> None:
        if self._unsettled:
            self._services.scheduler.start(self._checking())

    def _checking(self) -> Task:
        """A delivery that had no time-out when it went out counts from now."""
        now = self._services.timers.clock()
        for tag in list(self._unsettled):
            entry = self._unsettled.get(tag)
            if entry is not None and self._close is not None:
                limit = self._limit_of(entry)
                entry.delivered_at = (entry.delivered_at or now) if limit else 0
                if limit and entry.delivered_at + limit <= now:
                    self._close(self._refusal(limit))
                elif limit:
                    self.timer.set_by(entry.delivered_at + limit)
            yield None

    def _refusal(self, limit: int) -> Refusal:
        text = (
            f"delivery acknowledgement on channel {self._number} timed out. "
            f"Timeout value used: {limit} ms. This timeout value can be "
            "configured, see consumers doc guide to learn more"
        )
        return Refusal(Reply.PRECONDITION_FAILED, text)
