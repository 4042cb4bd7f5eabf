"""The x-consistent-hash exchange: each key goes to one binding, chosen by weight.

A key falls into one of many slots. For each slot every destination draws a lot from its own name
and weight, and the lowest wins (rendezvous hashing). So the choice depends on nothing but the
bindings that exist, and a change moves only the keys that it gives to or takes from its own queue.
The functions here decide where users' keys go, so they must not change between releases.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Sequence
from datetime import datetime
from hashlib import blake2b
from math import log
from typing import Any, Generic, Protocol, TypeVar

from amqpg.broker.model.arguments import Arguments
from amqpg.broker.model.pausing import Pause
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.storage import BindingSpec
from amqpg.codec.properties import Properties
from amqpg.codec.replies import Reply

_SLOT_BYTES = 2
#: With more destinations than this, each slot's winner is remembered.
_FEW = 16
_MASK = 2**64 - 1


class _Destination(Protocol):
    deleted: bool


class _Binding(Protocol):
    spec: BindingSpec

    @property
    def destination(self) -> _Destination: ...


B = TypeVar("B", bound=_Binding)


class HashSource:
    """The header or the property that an exchange hashes in place of the routing key."""

    def __init__(self, header: str | None, property: str | None) -> None:
        self._header = header
        self._property = property

    @classmethod
    def of(cls, arguments: Arguments) -> HashSource | None:
        header, property = (
            arguments.typed("hash-header", str),
            arguments.typed("hash-property", str),
        )
        if header is not None and property is not None:
            text = "hash-header and hash-property are mutually exclusive"
            raise Refusal(Reply.PRECONDITION_FAILED, text)
        if property not in (None, "correlation_id", "message_id", "timestamp"):
            raise Refusal(Reply.PRECONDITION_FAILED, f"Unsupported property: {property}")
        return None if header is None and property is None else cls(header, property)

    def key(self, properties: Properties) -> str:
        """Messages that lack it all have the same key."""
        if self._property is not None:
            return _text(getattr(properties, self._property))
        return _text((properties.headers or {}).get(str(self._header)))


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return str(int(value.timestamp()) if isinstance(value, datetime) else value)


class ConsistentHash(Generic[B]):
    def __init__(self) -> None:
        #: By the destination's seed. As in RabbitMQ, only the first binding to each counts.
        self._bindings: dict[int, dict[B, int]] = {}
        #: Seed, weight and binding. It is made anew after a change, as is `_winners`.
        self._entrants: list[tuple[int, int, B]] | None = None
        #: For each slot, one more than its winner's index, or 0.
        self._winners = array("I")

    def add(self, binding: B) -> None:
        weight = _weight(binding.spec.routing_key)
        self._bindings.setdefault(_seed(binding), {})[binding] = weight
        self._entrants = None

    def remove(self, binding: B) -> None:
        seed = _seed(binding)
        del self._bindings[seed][binding]
        if not self._bindings[seed]:
            del self._bindings[seed]
        self._entrants = None

    def match(
        self, key: str, headers: dict[str, Any], more_keys: Sequence[str], pause: Pause
    ) -> Iterable[B]:
        slot = _digest(key, _SLOT_BYTES)
        winner = self._winner(slot)
        if winner is not None and winner.destination.deleted:  # and its binding lingers
            self._entrants = None
            winner = self._winner(slot)
        return () if winner is None else (winner,)

    def _winner(self, slot: int) -> B | None:
        if self._entrants is None:
            self._enter()
        entrants = self._entrants
        if not entrants:
            return None
        if self._winners and self._winners[slot]:
            return entrants[self._winners[slot] - 1][2]
        spread = _digest(str(slot), 8)
        lots = [_lot(seed ^ spread) / weight for seed, weight, _ in entrants]
        at = lots.index(min(lots))
        if self._winners:
            self._winners[slot] = at + 1
        return entrants[at][2]

    def _enter(self) -> None:
        self._entrants = []
        for seed, weights in self._bindings.items():
            for binding, weight in weights.items():
                if not binding.destination.deleted:
                    self._entrants.append((seed, weight, binding))
                    break
        self._winners = array("I", [0]) * (256**_SLOT_BYTES if len(self._entrants) > _FEW else 0)


def _weight(key: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]+", key):
        raise Refusal(Reply.PRECONDITION_FAILED, f"The binding key must be an integer: '{key}'")
    if int(key) < 1:
        raise Refusal(Reply.PRECONDITION_FAILED, "The binding key must be greater than 0")
    return int(key)


def _seed(binding: _Binding) -> int:
    spec = binding.spec
    return _digest(f"{'exchange' if spec.to_exchange else 'queue'} {spec.destination}", 8)


def _digest(text: str, size: int) -> int:
    digest = blake2b(text.encode("utf-8", "surrogateescape"), digest_size=size).digest()
    return int.from_bytes(digest, "little")


def _lot(bits: int) -> float:
    """An exponentially distributed number. The lowest of several, each divided by a weight, is
    any given one in proportion to its weight."""
    bits = bits * 0x9E3779B97F4A7C15 & _MASK
    bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93 & _MASK
    return -log((bits + 1) / 2**64)
