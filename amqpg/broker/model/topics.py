"""A topic exchange's patterns, as a trie of their words.

A key that names an entity never repeats, so no cache of routes helps it: the search itself has to
be cheap. It visits a branch once at most, and no pattern makes it backtrack.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from amqpg.broker.model.pausing import STEPS_PER_PAUSE, Pause, no_pause
from amqpg.broker.model.storage import BindingSpec

#: Of a pattern. A key in CC or BCC may be longer.
_LONGEST_WORD = 255


class Binding(Protocol):
    spec: BindingSpec


class _Branch:
    """The patterns that begin with the same words."""

    __slots__ = ("after_hash", "after_star", "after_word", "bindings")

    def __init__(self) -> None:
        #: Those that end here.
        self.bindings: dict[Binding, None] = {}
        self.after_word: dict[str, _Branch] | None = None
        self.after_star: _Branch | None = None
        self.after_hash: _Branch | None = None

    def child(self, word: str) -> _Branch | None:
        if word == "*":
            return self.after_star
        if word == "#":
            return self.after_hash
        return None if self.after_word is None else self.after_word.get(word)

    def set_child(self, word: str, child: _Branch | None) -> None:
        if word == "*":
            self.after_star = child
        elif word == "#":
            self.after_hash = child
        else:
            children = self.after_word or {}
            if child is None:
                del children[word]
            else:
                children[word] = child
            self.after_word = children or None

    def is_leaf(self) -> bool:
        return self.after_word is None and self.after_star is None and self.after_hash is None


class Topic:
    def __init__(self) -> None:
        self._root = _Branch()
        #: How often each word stands in a pattern.
        self._vocabulary: dict[str, int] = {}

    def add(self, binding: Binding) -> None:
        branch = self._root
        for word in _words(binding.spec.routing_key):
            child = branch.child(word)
            if child is None:
                child = _Branch()
                branch.set_child(word, child)
            branch = child
            self._vocabulary[word] = self._vocabulary.get(word, 0) + 1
        branch.bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        branch, parents = self._root, []
        for word in _words(binding.spec.routing_key):
            parents.append((branch, word))
            child = branch.child(word)
            assert child is not None
            branch = child
            self._vocabulary[word] -= 1
            if not self._vocabulary[word]:
                del self._vocabulary[word]
        del branch.bindings[binding]
        while parents and not branch.bindings and branch.is_leaf():
            branch, word = parents.pop()
            branch.set_child(word, None)

    def match(
        self,
        key: str,
        headers: dict[str, Any],
        more_keys: Sequence[str] = (),
        pause: Pause = no_pause,
    ) -> list[Any]:
        """Of the bindings that were added, each one whose pattern matches one of the keys."""
        search = _Search.begin(self, pause, bool(more_keys))
        search.add_matches(key)
        for other in more_keys:
            pause()
            search.add_matches(other)
        return search.found


class _Search:
    """For the bindings that take one message. The trie may change while it pauses."""

    __slots__ = ("_end", "_key", "_pause", "_positions", "_seen", "_steps", "_topic", "found")

    found: list[Binding]
    _topic: Topic
    _pause: Pause
    _steps: int
    #: The branches whose bindings are found, if there are several keys to reach one by.
    _seen: set[_Branch] | None
    _key: str
    #: Where each of its words stands, and where it ends, as bits. Few searches need these.
    _positions: dict[str, int] | None
    _end: int

    @staticmethod
    def begin(topic: Topic, pause: Pause, has_more_keys: bool) -> _Search:
        search = _Search.__new__(_Search)  # compiled, it spares a call with Python's arguments
        search.found, search._topic, search._pause, search._steps = [], topic, pause, 0
        search._seen = set() if has_more_keys else None
        return search

    def add_matches(self, key: str) -> None:
        self._key, self._positions = key, None
        self._descend(self._topic._root, 0, 0 if key else 1)

    def _descend(self, branch: _Branch | None, taken: int, start: int) -> None:
        """Until a pattern has a `#`, it has `taken` one word of the key for each of its own.

        The next word begins at `start`. It is cut out only if a pattern has a word in its place.
        """
        key = self._key
        while branch is not None:
            self._count_step()
            rest = branch.after_hash
            if rest is not None and rest.is_leaf():
                self._take(rest)
            elif rest is not None:
                self._spread(rest, taken)
            if start > len(key):
                self._take(branch)
                return
            child, stop = None, key.find(".", start)
            if stop < 0:
                stop = len(key)
            if branch.after_word is not None and stop - start <= _LONGEST_WORD:
                child = branch.after_word.get(key[start:stop])
            taken, start = taken + 1, stop + 1
            if child is None:
                child = branch.after_star
            elif branch.after_star is not None:
                self._descend(branch.after_star, taken, start)
            branch = child

    def _spread(self, branch: _Branch, first: int) -> None:
        """After a `#`, carry along all the positions at which a pattern can end, as bits."""
        positions = self._word_positions()
        end = self._end
        stack = [(branch, 2 * end - (1 << first))]
        while stack:
            self._count_step()
            branch, reached = stack.pop()
            if reached & end:
                self._take(branch)
            if branch.after_hash is not None:  # every position from the first that was reached
                stack.append((branch.after_hash, 2 * end - (reached & -reached)))
            if branch.after_star is not None and (matched := reached & (end - 1)):
                stack.append((branch.after_star, matched << 1))
            children = branch.after_word
            if children is None:
                continue
            fewer = children if len(children) < len(positions) else positions
            for word in fewer:
                if word in children and (matched := reached & positions.get(word, 0)):
                    stack.append((children[word], matched << 1))

    def _word_positions(self) -> dict[str, int]:
        if self._positions is None:
            self._positions = {}
            words = _words(self._key)
            for at, word in enumerate(words):
                if word in self._topic._vocabulary:
                    self._positions[word] = self._positions.get(word, 0) | 1 << at
            length = len(words)
            self._end = 1 << length
        return self._positions

    def _take(self, branch: _Branch) -> None:
        if self._seen is not None:
            if branch in self._seen:
                return
            self._seen.add(branch)
        for binding in branch.bindings:  # compiled, `extend` would make an iterator
            self.found.append(binding)

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps == STEPS_PER_PAUSE:
            self._steps = 0
            self._pause()


def _words(key: str) -> list[str]:
    return key.split(".") if key else []
