"""A transactional outbox and an idempotent subscriber, on SQLAlchemy and amqpg."""

from importlib.util import find_spec

if find_spec("sqlalchemy") is None:
    raise ModuleNotFoundError(
        "the outbox needs SQLAlchemy 2; install amqpg with its extra [outbox]"
    )

from amqpg_outbox.dead_filter import DeadFilter
from amqpg_outbox.errors import (
    InvalidEvent,
    OutboxError,
    PermanentFailure,
    Refused,
    Retry,
    SetupError,
    TransactionEnded,
    Undeliverable,
)
from amqpg_outbox.event import DeadEvent, Envelope, Event
from amqpg_outbox.inbox import HeldKey, Inbox, SubscriberStatus
from amqpg_outbox.outbox import Outbox, Status
from amqpg_outbox.relay.dead_table import DeadTable
from amqpg_outbox.relay.relay import Relay
from amqpg_outbox.relay.sinks import AmqpSink, Sink
from amqpg_outbox.router import Router
from amqpg_outbox.subscriber.queues import DeadQueue
from amqpg_outbox.subscriber.subscriber import Subscriber

__all__ = [
    "AmqpSink",
    "DeadEvent",
    "DeadFilter",
    "DeadQueue",
    "DeadTable",
    "Envelope",
    "Event",
    "HeldKey",
    "Inbox",
    "InvalidEvent",
    "Outbox",
    "OutboxError",
    "PermanentFailure",
    "Refused",
    "Relay",
    "Retry",
    "Router",
    "SetupError",
    "Sink",
    "Status",
    "Subscriber",
    "SubscriberStatus",
    "TransactionEnded",
    "Undeliverable",
]
