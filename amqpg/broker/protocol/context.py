"""What all the connections of one broker share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from amqpg.broker.alarms import Alarms
from amqpg.broker.auth import Gate
from amqpg.broker.model.services import Services
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.settings import Settings

if TYPE_CHECKING:
    from amqpg.broker.protocol.connection import Connection


@dataclass
class Context:
    settings: Settings
    gate: Gate
    services: Services
    alarms: Alarms
    vhosts: dict[str, VirtualHost] = field(default_factory=dict)
    #: Every accepted socket by its id, and how many of them have opened a virtual host.
    connections: dict[int, Connection] = field(default_factory=dict)
    opened: int = 0
    ids: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    #: Once set, the model stays as it is: a restart must not look like consumers leaving.
    stopping: bool = False
