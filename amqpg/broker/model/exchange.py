"""Exchanges, and the bindings that lead from them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from amqpg.broker.model.arguments import Arguments
from amqpg.broker.model.matching import MATCHERS
from amqpg.broker.model.refusal import Refusal, describe
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec
from amqpg.codec.replies import Reply
from amqpg.codec.tables import encode_table

if TYPE_CHECKING:
    from amqpg.broker.model.queue import Queue

BindingKey = tuple[bool, str, str, bytes]


def binding_key(spec: BindingSpec) -> BindingKey:
    """What tells the bindings of one exchange apart. The order of arguments does not."""
    arguments = encode_table(dict(sorted(spec.arguments.items())))
    return spec.to_exchange, spec.destination, spec.routing_key, arguments


class Exchange:
    __slots__ = ("alternate", "bindings", "deleted", "incoming", "matcher", "spec")

    def __init__(self, spec: ExchangeSpec) -> None:
        if spec.type not in MATCHERS:
            raise Refusal(Reply.PRECONDITION_FAILED, f"unknown exchange type '{spec.type}'")
        self.spec = spec
        self.deleted = False
        self.matcher = MATCHERS[spec.type]()
        arguments = Arguments(spec.arguments, str(self))
        self.alternate = arguments.exchange_name("alternate-exchange")
        #: For a moment after a queue or an exchange is deleted, bindings to it may linger here.
        self.bindings: dict[BindingKey, Binding] = {}
        #: The bindings that lead to it.
        self.incoming: set[Binding] = set()

    def __str__(self) -> str:
        return describe("exchange", self.spec.name, self.spec.vhost)

    def is_in_use(self) -> bool:
        return any(not binding.destination.deleted for binding in self.bindings.values())


class Binding:
    __slots__ = ("destination", "key", "source", "spec")

    def __init__(self, spec: BindingSpec, source: Exchange, destination: Exchange | Queue) -> None:
        self.spec = spec
        self.key = binding_key(spec)
        self.source = source
        self.destination = destination

    @property
    def survives_restart(self) -> bool:
        end = self.destination
        durable = end.spec.durable if isinstance(end, Exchange) else end.spec.survives_restart
        return durable and self.source.spec.durable

    def attach(self) -> None:
        self.source.matcher.add(self)  # first, since it may refuse
        self.source.bindings[self.key] = self
        self.destination.incoming.add(self)

    def detach(self) -> None:
        self.source.matcher.remove(self)
        del self.source.bindings[self.key]
        self.destination.incoming.remove(self)
