"""The outbox's exceptions.

amqpg.Error
└── OutboxError
    ├── InvalidEvent       `Outbox.add` cannot store that, or a message is not an event
    ├── SetupError         this engine, driver or session cannot keep the promises
    ├── TransactionEnded   a handler ended the transaction that holds its dedup row
    ├── PermanentFailure   raised by a handler: park the event without more attempts
    ├── Refused            returned by a sink: try this event again later
    └── Undeliverable      returned by a sink: nobody takes this event
"""

from __future__ import annotations

from sqlalchemy.exc import StatementError

import amqpg

MAX_ERROR_BYTES = 1000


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


class Refused(OutboxError):
    """A sink's verdict: the event is tried again later, and holds back its key until then."""


class Undeliverable(OutboxError):
    """A sink's verdict: nobody takes the event. It goes to the dead table, and its key moves on."""


def describe(error: BaseException) -> str:
    """The error as short text that any database and any header can hold."""
    if isinstance(error, StatementError) and error.orig is not None:
        error = error.orig  # SQLAlchemy's wrapper would add the statement's parameters
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:
        text = type(error).__name__
    encoded = text.replace("\0", "\\x00").encode(errors="backslashreplace")
    return encoded[:MAX_ERROR_BYTES].decode(errors="ignore").strip()
