"""From an exchange and a routing key to the queues that take the message."""

from __future__ import annotations

from typing import Any

from amqpg.broker.model.delays import delay_of
from amqpg.broker.model.exchange import Exchange
from amqpg.broker.model.message import Message
from amqpg.broker.model.pausing import Pause, no_pause, paced
from amqpg.broker.model.queue import Queue
from amqpg.codec.properties import Properties, decode_header
from amqpg.codec.tables import Encoded

# The cache holds this many routes, and two more for each queue, so that a publisher going round all
# the queues finds them there. A route to many queues counts as several.
_SPARE_ROUTES = 4096
_QUEUES_PER_ROUTE = 32
# A full cache takes no more, until it has missed this many times as often as it has room. So keys
# that never repeat pay for filling it only now and then, and it still follows keys that change.
_MISSES_PER_ROUTE = 32
_UNREAD = Properties()
_NO_HEADERS: dict[str, Any] = {}


def routing_keys(value: Encoded | None) -> list[str]:
    """The keys in a CC or BCC header."""
    keys = value.decode() if value else None
    return [key for key in keys if isinstance(key, str)] if isinstance(keys, list) else []


class Route:
    """What routing found for one address. It holds until the topology changes."""

    __slots__ = ("address", "exchange", "key", "queues", "version")

    address: bytes
    exchange: Exchange
    key: str
    version: int
    #: None until it is known, and for ever if it differs from message to message.
    queues: list[Queue] | None


def _new_route(address: bytes, exchange: Exchange, version: int) -> Route:
    route = Route.__new__(Route)  # compiled, it spares the packing of arguments for `__init__`
    route.address, route.exchange, route.version, route.queues = address, exchange, version, None
    start = 2 + address[0]
    route.key = address[start:].decode("utf-8", "surrogateescape")
    return route


class Router:
    __slots__ = (
        "_exchanges",
        "_last_exchange",
        "_last_name",
        "_misses",
        "_queues",
        "_routes",
        "_weight",
        "version",
    )

    def __init__(self, exchanges: dict[str, Exchange], queues: dict[str, Queue]) -> None:
        self._exchanges = exchanges
        self._queues = queues
        self._routes: dict[bytes, Route] = {}
        self._weight = 0
        self._misses = 0
        #: The exchange that was looked up last, and its name as an address begins with it.
        self._last_exchange: Exchange | None = None
        self._last_name = b""
        self.version = 0

    def forget_routes(self) -> None:
        """Call on every change of topology."""
        self._routes.clear()
        self._weight = self._misses = 0
        self._last_exchange = None
        self.version += 1

    def route(self, address: bytes) -> Route | None:
        """The route for a message's `address`, or None if its exchange does not exist."""
        route = self._routes.get(address)
        if route is not None:
            return route
        exchange = self._exchange_of(address)
        if exchange is None:
            return None
        room = _SPARE_ROUTES + 2 * len(self._queues)
        if self._misses >= _MISSES_PER_ROUTE * room:
            self.forget_routes()
        route = _new_route(address, exchange, self.version)
        if self._weight < room:
            self._weight += 1
            self._routes[address] = route
        else:
            self._misses += 1
        return route

    def _exchange_of(self, address: bytes) -> Exchange | None:
        if self._last_exchange is None or not address.startswith(self._last_name):
            self._last_name = name = address[: 1 + address[0]]
            self._last_exchange = self._exchanges.get(name[1:].decode("utf-8", "surrogateescape"))
        return self._last_exchange

    def find(
        self, route: Route, message: Message, more_keys: list[str], pause: Pause = no_pause
    ) -> list[Queue]:
        """Each queue that the message reaches, once. `more_keys` are those of CC and BCC."""
        if route.queues is not None and not more_keys:
            return route.queues
        exchange = route.exchange
        repeatable = exchange.is_repeatable and not more_keys
        properties = decode_header(message.header)[1] if exchange.reads_properties else _UNREAD
        found = self._destinations(exchange, route.key, more_keys, properties, pause)
        if len(found) > 1 or (found and not isinstance(found[0], Queue)):
            reached: dict[Any, None] = {exchange: None}
            for destination in found:  # grows as bindings lead to further exchanges
                if isinstance(destination, Queue):
                    reached[destination] = None
                elif destination not in reached:
                    reached[destination] = None
                    exchange = destination
                    repeatable &= exchange.is_repeatable
                    if exchange.reads_properties and properties is _UNREAD:
                        properties = decode_header(message.header)[1]
                    found += self._destinations(exchange, route.key, more_keys, properties, pause)
                    pause()
            # A queue may have been deleted during a pause.
            found = [each for each in reached if isinstance(each, Queue) and not _is_deleted(each)]
        if repeatable:
            route.queues = found
            self._weight += len(found) // _QUEUES_PER_ROUTE
        return found

    def find_from(
        self, name: str, message: Message, more_keys: list[str], pause: Pause
    ) -> list[Queue]:
        """Route on from an exchange that has held the message, if that still exists."""
        exchange = self._exchanges.get(name)
        if exchange is None:
            return []
        route = _new_route(message.address, exchange, -1)
        return self.find(route, message, more_keys, pause)

    def leading_to(self, name: str, pause: Pause) -> set[str]:
        """This exchange, and all from which bindings or alternates may take a message to it."""
        falling_back: dict[str, list[str]] = {}
        for exchange in paced(self._exchanges.values(), pause):
            if exchange.alternate is not None:
                falling_back.setdefault(exchange.alternate, []).append(exchange.spec.name)
        found, names = set(), [name]
        for each in names:  # grows as sources turn up
            if each not in found and each in self._exchanges:
                found.add(each)
                names += falling_back.get(each, ())
                names += [b.spec.source for b in paced(self._exchanges[each].incoming, pause)]
            pause()
        return found

    def _destinations(
        self,
        exchange: Exchange,
        key: str,
        more_keys: list[str],
        properties: Properties,
        pause: Pause,
    ) -> list[Any]:
        """Queues and exchanges, in a new list."""
        if exchange.is_default:
            return [self._queues[name] for name in (key, *more_keys) if name in self._queues]
        headers = _NO_HEADERS
        if exchange.reads_properties:
            headers = properties.headers or _NO_HEADERS
            if exchange.waiting is not None and delay_of(headers):
                return [] if exchange.waiting.deleted else [exchange.waiting]
            if exchange.hash_source is not None:
                key = exchange.hash_source.key(properties)
        matched = []
        for binding in exchange.matcher.match(key, headers, more_keys, pause):
            if not _is_deleted(binding.destination):
                matched.append(binding.destination)
        if not matched and exchange.alternate in self._exchanges:
            matched.append(self._exchanges[exchange.alternate])
        return matched


def _is_deleted(destination: Exchange | Queue) -> bool:
    if isinstance(destination, Queue):
        queue = destination  # compiled, a queue's field is read directly
        return queue.deleted
    return destination.deleted
