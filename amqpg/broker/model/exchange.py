"""Exchanges, and the bindings that lead from them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from amqpg.broker.model.arguments import DELAYED, Arguments
from amqpg.broker.model.consistent_hash import ConsistentHash, HashSource
from amqpg.broker.model.matching import MATCHERS, Matcher
from amqpg.broker.model.policies import NO_POLICY, Policy
from amqpg.broker.model.refusal import Refusal, describe
from amqpg.broker.model.storage import BindingSpec, ExchangeSpec
from amqpg.broker.model.traffic import Traffic
from amqpg.codec.replies import Reply
from amqpg.codec.tables import encode_table

if TYPE_CHECKING:
    from amqpg.broker.model.queue import Queue

_MATCHERS: dict[str, type[Matcher]] = {**MATCHERS, "x-consistent-hash": ConsistentHash}
EXCHANGE_TYPES = (*_MATCHERS, DELAYED)

BindingKey = tuple[bool, str, str, bytes]


def binding_key(spec: BindingSpec) -> BindingKey:
    """What tells the bindings of one exchange apart. The order of arguments does not."""
    arguments = encode_table(dict(sorted(spec.arguments.items())))
    return spec.to_exchange, spec.destination, spec.routing_key, arguments


def _routing_type(spec: ExchangeSpec) -> str:
    if spec.type == DELAYED:
        kind = spec.arguments.get("x-delayed-type")
        if not isinstance(kind, str) or kind not in _MATCHERS:
            text = "Invalid argument, 'x-delayed-type' must be an existing exchange type"
            raise Refusal(Reply.PRECONDITION_FAILED, text)
        return kind
    if spec.type not in _MATCHERS:
        raise Refusal(Reply.PRECONDITION_FAILED, f"unknown exchange type '{spec.type}'")
    return spec.type


class Exchange:
    __slots__ = (
        "alternate",
        "bindings",
        "deleted",
        "hash_source",
        "incoming",
        "is_default",
        "is_repeatable",
        "matcher",
        "policy",
        "reads_properties",
        "spec",
        "traffic",
        "waiting",
    )

    def __init__(self, spec: ExchangeSpec) -> None:
        self.spec = spec
        self.is_default = not spec.name
        self.deleted = False
        kind = _routing_type(spec)
        self.matcher = _MATCHERS[kind]()
        hashes = kind == "x-consistent-hash"
        self.hash_source = HashSource.of(Arguments(spec.arguments, str(self))) if hashes else None
        self.reads_properties = kind == "headers" or spec.type == DELAYED or bool(self.hash_source)
        #: Whether all messages with one routing key go the same way.
        self.is_repeatable = not self.reads_properties and kind != "x-local-random"
        self.traffic = Traffic()
        self.set_policy(NO_POLICY)
        #: What holds the delayed messages of an x-delayed-message exchange.
        self.waiting: Queue | None = None
        #: For a moment after a queue or an exchange is deleted, bindings to it may linger here.
        self.bindings: dict[BindingKey, Binding] = {}
        #: The bindings that lead to it.
        self.incoming: set[Binding] = set()

    def __str__(self) -> str:
        return describe("exchange", self.spec.name, self.spec.vhost)

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        own = Arguments(self.spec.arguments, str(self)).exchange_name("alternate-exchange")
        self.alternate = policy.definition.get("alternate-exchange") if own is None else own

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
