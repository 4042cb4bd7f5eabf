"""The ways in which an exchange picks bindings for a message.

Each keeps an index, so that bindings which have nothing in common with a message cost it nothing.
"""

from __future__ import annotations

import random
from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Protocol
from zlib import crc32

from amqpg.broker.model.pausing import STEPS_PER_PAUSE, Pause, no_pause
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.topics import Topic
from amqpg.codec.replies import Reply

if TYPE_CHECKING:
    from amqpg.broker.model.exchange import Binding

_Keys = Sequence[str]
_Headers = dict[str, Any]


class Matcher(Protocol):
    def add(self, binding: Binding) -> None: ...

    def remove(self, binding: Binding) -> None: ...

    def match(
        self, key: str, headers: _Headers, more_keys: _Keys, pause: Pause
    ) -> Iterable[Binding]:
        """The bindings that take a message. `more_keys` are those of CC and BCC."""


class Fanout:
    def __init__(self) -> None:
        self._bindings: dict[Binding, None] = {}

    def add(self, binding: Binding) -> None:
        self._bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._bindings[binding]

    def match(
        self, key: str, headers: _Headers, more_keys: _Keys, pause: Pause
    ) -> Iterable[Binding]:
        return self._bindings


class LocalRandom(Fanout):
    """Any one binding."""

    def match(
        self, key: str, headers: _Headers, more_keys: _Keys, pause: Pause
    ) -> Iterable[Binding]:
        bindings = [each for each in self._bindings if not each.destination.deleted]
        return [self._choose(bindings, key)] if bindings else []

    def _choose(self, bindings: list[Binding], key: str) -> Binding:
        return random.choice(bindings)


class ModulusHash(LocalRandom):
    """One binding: the same for a key, across restarts too, while the bindings stay the same."""

    def _choose(self, bindings: list[Binding], key: str) -> Binding:
        bindings.sort(key=lambda binding: binding.key)
        return bindings[crc32(key.encode("utf-8", "surrogateescape")) % len(bindings)]


class Direct:
    def __init__(self) -> None:
        self._by_key: dict[str, dict[Binding, None]] = {}

    def add(self, binding: Binding) -> None:
        self._by_key.setdefault(binding.spec.routing_key, {})[binding] = None

    def remove(self, binding: Binding) -> None:
        key = binding.spec.routing_key
        del self._by_key[key][binding]
        if not self._by_key[key]:
            del self._by_key[key]

    def match(
        self, key: str, headers: _Headers, more_keys: _Keys, pause: Pause
    ) -> Iterable[Binding]:
        if not more_keys:
            return self._by_key.get(key, ())
        keys = dict.fromkeys((key, *more_keys))
        return [binding for each in keys for binding in self._by_key.get(each, ())]


class _Trie:
    """Bindings, each at the end of a path of steps."""

    __slots__ = ("bindings", "children")

    def __init__(self) -> None:
        self.children: dict[Any, _Trie] = {}
        self.bindings: dict[Binding, None] = {}

    def add(self, path: Iterable[Hashable], binding: Binding) -> None:
        branch = self
        for step in path:
            if step not in branch.children:
                branch.children[step] = _Trie()
            branch = branch.children[step]
        branch.bindings[binding] = None

    def remove(self, path: Iterable[Hashable], binding: Binding) -> None:
        branch, parents = self, []
        for step in path:
            parents.append((branch, step))
            branch = branch.children[step]
        del branch.bindings[binding]
        while parents and not branch.bindings and not branch.children:
            branch, step = parents.pop()
            del branch.children[step]


class Headers:
    """A trie of conditions, each a name with a value, or with None if any value will do.

    An `all` binding is one path through all its conditions. An `any` binding has a path for each.
    """

    _MODES = ("all", "any", "all-with-x", "any-with-x")

    def __init__(self) -> None:
        self._root = _Trie()

    def add(self, binding: Binding) -> None:
        for path in self._paths(binding.spec.arguments):
            self._root.add(path, binding)

    def remove(self, binding: Binding) -> None:
        for path in self._paths(binding.spec.arguments):
            self._root.remove(path, binding)

    def _paths(self, arguments: _Headers) -> list[list[Hashable]]:
        mode = arguments.get("x-match", "all")
        if mode not in self._MODES:
            text = f"Invalid x-match field {mode!r}; expected all, any, all-with-x, or any-with-x"
            raise Refusal(Reply.PRECONDITION_FAILED, text)
        conditions: list[Hashable] = [
            (name, _comparable(arguments[name]))
            for name in sorted(arguments)
            if name != "x-match" and (mode.endswith("-x") or not name.startswith("x-"))
        ]
        return [conditions] if mode.startswith("all") else [[each] for each in conditions]

    def match(
        self, key: str, headers: _Headers, more_keys: _Keys = (), pause: Pause = no_pause
    ) -> Iterable[Binding]:
        met: dict[Hashable, None] = {}
        for name, value in headers.items():
            met[name, None] = met[name, _comparable(value)] = None
        found = [self._root]
        for steps, branch in enumerate(found, 1):  # it grows
            found += [branch.children[each] for each in branch.children.keys() & met.keys()]
            if not steps % STEPS_PER_PAUSE:
                pause()
        return [binding for branch in found for binding in branch.bindings]


def _comparable(value: Any) -> Any:
    """A key that is equal for the values that RabbitMQ takes for equal.

    Text equals its bytes, and an integer the same float. A boolean or a decimal equals only its
    own kind.
    """
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, list):
        return list, *map(_comparable, value)
    if isinstance(value, dict):
        return frozenset((name, _comparable(item)) for name, item in value.items())
    if isinstance(value, (bool, Decimal)) or value != value:  # NaN could not be found to unbind
        return type(value), str(value)
    return value


MATCHERS: dict[str, type[Matcher]] = {
    "direct": Direct,
    "fanout": Fanout,
    "topic": Topic,
    "headers": Headers,
    "x-local-random": LocalRandom,
    "x-modulus-hash": ModulusHash,
}
