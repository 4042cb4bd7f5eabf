"""The four ways in which an exchange picks bindings for a message."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

from amqpg.broker.model.refusal import Refusal
from amqpg.codec.replies import Reply

if TYPE_CHECKING:
    from amqpg.broker.model.exchange import Binding


class Matcher(Protocol):
    def add(self, binding: Binding) -> None: ...

    def remove(self, binding: Binding) -> None: ...

    def match(self, key: str, headers: dict[str, Any]) -> Iterable[Binding]: ...


class Fanout:
    def __init__(self) -> None:
        self._bindings: dict[Binding, None] = {}

    def add(self, binding: Binding) -> None:
        self._bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._bindings[binding]

    def match(self, key: str, headers: dict[str, Any]) -> Iterable[Binding]:
        return self._bindings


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

    def match(self, key: str, headers: dict[str, Any]) -> Iterable[Binding]:
        return self._by_key.get(key, ())


class _Branch:
    __slots__ = ("bindings", "children", "repeats")

    def __init__(self, repeats: bool) -> None:
        self.children: dict[str, _Branch] = {}
        self.bindings: dict[Binding, None] = {}
        #: Reached through `#`, so it takes any further word and stays.
        self.repeats = repeats


class Topic:
    """A trie of pattern words, walked along all its paths at once.

    Each word of a key visits a branch at most once, so no pattern can cause backtracking, and
    bindings that do not match cost nothing.
    """

    def __init__(self) -> None:
        self._root = _Branch(repeats=False)

    def add(self, binding: Binding) -> None:
        branch = self._root
        for word in _words(binding.spec.routing_key):
            branch = branch.children.setdefault(word, _Branch(repeats=word == "#"))
        branch.bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        branch = self._root
        path = []
        for word in _words(binding.spec.routing_key):
            path.append((branch, word))
            branch = branch.children[word]
        del branch.bindings[binding]
        while path and not branch.bindings and not branch.children:
            branch, word = path.pop()
            del branch.children[word]

    def match(self, key: str, headers: dict[str, Any]) -> Iterable[Binding]:
        branches: dict[_Branch, None] = {}
        _enter(branches, self._root)
        for word in _words(key):
            before, branches = branches, {}
            for branch in before:
                if branch.repeats:
                    _enter(branches, branch)
                _enter(branches, branch.children.get(word))
                _enter(branches, branch.children.get("*"))
        return [binding for branch in branches for binding in branch.bindings]


def _enter(branches: dict[_Branch, None], branch: _Branch | None) -> None:
    """Add a branch, and those that `#` leads to on no word at all."""
    while branch is not None and branch not in branches:
        branches[branch] = None
        branch = branch.children.get("#")


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


class Headers:
    _MODES = ("all", "any", "all-with-x", "any-with-x")

    def __init__(self) -> None:
        self._patterns: dict[Binding, tuple[bool, dict[str, Any]]] = {}

    def add(self, binding: Binding) -> None:
        arguments = binding.spec.arguments
        mode = arguments.get("x-match", "all")
        if mode not in self._MODES:
            text = f"Invalid x-match field {mode!r}; expected all, any, all-with-x, or any-with-x"
            raise Refusal(Reply.PRECONDITION_FAILED, text)
        pattern = {
            name: value
            for name, value in arguments.items()
            if name != "x-match" and (mode.endswith("-x") or not name.startswith("x-"))
        }
        self._patterns[binding] = (mode.startswith("all"), pattern)

    def remove(self, binding: Binding) -> None:
        del self._patterns[binding]

    def match(self, key: str, headers: dict[str, Any]) -> Iterable[Binding]:
        return [
            binding
            for binding, (needs_all, pattern) in self._patterns.items()
            if (all if needs_all else any)(
                name in headers and _agrees(wanted, headers[name])
                for name, wanted in pattern.items()
            )
        ]


def _agrees(wanted: Any, value: Any) -> bool:
    """A void pattern asks only for presence. Text equals its bytes, and True is not 1."""
    if wanted is None:
        return True
    if isinstance(wanted, bytes):
        wanted = wanted.decode("utf-8", "surrogateescape")
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    return bool(wanted == value) and isinstance(wanted, bool) == isinstance(value, bool)


MATCHERS: dict[str, type[Matcher]] = {
    "direct": Direct,
    "fanout": Fanout,
    "topic": Topic,
    "headers": Headers,
}
