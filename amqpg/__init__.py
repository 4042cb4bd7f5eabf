"""An AMQP 0-9-1 client for gevent and for threads. The broker is in `amqpg.broker`.

Importing this patches nothing, starts nothing and opens no socket.

PYTEST_DONT_REWRITE: otherwise pytest, which finds our plugin, warns if this was imported first.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# `as` tells type checkers that a name is public.
from amqpg.errors import AccessRefused as AccessRefused
from amqpg.errors import AuthenticationError as AuthenticationError
from amqpg.errors import ChannelError as ChannelError
from amqpg.errors import Closed as Closed
from amqpg.errors import ConnectError as ConnectError
from amqpg.errors import ConnectionLost as ConnectionLost
from amqpg.errors import DecodeError as DecodeError
from amqpg.errors import EncodeError as EncodeError
from amqpg.errors import Error as Error
from amqpg.errors import Nacked as Nacked
from amqpg.errors import NotFound as NotFound
from amqpg.errors import NotSent as NotSent
from amqpg.errors import PreconditionFailed as PreconditionFailed
from amqpg.errors import ProtocolError as ProtocolError
from amqpg.errors import PublishError as PublishError
from amqpg.errors import ResourceLocked as ResourceLocked
from amqpg.errors import Timeout as Timeout
from amqpg.errors import TLSError as TLSError
from amqpg.errors import Unconfirmed as Unconfirmed
from amqpg.errors import Unroutable as Unroutable
from amqpg.errors import URLError as URLError
from amqpg.version import __version__ as __version__

if TYPE_CHECKING:
    from amqpg.client.channel import Channel as Channel
    from amqpg.client.connection import Connection as Connection
    from amqpg.client.consuming.batches import Batches as Batches
    from amqpg.client.consuming.consumer import Consumer as Consumer
    from amqpg.client.consuming.delivery import Delivery as Delivery
    from amqpg.client.consuming.on_error import OnError as OnError
    from amqpg.client.message import Message as Message
    from amqpg.client.message import Returned as Returned
    from amqpg.client.publishing.confirmation import Confirmation as Confirmation
    from amqpg.client.recovery.topology import Queue as Queue
    from amqpg.client.settings import Backoff as Backoff
    from amqpg.client.tls import TLS as TLS
    from amqpg.client.transaction import Transaction as Transaction
    from amqpg.codec.properties import Properties as Properties
    from amqpg.net.hub import Signal as Signal
    from amqpg.net.hub import spawn_worker as spawn_worker
    from amqpg.service import Health as Health
    from amqpg.service import Service as Service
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
    _ERRORS = [name for name, value in globals().copy().items() if isinstance(value, type)]
    __all__ = ["__version__", *_ERRORS, *_MODULES]

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'amqpg' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"amqpg.{_MODULES[name]}"), name)
        return value

    def __dir__():
        return __all__
