"""What all the connections of one broker share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from amqpg.broker.access.control import AccessControl
from amqpg.broker.access.quotas import Quotas
from amqpg.broker.alarms import Alarms
from amqpg.broker.bounded_log import BoundedLog
from amqpg.broker.model.message import Message
from amqpg.broker.model.services import Services
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.protocol.arrivals import Arrivals
from amqpg.broker.settings import Settings

if TYPE_CHECKING:
    from amqpg.broker.protocol.client import Client

#: Takes a direct reply and its responder, and returns the publish's outcome.
DeliverReply = Callable[[Message, "Client"], int]


@dataclass
class Context:
    settings: Settings
    access: AccessControl
    services: Services
    alarms: Alarms
    #: Whether a new client would find no place now.
    is_full: Callable[[], bool]
    quotas: Quotas
    arrivals: Arrivals
    #: Hears the size of each read, since a fast publisher fills memory between two measurements.
    count_read: Callable[[int], None]
    log: BoundedLog = field(default_factory=BoundedLog)
    vhosts: dict[str, VirtualHost] = field(default_factory=dict)
    #: Direct reply-to consumers, by virtual host and routing key.
    callers: dict[tuple[str, str], DeliverReply] = field(default_factory=dict)
    #: How many connections have opened a virtual host.
    opened: int = 0
    ids: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    #: Once set, the model stays as it is: a restart must not look like consumers leaving.
    stopping: bool = False
