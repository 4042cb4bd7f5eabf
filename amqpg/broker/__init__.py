"""An AMQP 0-9-1 broker to embed in a program, or to run with `amqpg serve`."""

from amqpg.broker.access.control import Access, Login
from amqpg.broker.access.users import Permissions, User
from amqpg.broker.broker import Broker, QueuedMessage
from amqpg.broker.model.events import (
    AlarmEvent,
    ChannelEvent,
    ConnectionEvent,
    ConsumerEvent,
    Event,
    Kind,
    MessageEvent,
    StoreEvent,
)
from amqpg.broker.notifier import Subscription
from amqpg.broker.settings import Settings
from amqpg.broker.tls import BrokerTLS
from amqpg.errors import BrokerError

__all__ = [
    "Access",
    "AlarmEvent",
    "Broker",
    "BrokerError",
    "BrokerTLS",
    "ChannelEvent",
    "ConnectionEvent",
    "ConsumerEvent",
    "Event",
    "Kind",
    "Login",
    "MessageEvent",
    "Permissions",
    "QueuedMessage",
    "Settings",
    "StoreEvent",
    "Subscription",
    "User",
]
