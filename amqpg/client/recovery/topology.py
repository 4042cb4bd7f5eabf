"""The record of what a Connection declared and bound, which recovery replays.

It forgets whatever the broker does, as far as this side can tell: what was deleted or unbound,
an auto-delete queue with its last consumer, an auto-delete exchange with its last binding, and a
queue whose `x-expires` has run out.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from amqpg.codec import methods
from amqpg.codec.method import Method
from amqpg.codec.tables import encode_table, split_table


@dataclass(eq=False, repr=False)
class Entity:
    """A queue or an exchange. All that refers to it follows when recovery changes its name."""

    name: str
    is_queue: bool
    #: None if we only use it. A server-named queue's declaration has no name.
    declaration: methods.QueueDeclare | methods.ExchangeDeclare | None = None
    incoming: dict[Binding, None] = field(default_factory=dict)
    outgoing: dict[Binding, None] = field(default_factory=dict)
    consumers: int = 0
    last_used: float = field(default_factory=monotonic)

    @property
    def is_exclusive(self) -> bool:
        return isinstance(self.declaration, methods.QueueDeclare) and self.declaration.exclusive

    @property
    def is_auto_delete(self) -> bool:
        return self.declaration is not None and self.declaration.auto_delete

    def argument(self, name: str) -> Any:
        """An argument of our declaration, or None."""
        value = self.declaration.arguments.get(name) if self.declaration else None
        return None if value is None else value.decode()


@dataclass(frozen=True)
class Binding:
    source: Entity
    destination: Entity
    routing_key: str
    #: Encoded with sorted keys, so that equal tables are equal here.
    arguments: bytes

    def method(self) -> Method:
        bind: Callable[..., Method] = (
            methods.QueueBind if self.destination.is_queue else methods.ExchangeBind
        )
        arguments = split_table(self.arguments)[0]
        return bind(self.destination.name, self.source.name, self.routing_key, arguments=arguments)


class Queue:
    """A declared queue. The counts are those at the time of the declaration."""

    __slots__ = ("_entity", "message_count", "consumer_count")

    def __init__(self, entity: Entity, message_count: int, consumer_count: int) -> None:
        self._entity = entity
        self.message_count = message_count
        self.consumer_count = consumer_count

    @property
    def name(self) -> str:
        """The current name. A server-named queue gets a new one when it is recovered."""
        return self._entity.name

    def __repr__(self) -> str:
        counts = f"{self.message_count} messages, {self.consumer_count} consumers"
        return f"<Queue {self.name!r}: {counts}>"


def name_of(queue: Queue | str) -> str:
    if isinstance(queue, Queue):
        return queue.name
    # To a broker, no name means the last queue that anyone declared on the wire channel.
    if not isinstance(queue, str) or not queue:
        raise ValueError(f"a queue is given by its name or as a Queue, not as {queue!r}")
    return queue


def freeze(arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """A checked copy of `arguments`, which the caller's later changes do not reach."""
    return {} if arguments is None else split_table(encode_table(arguments, "arguments"))[0]


class Topology:
    def __init__(self, on_exchange_gone: Callable[[str], None]) -> None:
        self.exchanges: dict[str, Entity] = {}
        self.queues: dict[str, Entity] = {}
        self._on_exchange_gone = on_exchange_gone
        self._next_pruning = 64

    def __contains__(self, item: Entity | Binding) -> bool:
        if isinstance(item, Binding):
            return item in item.source.outgoing
        return self._table(item.is_queue).get(item.name) is item

    # Declarations

    def add(self, name: str, declaration: methods.QueueDeclare | methods.ExchangeDeclare) -> Entity:
        if len(self.queues) >= self._next_pruning:
            self.forget_expired()
        entity = self._entity(name, isinstance(declaration, methods.QueueDeclare))
        entity.declaration = declaration
        entity.last_used = monotonic()
        return entity

    def use_queue(self, name: str) -> Entity:
        """Note a get or a passive declare. The entity is recorded only if it was already."""
        entity = self.queues.get(name) or Entity(name, True)
        entity.last_used = monotonic()
        return entity

    def rename(self, entity: Entity, name: str) -> None:
        del self.queues[entity.name]
        entity.name = name
        self.queues[name] = entity

    def delete(self, name: str, *, is_queue: bool) -> None:
        entity = self._table(is_queue).get(name)
        if entity is not None:
            self._delete([entity])
        elif not is_queue:
            self._on_exchange_gone(name)

    def forget_expired(self) -> None:
        now = monotonic()
        for entity in list(self.queues.values()):
            expires = entity.argument("x-expires")
            if expires and not entity.consumers and now - entity.last_used > expires / 1000:
                self._delete([entity])
        self._next_pruning = max(64, 2 * len(self.queues))  # doubling keeps the cost linear

    # Bindings

    def bind(self, source: str, target: str, is_queue: bool, key: str, table: Any) -> None:
        binding = self._binding(source, target, is_queue, key, table)
        binding.source.outgoing[binding] = binding.destination.incoming[binding] = None

    def unbind(self, source: str, target: str, is_queue: bool, key: str, table: Any) -> None:
        binding = self._binding(source, target, is_queue, key, table)
        if binding in self:
            self._delete(self._unlink(binding))
        self._forget_if_unused(binding.source)
        self._forget_if_unused(binding.destination)

    def _binding(self, source: str, target: str, is_queue: bool, key: str, table: Any) -> Binding:
        arguments = encode_table(dict(sorted(table.items())))
        return Binding(self._entity(source, False), self._entity(target, is_queue), key, arguments)

    # Consumers

    def add_consumer(self, queue: str) -> Entity:
        entity = self._entity(queue, True)
        entity.consumers += 1
        return entity

    def remove_consumer(self, entity: Entity, *, subscribed: bool) -> None:
        """`subscribed` says whether the broker ever knew of the consumer."""
        entity.consumers -= 1
        entity.last_used = monotonic()
        if subscribed and entity.is_auto_delete and not entity.consumers:
            self._delete([entity])
        self._forget_if_unused(entity)

    # Forgetting

    def _delete(self, doomed: list[Entity]) -> None:
        while doomed:
            entity = doomed.pop()
            entity.declaration = None
            for binding in {**entity.incoming, **entity.outgoing}:
                doomed += self._unlink(binding)
            self._forget_if_unused(entity)
            if not entity.is_queue:
                self._on_exchange_gone(entity.name)

    def _unlink(self, binding: Binding) -> list[Entity]:
        """Remove a binding, and return the exchange that goes with it, if one does."""
        source = binding.source
        del source.outgoing[binding], binding.destination.incoming[binding]
        self._forget_if_unused(source)
        self._forget_if_unused(binding.destination)
        return [source] if source.is_auto_delete and not source.outgoing else []

    def _forget_if_unused(self, entity: Entity) -> None:
        in_use = entity.declaration or entity.incoming or entity.outgoing or entity.consumers
        if not in_use and entity in self:
            del self._table(entity.is_queue)[entity.name]

    def _entity(self, name: str, is_queue: bool) -> Entity:
        return self._table(is_queue).setdefault(name, Entity(name, is_queue))

    def _table(self, is_queue: bool) -> dict[str, Entity]:
        return self.queues if is_queue else self.exchanges
