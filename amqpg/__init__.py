"""An AMQP 0-9-1 client for gevent and for threads. The broker is in `amqpg.broker`.

Importing this patches nothing, starts nothing and opens no socket.

PYTEST_DONT_REWRITE: otherwise pytest, which finds our plugin, warns if this was imported first.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from amqpg.errors import (
    AccessRefused,
    AuthenticationError,
    ChannelError,
    Closed,
    ConnectError,
    ConnectionLost,
    DecodeError,
    EncodeError,
    Error,
    Nacked,
    NotFound,
    NotSent,
    PreconditionFailed,
    ProtocolError,
    PublishError,
    ResourceLocked,
    Timeout,
    TLSError,
    Unconfirmed,
    Unroutable,
    URLError,
)
from amqpg.version import __version__

if TYPE_CHECKING:
    from amqpg.client.channel import Channel
    from amqpg.client.connection import Connection
    from amqpg.client.consuming.batches import Batches
    from amqpg.client.consuming.consumer import Consumer
    from amqpg.client.consuming.delivery import Delivery
    from amqpg.client.consuming.on_error import OnError
    from amqpg.client.message import Message, Returned
    from amqpg.client.publishing.confirmation import Confirmation
    from amqpg.client.recovery.topology import Queue
    from amqpg.client.settings import Backoff
    from amqpg.client.tls import TLS
    from amqpg.client.transaction import Transaction
    from amqpg.codec.properties import Properties
    from amqpg.net.hub import Signal, spawn_worker
    from amqpg.service import Health, Service
else:
    # Each loads when it is first named. So a broker's process does not carry the client, and
    # pytest, which imports the plugin at every start, does not load gevent.
    _MODULES = {
        "Channel": "client.channel",
        "Confirmation": "client.publishing.confirmation",
        "Connection": "client.connection",
        "Consumer": "client.consuming.consumer",
        "Delivery": "client.consuming.delivery",
        "OnError": "client.consuming.on_error",
        "Batches": "client.consuming.batches",
        "Message": "client.message",
        "Returned": "client.message",
        "Backoff": "client.settings",
        "TLS": "client.tls",
        "Queue": "client.recovery.topology",
        "Transaction": "client.transaction",
        "Properties": "codec.properties",
        "Signal": "net.hub",
        "spawn_worker": "net.hub",
        "Health": "service",
        "Service": "service",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'amqpg' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"amqpg.{_MODULES[name]}"), name)
        return value

    def __dir__():
        return __all__


__all__ = [
    "TLS",
    "AccessRefused",
    "AuthenticationError",
    "Backoff",
    "Batches",
    "Channel",
    "ChannelError",
    "Closed",
    "Confirmation",
    "ConnectError",
    "Connection",
    "ConnectionLost",
    "Consumer",
    "DecodeError",
    "Delivery",
    "EncodeError",
    "Error",
    "Health",
    "Message",
    "Nacked",
    "NotFound",
    "NotSent",
    "OnError",
    "PreconditionFailed",
    "Properties",
    "ProtocolError",
    "PublishError",
    "Queue",
    "ResourceLocked",
    "Returned",
    "Service",
    "Signal",
    "TLSError",
    "Timeout",
    "Transaction",
    "URLError",
    "Unconfirmed",
    "Unroutable",
    "__version__",
    "spawn_worker",
]
