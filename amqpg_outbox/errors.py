"""The outbox's exceptions.

amqpg.Error
└── OutboxError
    ├── InvalidEvent       `Outbox.add` cannot store that, or a message is not an event
    ├── SetupError         this engine, driver or session cannot keep the promises
    ├── TransactionEnded   a handler ended the transaction that holds its dedup row
    ├── PermanentFailure   raised by a handler: park the event without more attempts
    ├── Retry              raised by a handler: try the event again after this long
    ├── Refused            returned by a sink: try this event again later
    └── Undeliverable      returned by a sink: nobody takes this event
"""

from __future__ import annotations

from datetime import timedelta

import amqpg


class OutboxError(amqpg.Error):
    """The root of the outbox's exceptions."""


class InvalidEvent(OutboxError, ValueError):
    """An event cannot be stored, or a message is not an event."""


class SetupError(OutboxError):
    """This engine, driver or session cannot keep the outbox's promises."""


class TransactionEnded(OutboxError):
    """A handler committed, rolled back or closed the transaction that holds its dedup row."""


class PermanentFailure(OutboxError):
    """Raise this in a handler to send the event to the dead queue without more attempts."""


class Retry(OutboxError):
    """Raise this in a handler to choose the delay before the next attempt, if there is one."""

    def __init__(self, reason: str = "", *, after: float | timedelta | None = None) -> None:
        seconds = after.total_seconds() if isinstance(after, timedelta) else after
        if not isinstance(reason, str):
            raise TypeError("give the delay by its name, as in Retry(after=30)")
        if seconds is not None and not 0 <= seconds <= 10**10:
            raise ValueError(f"after must be a finite time of 0 seconds or more, not {after!r}")
        super().__init__(reason or "the handler asked for another attempt")
        self.after = seconds


class Refused(OutboxError):
    """A sink's verdict: the event is tried again later, and holds back its key until then."""


class Undeliverable(OutboxError):
    """A sink's verdict: nobody takes the event. It goes to the dead table, and its key moves on."""
