"""Policies: which one applies to a queue or an exchange, and what it makes of their arguments."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from amqpg.broker.model.arguments import MAX_TTL, UNLIMITED, QueueOptions
from amqpg.broker.model.patterns import compile_pattern
from amqpg.broker.model.registry import POLICIES, Registry

log = logging.getLogger("amqpg.broker")

#: For each value of `apply-to`, what it covers.
TARGETS = {
    "all": ("exchange", "classic", "quorum"),
    "exchanges": ("exchange",),
    "queues": ("classic", "quorum"),
    "classic_queues": ("classic",),
    "quorum_queues": ("quorum",),
    "streams": (),
}

_OF_STREAMS = {"max-age", "stream-max-segment-size-bytes", "initial-cluster-size"}
#: As in RabbitMQ, a policy with a key that is meant for another type of queue passes this one over.
_FOREIGN_KEYS = {
    "exchange": set(),
    "classic": {*_OF_STREAMS, "delivery-limit", "dead-letter-strategy"},
    "quorum": {*_OF_STREAMS, "queue-mode", "ha-mode", "queue-master-locator"},
}

_Entry = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Policy:
    """The policy and the operator policy that apply to something, and their keys merged."""

    name: str | None = None
    operator_name: str | None = None
    definition: Mapping[str, Any] = field(default_factory=dict)

    def applied_to(self, declared: QueueOptions, arguments: Mapping[str, Any]) -> QueueOptions:
        """Of two numbers the lower holds. Otherwise an argument comes before the policy.

        The one exception is RabbitMQ's too: a quorum queue's overflow follows the policy.
        """
        if not self.definition:
            return declared
        keys = self.definition

        def lower(key: str, own: int, none: int = UNLIMITED, most: int = UNLIMITED) -> int:
            value: int = keys.get(key, -1)
            return own if value < 0 else min(value, most if own == none else own)

        def either(key: str, own: Any) -> Any:
            return own if f"x-{key}" in arguments else keys.get(key, own)

        overflow = either("overflow", declared.overflow)
        return replace(
            declared,
            message_ttl=lower("message-ttl", declared.message_ttl, -1, MAX_TTL),
            expires=lower("expires", declared.expires, 0, MAX_TTL),
            max_length=lower("max-length", declared.max_length),
            max_bytes=lower("max-length-bytes", declared.max_bytes),
            delivery_limit=lower("delivery-limit", declared.delivery_limit),
            consumer_timeout=lower("consumer-timeout", declared.consumer_timeout, 0, MAX_TTL),
            overflow=keys.get("overflow", overflow) if declared.quorum else overflow,
            dead_letter_exchange=either("dead-letter-exchange", declared.dead_letter_exchange),
            dead_letter_key=either("dead-letter-routing-key", declared.dead_letter_key),
        )


NO_POLICY = Policy()


class Policies:
    """One virtual host's policies, as of the last `refresh`."""

    def __init__(self, registry: Registry, vhost: str) -> None:
        self._registry = registry
        self._vhost = vhost
        #: The users' and the operators', each with the highest priority first.
        self._ranked: list[list[_Entry]] = [[], []]
        self._merged: dict[tuple[str | None, str | None], Policy] = {}
        self.refresh()

    def refresh(self) -> bool:
        """Return whether they have changed."""
        ranked = [
            sorted(
                (definition.entry for definition in self._registry.find(section, self._vhost)),
                key=lambda entry: (-entry["priority"], entry["name"]),
            )
            for section in POLICIES
        ]
        if ranked == self._ranked:
            return False
        self._ranked, self._merged = ranked, {}
        return True

    def matching(self, name: str, kind: str) -> Policy:
        """`kind` is "exchange", "classic" or "quorum"."""
        users = _first(self._ranked[0], name, kind)
        operators = {} if kind == "exchange" else _first(self._ranked[1], name, kind)
        if not users and not operators:
            return NO_POLICY
        names = users.get("name"), operators.get("name")
        if names not in self._merged:
            keys = _merge(users.get("definition", {}), operators.get("definition", {}))
            self._merged[names] = Policy(*names, keys)
        return self._merged[names]


def _first(ranked: list[_Entry], name: str, kind: str) -> _Entry:
    for entry in ranked:
        try:
            suits = _FOREIGN_KEYS[kind].isdisjoint(entry["definition"])
            applies = suits and kind in TARGETS[entry["apply-to"]]
            if applies and compile_pattern(entry["pattern"]).is_found_in(name):
                return entry
        except TimeoutError:
            text = "policy %r does not apply to %r, because its pattern backtracks too much"
            log.error(text, entry["name"], name)
    return {}


def _merge(users: _Entry, operators: _Entry) -> dict[str, Any]:
    """An operator's number is a ceiling. A negative one, which means no limit, is the highest."""
    merged = {**users, **operators}
    for key in users.keys() & operators.keys() - {"queue-version"}:
        both = users[key], operators[key]
        if all(type(value) is int for value in both):
            merged[key] = max(both) if min(both) < 0 else min(both)
    return merged
