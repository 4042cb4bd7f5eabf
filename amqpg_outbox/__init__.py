"""A transactional outbox and an idempotent subscriber, on SQLAlchemy and amqpg."""

from importlib.util import find_spec

if find_spec("sqlalchemy") is None:
    raise ModuleNotFoundError(
        "the outbox needs SQLAlchemy 2; install amqpg with its extra [outbox]"
    )

from amqpg_outbox.amqp_sink import AmqpSink
from amqpg_outbox.dead_queue import DeadQueue
from amqpg_outbox.dead_table import DeadEvent, DeadTable
from amqpg_outbox.errors import (
    InvalidEvent,
    OutboxError,
    PermanentFailure,
    Refused,
    SetupError,
    TransactionEnded,
    Undeliverable,
)
from amqpg_outbox.event import Envelope, Event
from amqpg_outbox.inbox import Inbox
from amqpg_outbox.outbox import Outbox, Status
from amqpg_outbox.relay import Relay
from amqpg_outbox.sink import Sink
from amqpg_outbox.subscriber import Subscriber

__all__ = [
    "AmqpSink",
    "DeadEvent",
    "DeadQueue",
    "DeadTable",
    "Envelope",
    "Event",
    "Inbox",
    "InvalidEvent",
    "Outbox",
    "OutboxError",
    "PermanentFailure",
    "Refused",
    "Relay",
    "SetupError",
    "Sink",
    "Status",
    "Subscriber",
    "TransactionEnded",
    "Undeliverable",
]
