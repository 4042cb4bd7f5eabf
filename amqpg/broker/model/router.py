"""From an exchange and a routing key to the queues that take the message."""

from __future__ import annotations

from typing import TYPE_CHECKING

from amqpg.broker.model.delays import delay_of
from amqpg.broker.model.exchange import Exchange
from amqpg.broker.model.message import Message
from amqpg.broker.model.pausing import Pause, no_pause
from amqpg.codec.properties import Properties, decode_header
from amqpg.codec.tables import Encoded

if TYPE_CHECKING:
    from amqpg.broker.model.queue import Queue

# The cache holds this many routes, and two more for each queue, so that a publisher going round all
# the queues finds them there. A route to many queues counts as several.
_SPARE_ROUTES = 4096
_QUEUES_PER_ROUTE = 32
_UNREAD = Properties()


def routing_keys(value: Encoded | None) -> list[str]:
    """The keys in a CC or BCC header."""
    keys = value.decode() if value else None
    return [key for key in keys if isinstance(key, str)] if isinstance(keys, list) else []


class Route:
    """What routing found for one address. It holds until the topology changes."""

    __slots__ = ("address", "exchange", "key", "queues", "traffic", "version")

    def __init__(self, address: bytes, exchange: Exchange, key: str, version: int) -> None:
        self.address = address
        self.exchange = exchange
        self.traffic = exchange.traffic
        self.key = key
        self.version = version
        #: None until it is known, and for ever if it differs from message to message.
        self.queues: list[Queue] | None = None


class Router:
    __slots__ = ("_exchanges", "_queues", "_routes", "_weight", "version")

    def __init__(self, exchanges: dict[str, Exchange], queues: dict[str, Queue]) -> None:
        self._exchanges = exchanges
        self._queues = queues
        self._routes: dict[bytes, Route] = {}
        self._weight = 0
        self.version = 0

    def forget_routes(self) -> None:
        """Call on every change of topology."""
        self._routes.clear()
        self._weight = 0
        self.version += 1

    def route(self, address: bytes) -> Route | None:
        """The route for a message's `address`, or None if its exchange does not exist."""
        route = self._routes.get(address)
        if route is None:
            middle = 1 + address[0]
            exchange = self._exchanges.get(address[1:middle].decode("utf-8", "surrogateescape"))
            if exchange is None:
                return None
            if self._weight >= _SPARE_ROUTES + 2 * len(self._queues):
                self.forget_routes()
            self._weight += 1
            key = address[middle + 1 :].decode("utf-8", "surrogateescape")
            route = self._routes[address] = Route(address, exchange, key, self.version)
        return route

    def find(
        self, route: Route, message: Message, more_keys: list[str], pause: Pause = no_pause
    ) -> list[Queue]:
        """Each queue that the message reaches, once. `more_keys` are those of CC and BCC."""
        if route.queues is not None and not more_keys:
            return route.queues
        properties = _UNREAD
        repeatable = not more_keys
        found: dict[Queue, None] = {}
        exchanges = [route.exchange]
        seen = {route.exchange}
        for exchange in exchanges:  # grows as bindings lead to further exchanges
            repeatable &= exchange.is_repeatable
            if exchange.reads_properties and properties is _UNREAD:
                properties = decode_header(message.header)[1]
            for destination in self._destinations(
                exchange, route.key, more_keys, properties, pause
            ):
                if not isinstance(destination, Exchange):
                    found[destination] = None
                elif destination not in seen:
                    seen.add(destination)
                    exchanges.append(destination)
            if len(exchanges) > 1:
                pause()
        queues = [queue for queue in found if not queue.deleted]  # as one may be, after a pause
        if repeatable:
            route.queues = queues
            self._weight += len(queues) // _QUEUES_PER_ROUTE
        return queues

    def find_from(
        self, name: str, message: Message, more_keys: list[str], pause: Pause
    ) -> list[Queue]:
        """Route on from an exchange that has held the message, if that still exists."""
        exchange = self._exchanges.get(name)
        if exchange is None:
            return []
        route = Route(message.address, exchange, message.routing_key, -1)
        return self.find(route, message, more_keys, pause)

    def _destinations(
        self,
        exchange: Exchange,
        key: str,
        more_keys: list[str],
        properties: Properties,
        pause: Pause,
    ) -> list[Exchange | Queue]:
        if not exchange.spec.name:
            return [self._queues[name] for name in (key, *more_keys) if name in self._queues]
        if exchange.reads_properties:
            if exchange.waiting is not None and delay_of(properties.headers):
                return [exchange.waiting]
            if exchange.hash_source is not None:
                key = exchange.hash_source.key(properties)
        bindings = exchange.matcher.match(key, properties.headers or {}, more_keys, pause)
        matched = [b.destination for b in bindings if not b.destination.deleted]
        if not matched and exchange.alternate in self._exchanges:
            matched.append(self._exchanges[exchange.alternate])
        return matched
