"""What all the connections of one broker share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from amqpg.broker.access.control import AccessControl
from amqpg.broker.alarms import Alarms
from amqpg.broker.model.services import Services
from amqpg.broker.model.vhost import VirtualHost
from amqpg.broker.settings import Settings


@dataclass
class Context:
    settings: Settings
    access: AccessControl
    services: Services
    alarms: Alarms
    vhosts: dict[str, VirtualHost] = field(default_factory=dict)
    #: How many connections have opened a virtual host.
    opened: int = 0
    ids: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    #: Once set, the model stays as it is: a restart must not look like consumers leaving.
    stopping: bool = False
